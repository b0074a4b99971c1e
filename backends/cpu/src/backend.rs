//! The [`Backend`] over host memory.

use layerdiff_core::{Backend, BackendError, Call, Description, Layout, Op, Precision};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, ShapeBuilder, Zip, aview1, s};

use crate::{attention, project, project_experts, recurrent, reference};

/// Values that are widened to f64 at once, as the logits of a long step take gigabytes.
const WIDE_VALUES: usize = 1 << 20;

/// The ndarray backend. It runs every op, on all cores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

impl Backend for Cpu {
    type Buffer = Vec<f32>;
    type Kernel = (Op, Precision);

    fn describe(&self) -> Description {
        Description { name: "cpu".to_owned(), device: format!("ndarray, {}", std::env::consts::ARCH) }
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        Ok((op.clone(), op.output_precision(precision)))
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Vec<f32>, BackendError> {
        Ok(values.to_vec())
    }

    fn run(
        &mut self,
        (op, precision): &Self::Kernel,
        mut call: Call<'_, Vec<f32>>,
    ) -> Result<(), BackendError> {
        call.validate(op, Vec::len)?;
        let y = compute(op, &mut call);
        let output = view_mut(call.output.buffer, call.output.layout);
        Zip::from(output).and(&y).for_each(|out, &y| *out = precision.round(y));
        Ok(())
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Ok(buffer.clone())
    }
}

fn compute(op: &Op, call: &mut Call<'_, Vec<f32>>) -> Array2<f32> {
    let inputs: Vec<_> = call.inputs.iter().map(|input| view(input.buffer, input.layout)).collect();
    let positions = call.start..call.start + call.tokens.len();
    if op.is_recurrent() && call.start == 0 {
        call.state[0][..op.state_lengths(0)[0]].fill(0.0);
    }
    match op {
        Op::Conv(op) => {
            let state = view_mut(call.state[0], Layout::of_rows(0..op.taps - 1, op.channels()));
            recurrent::conv(op, inputs[0], state)
        }
        Op::GatedDelta(op) => {
            let state = view_mut(call.state[0], Layout::of_rows(0..op.value_width(), op.key_dim));
            recurrent::gated_delta(op, &inputs, state)
        }
        Op::ExpertMatmul(experts) => {
            let [x, ids] = [0, 1].map(|input| inputs[input].mapv(f64::from));
            project_experts(experts, x.view(), ids.view()).mapv(|y| y as f32)
        }
        Op::Matmul(op) => {
            let y = project(&op.weight, inputs[0]);
            op.bias.iter().fold(y, |y, bias| y + aview1(bias))
        }
        Op::Attention(op) => {
            for (cache, new_rows) in call.state.iter_mut().zip(&inputs[1..]) {
                view_mut(cache, Layout::of_rows(positions.clone(), op.kv_width())).assign(new_rows);
            }
            let filled = Layout::of_rows(0..positions.end, op.kv_width());
            attention::attend(
                op,
                inputs[0],
                view(call.state[0], filled),
                view(call.state[1], filled),
                call.start,
            )
        }
        _ => {
            let (positions, width) = (Vec::from_iter(positions), call.output.layout.columns);
            let (mut y, batch) = (Array2::zeros((positions.len(), width)), WIDE_VALUES.div_ceil(width));
            for (first, mut y) in (0..).step_by(batch).zip(y.axis_chunks_iter_mut(Axis(0), batch)) {
                let rows = first..first + y.nrows();
                let inputs: Vec<_> =
                    inputs.iter().map(|x| x.slice(s![rows.clone(), ..]).mapv(f64::from)).collect();
                let inputs: Vec<_> = inputs.iter().map(|x| x.view()).collect();
                let wide = reference::run(op, &call.tokens[rows.clone()], &positions[rows], &inputs);
                y.zip_mut_with(&wide, |y, &wide| *y = wide as f32);
            }
            y
        }
    }
}

fn view(buffer: &[f32], at: Layout) -> ArrayView2<'_, f32> {
    let shape = (at.rows, at.columns).strides((at.stride, 1));
    ArrayView2::from_shape(shape, &buffer[at.offset..]).expect("the call was validated")
}

fn view_mut(buffer: &mut [f32], at: Layout) -> ArrayViewMut2<'_, f32> {
    let shape = (at.rows, at.columns).strides((at.stride, 1));
    ArrayViewMut2::from_shape(shape, &mut buffer[at.offset..]).expect("the call was validated")
}
