//! The ops of a mixture of experts.

use std::sync::atomic::{AtomicUsize, Ordering};

use layerdiff_core::{BackendError, Weight, expert_index};

use super::matrices::with_whole_chunks;
use crate::decoder::Decoder;
use crate::limits::{CHUNK, MAX_GROUPS, MAX_ITERATIONS};
use crate::lowering::{Lowering, StepTensors};
use crate::matrix::DeviceMatrix;
use crate::parameters::{Operation, Parameters};
use crate::queue::{Operand, Queue, Queued, usable_words};
use crate::routine::Routine::{self, Matvec, RouterWeights, TopK};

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
    let ids = queue.repeated(y.layout.rows, &ids)?;
    queue.launch_rows(RouterWeights, p, &[y, logits, ids.view()], &[])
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

/// An id that is no expert's writes nothing.
///
/// A short run uses few experts, so at first the ids are read back and only those experts are uploaded. Once there have
/// been as many choices as experts, all go to the device as one [stack](stack_of), and the ids stay there.
pub fn matmul<M>(experts: &[Weight]) -> Lowering<M> {
    let choices = AtomicUsize::new(0);
    Lowering::matmul(experts, move |queue, step| {
        let (ids, limit) = (step.inputs[1].layout, queue.device.binding_limit());
        let chosen = ids.rows * ids.columns;
        if choices.fetch_add(chosen, Ordering::Relaxed) + chosen < step.matrices.len() {
            // These uploads are not kept, or they would lie beside the stack.
            return one_by_one(queue, step, false);
        }
        let padded = step.inputs[0].layout.columns + ids.columns * CHUNK;
        let fits = ids.columns <= MAX_GROUPS && step.y.layout.columns.max(padded) <= usable_words(limit);
        match step.stack.get_or_init(|| stack_of(step.matrices, limit)) {
            Some(stack) if fits => all_at_once(queue, step, stack),
            _ => one_by_one(queue, step, true),
        }
    })
}

/// All experts as one matrix, if their rows can be joined as they are stored, and any device can hold that.
fn stack_of<M>(experts: &[DeviceMatrix<M>], limit: usize) -> Option<DeviceMatrix<M>> {
    /// The bindings that a stack's codes may fill, which is 1 GiB.
    const MAX_PARTS: usize = 8;
    let weights = Vec::from_iter(experts.iter().map(|expert| expert.weight.clone()));
    let stack = DeviceMatrix::new(Weight::joined(&weights).ok()?);
    let decoder = Decoder::of(&stack.weight).0;
    let is_as_stored = weights.iter().all(|weight| Decoder::of(weight).0 == decoder);
    (is_as_stored && stack.weight.rows() <= MAX_PARTS * stack.rows_in_part(limit)).then_some(stack)
}

/// One launch on each part of the stack, for all tokens and slots.
fn all_at_once<M>(queue: &mut Queue<M>, step: &StepTensors<M>, stack: &DeviceMatrix<M>) -> Queued {
    let (outputs, depth) = (step.matrices[0].weight.rows(), stack.weight.columns());
    let is_shared = step.inputs[0].layout.columns == depth;
    let start = if is_shared { 0 } else { depth.next_multiple_of(CHUNK) };
    with_whole_chunks(queue, step.inputs[0], depth, |queue, x| {
        stack.parts(queue.device)?.iter().try_for_each(|part| {
            let p =
                step.rounded(Parameters { operation: Operation::Select, start, ..part.for_matmul(outputs) });
            queue.launch_rows(Matvec(part.decoder), p, &[step.y, x, step.inputs[1]], &part.planes)
        })
    })
}

/// Reads the ids back, and launches the same kernel for each token and slot.
fn one_by_one<M>(queue: &mut Queue<M>, step: &StepTensors<M>, keeps_uploads: bool) -> Queued {
    for (token, ids) in step.read_input(queue, 1)?.into_iter().enumerate() {
        let [y, x] = [step.y, step.inputs[0]].map(|tensor| tensor.rows(&(token..token + 1)));
        for (slot, id) in ids.into_iter().enumerate() {
            let Some(expert) = expert_index(id.into(), step.matrices.len()) else { continue };
            let kept = &step.matrices[expert];
            let matrix = if keeps_uploads { kept } else { &DeviceMatrix::new(kept.weight.clone()) };
            let (rows, depth) = (matrix.weight.rows(), matrix.weight.columns());
            with_whole_chunks(
                queue,
                x.columns(slot * depth % x.layout.columns, depth),
                depth,
                |queue, x| {
                    matrix.parts(queue.device)?.iter().try_for_each(|part| {
                        let p = step.rounded(part.for_matmul(part.parameters.count));
                        queue.launch(
                            Matvec(part.decoder),
                            p,
                            &[y.columns(slot * rows + p.first, p.count), x],
                            &part.planes,
                        )
                    })
                },
            )?;
        }
    }
    Ok(())
}

pub fn weighted_sum<M>() -> Lowering<M> {
    Lowering::new(|queue, step| {
        let (x, weights, width) = (step.inputs[0], step.inputs[1], step.y.layout.columns);
        let terms = (0..weights.layout.columns)
            .map(|slot| [x.columns(slot * width, width), weights.columns(slot, 1)]);
        queue.sum_products(step.precision, step.y, &Vec::from_iter(terms))
    })
}
