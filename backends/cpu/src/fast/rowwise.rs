//! The tuned form of the simple ops that take each row on its own. They compute in f64, as the reference does.

use std::f64::consts::FRAC_2_PI;

use layerdiff_core::{Activation, Op, RmsNorm, Rope};

use crate::reference;
use crate::simd::{add_scaled, cos_sin, exp, fill, reduce, tanh, vectorised};

/// An op that is ready for one row after another.
pub struct Rowwise<'a> {
    op: &'a Op,
    /// Of each pair of a RoPE.
    frequencies: Vec<f64>,
}

impl<'a> Rowwise<'a> {
    /// `None` if `op` has no such form.
    pub fn of(op: &'a Op) -> Option<Self> {
        let frequencies = match op {
            Op::Rope(rope) => rope.frequencies(),
            Op::RmsNorm(_)
            | Op::Activation(_)
            | Op::Mul
            | Op::Add
            | Op::Scale(_)
            | Op::SoftCap(_)
            | Op::WeightedSum => Vec::new(),
            _ => return None,
        };
        Some(Self { op, frequencies })
    }

    /// Fills `y` from one row of each input. An op with one input ignores `b`. `store` makes a result a value.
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
        match *self.op {
            Op::RmsNorm(ref op) => rms_norm(op, a, y, store),
            Op::Rope(ref op) => rope(op, &rope_waves(op, &self.frequencies, position), a, y, store),
            Op::Activation(Activation::Silu) => each!(|x| x / (1.0 + exp(-x)), a),
            Op::Activation(Activation::Sigmoid) => each!(|x| 1.0 / (1.0 + exp(-x)), a),
            // (1 + tanh t) / 2 is σ(2t).
            Op::Activation(Activation::GeluTanh) => {
                each!(|x| x / (1.0 + exp(-2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x))), a);
            }
            Op::Activation(kind) => each!(|x| reference::activation(kind, x), a),
            Op::Scale(factor) => each!(|x| x * factor, a),
            Op::SoftCap(cap) => each!(|x| cap * tanh(x / cap), a),
            Op::WeightedSum => {
                let mut sum = vec![0.0; y.len()];
                for (x, &weight) in a.chunks(y.len()).zip(b) {
                    add_scaled(&mut sum, weight.into(), [x], |[x]| x.into());
                }
                fill(y, [&sum], move |[sum]| store(sum));
            }
            Op::Mul => each!(|x, z| x * z, a, b),
            _ => each!(|x, z| x + z, a, b),
        }
    }
}

/// The cosine and the sine of each pair, times the amplitude. `frequencies` are those of `rope`.
pub fn rope_waves(rope: &Rope, frequencies: &[f64], position: usize) -> [Vec<f64>; 2] {
    let (amplitude, mut waves) = (rope.amplitude(), [(); 2].map(|()| vec![0.0; frequencies.len()]));
    let [cos, sin] = &mut waves;
    vectorised(
        #[inline(always)]
        move || {
            for ((cos, sin), frequency) in cos.iter_mut().zip(sin).zip(frequencies) {
                let unit = cos_sin(position as f64 * frequency);
                (*cos, *sin) = (amplitude * unit[0], amplitude * unit[1]);
            }
        },
    );
    waves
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
    op: &Rope,
    [cos, sin]: &[Vec<f64>; 2],
    x: &[T],
    y: &mut [T],
    store: impl Fn(f64) -> T + Copy,
) {
    let half = cos.len();
    vectorised(
        #[inline(always)]
        move || {
            for (x, y) in x.chunks(op.head_dim).zip(y.chunks_mut(op.head_dim)) {
                let (a, b, sin) = (&x[..half], &x[half..2 * half], &sin[..half]);
                for (i, y) in y[..half].iter_mut().enumerate() {
                    *y = store(a[i].into() * cos[i] - b[i].into() * sin[i]);
                }
                for (i, y) in y[half..2 * half].iter_mut().enumerate() {
                    *y = store(b[i].into() * cos[i] + a[i].into() * sin[i]);
                }
                for (y, &x) in y.iter_mut().zip(x).skip(2 * half) {
                    *y = store(x.into());
                }
            }
        },
    );
}
