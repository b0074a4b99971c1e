//! Runs each op by its tuned code.

use layerdiff_core::{Call, Layout, Op};
use ndarray::parallel::prelude::*;
use ndarray::{ArrayView2, ArrayViewMut2, Axis, ShapeBuilder, aview1, s};

use super::matmul::{project_experts, project_into};
use super::{Rowwise, attend, recurrent};
use crate::reference;

/// The most values of a long step that are widened to f64 at once.
const WIDE_VALUES: usize = 1 << 22;
/// The fewest values that are worth handing to another thread.
const TASK_VALUES: usize = 1 << 15;

pub(crate) fn compute(op: &Op, call: &mut Call<'_, Vec<f32>>) {
    let inputs: Vec<_> = call.inputs.iter().map(|input| view(input.buffer, input.layout)).collect();
    let mut output = view_mut(call.output.buffer, call.output.layout);
    let positions = call.start..call.start + call.tokens.len();
    if op.is_recurrent() && call.start == 0 {
        call.state[0][..op.state_lengths(0)[0]].fill(0.0);
    }
    let y = match op {
        Op::Conv(op) => {
            let state = view_mut(call.state[0], Layout::of_rows(0..op.taps - 1, op.channels()));
            recurrent::conv(op, inputs[0], state)
        }
        Op::GatedDelta(op) => {
            recurrent::gated_delta(op, [inputs[0], inputs[1], inputs[2]], call.state[0], |y| y as f32)
        }
        Op::Attention(op) => {
            for (cache, new_rows) in call.state.iter_mut().zip(&inputs[1..]) {
                view_mut(cache, Layout::of_rows(positions.clone(), op.kv_width())).assign(new_rows);
            }
            let filled = Layout::of_rows(0..positions.end, op.kv_width());
            attend(op, inputs[0], view(call.state[0], filled), view(call.state[1], filled), call.start)
        }
        _ => return apply(op, call.tokens, call.start, &inputs, output),
    };
    output.assign(&y);
}

/// Runs an op that has no state on `tokens` at the positions from `start` on, in f32.
///
/// # Panics
/// If the operands do not fit the op, or their rows are not contiguous.
pub fn apply(
    op: &Op,
    tokens: &[u32],
    start: usize,
    inputs: &[ArrayView2<f32>],
    mut output: ArrayViewMut2<f32>,
) {
    if let Some(tuned) = Rowwise::of(op) {
        let batch = TASK_VALUES.div_ceil(output.ncols());
        output.outer_iter_mut().into_par_iter().enumerate().with_min_len(batch).for_each(|(row, y)| {
            let operands = [0, inputs.len() - 1].map(|input| inputs[input].row(row).to_slice());
            let operands = operands.map(|row| row.expect("rows are contiguous"));
            tuned.row(start + row, operands, y.into_slice().expect("rows are contiguous"), |y| y as f32);
        });
    } else if let Op::Matmul(op) = op {
        project_into(&op.weight, inputs[0], output.view_mut());
        op.bias.iter().for_each(|bias| output += &aview1(bias));
    } else if let Op::ExpertMatmul(experts) = op {
        project_experts(experts, inputs[0], inputs[1], output);
    } else if let Op::Select(columns) = op {
        for (mut y, x) in output.outer_iter_mut().zip(inputs[0].outer_iter()) {
            y.iter_mut().zip(&**columns).for_each(|(y, &column)| *y = x[column]);
        }
    } else {
        let batch = WIDE_VALUES.div_ceil(output.ncols());
        for (first, mut y) in (0..).step_by(batch).zip(output.axis_chunks_iter_mut(Axis(0), batch)) {
            let (rows, positions) =
                (first..first + y.nrows(), Vec::from_iter((start + first..).take(y.nrows())));
            let inputs: Vec<_> =
                inputs.iter().map(|x| x.slice(s![rows.clone(), ..]).mapv(f64::from)).collect();
            let inputs: Vec<_> = inputs.iter().map(|x| x.view()).collect();
            let wide = reference::run(op, &tokens[rows], &positions, &inputs);
            y.zip_mut_with(&wide, |y, &wide| *y = wide as f32);
        }
    }
}

fn view(buffer: &[f32], at: Layout) -> ArrayView2<'_, f32> {
    let shape = (at.rows, at.columns).strides((at.stride, 1));
    ArrayView2::from_shape(shape, &buffer[at.offset..]).expect("the call was validated")
}

pub(crate) fn view_mut(buffer: &mut [f32], at: Layout) -> ArrayViewMut2<'_, f32> {
    let shape = (at.rows, at.columns).strides((at.stride, 1));
    ArrayViewMut2::from_shape(shape, &mut buffer[at.offset..]).expect("the call was validated")
}
