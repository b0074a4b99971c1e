//! What each op should give, and how far a healthy kernel's rounding can move it. docs/method.md has the
//! formulas in one table.
//!
//! Throughout, `u` is the unit roundoff of the engine's type, `E` that of f32, in which healthy kernels
//! accumulate, and `h(v)` half an ulp of `v` in the engine's type.

mod attention;
mod elementwise;
mod embed;
mod experts;
mod matmul;
mod norm;
mod parameters;
mod recurrent;
mod rope;
mod screen;

use std::ops::Range;

use layerdiff_core::{Op, Precision, Rounding};
pub(crate) use matmul::Projection;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, s};

use crate::case::Case;

pub(crate) const E: f64 = 1.0 / 16_777_216.0;

/// A replayed result and its error scale.
pub(crate) struct Expectation {
    pub value: Array2<f64>,
    /// The square of each element's scale.
    pub variance: Array2<f64>,
    /// The relative bias that a healthy kernel may have over all elements.
    pub bias: f64,
    /// The relative error that the elements of one row may share.
    pub shared: f64,
}

/// Which arithmetic replays an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effort {
    /// As `Fast`, but without the dearest terms of an op's scale, so it can only pass an op.
    Screen,
    /// The tuned kernels, which are enough to pass an op.
    Fast,
    /// As `Fast`, with every term that can matter, for an op that was not recorded and so gets no second look.
    Bridge,
    /// The plain f64 reference, which confirms a fault.
    Plain,
}

pub(crate) fn expect(case: &Case, effort: Effort) -> Expectation {
    let replay = || if effort == Effort::Plain { case.replay() } else { case.replay_fast() };
    match case.op {
        Op::Input { .. } => elementwise::expect_copy(case),
        Op::Embed(table) => embed::expect(table, case),
        Op::Matmul(op) => matmul::expect(op, case, effort),
        Op::RmsNorm(op) => norm::expect(op, case, replay()),
        Op::Rope(op) => rope::expect(op, case, replay()),
        Op::Attention(op) => match effort {
            Effort::Screen if case.is_consecutive() => screen::expect(op, case),
            Effort::Plain => Expectation { value: case.replay(), ..attention::expect(op, case) },
            _ => attention::expect(op, case),
        },
        Op::Activation(kind) => elementwise::expect_activation(*kind, case, replay()),
        Op::Mul => elementwise::expect_mul(case, replay()),
        Op::Add => elementwise::expect_add(case, replay()),
        Op::Scale(_) => elementwise::expect_scale(case, replay()),
        Op::Rescale(op) => elementwise::expect_rescale(op, case, replay()),
        Op::SoftCap(cap) => elementwise::expect_soft_cap(*cap, case, replay()),
        // A choice of experts is judged in `choice`, as it depends on what the engine chose.
        Op::Select(_) | Op::TopK(_) => elementwise::expect_copy(case),
        Op::Softmax => experts::expect_softmax(case),
        Op::RouterWeights { renormalise } => experts::expect_weights(*renormalise, case),
        Op::ExpertMatmul(weights) => experts::expect_matmul(weights, case, effort),
        Op::WeightedSum => experts::expect_sum(case),
        Op::Conv(op) => recurrent::expect_conv(op, case),
        Op::GatedDelta(op) => match effort {
            Effort::Plain => {
                Expectation { value: case.replay(), ..recurrent::expect_delta(op, case, effort) }
            }
            _ => recurrent::expect_delta(op, case, effort),
        },
    }
}

/// The result from the tuned kernels, with the matrices rounded if `case` says so.
pub(crate) fn replay_fast(case: &Case) -> Array2<f64> {
    let is_rounded = case.weights.is_some_and(|rounded| rounded.is_replayed);
    if is_rounded { expect(case, Effort::Fast).value } else { case.replay_fast() }
}

/// The relative error of every result of an engine that holds the op's constants in its own type.
pub(crate) fn constant_bias(op: &Op, precision: Precision) -> f64 {
    let error = |constant: f64| {
        if constant == 0.0 {
            0.0
        } else {
            (f64::from(precision.round(constant as f32)) / constant - 1.0).abs()
        }
    };
    match op {
        Op::Scale(constant) | Op::SoftCap(constant) => error(*constant),
        Op::RmsNorm(op) => norm::loading_bias(op, precision),
        // MLX makes unit vectors from an RMSNorm, times 1/key_dim for queries and its root for keys.
        Op::GatedDelta(op) => error(1.0 / op.key_dim as f64) + error(1.0 / (op.key_dim as f64).sqrt()),
        _ => 0.0,
    }
}

impl Expectation {
    /// For an op with no bias, whose rows may share one rounded factor.
    fn unbiased(value: Array2<f64>, variance: Array2<f64>, precision: Precision) -> Self {
        Self { value, variance, bias: 0.0, shared: precision.unit_roundoff() / 2.0 }
    }
}

#[inline(always)]
fn square(x: f64) -> f64 {
    x * x
}

/// `h(y)²`, and all of `y²` if a kernel may flush it to zero.
#[inline(always)]
fn stored(precision: Precision, y: f64) -> f64 {
    square(precision.half_ulp(y)) + flushed(precision, y)
}

/// `x²` if it is subnormal.
#[inline(always)]
fn flushed(precision: Precision, x: f64) -> f64 {
    if x.abs() < precision.tiny() { x * x } else { 0.0 }
}

/// `a · b`, and for each element the sum of the squares of its running sums, which `terms` gives the range of for each row.
///
/// A running sum is rounded in proportion to its size. If the terms keep one sign for long and then cancel, that is
/// far above both the terms and the result.
fn with_running_sums(
    a: ArrayView2<f64>,
    b: ArrayView2<f64>,
    terms: impl Fn(usize) -> Range<usize>,
) -> [Array2<f64>; 2] {
    const SAMPLES: usize = 16;
    let [mut sums, mut squares] = [(); 2].map(|()| Array2::zeros((a.nrows(), b.ncols())));
    let length = a.ncols().div_ceil(SAMPLES);
    for first in (0..a.ncols()).step_by(length) {
        let end = a.ncols().min(first + length);
        general_mat_mul(1.0, &a.slice(s![.., first..end]), &b.slice(s![first..end, ..]), 1.0, &mut sums);
        for (row, (mut squares, sums)) in squares.outer_iter_mut().zip(sums.outer_iter()).enumerate() {
            let count = (terms(row).start.max(first)..terms(row).end.min(end)).len() as f64;
            squares.zip_mut_with(&sums, |squares, sum| *squares += count * sum * sum);
        }
    }
    [sums, squares]
}

/// The unit roundoff of the engine's running sums.
fn accumulator(case: &Case) -> f64 {
    if case.allow.has(Rounding::Bf16Accumulation) {
        Precision::Bf16.unit_roundoff()
    } else if case.allow.has(Rounding::F16Accumulation) {
        Precision::F16.unit_roundoff()
    } else {
        E
    }
}

/// The type that the engine may round intermediate values to.
fn intermediate(case: &Case) -> Precision {
    let narrowed = case.allow.has(Rounding::F16Activations)
        || case.allow.has(Rounding::Tf32)
        || case.allow.has(Rounding::F16Attention) && Rounding::F16Attention.affects(case.op);
    if narrowed { case.precision.max(Precision::F16) } else { case.precision }
}
