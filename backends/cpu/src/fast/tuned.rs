//! Which tuned code runs each op, and that code for the simple ops.

use std::f64::consts::FRAC_2_PI;

use layerdiff_core::{
    Activation, ChooseKeys, Conv, Frequencies, GeneralAttention, GeneralRope, Matmul, Op, RmsNorm, Weight,
};
use layerdiff_core::{Binary, Unary};

use super::recurrent::Recurrence;
use crate::reference;
use crate::simd::{add_scaled, exp, fill, reduce, tanh, vectorised, waves};

/// The code that runs an op.
pub(super) enum Tuned<'a> {
    Rowwise(Rowwise<'a>),
    Embed(&'a Weight),
    Matmul(&'a Matmul),
    ExpertMatmul(&'a [Weight]),
    Select(&'a [usize]),
    Attention(GeneralAttention),
    ChooseKeys(&'a ChooseKeys),
    Conv(&'a Conv),
    Recurrence(Recurrence<'a>),
    /// The reference is fast enough. This suits any op that has no state.
    Reference,
}

impl<'a> Tuned<'a> {
    /// For a step that ends before the position `step_end`.
    pub fn of(op: &'a Op, step_end: usize) -> Self {
        let rope = |op: GeneralRope| {
            Self::Rowwise(Rowwise::Rope { frequencies: op.frequencies(), op: op.into(), step_end })
        };
        match op {
            Op::RmsNorm(op) => Self::Rowwise(Rowwise::RmsNorm(op)),
            Op::Rope(op) => rope(op.into()),
            Op::GeneralRope(op) => rope(op.clone()),
            Op::Activation(kind) => Self::Rowwise(Rowwise::Activation(*kind)),
            Op::Mul => Self::Rowwise(Rowwise::Mul),
            Op::Add => Self::Rowwise(Rowwise::Add),
            Op::Scale(factor) => Self::Rowwise(Rowwise::Scale(*factor)),
            Op::SoftCap(cap) => Self::Rowwise(Rowwise::SoftCap(*cap)),
            Op::WeightedSum => Self::Rowwise(Rowwise::WeightedSum),
            Op::Unary(function) => Self::Rowwise(Rowwise::Unary(*function)),
            Op::Binary(function) => Self::Rowwise(Rowwise::Binary(*function)),
            Op::Constant(_)
            | Op::ExpertIds(_)
            | Op::Position(_)
            | Op::PositionEmbed { .. }
            | Op::Lookup(_)
            | Op::Concat
            | Op::Where
            | Op::Reduce { .. }
            | Op::Gather
            | Op::Scatter => Self::Reference,
            Op::Embed(table) => Self::Embed(table),
            Op::Matmul(op) => Self::Matmul(op),
            Op::ExpertMatmul(experts) => Self::ExpertMatmul(experts),
            Op::Select(columns) => Self::Select(columns),
            Op::Attention(op) => Self::Attention(op.into()),
            Op::GeneralAttention(op) => Self::Attention(op.clone()),
            Op::ChooseKeys(op) => Self::ChooseKeys(op),
            Op::Conv(op) => Self::Conv(op),
            Op::GatedDelta(op) => Self::Recurrence(Recurrence::GatedDelta(op)),
            Op::DeltaRule(op) => Self::Recurrence(Recurrence::DeltaRule(op)),
            Op::SelectiveScan(op) => Self::Recurrence(Recurrence::Scan(op)),
            Op::ChooseExperts(_) | Op::ExpertWeights(_) => Self::Reference,
            Op::Input { .. }
            | Op::LayerNorm(_)
            | Op::Rescale(_)
            | Op::TopK(_)
            | Op::Softmax
            | Op::RouterWeights { .. } => Self::Reference,
        }
    }
}

/// A simple op, which takes each row on its own. It computes in f64, as the reference does.
pub(super) enum Rowwise<'a> {
    RmsNorm(&'a RmsNorm),
    Rope { op: Box<GeneralRope>, frequencies: Frequencies, step_end: usize },
    Activation(Activation),
    Mul,
    Add,
    Scale(f64),
    SoftCap(f64),
    WeightedSum,
    Unary(Unary),
    Binary(Binary),
}

impl Rowwise<'_> {
    /// Fills `y` from one row of each input. An op with one input ignores `b`. `store` rounds a result to `T`.
    #[inline(always)]
    pub fn row<T: Copy + Into<f64>>(
        &self,
        position: usize,
        [a, b]: [&[T]; 2],
        y: &mut [T],
        store: impl Fn(f64) -> T + Copy,
    ) {
        macro_rules! each {
            (|$($x:ident),*| $value:expr, $($input:ident),*) => {
                fill(y, [$($input),*], #[inline(always)] move |[$($x),*]: [T; _]| {
                    $(let $x: f64 = $x.into();)*
                    store($value)
                })
            };
        }
        match *self {
            Self::RmsNorm(op) => rms_norm(op, a, y, store),
            Self::Rope { ref op, ref frequencies, step_end } => {
                let frequencies = frequencies.at(position, step_end);
                rope(op, &waves(op.amplitude, frequencies, position as f64 + op.offset), a, y, store)
            }
            Self::Activation(Activation::Silu) => each!(|x| x / (1.0 + exp(-x)), a),
            Self::Activation(Activation::Sigmoid) => each!(|x| 1.0 / (1.0 + exp(-x)), a),
            // (1 + tanh t) / 2 is σ(2t).
            Self::Activation(Activation::GeluTanh) => {
                each!(|x| x / (1.0 + exp(-2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x))), a);
            }
            Self::Activation(Activation::Gelu) => each!(|x| reference::activation(Activation::Gelu, x), a),
            Self::Scale(factor) => each!(|x| x * factor, a),
            Self::SoftCap(cap) => each!(|x| cap * tanh(x / cap), a),
            Self::WeightedSum => {
                let mut sum = vec![0.0; y.len()];
                for (x, &weight) in a.chunks(y.len()).zip(b) {
                    add_scaled(&mut sum, weight.into(), [x], |[x]| x.into());
                }
                fill(y, [&sum], move |[sum]| store(sum));
            }
            Self::Unary(function) => each!(|x| function.apply(x), a),
            Self::Binary(function) => each!(|x, z| function.apply(x, z), a, b),
            Self::Mul => each!(|x, z| x * z, a, b),
            Self::Add => each!(|x, z| x + z, a, b),
        }
    }
}

#[inline(always)]
fn rms_norm<T: Copy + Into<f64>>(op: &RmsNorm, x: &[T], y: &mut [T], store: impl Fn(f64) -> T + Copy) {
    for (x, y) in x.chunks(op.weight.len()).zip(y.chunks_mut(op.weight.len())) {
        let squares = reduce(x, 0.0, |x| x.into() * x.into(), |sum, square| sum + square);
        let factor = (squares / x.len() as f64 + op.eps).sqrt().recip();
        vectorised(
            #[inline(always)]
            move || {
                for ((y, &x), &weight) in y.iter_mut().zip(x).zip(&*op.weight) {
                    *y = store(x.into() * factor * f64::from(weight));
                }
            },
        );
    }
}

#[inline(always)]
fn rope<T: Copy + Into<f64>>(
    op: &GeneralRope,
    [cos, sin]: &[Vec<f64>; 2],
    x: &[T],
    y: &mut [T],
    store: impl Fn(f64) -> T + Copy,
) {
    let half = cos.len();
    vectorised(
        #[inline(always)]
        move || {
            for (x, y) in x.chunks(op.rope.head_dim).zip(y.chunks_mut(op.rope.head_dim)) {
                for kept in [0..op.first, op.first + 2 * half..x.len()] {
                    for (y, &x) in y[kept.clone()].iter_mut().zip(&x[kept]) {
                        *y = store(x.into());
                    }
                }
                let (x, y, sin) = (&x[op.first..][..2 * half], &mut y[op.first..][..2 * half], &sin[..half]);
                if op.adjacent {
                    for (i, (y, &[a, b])) in y.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).enumerate() {
                        let (a, b): (f64, f64) = (a.into(), b.into());
                        *y = [store(a * cos[i] - b * sin[i]), store(b * cos[i] + a * sin[i])];
                    }
                    continue;
                }
                let (a, b) = (&x[..half], &x[half..2 * half]);
                for (i, y) in y[..half].iter_mut().enumerate() {
                    *y = store(a[i].into() * cos[i] - b[i].into() * sin[i]);
                }
                for (i, y) in y[half..2 * half].iter_mut().enumerate() {
                    *y = store(b[i].into() * cos[i] + a[i].into() * sin[i]);
                }
            }
        },
    );
}
