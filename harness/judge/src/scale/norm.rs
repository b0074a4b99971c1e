//! The scale of RMSNorm.

use layerdiff_core::{Precision, RmsNorm};
use layerdiff_cpu::simd::{all, fill};
use ndarray::Array2;

use super::parameters::{held_in, loading_error, loading_variance};
use super::{E, Expectation, flushed, square, stored};
use crate::case::Case;

pub(super) fn expect(op: &RmsNorm, case: &Case, value: Array2<f64>) -> Expectation {
    let (precision, weight) = (case.precision, Vec::from_iter(op.weight.iter().map(|&w| f64::from(w))));
    let [x, y] = [&case.inputs[0], &value].map(|all| all.as_standard_layout());
    let [x, y] = [&x, &y].map(|all| all.as_slice().unwrap_or_default().chunks(weight.len()));
    let (length, u) = (op.weight.len(), precision.unit_roundoff());
    let n = length as f64;
    let (of_weights, bias_of_weights) = weight_errors(op, case);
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
            [y, x, &weight, &of_weights],
            #[inline(always)]
            move |[y, x, w, of_weight]| {
                let normalised = stored(precision, x * factor) + flushed(precision, x) * square(factor);
                stored(precision, y) + w * w * normalised + relative * y * y + of_weight * square(x * factor)
            },
        );
    }
    let bias = (total_loss + total_of_eps) / (value.len() / length) as f64 / 2.0 + bias_of_weights;
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}

/// The squared scale of each weight as the engine holds it, and the relative error that they have in common.
fn weight_errors(op: &RmsNorm, case: &Case) -> (Vec<f64>, f64) {
    let mut variances = Vec::from_iter(op.weight.iter().map(|&w| loading_variance(case, w)));
    let [plain, offset] = loading_errors(op, held_in(case));
    variances.iter_mut().zip(&offset).for_each(|(variance, error)| *variance += 3.0 * square(*error));
    // The slope weighs each column by one over its relative variance.
    let u = case.precision.unit_roundoff();
    let share = |w: f64, error: f64| 1.0 / (square(u) + 3.0 * square(error / w));
    (variances, common_error(op, &plain, share).max(common_error(op, &offset, share)))
}

/// How far rounding the weights to `precision` on loading changes the length of every token's result.
pub(super) fn loading_bias(op: &RmsNorm, precision: Precision) -> f64 {
    let [plain, offset] = loading_errors(op, precision).map(|errors| common_error(op, &errors, |w, _| w * w));
    plain.max(offset)
}

/// What loading in `precision` adds to each weight if it is stored as it is, and if it is stored less 1. Either is
/// empty if it cannot happen.
fn loading_errors(op: &RmsNorm, precision: Precision) -> [Vec<f64>; 2] {
    let fits = |precision: Precision| all(&op.weight, |w| precision.round(w) == w);
    if fits(precision) {
        return Default::default();
    }
    let errors =
        |offset: f32| Vec::from_iter(op.weight.iter().map(|&w| loading_error(precision, w - offset)));
    // Gemma and Qwen3-Next store each weight less 1, and the op has the sums. Those lose nothing when 1 is taken
    // off again, which of other weights is true only of large or 16-bit ones.
    let is_sum = !fits(Precision::F16) && !fits(Precision::Bf16) && all(&op.weight, |w| w - 1.0 + 1.0 == w);
    [errors(0.0), if is_sum { errors(1.0) } else { Vec::new() }]
}

/// The size of the mean relative error of the weights, each with the `share` that it and its error give.
fn common_error(op: &RmsNorm, errors: &[f64], share: impl Fn(f64, f64) -> f64) -> f64 {
    let (mut sum, mut total) = (0.0, 0.0);
    for (w, &error) in op.weight.iter().map(|&w| f64::from(w)).zip(errors).filter(|&(w, _)| w != 0.0) {
        (sum, total) = (sum + share(w, error) * error / w, total + share(w, error));
    }
    if total > 0.0 { f64::abs(sum / total) } else { 0.0 }
}
