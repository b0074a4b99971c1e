//! The tuned recurrent ops. They take one step at a time, and compute in f64 whatever type holds the state.

use layerdiff_core::{Conv, GatedDelta};
use ndarray::{Array1, Array2, ArrayView2, ArrayViewMut2, Axis, concatenate, s};

use crate::parallel;
use crate::reference::DeltaHead;
use crate::simd::{add_scaled, dot_wide, fill, vectorised};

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

/// The gated delta rule on consecutive tokens. `store` rounds a result to the type that holds it.
///
/// The state is stored after every token, and not every step, so a token has the same bits at any width.
pub(super) fn gated_delta<T: Copy + Default + Into<f64> + Send + Sync>(
    op: &GatedDelta,
    inputs: [ArrayView2<T>; 3],
    state: &mut [T],
    store: impl Fn(f64) -> T + Copy + Sync,
) -> Array2<T> {
    let inputs = inputs.map(|x| x.mapv(Into::into));
    let mut y = Array2::default((inputs[0].nrows(), op.value_width()));
    let heads =
        y.axis_chunks_iter_mut(Axis(1), op.value_dim).zip(state.chunks_mut(op.value_dim * op.key_dim));
    parallel::for_each(heads.enumerate(), |(head, (mut y, state))| {
        for (token, mut y) in y.outer_iter_mut().enumerate() {
            let token = DeltaHead::new(op, head, inputs.each_ref().map(|x| x.row(token)));
            let [_, result] = step(&token, state, store);
            y.zip_mut_with(&result, |y, &result| *y = store(result));
        }
    });
    y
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
