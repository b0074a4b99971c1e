//! The scales of the ops that work element by element.

use layerdiff_core::{Activation, Factors, Precision};
use layerdiff_cpu::reference;
use layerdiff_cpu::simd::map;
use ndarray::{Array2, Zip};

use super::parameters::held_in;
use super::{E, Expectation, constant_bias, intermediate, square, stored};
use crate::case::Case;

pub(super) fn expect_activation(kind: Activation, case: &Case, value: Array2<f64>) -> Expectation {
    let precision = intermediate(case);
    let (u, tiny, elements) = (precision.unit_roundoff(), precision.tiny(), [&*value, &*case.inputs[0]]);
    // A kernel fused with the matmul sees x before it is rounded. Far left, y falls so fast that this shows.
    let common = move |y: f64, x: f64, steepness: f64| {
        stored(precision, y) + square(u * y * (1.0 + steepness)) + square(x * tiny / 4.0)
    };
    // `reach` is σ(−x), which is how far an error in exp reaches the result.
    let from_exp = |x: f64, reach: f64| 4.0 + square(8.0 + (6.0 + 4.0 * x.abs()) * reach);
    // A sigmoid may be (1 + tanh(x / 2)) / 2, which cancels as GELU does.
    let mut variance = match kind {
        Activation::Silu => map(
            elements,
            #[inline(always)]
            move |[y, x]| {
                let reach = if x == 0.0 { 0.5 } else { 1.0 - y / x };
                common(y, x, -x.min(0.0)) + square(E * y) * (x * x + from_exp(x, reach)) + square(2.0 * E * x)
            },
        ),
        // The exponential and the sum may each be rounded.
        Activation::Sigmoid => map(
            elements,
            #[inline(always)]
            move |[y, x]| {
                stored(precision, y)
                    + 2.0 * square(u * y)
                    + square(tiny / 4.0)
                    + square(E * y) * from_exp(x, 1.0 - y)
                    + square(2.0 * E)
            },
        ),
        // For negative x, 1 + erf and 1 + tanh cancel, and leave an error in proportion to x.
        Activation::Gelu | Activation::GeluTanh => map(
            elements,
            #[inline(always)]
            move |[y, x]| {
                let cancelled = square(4.0 * E * x) + square(u * x / 2.0);
                common(y, x, square(x.min(0.0))) + square(E * y) * (68.0 + x * x) + cancelled
            },
        ),
    };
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
    let (value, precision) = (case.replay(), case.precision);
    let variance = map([&value], move |[y]| stored(precision, y));
    Expectation::unbiased(value, variance, precision)
}

/// A fused kernel scales its input before the rounding that the trace shows.
pub(super) fn expect_scale(case: &Case, value: Array2<f64>) -> Expectation {
    let precision = case.precision;
    with_constant(case, value, move |x, y| if x == 0.0 { 0.0 } else { stored(precision, x) * square(y / x) })
}

/// As a scale. The engine may compute each factor in f32, and round it to its own type.
pub(super) fn expect_rescale(op: &Factors, case: &Case, value: Array2<f64>) -> Expectation {
    let (precision, inputs) = (case.precision, Vec::from_iter(case.inputs.iter().map(|x| x.view())));
    let factors = reference::factors(op, &inputs, &case.positions());
    // A factor of 0 gives NaN, which `max` drops.
    let errors =
        factors.mapv(|exact| (f64::from(precision.round(exact as f32)) / exact - 1.0).abs().max(0.0) + E);
    let variance = Zip::from(&value).and(&case.inputs[0]).and(&factors).and(&errors).map_collect(
        |&y, &x, factor, error| {
            stored(precision, y) + stored(precision, x) * factor * factor + 3.0 * square(error * y)
        },
    );
    let bias = errors.fold(0.0, |largest, error| error.max(largest));
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}

pub(super) fn expect_soft_cap(cap: f64, case: &Case, value: Array2<f64>) -> Expectation {
    let precision = case.precision;
    let mut expectation = with_constant(
        case,
        value,
        #[inline(always)]
        move |x, y| soft_cap_variance(cap, [x, y], stored(precision, x), precision),
    );
    // The absolute error of a tanh may follow the sign of its argument, which near 0 looks like a slope.
    let sums = Zip::from(&expectation.value).and(&expectation.variance);
    let (sizes, squares) = sums.fold((0.0, 0.0), |(sizes, squares), y, variance| {
        (sizes + y.abs() / variance, squares + y * y / variance)
    });
    // All zeros give NaN, which `max` drops.
    expectation.bias += (E * cap * sizes / squares).max(0.0);
    expectation
}

/// What reaches `y = cap · tanh(x / cap)` from a `variance` of `x`, and from rounding the quotient and the tanh.
#[inline(always)]
pub(super) fn soft_cap_variance(cap: f64, [x, y]: [f64; 2], variance: f64, precision: Precision) -> f64 {
    let tanh = y / cap;
    let before = square(1.0 - tanh * tanh) * (variance + square(cap) * stored(precision, x / cap));
    // A tanh that is made of exponentials has an absolute error.
    before + square(cap) * (stored(precision, tanh) + square(8.0 * E * tanh) + square(4.0 * E))
}

/// `inside` gives the variance that an input and its result bring, apart from storing the result.
fn with_constant(case: &Case, value: Array2<f64>, inside: impl Fn(f64, f64) -> f64) -> Expectation {
    let (precision, bias) = (case.precision, constant_bias(case.op, held_in(case)));
    // A scale is √3 standard deviations, and the error of a constant is there in full every time.
    let variance = map(
        [&case.inputs[0], &value],
        #[inline(always)]
        move |[x, y]| stored(precision, y) + 3.0 * square(bias * y) + inside(x, y),
    );
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}

/// A fused kernel multiplies its operands before the rounding that the trace shows.
pub(super) fn expect_mul(case: &Case, value: Array2<f64>) -> Expectation {
    binary(case, value, |precision, gate, up| {
        stored(precision, gate) * up * up + stored(precision, up) * gate * gate
    })
}

/// A fused kernel adds its operands before the rounding that the trace shows.
pub(super) fn expect_add(case: &Case, value: Array2<f64>) -> Expectation {
    binary(case, value, |precision, residual, branch| stored(precision, residual) + stored(precision, branch))
}

fn binary(case: &Case, value: Array2<f64>, from_inputs: impl Fn(Precision, f64, f64) -> f64) -> Expectation {
    let precision = case.precision;
    let variance = map(
        [&value, &case.inputs[0], &case.inputs[1]],
        #[inline(always)]
        move |[y, a, b]| stored(precision, y) + from_inputs(precision, a, b),
    );
    Expectation::unbiased(value, variance, precision)
}
