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
    let (held, u) = (held_in(case), case.precision.unit_roundoff());
    let mut variances = Vec::from_iter(op.weight.iter().map(|&w| loading_variance(case, w)));
    let fits = |precision: Precision| all(&op.weight, |w| precision.round(w) == w);
    if fits(held) {
        return (variances, 0.0);
    }
    let common = |error: &dyn Fn(f32) -> f64| {
        let relative = op.weight.iter().filter(|&&w| w != 0.0).map(|&w| error(w) / f64::from(w));
        // The slope weighs each column by one over its relative variance.
        let shares = relative.map(|error| (error, 1.0 / (square(u) + 3.0 * square(error))));
        let (sum, total) =
            shares.fold((0.0, 0.0), |(sum, total), (error, share)| (sum + error * share, total + share));
        f64::abs(sum / total)
    };
    let mut bias = common(&|w| loading_error(held, w));
    // Gemma and Qwen3-Next store each weight less 1, and that is what gets rounded. The op has the sums. They
    // lose nothing when 1 is taken off again, which of other weights is true only of large or 16-bit ones.
    if !fits(Precision::F16) && !fits(Precision::Bf16) && all(&op.weight, |w| w - 1.0 + 1.0 == w) {
        let error = |w: f32| loading_error(held, w - 1.0);
        variances.iter_mut().zip(&*op.weight).for_each(|(variance, &w)| *variance += 3.0 * square(error(w)));
        bias = bias.max(common(&error));
    }
    (variances, bias)
}
