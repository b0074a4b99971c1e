//! The scale of RoPE.

use layerdiff_core::{Rope, Rounding};
use layerdiff_cpu::fast::rope_waves;
use layerdiff_cpu::simd::{fill, map};
use ndarray::Array2;

use super::{E, Expectation, flushed, square, stored};
use crate::case::Case;

/// The absolute error that WGSL allows its sine and cosine.
const SIN_COS_ERROR: f64 = 1.0 / 2048.0;
/// The absolute error of CUDA's fast sine and cosine, 2^−21.41, which needs no declaring.
const FAST_SIN_COS_ERROR: f64 = 6.03 * E;

pub(super) fn expect(op: &Rope, case: &Case, value: Array2<f64>) -> Expectation {
    let (input, precision, half) = (case.inputs[0].as_standard_layout(), case.precision, op.rotary_dim / 2);
    let (frequencies, amplitude) = (op.frequencies(), op.amplitude());
    let approximate = case.allow.has(Rounding::ApproximateSinCos);
    let table_error =
        square(FAST_SIN_COS_ERROR) + if approximate { 2.0 * square(SIN_COS_ERROR) } else { 0.0 };
    // Engines get a frequency by pow, by exp, or by multiplying the previous one.
    let frequency_errors: Vec<f64> = frequencies
        .iter()
        .enumerate()
        .map(|(pair, f)| E * (pair as f64 + 2.0 * f.max(f64::MIN_POSITIVE).ln().abs()))
        .collect();
    let mut variance = map([&value], move |[y]| stored(precision, y));
    let mut more = vec![0.0; half];
    for ((mut variance, input), row) in variance.outer_iter_mut().zip(input.outer_iter()).zip(&case.rows) {
        let (position, input) = (row.position as f64, input.to_slice().unwrap_or_default());
        let [cos, sin] = rope_waves(op, &frequencies, row.position);
        for first in (0..input.len()).step_by(op.head_dim) {
            // Each output is x·cos + r·sin.
            for (own, partner, sign) in [(first, first + half, -1.0), (first + half, first, 1.0)] {
                fill(
                    &mut more,
                    [&input[own..], &input[partner..], &cos, &sin, &frequencies, &frequency_errors],
                    #[inline(always)]
                    move |[x, r, cos, sin, frequency, frequency_error]| {
                        let (r, angle) = (sign * r, position * frequency);
                        let (from_frequency, from_product) = (angle * frequency_error, angle * 4.0 * E);
                        let angle_variance = square(from_frequency) + square(from_product);
                        let radial = square(square(from_frequency + from_product)) + table_error;
                        let products = stored(precision, x * cos) + stored(precision, r * sin);
                        let tables =
                            square(x * precision.half_ulp(cos)) + square(r * precision.half_ulp(sin));
                        let turned = angle_variance * square(r * cos - x * sin)
                            + square(amplitude) * radial * (x * x + r * r);
                        products + tables + flushed(precision, x) + flushed(precision, r) + turned
                    },
                );
                let variance = &mut variance.as_slice_mut().unwrap_or_default()[own..];
                variance.iter_mut().zip(&more).for_each(|(variance, more)| *variance += more);
            }
        }
    }
    let bias = if approximate { SIN_COS_ERROR / 2.0 } else { 0.0 };
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}
