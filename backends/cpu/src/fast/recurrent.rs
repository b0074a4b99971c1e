//! The tuned recurrent ops. They take one step at a time, and compute in f64 whatever type holds the state.

use layerdiff_core::{Conv, DeltaRule, GatedDelta, SelectiveScan};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, ArrayViewMut1, ArrayViewMut2, Axis, concatenate, s};

use crate::parallel;
use crate::reference::DeltaHead;
use crate::simd::{add_scaled, dot_wide, exp, fill, vectorised};

/// The convolution of consecutive tokens. `state` holds the rows before them.
pub(crate) fn conv(op: &Conv, x: ArrayView2<f32>, mut state: ArrayViewMut2<f32>) -> Array2<f32> {
    let joined = concatenate![Axis(0), state, x];
    state.assign(&joined.slice(s![x.nrows().., ..]));
    let (mut y, mut sum) = (Array2::zeros(x.dim()), vec![0.0; x.ncols()]);
    for (token, y) in y.outer_iter_mut().enumerate() {
        sum.fill(0.0);
        for (tap, weights) in op.weight.chunks(x.ncols()).enumerate().rev() {
            let x = joined.row(token + tap).to_slice().expect("contiguous");
            add_scaled(&mut sum, 1.0, [x, weights], |[x, weight]| f64::from(x) * f64::from(weight));
        }
        fill(y.into_slice().expect("contiguous"), [&sum], |[sum]| sum as f32);
    }
    y
}

/// An op whose state is a matrix for each head.
#[derive(Clone, Copy)]
pub(super) enum Recurrence<'a> {
    GatedDelta(&'a GatedDelta),
    DeltaRule(&'a DeltaRule),
    Scan(&'a SelectiveScan),
}

impl Recurrence<'_> {
    /// Its results for consecutive tokens. `store` rounds a result to the type that holds it.
    ///
    /// The state is stored after every token, and not every step, so a token has the same bits at any width.
    pub fn run<T: Copy + Default + Into<f64> + Send + Sync>(
        self,
        inputs: &[ArrayView2<T>],
        state: &mut [T],
        store: impl Fn(f64) -> T + Copy + Sync,
    ) -> Array2<T> {
        let (heads, rows, columns) = match self {
            Self::GatedDelta(op) => (op.heads(), op.value_dim, op.key_dim),
            Self::DeltaRule(op) => (op.heads, op.value_dim, op.key_dim),
            Self::Scan(op) => (op.heads, op.head_dim, op.state),
        };
        let inputs = Vec::from_iter(inputs.iter().map(|x| x.as_standard_layout().mapv(Into::into)));
        let tokens = (0..inputs[0].nrows()).map(|token| Vec::from_iter(inputs.iter().map(|x| x.row(token))));
        let (tokens, mut y) = (Vec::from_iter(tokens), Array2::default((inputs[0].nrows(), heads * rows)));
        let heads = y.axis_chunks_iter_mut(Axis(1), rows).zip(state.chunks_mut(rows * columns));
        parallel::for_each(heads.enumerate(), |(head, (mut y, state))| {
            let mut decays = vec![0.0; columns];
            for (token, mut y) in tokens.iter().zip(y.outer_iter_mut()) {
                let [_, result] = match self {
                    Self::GatedDelta(op) => {
                        step(&DeltaHead::new(op, head, [token[0], token[1], token[2]]), state, store)
                    }
                    Self::DeltaRule(op) => {
                        let (token, log_decays) = DeltaHead::of_rule(op, head, token);
                        decay_columns(state, &log_decays.exp(), store);
                        step(&token, state, store)
                    }
                    Self::Scan(op) => {
                        scan_step(op, head, token, (state, &mut decays), y, store);
                        continue;
                    }
                };
                y.zip_mut_with(&result, |y, &result| *y = store(result));
            }
        });
        y
    }
}

/// One head of a scan at one token. `decays` is room for one row of the state.
fn scan_step<T: Copy + Into<f64>>(
    op: &SelectiveScan,
    head: usize,
    token: &[ArrayView1<f64>],
    (state, decays): (&mut [T], &mut [f64]),
    mut y: ArrayViewMut1<T>,
    store: impl Fn(f64) -> T + Copy,
) {
    let (step, skip) = (op.time_step(head, token[1][head]), f64::from(op.skip_of(head)));
    let [b, c] = [2, 3].map(|input| &token[input].as_slice().expect("contiguous")[op.group_columns(head)]);
    match op.rates(head) {
        &[rate] => decays.fill(exp(-f64::from(rate) * step)),
        rates => fill(decays, [rates], move |[rate]| exp(-f64::from(rate) * step)),
    }
    vectorised(
        #[inline(always)]
        || {
            for (index, row) in state.chunks_exact_mut(b.len()).enumerate() {
                let x = token[0][head * op.head_dim + index];
                for ((kept, decay), b) in row.iter_mut().zip(&*decays).zip(b) {
                    *kept = store((*kept).into() * decay + step * x * b);
                }
                y[index] = store(dot_wide(row, c) + skip * x);
            }
        },
    );
}

fn decay_columns<T: Copy + Into<f64>>(
    state: &mut [T],
    decays: &Array1<f64>,
    store: impl Fn(f64) -> T + Copy,
) {
    let decays = decays.as_slice().expect("contiguous");
    vectorised(
        #[inline(always)]
        || {
            for row in state.chunks_exact_mut(decays.len()) {
                row.iter_mut().zip(decays).for_each(|(kept, decay)| *kept = store((*kept).into() * decay));
            }
        },
    );
}

/// As [`delta_step`], after each column of the state has been multiplied by its own of `decays`.
pub fn delta_rule_step(token: &DeltaHead, decays: &Array1<f64>, state: &mut [f64]) -> [Array1<f64>; 2] {
    decay_columns(state, decays, |x| x);
    delta_step(token, state)
}

/// As [`DeltaHead::write`] on one head's state. Gives the correction, and the result `S q`.
pub fn delta_step(token: &DeltaHead, state: &mut [f64]) -> [Array1<f64>; 2] {
    step(token, state, |x| x)
}

fn step<T: Copy + Into<f64>>(
    token: &DeltaHead,
    state: &mut [T],
    store: impl Fn(f64) -> T + Copy,
) -> [Array1<f64>; 2] {
    let [q, k] = [&token.q, &token.k].map(|x| x.as_slice().expect("contiguous"));
    let (decay, [mut corrections, mut y]) =
        (token.log_decay.exp(), [(); 2].map(|()| Array1::zeros(token.v.len())));
    vectorised(
        #[inline(always)]
        || {
            let overlap = dot_wide(q, k);
            for (index, row) in state.chunks_exact_mut(k.len()).enumerate() {
                let correction = token.beta * (token.v[index] - decay * dot_wide(row, k));
                (corrections[index], y[index]) =
                    (correction, decay * dot_wide(row, q) + correction * overlap);
                for (kept, k) in row.iter_mut().zip(k) {
                    *kept = store((*kept).into() * decay + correction * k);
                }
            }
        },
    );
    [corrections, y]
}
