//! The scale of RoPE.

use layerdiff_core::Rope;
use layerdiff_cpu::reference;

use super::{E, Expectation, flushed, square, stored};
use crate::case::Case;
use crate::rounding::Rounding;

/// The absolute error that WGSL allows its sine and cosine.
const SIN_COS_ERROR: f64 = 1.0 / 2048.0;

pub(super) fn expect(op: &Rope, case: &Case) -> Expectation {
    let (input, value, precision) = (&case.inputs[0], case.replay(), case.precision);
    let (angles, half, amplitude) =
        (reference::rope_angles(op, &case.positions()), op.rotary_dim / 2, op.amplitude());
    let approximate = case.allow.has(Rounding::ApproximateSinCos);
    let table_error = 4.0 * square(E) + if approximate { 2.0 * square(SIN_COS_ERROR) } else { 0.0 };
    // Engines get a frequency by pow, by exp, or by multiplying the previous one.
    let frequency_errors: Vec<f64> = op
        .frequencies()
        .iter()
        .enumerate()
        .map(|(pair, f)| E * (pair as f64 + 2.0 * f.max(f64::MIN_POSITIVE).ln().abs()))
        .collect();
    let h2 = |v: f64| square(precision.half_ulp(v));
    let mut variance = value.mapv(|y| stored(precision, y));
    for ((row, pair), &angle) in angles.indexed_iter() {
        let (cos, sin) = (amplitude * angle.cos(), amplitude * angle.sin());
        let (from_frequency, from_product) = (angle * frequency_errors[pair], angle * 4.0 * E);
        let angle_variance = square(from_frequency) + square(from_product);
        let radial = square(amplitude) * (square(square(from_frequency + from_product)) + table_error);
        for first in (pair..input.ncols()).step_by(op.head_dim) {
            let (a, b) = (input[[row, first]], input[[row, first + half]]);
            // Each output is x·cos + r·sin.
            for (column, x, r) in [(first, a, -b), (first + half, b, a)] {
                let products = stored(precision, x * cos) + stored(precision, r * sin);
                let operands =
                    x * x * h2(cos) + r * r * h2(sin) + flushed(precision, x) + flushed(precision, r);
                let turned = angle_variance * square(r * cos - x * sin) + radial * (x * x + r * r);
                variance[[row, column]] =
                    stored(precision, value[[row, column]]) + products + operands + turned;
            }
        }
    }
    let bias = if approximate { SIN_COS_ERROR / 2.0 } else { 0.0 };
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}
