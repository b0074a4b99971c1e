//! The scales of the ops that work element by element.

use layerdiff_core::{Activation, Precision};
use layerdiff_cpu::reference;
use ndarray::Zip;

use super::{E, Expectation, constant_bias, intermediate, square, stored};
use crate::case::Case;

pub(super) fn expect_activation(kind: Activation, case: &Case) -> Expectation {
    let (value, precision) = (case.replay(), intermediate(case));
    let u = precision.unit_roundoff();
    let mut variance = Zip::from(&value).and(&case.inputs[0]).map_collect(|&y, &x| {
        // A kernel fused with the matmul sees x before it is rounded. Far left, y falls so fast that this shows.
        let steepness = 1.0 + if kind == Activation::Silu { -x.min(0.0) } else { square(x.min(0.0)) };
        let common = stored(precision, y) + square(u * y * steepness) + square(x * precision.tiny() / 4.0);
        match kind {
            Activation::Silu => {
                // σ(−x), which is how far an error in exp reaches the result.
                let reach = if x == 0.0 { 0.5 } else { 1.0 - y / x };
                common + square(E * y) * (4.0 + x * x + square(8.0 + (6.0 + 4.0 * x.abs()) * reach))
            }
            // The exponential and the sum may each be rounded.
            Activation::Sigmoid => {
                let from_exp = square(E * y) * (4.0 + square(8.0 + (6.0 + 4.0 * x.abs()) * (1.0 - y)));
                stored(precision, y) + 2.0 * square(u * y) + square(precision.tiny() / 4.0) + from_exp
            }
            // For negative x, 1 + erf and 1 + tanh cancel, and leave an error in proportion to x.
            Activation::Gelu | Activation::GeluTanh => {
                common + square(E * y) * (68.0 + x * x) + square(4.0 * E * x) + square(u * x / 2.0)
            }
        }
    });
    if let Some(noise) = &case.noise[0] {
        Zip::from(&mut variance).and(noise).and(&value).and(&case.inputs[0]).for_each(
            |variance, noise, y, x| {
                *variance += square(reference::activation(kind, x + noise.sqrt()) - y);
            },
        );
    }
    Expectation::unbiased(value, variance, precision)
}

/// A copy may be a cast.
pub(super) fn expect_copy(case: &Case) -> Expectation {
    unary(case, |_, _| 0.0)
}

/// A fused kernel scales its input before the rounding that the trace shows.
pub(super) fn expect_scale(case: &Case) -> Expectation {
    unary(case, |x, y| if x == 0.0 { 0.0 } else { stored(case.precision, x) * square(y / x) })
}

pub(super) fn expect_soft_cap(cap: f64, case: &Case) -> Expectation {
    unary(case, |x, _| soft_cap_variance(cap, x, stored(case.precision, x), case.precision))
}

/// What reaches `cap · tanh(x / cap)` from a `variance` of `x`, and from rounding the quotient and the tanh.
pub(super) fn soft_cap_variance(cap: f64, x: f64, variance: f64, precision: Precision) -> f64 {
    let tanh = (x / cap).tanh();
    let before = square(1.0 - tanh * tanh) * (variance + square(cap) * stored(precision, x / cap));
    // A tanh that is made of exponentials has an absolute error.
    before + square(cap) * (stored(precision, tanh) + square(8.0 * E * tanh) + square(4.0 * E))
}

/// `inside` gives the variance that an input and its result bring, apart from storing the result.
fn unary(case: &Case, inside: impl Fn(f64, f64) -> f64) -> Expectation {
    let (value, precision) = (case.replay(), case.precision);
    let bias = constant_bias(case.op, precision);
    // A scale is √3 standard deviations, and the error of a constant is there in full every time.
    let mut variance = value.mapv(|y| stored(precision, y) + 3.0 * square(bias * y));
    if variance.dim() == case.inputs[0].dim() {
        Zip::from(&mut variance)
            .and(&case.inputs[0])
            .and(&value)
            .for_each(|sum, &x, &y| *sum += inside(x, y));
    }
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}

/// A fused kernel multiplies its operands before the rounding that the trace shows.
pub(super) fn expect_mul(case: &Case) -> Expectation {
    binary(case, |precision, gate, up| {
        stored(precision, gate) * up * up + stored(precision, up) * gate * gate
    })
}

/// A fused kernel adds its operands before the rounding that the trace shows.
pub(super) fn expect_add(case: &Case) -> Expectation {
    binary(case, |precision, residual, branch| stored(precision, residual) + stored(precision, branch))
}

fn binary(case: &Case, from_inputs: impl Fn(Precision, f64, f64) -> f64) -> Expectation {
    let (value, precision) = (case.replay(), case.precision);
    let elements = Zip::from(&value).and(&case.inputs[0]).and(&case.inputs[1]);
    let variance = elements.map_collect(|&y, &a, &b| stored(precision, y) + from_inputs(precision, a, b));
    Expectation::unbiased(value, variance, precision)
}
