//! The scale of an embedding lookup.

use layerdiff_core::{Encoding, Precision, Weight};
use layerdiff_cpu::fast::group_biases;
use ndarray::{Array1, Array2};

use super::parameters::{held_in, is_rounded};
use super::{Expectation, square, stored};
use crate::case::Case;

/// A lookup only rounds, but an affine value may be rounded once for each of its two terms too.
pub(super) fn expect(table: &Weight, case: &Case) -> Expectation {
    let (mut value, mut of_weights) = (case.replay(), None);
    if let Some(rounded) = case.weights {
        (value, of_weights) = rounded.of_rows(value, case.precision);
    }
    let precision = if is_rounded(table, case) { held_in(case) } else { case.precision };
    // GPUs flush a scale that is subnormal in f32, which a code of up to 448 multiplies.
    let flushed_scale =
        if let Encoding::Dense(..) = table.format() { 0.0 } else { 448.0 * Precision::F32.tiny() };
    let mut variance: Array2<f64> = value.mapv(|y| stored(precision, y) + square(flushed_scale));
    of_weights.iter().for_each(|more| variance += more);
    for ((mut variance, y), row) in variance.outer_iter_mut().zip(value.outer_iter()).zip(&case.rows) {
        let Some(biases) = group_biases(&table.block(row.token as usize, 1)) else { break };
        let group = y.len() / biases.len();
        let bias = Array1::from_shape_fn(y.len(), |column| f64::from(biases[[0, column / group]]));
        variance += &(((&y - &bias).pow2() + bias.pow2()) * square(precision.unit_roundoff()));
    }
    Expectation::unbiased(value, variance, precision)
}
