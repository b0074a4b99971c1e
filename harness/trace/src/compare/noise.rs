//! What rounding alone does to a run, read off its values and what it declares.

use layerdiff_core::{Allow, Precision, Rounding};

use super::Activations;
use super::names::{is_embedding, may_have_experts};
use crate::precision::precision_of;
use crate::tensor::PRINTED_RESOLUTION;
use crate::{StepTensor, Trace, Values};

/// The relative error that rounding alone leaves after an op or two. No limit of a comparison is below it.
#[derive(Clone, Copy)]
pub struct NoiseFloor {
    /// The type of the coarser run's activations.
    pub precision: Precision,
    /// The roundings that either run declares.
    pub allow: Allow,
}

impl NoiseFloor {
    /// The error in a run of this many positions.
    pub fn error(self, positions: usize) -> f64 {
        // Long sums lose several roundings, and an f32 RoPE angle loses one for each position.
        let arithmetic = Precision::F32.unit_roundoff() * (16 + positions) as f64;
        let roundoff = self.allow.iter().map(roundoff).fold(self.precision.unit_roundoff(), f64::max);
        arithmetic.max(2.0 * roundoff)
    }

    /// Whether the engine rounds to 16 bits or fewer anywhere.
    pub fn is_coarse(self) -> bool {
        is_coarse(self.error(0))
    }

    /// Whether near ties between experts are common enough to expect in such a run.
    pub fn may_reroute(self, run: &Activations) -> bool {
        self.is_coarse() && may_have_experts(&run.names())
    }
}

/// Whether a relative error is as large as a rounding to 16 bits.
pub(super) fn is_coarse(error: f64) -> bool {
    error >= Precision::F16.unit_roundoff()
}

/// The type of a run's activations. Text says f32 whatever they were, so it is read off the digits.
pub fn activation_precision(trace: &Trace) -> Precision {
    // An embedding is a copy of weights, in the checkpoint's type.
    let is_computed = |name: &&str| !is_embedding(name);
    let printed = trace.printed_taps().filter(is_computed).flat_map(|name| trace.tensors(name));
    let whole = precision_of(trace, trace.taps().map(|(name, _)| name).filter(is_computed));
    whole.max(printed_precision(printed))
}

fn printed_precision(tensors: impl Iterator<Item = StepTensor>) -> Precision {
    /// Four decimals of a smaller number fit any type.
    const MIN_SIZE: f32 = 1.0;
    let entries = tensors.flat_map(|tensor| match tensor.values {
        Values::Printed { entries, .. } => entries,
        Values::Whole(..) => Vec::new(),
    });
    let mut values = Vec::from_iter(entries.map(|(_, value)| value));
    values.retain(|value| value.is_finite() && value.abs() > MIN_SIZE);
    let holds_most = |precision: &Precision| {
        let errors = values.iter().map(|&value| f64::from(precision.round(value) - value).abs());
        2 * errors.filter(|&error| error <= 1.1 * PRINTED_RESOLUTION).count() > values.len()
    };
    Precision::ALL.into_iter().rfind(holds_most).unwrap_or(Precision::F32)
}

fn roundoff(rounding: Rounding) -> f64 {
    let [half, brain] = [Precision::F16, Precision::Bf16].map(Precision::unit_roundoff);
    match rounding {
        Rounding::F16Cache
        | Rounding::F16Attention
        | Rounding::F16Activations
        | Rounding::F16Weights
        | Rounding::Tf32 => half,
        Rounding::Int8Dynamic | Rounding::Fp8Cache | Rounding::Int4Cache | Rounding::Bf16Accumulation => {
            8.0 * brain
        }
        _ => brain,
    }
}
