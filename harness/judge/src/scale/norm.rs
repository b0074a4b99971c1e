//! The scale of RMSNorm.

use layerdiff_core::RmsNorm;
use layerdiff_cpu::simd::fill;
use ndarray::Array2;

use super::{E, Expectation, flushed, square, stored};
use crate::case::Case;

pub(super) fn expect(op: &RmsNorm, case: &Case, value: Array2<f64>) -> Expectation {
    let (precision, weight) = (case.precision, Vec::from_iter(op.weight.iter().map(|&w| f64::from(w))));
    let [x, y] = [&case.inputs[0], &value].map(|all| all.as_standard_layout());
    let [x, y] = [&x, &y].map(|all| all.as_slice().unwrap_or_default().chunks(weight.len()));
    let (length, u) = (op.weight.len(), precision.unit_roundoff());
    let n = length as f64;
    let mut variance = Array2::zeros(value.dim());
    let (mut total_loss, mut total_of_eps) = (0.0, 0.0);
    for ((variance, y), x) in variance.as_slice_mut().unwrap_or_default().chunks_mut(length).zip(y).zip(x) {
        let (mut sum, mut serial_sum, mut fourth_powers, mut loss) = (0.0, 0.0_f32, 0.0, 0.0_f64);
        for &x in x {
            sum += x * x;
            serial_sum += (x * x) as f32;
            fourth_powers += square(x * x);
            let lost = (f64::from(serial_sum) - sum).abs();
            loss = if lost > loss { lost } else { loss };
        }
        // What one serial f32 accumulator loses. Overflowing it is a fault, and no loss to allow for.
        let padded_sum = (sum + n * op.eps).max(f64::MIN_POSITIVE);
        let loss = if loss.is_finite() { loss / (2.0 * padded_sum) } else { 0.0 };
        total_loss += loss;
        // A fused add and norm sees each input before the rounding that the trace shows.
        let unrounded_inputs = 1.0 + fourth_powers / padded_sum / padded_sum;
        let relative = square(u) * unrounded_inputs + square(E) * (n / 4.0 + 64.0) + square(loss);
        let factor = (n / padded_sum).sqrt();
        // Some engines round the RMS or its inverse. Where eps outweighs the values, all rows round it alike.
        if sum < n * op.eps {
            let error = |x: f64| (f64::from(precision.round(x as f32)) / x - 1.0).abs().min(u);
            total_of_eps += error(factor).max(error(1.0 / factor));
        }
        fill(
            variance,
            [y, x, &weight],
            #[inline(always)]
            move |[y, x, w]| {
                let normalised = stored(precision, x * factor) + flushed(precision, x) * square(factor);
                stored(precision, y) + w * w * normalised + relative * y * y
            },
        );
    }
    let bias = (total_loss + total_of_eps) / (value.len() / length) as f64 / 2.0;
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}
