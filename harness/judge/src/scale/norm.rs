//! The scale of RMSNorm.

use layerdiff_core::RmsNorm;
use ndarray::{Array2, Zip, aview1};

use super::{E, Expectation, flushed, square, stored};
use crate::case::Case;

pub(super) fn expect(op: &RmsNorm, case: &Case) -> Expectation {
    let (x, value, precision) = (&case.inputs[0], case.replay(), case.precision);
    let (length, u) = (op.weight.len(), precision.unit_roundoff());
    let n = length as f64;
    let mut variance = Array2::zeros(value.dim());
    let mut total_loss = 0.0;
    let runs = variance.exact_chunks_mut((1, length)).into_iter().zip(value.exact_chunks((1, length)));
    for ((mut variance, y), x) in runs.zip(x.exact_chunks((1, length))) {
        let (mut sum, mut serial_sum, mut fourth_powers, mut loss) = (0.0, 0.0_f32, 0.0, 0.0_f64);
        for &x in x {
            sum += x * x;
            serial_sum += (x * x) as f32;
            fourth_powers += square(x * x);
            loss = loss.max((f64::from(serial_sum) - sum).abs());
        }
        // What one serial f32 accumulator loses. Overflowing it is a fault, and no loss to allow for.
        let padded_sum = (sum + n * op.eps).max(f64::MIN_POSITIVE);
        let loss = if loss.is_finite() { loss / (2.0 * padded_sum) } else { 0.0 };
        total_loss += loss;
        // A fused add and norm sees each input before the rounding that the trace shows.
        let unrounded_inputs = 1.0 + fourth_powers / padded_sum / padded_sum;
        let relative = square(u) * unrounded_inputs + square(E) * (n / 4.0 + 64.0) + square(loss);
        let factor = (n / padded_sum).sqrt();
        Zip::from(variance.row_mut(0)).and(y.row(0)).and(x.row(0)).and(aview1(&op.weight)).for_each(
            |variance, &y, &x, &w| {
                let normalised = stored(precision, x * factor) + flushed(precision, x) * square(factor);
                *variance = stored(precision, y) + square(w.into()) * normalised + relative * y * y;
            },
        );
    }
    let mean_loss = total_loss / (value.len() / length) as f64;
    Expectation { bias: mean_loss / 2.0, ..Expectation::unbiased(value, variance, precision) }
}
