//! An op with its weights on a device, and the launches of one step of it.

use std::collections::BTreeSet;
use std::ops::Range;

use layerdiff_core::{Activation, BackendError, Call, Factors, Layout, Op, Precision, Rope, View};

use super::attention::attend;
use super::{
    Block, Function, LONGEST_SUM, Launcher, MAX_TURNS, Operand, Parameters, Routine, Values, copy,
    elementwise, experts, launch_rows, recurrent, store_blocks,
};

/// An op with its weights on the device.
pub struct Plan<M> {
    op: Op,
    rounding: Precision,
    blocks: Vec<Block<M>>,
    /// The op's small constants, such as a matmul's bias or a norm's weight.
    vector: Option<Values<M>>,
    experts: experts::Stored<M>,
}

impl<M> Plan<M> {
    /// Copies the weights of `op` to the device.
    pub fn new(
        device: &mut impl Launcher<Memory = M>,
        op: &Op,
        rounding: Precision,
    ) -> Result<Self, BackendError> {
        let made: Vec<f32>;
        let (matrix, vector) = match op {
            Op::Embed(table) if table.columns() > LONGEST_SUM => return Err(BackendError::Unsupported),
            Op::Matmul(matmul) => (Some(&matmul.weight), matmul.bias.as_deref()),
            Op::RmsNorm(norm) if norm.weight.len() > LONGEST_SUM => return Err(BackendError::Unsupported),
            Op::RmsNorm(norm) => (None, Some(&*norm.weight)),
            Op::Attention(op) if op.head_dim > MAX_TURNS => return Err(BackendError::Unsupported),
            // The indices travel as f32.
            Op::Select(columns) if columns.iter().any(|&column| column >> f32::MANTISSA_DIGITS > 0) => {
                return Err(BackendError::Unsupported);
            }
            Op::Select(columns) => {
                made = columns.iter().map(|&column| column as f32).collect();
                (None, Some(&*made))
            }
            Op::Conv(op) => (None, Some(&*op.weight)),
            Op::GatedDelta(op) if op.key_dim > MAX_TURNS => return Err(BackendError::Unsupported),
            Op::GatedDelta(op) => {
                made = [&*op.bias, &*op.rate].concat();
                (None, Some(&*made))
            }
            _ => (None, None),
        };
        let blocks = matrix.map_or(Ok(Vec::new()), |matrix| store_blocks(device, matrix, rounding))?;
        let vector = vector.map(|values| Values::upload(device, values)).transpose()?;
        Ok(Self { op: op.clone(), rounding, blocks, vector, experts: experts::Stored::new(op) })
    }

    /// What it computes.
    pub fn op(&self) -> &Op {
        &self.op
    }

