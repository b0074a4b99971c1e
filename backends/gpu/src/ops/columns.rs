//! The ops that pick, place or join the columns of one token.

use std::sync::Arc;

use layerdiff_core::{BackendError, Reduction};

use crate::limits::MAX_ITERATIONS;
use crate::lowering::Lowering;
use crate::parameters::{Operation, Parameters};
use crate::routine::Routine::{Gather, ReduceRuns, Scatter, Where};

pub fn constant<M>(values: Arc<[f32]>) -> Lowering<M> {
    Lowering::elementwise(Operation::Copy, 0.0).with_constants(values)
}

/// Ids are never rounded.
pub fn expert_ids<M>(ids: &[usize]) -> Lowering<M> {
    Lowering::new(|queue, step| queue.copy(step.y, step.constants(0, step.y.layout.columns)))
        .with_constants(ids.iter().map(|&id| id as f32).collect())
}

pub fn concat<M>() -> Lowering<M> {
    Lowering::new(|queue, step| {
        let mut first = 0;
        for &x in &step.inputs {
            let y = step.y.columns(first, x.layout.columns);
            queue.elementwise(step.rounded(Parameters::of(Operation::Copy)), &[y, x])?;
            first += x.layout.columns;
        }
        Ok(())
    })
}

/// A kernel has two inputs, so this first copies what is to stay where the condition is 0.
pub fn either<M>() -> Lowering<M> {
    Lowering::new(|queue, step| {
        let p = step.rounded(Parameters::of(Operation::Copy));
        queue.elementwise(p, &[step.y, step.inputs[2]])?;
        queue.launch_rows(Where, p, &[step.y, step.inputs[0], step.inputs[1]], &[])
    })
}

pub fn reduce<M>(function: Reduction, run: usize) -> Lowering<M> {
    let p = Parameters { depth: run, ..Parameters::of_function(function as usize) };
    Lowering::single(ReduceRuns, p).supported_if(run <= MAX_ITERATIONS)
}

pub fn gather<M>() -> Lowering<M> {
    Lowering::new(|queue, step| {
        let p = Parameters { count: step.inputs[0].layout.columns, ..Parameters::default() };
        queue.launch_rows(Gather, step.rounded(p), &step.operands(), &[])
    })
}

pub fn scatter<M>() -> Lowering<M> {
    Lowering::new(|queue, step| {
        let count @ ..=MAX_ITERATIONS = step.inputs[1].layout.columns else {
            return Err(BackendError::Unsupported);
        };
        let p = step.rounded(Parameters { count, ..Parameters::of(Operation::Copy) });
        queue.elementwise(p, &[step.y, step.inputs[0]])?;
        queue.launch_rows(Scatter, p, &[step.y, step.inputs[1], step.inputs[2]], &[])
    })
}
