//! What rounding alone does to a run, read off its values and what it declares.

use layerdiff_core::{Allow, Precision, Rounding};
use layerdiff_trace::precision::precision_of;
use layerdiff_trace::{StepTensor, Trace, Values};

use super::gaps::is_embedding;

/// The type of a run's activations. Text says f32 whatever they were, so it is read off the digits.
pub(super) fn precision(trace: &Trace) -> Precision {
    // An embedding is a copy of weights, in the checkpoint's type.
    let is_computed = |name: &&str| !is_embedding(name);
    let printed = trace.printed_taps().filter(is_computed).flat_map(|name| trace.tensors(name));
    let whole = precision_of(trace, trace.taps().map(|(name, _)| name).filter(is_computed));
    whole.max(printed_precision(printed))
}

fn printed_precision(tensors: impl Iterator<Item = StepTensor>) -> Precision {
    /// Four decimals of a smaller number fit any type.
    const TELLING: f32 = 1.0;
    let mut fits = [0_usize; 3];
    for tensor in tensors {
        let Values::Printed { entries, .. } = &tensor.values else { continue };
        for &(_, value) in entries.iter().filter(|entry| entry.1.is_finite() && entry.1.abs() > TELLING) {
            let holds = |precision: Precision| {
                f64::from(precision.round(value) - value).abs() <= 1.1 * tensor.resolution()
            };
            fits.iter_mut()
                .zip(Precision::ALL)
                .for_each(|(count, precision)| *count += usize::from(holds(precision)));
        }
    }
    let coarsest = Precision::ALL.into_iter().zip(fits).rfind(|&(_, count)| 2 * count > fits[0]);
    coarsest.map_or(Precision::F32, |(precision, _)| precision)
}

/// The relative error that an op or two leave in such a run, `positions` long.
pub(super) fn floor(precision: Precision, allow: Allow, positions: usize) -> f64 {
    // Long sums lose several roundings, and an f32 RoPE angle loses one for each position.
    let arithmetic = Precision::F32.unit_roundoff() * (16 + positions) as f64;
    let roundoff = allow.iter().map(roundoff).fold(precision.unit_roundoff(), f64::max);
    arithmetic.max(2.0 * roundoff)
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
