//! The embedding lookup. Its mistakes are those of decoding weights, which it shares with matmul.

use layerdiff_core::{Encoding, Precision, Rounding, Weight};
use layerdiff_cpu::fast::group_biases;
use ndarray::{Array1, Array2};

use crate::ops::shared::{
    OpRules, OutputKind, Piece, UNBIASED, held_in, is_rounded, rounds_scales, square, stored,
};
use crate::stats::Expectation;

pub(super) fn rules(table: &Weight) -> OpRules<'_> {
    let roundings = &[Rounding::F16Weights, Rounding::Bf16Weights, Rounding::Int8Weights];
    OpRules::new(OutputKind::Lookup, roundings, UNBIASED, |piece, _| expect(table, piece))
}

/// A lookup only rounds, but an affine value may be rounded once for each of its two terms too.
pub(super) fn expect(table: &Weight, piece: &Piece) -> Expectation {
    let (mut value, mut of_weights) = (piece.replay(), None);
    if let Some(rounded) = piece.weights {
        (value, of_weights) = rounded.of_rows(value, piece.precision);
    }
    let precision = if is_rounded(table, piece) { held_in(piece) } else { piece.precision };
    // GPUs flush a scale that is subnormal in f32, which a code of up to 448 multiplies.
    let flushed_scale =
        if let Encoding::Dense(..) = table.format() { 0.0 } else { 448.0 * Precision::F32.tiny() };
    let mut variance: Array2<f64> = value.mapv(|y| stored(precision, y) + square(flushed_scale));
    of_weights.iter().for_each(|more| variance += more);
    for ((mut variance, y), row) in variance.outer_iter_mut().zip(value.outer_iter()).zip(&piece.rows) {
        let Some(biases) = group_biases(&table.row_range(row.token as usize, 1)) else { break };
        let group = y.len() / biases.len();
        let bias = Array1::from_shape_fn(y.len(), |column| f64::from(biases[[0, column / group]]));
        variance += &(((&y - &bias).pow2() + bias.pow2()) * square(precision.unit_roundoff()));
    }
    if !rounds_scales(table, precision) {
        return Expectation::unbiased(value, variance, precision);
    }
    // A scale that is made of two numbers is rounded, perhaps twice, and then so is its product with a code.
    let u = precision.unit_roundoff();
    variance.scaled_add(3.0 * square(u), &value.pow2());
    let unbiased = Expectation::unbiased(value, variance, precision);
    Expectation { bias: unbiased.bias + u, ..unbiased }
}
