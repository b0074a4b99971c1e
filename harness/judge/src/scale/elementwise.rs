//! The scales of the ops that work element by element.

use layerdiff_core::{Activation, Precision};
use layerdiff_cpu::reference;
use ndarray::Zip;

use super::{E, Expectation, flushed, intermediate, square, stored};
use crate::case::Case;

pub(super) fn expect_activation(kind: Activation, case: &Case) -> Expectation {
    let (value, precision) = (case.replay(), intermediate(case));
    let u = precision.unit_roundoff();
    let mut variance = Zip::from(&value).and(&case.inputs[0]).map_collect(|&y, &x| {
        let common = stored(precision, y) + square(u * y) + square(x * precision.tiny() / 4.0);
        match kind {
            Activation::Silu => {
                // σ(−x), which is how far an error in exp reaches the result.
                let reach = if x == 0.0 { 0.5 } else { 1.0 - y / x };
                common + square(E * y) * (4.0 + x * x + square(8.0 + (6.0 + 4.0 * x.abs()) * reach))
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

/// A fused kernel multiplies by the gate before the rounding that the trace shows.
pub(super) fn expect_mul(case: &Case) -> Expectation {
    binary(case, |precision, gate, up| {
        stored(precision, gate) * up * up + flushed(precision, up) * gate * gate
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
