//! The recurrent ops one step at a time, with their state kept in f32 between tokens.

use layerdiff_core::{Conv, GatedDelta};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, concatenate, s};

use crate::reference;

pub(crate) fn conv(op: &Conv, x: ArrayView2<f32>, mut state: ArrayViewMut2<f32>) -> Array2<f32> {
    let joined = concatenate![Axis(0), state, x];
    state.assign(&joined.slice(s![x.nrows().., ..]));
    let rows = Vec::from_iter(op.taps - 1..joined.nrows());
    reference::conv(op, joined.mapv(f64::from).view(), &rows).mapv(|y| y as f32)
}

pub(crate) fn gated_delta(
    op: &GatedDelta,
    inputs: &[ArrayView2<f32>],
    mut state: ArrayViewMut2<f32>,
) -> Array2<f32> {
    let inputs = [0, 1, 2].map(|input| inputs[input].mapv(f64::from));
    let mut y = Array2::zeros((inputs[0].nrows(), op.value_width()));
    for (token, mut y) in y.outer_iter_mut().enumerate() {
        // Narrowing after every token, and not every step, gives a token the same bits at any width.
        let mut wide = state.mapv(f64::from);
        let result = reference::gated_delta_step(op, &mut wide, inputs.each_ref().map(|x| x.row(token)));
        y.zip_mut_with(&result, |y, &result| *y = result as f32);
        state.zip_mut_with(&wide, |state, &wide| *state = wide as f32);
    }
    y
}
