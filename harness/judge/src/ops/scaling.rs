//! The ops that apply a model's constants: one factor, factors that vary, and a soft cap.

use layerdiff_core::{Factors, Op, Precision};
use layerdiff_cpu::reference;
use layerdiff_cpu::simd::map;
use ndarray::{Array2, Zip};

use crate::ops::shared::{
    E, Effort, Mistake, OpRules, OutputKind, Piece, UNBIASED, WEIGHT_CASTS, constant_error, held_in, square,
    stored,
};
use crate::stats::Expectation;

pub(super) fn scale_rules(factor: f64) -> OpRules<'static> {
    let bias = move |precision| constant_error(factor, precision);
    OpRules::new(OutputKind::Scaled, WEIGHT_CASTS, bias, move |piece, effort| {
        let precision = piece.precision;
        // A fused kernel scales its input before the rounding that the trace shows.
        let from_input = move |x, y| if x == 0.0 { 0.0 } else { stored(precision, x) * square(y / x) };
        with_constant(factor, piece, effort.replay(piece), from_input)
    })
}

pub(super) fn rescale_rules(op: &Factors) -> OpRules<'_> {
    // Within the first period, every factor is 1.
    let copies_until = if let Factors::Positions { period, .. } = op { Some(*period) } else { None };
    let expect = |piece: &Piece, effort: Effort| expect_rescale(op, piece, effort.replay(piece));
    OpRules { copies_until, ..OpRules::new(OutputKind::Elementwise, &[], UNBIASED, expect) }
}

pub(super) fn soft_cap_rules(cap: f64) -> OpRules<'static> {
    let expect = move |piece: &Piece, effort: Effort| expect_soft_cap(cap, piece, effort.replay(piece));
    OpRules::new(OutputKind::Elementwise, &[], move |precision| constant_error(cap, precision), expect)
}

/// As for one factor, but the engine may compute each factor in f32, and round it to its own type.
fn expect_rescale(op: &Factors, piece: &Piece, value: Array2<f64>) -> Expectation {
    let (precision, inputs) = (piece.precision, Vec::from_iter(piece.inputs.iter().map(|x| x.view())));
    let factors = reference::factors(op, &inputs, &piece.positions());
    // A factor of 0 gives NaN, which `max` drops.
    let errors =
        factors.mapv(|exact| (f64::from(precision.round(exact as f32)) / exact - 1.0).abs().max(0.0) + E);
    let variance = Zip::from(&value).and(&piece.inputs[0]).and(&factors).and(&errors).map_collect(
        |&y, &x, factor, error| {
            stored(precision, y) + stored(precision, x) * factor * factor + 3.0 * square(error * y)
        },
    );
    let bias = errors.fold(0.0, |largest, error| error.max(largest));
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}

fn expect_soft_cap(cap: f64, piece: &Piece, value: Array2<f64>) -> Expectation {
    let precision = piece.precision;
    let mut expectation = with_constant(
        cap,
        piece,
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
pub(crate) fn soft_cap_variance(cap: f64, [x, y]: [f64; 2], variance: f64, precision: Precision) -> f64 {
    let tanh = y / cap;
    let before = square(1.0 - tanh * tanh) * (variance + square(cap) * stored(precision, x / cap));
    // A tanh that is made of exponentials has an absolute error.
    before + square(cap) * (stored(precision, tanh) + square(8.0 * E * tanh) + square(4.0 * E))
}

/// `inside` gives the variance that an input and its result bring, apart from storing the result.
fn with_constant(
    constant: f64,
    piece: &Piece,
    value: Array2<f64>,
    inside: impl Fn(f64, f64) -> f64,
) -> Expectation {
    let (precision, bias) = (piece.precision, constant_error(constant, held_in(piece)));
    // A scale is √3 standard deviations, and the error of a constant is there in full every time.
    let variance = map(
        [&piece.inputs[0], &value],
        #[inline(always)]
        move |[x, y]| stored(precision, y) + 3.0 * square(bias * y) + inside(x, y),
    );
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("scale-skipped", "the model's constant factor is not applied")
        .gives(|site, _| matches!(site.piece.op, Op::Scale(_) | Op::Rescale(_)).then(|| site.x().clone())),
    Mistake::new("scale-bf16", "the constant factor is rounded to bf16, and the activations are finer")
        .gives(|site, _| {
            let Op::Scale(factor) = site.piece.op else { return None };
            let rounded = f64::from(Precision::Bf16.round(*factor as f32));
            (site.piece.precision != Precision::Bf16).then(|| site.x() * rounded)
        }),
    Mistake::new("soft-cap-skipped", "the model's soft cap is not applied")
        .gives(|site, _| matches!(site.piece.op, Op::SoftCap(_)).then(|| site.x().clone())),
];
