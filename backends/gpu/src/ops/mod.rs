//! How each op runs on a GPU. An op that is one launch is written here, and the others have a module.

mod attention;
mod cache;
mod choose_keys;
mod columns;
mod experts;
mod matrices;
mod recurrent;
mod rope;
mod router;
mod tables;

use layerdiff_core::{Activation, BackendError, Op};

use crate::limits::MAX_TERMS;
use crate::lowering::Lowering;
use crate::parameters::{Operation, Parameters};
use crate::routine::Routine;

/// From this many values on, a token would wait too long for a norm by the usual number of threads.
const LONG_NORM: usize = 2048;

pub(crate) fn lower<M>(op: &Op) -> Lowering<M> {
    match op {
        Op::Input { .. } => Lowering::new(|_, _| Err(BackendError::Unsupported)).supported_if(false),
        Op::Add => Lowering::elementwise(Operation::Add, 0.0),
        Op::Mul => Lowering::elementwise(Operation::Mul, 0.0),
        Op::Activation(Activation::Silu) => Lowering::elementwise(Operation::Silu, 0.0),
        Op::Activation(Activation::Gelu) => Lowering::elementwise(Operation::Gelu, 0.0),
        Op::Activation(Activation::GeluTanh) => Lowering::elementwise(Operation::GeluTanh, 0.0),
        Op::Activation(Activation::Sigmoid) => Lowering::elementwise(Operation::Sigmoid, 0.0),
        Op::Scale(factor) => Lowering::elementwise(Operation::Scale, *factor),
        Op::SoftCap(cap) => Lowering::elementwise(Operation::SoftCap, *cap),
        // The indices travel as f32.
        Op::Select(columns) => Lowering::elementwise(Operation::Select, 0.0)
            .with_constants(columns.iter().map(|&column| column as f32).collect())
            .supported_if(columns.iter().all(|&column| column >> f32::MANTISSA_DIGITS == 0)),
        Op::Constant(values) => columns::constant(values.clone()),
        Op::ExpertIds(ids) => columns::expert_ids(ids),
        Op::Position(formula) => tables::position(formula.clone()),
        Op::PositionEmbed { table, offset } => matrices::position_embed(table.clone(), *offset),
        Op::Lookup(table) => matrices::lookup(table.clone()),
        Op::Concat => columns::concat(),
        Op::Unary(function) => Lowering::single(Routine::Unary, Parameters::of_function(*function as usize)),
        Op::Binary(function) => {
            Lowering::single(Routine::Binary, Parameters::of_function(*function as usize))
        }
        Op::Where => columns::either(),
        Op::Reduce { function, run } => columns::reduce(*function, *run),
        Op::Gather => columns::gather(),
        Op::Scatter => columns::scatter(),
        Op::RmsNorm(op) => norm([Routine::RmsNorm, Routine::LongRmsNorm], &[&op.weight], op.eps),
        Op::LayerNorm(op) => {
            let bias = op.bias.clone().unwrap_or_else(|| vec![0.0; op.weight.len()].into());
            norm([Routine::LayerNorm, Routine::LongLayerNorm], &[&op.weight, &bias], op.eps)
        }
        Op::Embed(table) => matrices::embed(table.clone()),
        Op::Matmul(op) => matrices::matmul(op),
        Op::Rope(op) => rope::rope(op.into()),
        Op::GeneralRope(op) => rope::rope(op.clone()),
        Op::Rescale(factors) => tables::rescale(factors.clone()),
        Op::Attention(op) => attention::attention(op.into()),
        Op::GeneralAttention(op) => attention::attention(op.clone()),
        Op::ChooseKeys(op) => choose_keys::choose_keys(op.clone()),
        Op::TopK(_) => experts::top_k(),
        Op::Softmax => experts::softmax(),
        Op::RouterWeights { renormalise } => experts::router_weights(*renormalise),
        Op::ExpertMatmul(experts) => experts::matmul(experts),
        Op::WeightedSum => experts::weighted_sum(),
        Op::ChooseExperts(op) => router::choose_experts(op.clone()),
        Op::ExpertWeights(op) => router::expert_weights(*op),
        Op::DeltaRule(op) => recurrent::delta_rule(*op),
        Op::SelectiveScan(op) => recurrent::selective_scan(op.clone()),
        Op::Conv(op) => recurrent::conv(op),
        Op::GatedDelta(op) => recurrent::gated_delta(op.clone()),
    }
}

/// A norm over runs that are as long as each of its `vectors`: the weight, and perhaps the bias.
fn norm<M>([short, long]: [Routine; 2], vectors: &[&[f32]], eps: f64) -> Lowering<M> {
    let p = Parameters { depth: vectors[0].len(), factor: eps as f32, ..Parameters::default() };
    let routine = if p.depth < LONG_NORM { short } else { long };
    Lowering::single(routine, p).with_constants(vectors.concat().into()).supported_if(p.depth <= MAX_TERMS)
}
