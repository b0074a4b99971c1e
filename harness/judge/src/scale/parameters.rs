//! What an op's weights lose when the engine loads them in a coarser type than the checkpoint's.

use layerdiff_core::{Encoding, Precision, Rounding, Weight};

use super::{flushed, square};
use crate::case::Case;

/// The coarsest type that the engine may hold weights in: that of its activations, or one that it declares.
#[inline(always)]
pub(super) fn held_in(case: &Case) -> Precision {
    if case.allow.has(Rounding::Bf16Weights) {
        Precision::Bf16
    } else if case.allow.has(Rounding::F16Weights) {
        case.precision.max(Precision::F16)
    } else {
        case.precision
    }
}

/// Whether the type `to` has bits enough for a matrix. The bits of bf16 fit those of f16 and TF32.
pub(super) fn fits(weight: &Weight, to: Precision) -> bool {
    matches!(weight.format(), Encoding::Dense(from, _) if from >= to)
}

/// Whether a matrix may be rounded to a declared type, and the replay does not do that itself.
pub(super) fn is_rounded(weight: &Weight, case: &Case) -> bool {
    let is_replayed = case.weights.is_some_and(|rounded| rounded.is_replayed);
    held_in(case) > case.precision && !fits(weight, held_in(case)) && !is_replayed
}

/// What rounding `weight` to `precision` adds to it. An overflow is a fault, and no loss to allow for.
#[inline(always)]
pub(super) fn loading_error(precision: Precision, weight: f32) -> f64 {
    let error = precision.round(weight) - weight;
    if error.is_finite() { error.into() } else { 0.0 }
}

/// The squared scale of a weight, beyond the one rounding to the activations' type that each op's scale has.
#[inline(always)]
pub(super) fn loading_variance(case: &Case, weight: f32) -> f64 {
    let held = held_in(case);
    // A scale is √3 standard deviations, and the error of a weight is there in full every time.
    let declared = if held > case.precision { 3.0 * square(loading_error(held, weight)) } else { 0.0 };
    declared + flushed(case.precision, weight.into())
}