    /// Validates one step and queues its launches, which all stay inside their spans.
    pub fn run(
        &self,
        device: &mut impl Launcher<Memory = M>,
        call: Call<'_, Values<M>>,
    ) -> Result<(), BackendError> {
        call.validate(&self.op, |values| values.length)?;
        let rows = call.tokens.len();
        let y = call.output.buffer.view(call.output.layout);
        let inputs: Vec<_> = call.inputs.iter().map(|view| view.buffer.view(view.layout)).collect();
        let vector = self
            .vector
            .as_ref()
            .map(|all| all.view(Layout { offset: 0, rows, columns: all.length, stride: 0 }));
        let plain = Parameters { rounding: self.rounding, ..Parameters::default() };
        let mut apply = |function, factor: f64| {
            let p = Parameters { function, factor: factor as f32, ..plain };
            elementwise(device, p, &y, &inputs[0], inputs.get(1).or(vector.as_ref()))
        };
        let step = recurrent::Step {
            start: call.start,
            rounding: self.rounding,
            y: &y,
            inputs: &inputs,
            constants: vector.as_ref(),
        };
        match &self.op {
            Op::Input { .. } => Err(BackendError::Unsupported),
            Op::Add => apply(Function::Add, 0.0),
            Op::Mul => apply(Function::Mul, 0.0),
            Op::Activation(Activation::Silu) => apply(Function::Silu, 0.0),
            Op::Activation(Activation::Gelu) => apply(Function::Gelu, 0.0),
            Op::Activation(Activation::GeluTanh) => apply(Function::GeluTanh, 0.0),
            Op::Activation(Activation::Sigmoid) => apply(Function::Sigmoid, 0.0),
            Op::Scale(factor) => apply(Function::Scale, *factor),
            Op::Rescale(factors) => {
                let table = factor_table(device, factors, call.start, y.layout, call.inputs.get(1))?;
                let table = table.view(Layout::of_rows(0..rows, y.layout.columns));
                elementwise(
                    device,
                    Parameters { function: Function::Mul, ..plain },
                    &y,
                    &inputs[0],
                    Some(&table),
                )
            }
            Op::SoftCap(cap) => apply(Function::SoftCap, *cap),
            Op::Select(_) => apply(Function::Select, 0.0),
            Op::TopK(_) => experts::route(device, Routine::TopK, plain, &y, &inputs),
            Op::Softmax => {
                let every_expert = Vec::from_iter((0..y.layout.columns).map(|id| id as f32));
                let ids = Values::upload(device, &every_expert)?;
                let ids = ids.view(Layout { offset: 0, stride: 0, ..y.layout });
                let logits = call.inputs[0].buffer.view(call.inputs[0].layout);
                let p = Parameters { function: Function::Copy, ..plain };
                experts::route(device, Routine::RouterWeights, p, &y, &[logits, ids])
            }
            Op::RouterWeights { renormalise } => {
                let function = if *renormalise { Function::Renormalise } else { Function::Copy };
                experts::route(device, Routine::RouterWeights, Parameters { function, ..plain }, &y, &inputs)
            }
            Op::ExpertMatmul(weights) => {
                self.experts.project(device, weights, self.rounding, &y, &inputs[0], &call.inputs[1])
            }
            Op::WeightedSum => experts::weighted_sum(device, self.rounding, &y, &inputs),
            Op::Conv(op) => step.conv(device, op, call.state[0]),
            Op::GatedDelta(op) => step.gated_delta(device, op, call.state[0]),
            Op::Embed(table) => {
                // A table may take gigabytes, so only the step's rows go to the device, still packed.
                let used = Vec::from_iter(BTreeSet::from_iter(call.tokens.iter().map(|&id| id as usize)));
                let blocks = store_blocks(device, &table.gather(&used), self.rounding)?;
                let index = |&token: &u32| used.partition_point(|&id| id < token as usize) as u32;
                let ids: Vec<u8> = call.tokens.iter().map(index).flat_map(u32::to_le_bytes).collect();
                let ids = Operand { memory: &device.store(&ids)?, layout: Layout::of_rows(0..rows, 1) };
                blocks.iter().try_for_each(|Block { decoder, parameters, planes }| {
                    launch_rows(device, Routine::Embed(*decoder), *parameters, &[&y, &ids], planes)
                })
            }
            Op::Matmul(_) => self.blocks.iter().try_for_each(|Block { decoder, parameters: p, planes }| {
                let y = y.columns(p.first, p.count);
                let bias = vector.as_ref().map(|bias| bias.columns(p.first, p.count));
                let function = if bias.is_some() { Function::Add } else { Function::Copy };
                let operands: Vec<_> = [&y, &inputs[0]].into_iter().chain(&bias).collect();
                launch_rows(
                    device,
                    Routine::Matmul(*decoder),
                    Parameters { function, ..*p },
                    &operands,
                    planes,
                )
            }),
            Op::RmsNorm(norm) => {
                let p = Parameters { depth: norm.weight.len(), factor: norm.eps as f32, ..plain };
                let operands: Vec<_> = [&y, &inputs[0]].into_iter().chain(&vector).collect();
                launch_rows(device, Routine::RmsNorm, p, &operands, &[])
            }
            Op::Rope(rope) => {
                let table = Values::upload(device, &rotations(rope, call.start..call.start + rows))?;
                let operands = [&y, &inputs[0], &table.view(Layout::of_rows(0..rows, rope.rotary_dim))];
                launch_rows(
                    device,
                    Routine::Rope,
                    Parameters { depth: rope.head_dim, count: rope.rotary_dim, ..plain },
                    &operands,
                    &[],
                )
            }
            Op::Attention(op) => {
                let filled = Layout::of_rows(0..call.start + rows, op.kv_width());
                let caches = [call.state[0].view(filled), call.state[1].view(filled)];
                for (cache, new) in caches.iter().zip(&inputs[1..]) {
                    let tail = cache.rows(&(call.start..filled.rows));
                    copy(device, &tail, new)?;
                }
                attend(device, op, Parameters { start: call.start, ..plain }, &y, &inputs[0], &caches)
            }
        }
    }
}

/// The factor of each element of `y`, whose first row has the position `start`. The `ids` are read back for it.
fn factor_table<L: Launcher>(
    device: &mut L,
    factors: &Factors,
    start: usize,
    y: Layout,
    ids: Option<&View<'_, Values<L::Memory>>>,
) -> Result<Values<L::Memory>, BackendError> {
    let ids = ids.map(|ids| ids.buffer.download(device).map(|all| (ids.layout, all))).transpose()?;
    let of_row = |row: usize| {
        let ids = ids.iter().flat_map(|(at, all)| &all[at.offset + row * at.stride..][..at.columns]);
        factors.of_row(y.columns, start + row, ids.map(|&id| id.into()))
    };
    Values::upload(device, &Vec::from_iter((0..y.rows).flat_map(of_row).map(|factor| factor as f32)))
}

/// Each position's cosines, then its sines. Made in f64, as WGSL promises only 11 bits of either.
fn rotations(rope: &Rope, positions: Range<usize>) -> Vec<f32> {
    let (frequencies, amplitude) = (rope.frequencies(), rope.amplitude());
    let mut table = Vec::with_capacity(positions.len() * rope.rotary_dim);
    for position in positions {
        for wave in [f64::cos, f64::sin] {
            table.extend(frequencies.iter().map(|each| (amplitude * wave(position as f64 * each)) as f32));
        }
    }
    table
}
