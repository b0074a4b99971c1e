//! What an op's weights lose when the engine loads them in a coarser type than the checkpoint's.

use layerdiff_core::{Encoding, Precision, Rounding, Weight};

use crate::ops::shared::piece::Piece;
use crate::ops::shared::scale::{flushed, square};

/// The roundings that affect an op whose only weights are vectors or single numbers.
pub(crate) const WEIGHT_CASTS: &[Rounding] = &[Rounding::F16Weights, Rounding::Bf16Weights];

/// The coarsest type that the engine may hold weights in: that of its activations, or one that it declares.
#[inline(always)]
pub(crate) fn held_in(piece: &Piece) -> Precision {
    if piece.allow.has(Rounding::Bf16Weights) {
        Precision::Bf16
    } else if piece.allow.has(Rounding::F16Weights) {
        piece.precision.max(Precision::F16)
    } else {
        piece.precision
    }
}

/// Whether the type `to` has bits enough for a matrix. The bits of bf16 fit those of f16 and TF32.
pub(crate) fn fits(weight: &Weight, to: Precision) -> bool {
    matches!(weight.format(), Encoding::Dense(from, _) if from >= to)
}

/// Whether a kernel that dequantizes a matrix in the type `to` rounds its scales before it multiplies the codes by them.
/// That is a second rounding of each weight, and it is alike for all weights that share a scale.
pub(crate) fn rounds_scales(weight: &Weight, to: Precision) -> bool {
    weight.sources().iter().filter(|source| !source.is_transposed()).any(|source| match source.encoding() {
        Encoding::Integers(integers) => integers.precision < to,
        Encoding::Nvfp4(_) | Encoding::Bnb4(_) => true,
        _ => false,
    })
}

/// Whether a matrix may be rounded to a declared type, and the replay does not do that itself.
pub(crate) fn is_rounded(weight: &Weight, piece: &Piece) -> bool {
    let is_replayed = piece.weights.is_some_and(|rounded| rounded.is_replayed);
    held_in(piece) > piece.precision && !fits(weight, held_in(piece)) && !is_replayed
}

/// What rounding `weight` to `precision` adds to it. An overflow is a fault, and no loss to allow for.
#[inline(always)]
pub(crate) fn loading_error(precision: Precision, weight: f32) -> f64 {
    let error = precision.round(weight) - weight;
    if error.is_finite() { error.into() } else { 0.0 }
}

/// The squared scale of a weight, beyond the one rounding to the activations' type that each op's scale has.
#[inline(always)]
pub(crate) fn loading_variance(piece: &Piece, weight: f32) -> f64 {
    let held = held_in(piece);
    // A scale is √3 standard deviations, and the error of a weight is there in full every time.
    let declared = if held > piece.precision { 3.0 * square(loading_error(held, weight)) } else { 0.0 };
    declared + flushed(piece.precision, weight.into())
}
