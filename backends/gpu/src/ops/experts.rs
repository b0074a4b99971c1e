//! The ops of a mixture of experts.

use layerdiff_core::{BackendError, Weight, expert_index};

use crate::launcher::F32Buffer;
use crate::limits::MAX_ITERATIONS;
use crate::lowering::{Lowering, StepTensors};
use crate::matrix::MatrixPart;
use crate::parameters::{Operation, Parameters};
use crate::queue::{Operand, Queue, Queued};
use crate::routine::Routine::{self, RouterWeights, TopK};

pub fn top_k<M>() -> Lowering<M> {
    routing(TopK, Operation::Copy)
}

pub fn router_weights<M>(renormalise: bool) -> Lowering<M> {
    routing(RouterWeights, if renormalise { Operation::Renormalise } else { Operation::Copy })
}

pub fn softmax<M>() -> Lowering<M> {
    Lowering::new(|queue, step| {
        softmax_into(queue, over_experts(step, Operation::Copy)?, step.y, step.inputs[0])
    })
}

/// A router's softmax is its weights when every expert is chosen.
pub fn softmax_into<M>(queue: &mut Queue<M>, p: Parameters, y: Operand<M>, logits: Operand<M>) -> Queued {
    let ids = Vec::from_iter((0..y.layout.columns).map(|id| id as f32));
    let ids = F32Buffer::upload(queue.device, &ids)?;
    queue.launch_rows(RouterWeights, p, &[y, logits, ids.repeated(y.layout.rows)], &[])
}

fn routing<M>(routine: Routine, operation: Operation) -> Lowering<M> {
    Lowering::new(move |queue, step| {
        queue.launch_rows(routine, over_experts(step, operation)?, &step.operands(), &[])
    })
}

/// For a routine in which each thread loops over the logits of all experts, which are the first input.
pub fn over_experts<M>(step: &StepTensors<M>, operation: Operation) -> Result<Parameters, BackendError> {
    match step.inputs[0].layout.columns {
        count @ ..=MAX_ITERATIONS => Ok(step.rounded(Parameters { count, ..Parameters::of(operation) })),
        _ => Err(BackendError::Unsupported),
    }
}

/// Reads the ids back, and launches the plain matmul for each. An id that is no expert's writes nothing.
pub fn matmul<M>(experts: &[Weight]) -> Lowering<M> {
    Lowering::matmul(experts, |queue, step| {
        for (token, ids) in step.expert_ids(queue)?.into_iter().enumerate() {
            let [y, x] = [step.y, step.inputs[0]].map(|tensor| tensor.rows(&(token..token + 1)));
            for (slot, id) in ids.into_iter().enumerate() {
                let Some(expert) = expert_index(id.into(), step.matrices.len()) else { continue };
                let matrix = &step.matrices[expert];
                let (rows, columns) = (matrix.weight.rows(), matrix.weight.columns());
                let x = x.columns(slot * columns % x.layout.columns, columns);
                for MatrixPart { decoder, parameters: p, planes } in matrix.parts(queue.device)? {
                    let y = y.columns(slot * rows + p.first, p.count);
                    queue.launch_rows(Routine::Matmul(*decoder), step.rounded(*p), &[y, x], planes)?;
                }
            }
        }
        Ok(())
    })
}

pub fn weighted_sum<M>() -> Lowering<M> {
    Lowering::new(|queue, step| {
        let (x, weights, width) = (step.inputs[0], step.inputs[1], step.y.layout.columns);
        let terms = (0..weights.layout.columns)
            .map(|slot| [x.columns(slot * width, width), weights.columns(slot, 1)]);
        queue.sum_products(step.precision, step.y, &Vec::from_iter(terms))
    })
}
