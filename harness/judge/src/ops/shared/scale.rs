//! The terms that error scales are built from. docs/method.md has every op's formula in one table.
//!
//! In all scales, `u` is the unit roundoff of the engine's type, `E` that of f32, in which healthy kernels accumulate,
//! and `h(v)` half an ulp of `v` in the engine's type. A `variance` is the square of a scale.

use std::ops::Range;

use layerdiff_core::{Precision, Rounding};
use layerdiff_cpu::simd::map;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, s};

use crate::ops::shared::piece::Piece;
use crate::stats::Expectation;

/// The unit roundoff of f32.
pub(crate) const E: f64 = 1.0 / 16_777_216.0;

#[inline(always)]
pub(crate) fn square(x: f64) -> f64 {
    x * x
}

/// The variance from storing `y`: `h(y)²`, and all of `y²` if a kernel may flush it to zero.
#[inline(always)]
pub(crate) fn stored(precision: Precision, y: f64) -> f64 {
    square(precision.half_ulp(y)) + flushed(precision, y)
}

/// The variance from flushing `x` to zero: `x²` if it is subnormal.
#[inline(always)]
pub(crate) fn flushed(precision: Precision, x: f64) -> f64 {
    if x.abs() < precision.tiny() { x * x } else { 0.0 }
}

/// `a · b`, and for each element the sum of the squares of its running sums, which `terms` gives the range of for each row.
///
/// A running sum is rounded in proportion to its size. If the terms keep one sign for long and then cancel, that is
/// far above both the terms and the result.
pub(crate) fn with_running_sums(
    a: ArrayView2<f64>,
    b: ArrayView2<f64>,
    terms: impl Fn(usize) -> Range<usize>,
) -> [Array2<f64>; 2] {
    const SAMPLES: usize = 16;
    let [mut sums, mut squares] = [(); 2].map(|()| Array2::zeros((a.nrows(), b.ncols())));
    let length = a.ncols().div_ceil(SAMPLES);
    for first in (0..a.ncols()).step_by(length) {
        let end = a.ncols().min(first + length);
        general_mat_mul(1.0, &a.slice(s![.., first..end]), &b.slice(s![first..end, ..]), 1.0, &mut sums);
        for (row, (mut squares, sums)) in squares.outer_iter_mut().zip(sums.outer_iter()).enumerate() {
            let count = (terms(row).start.max(first)..terms(row).end.min(end)).len() as f64;
            squares.zip_mut_with(&sums, |squares, sum| *squares += count * sum * sum);
        }
    }
    [sums, squares]
}

/// The unit roundoff of the engine's running sums.
pub(crate) fn accumulator(piece: &Piece) -> f64 {
    if piece.allow.has(Rounding::Bf16Accumulation) {
        Precision::Bf16.unit_roundoff()
    } else if piece.allow.has(Rounding::F16Accumulation) {
        Precision::F16.unit_roundoff()
    } else {
        E
    }
}

/// The type that the engine may round intermediate values to.
pub(crate) fn intermediate(piece: &Piece) -> Precision {
    let narrowed = piece.allow.has(Rounding::F16Activations) || piece.allow.has(Rounding::Tf32);
    if narrowed { piece.precision.max(Precision::F16) } else { piece.precision }
}

/// The size of the relative error from rounding `constant` to `precision`.
pub(crate) fn constant_error(constant: f64, precision: Precision) -> f64 {
    if constant == 0.0 { 0.0 } else { (f64::from(precision.round(constant as f32)) / constant - 1.0).abs() }
}

/// The scale of an elementwise op of two inputs. `from_inputs` gives the variance that a pair of them brings.
pub(crate) fn expect_binary(
    piece: &Piece,
    value: Array2<f64>,
    from_inputs: impl Fn(Precision, f64, f64) -> f64,
) -> Expectation {
    let precision = piece.precision;
    let variance = map(
        [&value, &piece.inputs[0], &piece.inputs[1]],
        #[inline(always)]
        move |[y, a, b]| stored(precision, y) + from_inputs(precision, a, b),
    );
    Expectation::unbiased(value, variance, precision)
}
