//! Attention, as three kernels: scores, softmax, and the weighted sum of values.

use std::ops::Range;

use layerdiff_core::{Attention, BackendError, Layout};

use crate::limits::{MAX_ITERATIONS, MAX_TERMS};
use crate::lowering::{Lowering, StepTensors};
use crate::parameters::{Operation, Parameters};
use crate::queue::{Operand, Queue, Queued, cut};
use crate::routine::Routine::{Elementwise, Mix, Scores, Softmax};

pub fn attention<M>(op: Attention) -> Lowering<M> {
    let is_supported = op.head_dim <= MAX_ITERATIONS;
    Lowering::new(&[Elementwise, Scores, Softmax, Mix], move |queue, step| attend(queue, step, &op))
        .supported_if(is_supported)
}

/// Appends the step's rows to the caches, then attends a batch of tokens and a run of keys at a time.
fn attend<M>(queue: &mut Queue<M>, step: &StepTensors<M>, op: &Attention) -> Queued {
    let (y, q, positions) = (step.y, step.inputs[0], step.call.start..step.call.start + step.tokens());
    let [keys, values] =
        [0, 1].map(|i| step.call.state[i].view(Layout::of_rows(0..positions.end, op.kv_width())));
    queue.copy(keys.rows(&positions), step.inputs[1])?;
    queue.copy(values.rows(&positions), step.inputs[2])?;

    let window = op.visible(positions.end - 1).len();
    if window > MAX_TERMS {
        return Err(BackendError::Unsupported);
    }
    let (depth, heads, group) = (op.head_dim, op.heads, op.heads / op.kv_heads);
    let p = Parameters { depth, heads, group, window, factor: op.scale as f32, ..Parameters::default() };
    let scores = Layout::of_rows(0..step.tokens(), heads * window);
    let batch = queue.rows_at_once(&[y.layout, q.layout, scores], scores.columns * depth)?;
    let run = queue.rows_at_once(&[keys.layout], 1)?.min(MAX_ITERATIONS);
    let scratch = queue.device.reserve(4 * batch * scores.columns)?;
    for tokens in cut(0..step.tokens(), batch) {
        let p = step.rounded(Parameters { start: positions.start + tokens.start, ..p });
        let scores = Operand { memory: &scratch, layout: Layout { rows: tokens.len(), ..scores } };
        let runs = cut(op.visible(p.start).start..p.start + tokens.len(), run);
        let over = |run: &Range<usize>| Parameters { first: run.start, count: run.len(), ..p };
        for run in runs.clone() {
            queue.launch(Scores, over(&run), &[scores, q.rows(&tokens), keys.rows(&run)], &[])?;
        }
        let capped = |cap: f64| Parameters { operation: Operation::SoftCap, factor: cap as f32, ..p };
        queue.launch(Softmax, op.soft_cap.map_or(p, capped), &[scores], &[])?;
        for run in runs {
            queue.launch(Mix, over(&run), &[y.rows(&tokens), scores, values.rows(&run)], &[])?;
        }
    }
    Ok(())
}
