//! Attention, as three kernels: scores, softmax, and the weighted sum of values. Chosen keys add a fourth, which masks.

use std::ops::Range;

use layerdiff_core::{BackendError, GeneralAttention, Layout};

use crate::limits::{MAX_ITERATIONS, MAX_TERMS};
use crate::lowering::{Lowering, StepTensors};
use crate::parameters::{Operation, Parameters};
use crate::queue::{Operand, Queue, Queued, cut};
use crate::routine::Routine::{self, BiasedSoftmax, KeyMask, Mix, Scores, Softmax};

/// The kernels' `MASKED`. As a sink it has no weight beside any key, and all of it if there is none.
const MASKED: f32 = -3e38;

pub fn attention<M>(op: GeneralAttention) -> Lowering<M> {
    let is_biased = op.sinks.is_some() || op.slopes.is_some() || op.distances.or(op.chosen_keys).is_some();
    let softmax = if is_biased { BiasedSoftmax } else { Softmax };
    let is_supported =
        [op.head_dim, op.heads, op.chosen_keys.unwrap_or(0)].iter().all(|&it| it <= MAX_ITERATIONS);
    let constants = (is_biased && is_supported).then(|| {
        let slopes = op.slopes.as_deref().map_or_else(|| vec![0.0; op.heads], Vec::from);
        let sinks = op.sinks.as_deref().map_or_else(|| vec![MASKED; op.heads], Vec::from);
        slopes.into_iter().chain(sinks.into_iter().map(|sink| sink.clamp(MASKED, f32::MAX))).collect()
    });
    let lowering = Lowering::new(move |queue, step| {
        let caches = [append(queue, step, 0)?, append(queue, step, 1)?];
        let positions = Vec::from_iter(step.call.start..step.call.start + step.tokens());
        let mut chunks = positions.chunk_by(|&a, &b| op.chunk_start(a) == op.chunk_start(b));
        chunks
            .try_for_each(|chunk| attend(queue, step, &op, softmax, caches, chunk[0]..chunk[0] + chunk.len()))
    });
    Lowering { constants, ..lowering.supported_if(is_supported) }
}

/// Appends the step's rows to one of its caches, and gives all rows of that.
pub fn append<'a, M>(
    queue: &mut Queue<M>,
    step: &StepTensors<'a, M>,
    cache: usize,
) -> Result<Operand<'a, M>, BackendError> {
    let (new, segment) = (step.inputs[cache + 1], step.segment);
    let all = step.call.state[cache].view(Layout::of_rows(0..segment.cache_length(), new.layout.columns));
    if let Some([from, to]) = segment.copy() {
        // A launch may not read and write one buffer.
        let between = queue.scratch(from.len(), new.layout.columns)?;
        queue.copy(between.view(), all.rows(&from))?;
        queue.copy(all.rows(&to), between.view())?;
    }
    for [positions, rows] in segment.cache_runs(segment.positions()) {
        queue.copy(
            all.rows(&rows),
            new.rows(&(positions.start - segment.start..positions.end - segment.start)),
        )?;
    }
    Ok(all)
}

/// Attends for the tokens at `positions`, which lie in one chunk, a batch of tokens and a run of keys at a time.
fn attend<M>(
    queue: &mut Queue<M>,
    step: &StepTensors<M>,
    op: &GeneralAttention,
    softmax: Routine,
    [keys, values]: [Operand<M>; 2],
    positions: Range<usize>,
) -> Queued {
    // The kernels count positions from the start of the chunk.
    let (origin, window) = (op.chunk_start(positions.start), op.visible(positions.end - 1).len());
    if window > MAX_TERMS {
        return Err(BackendError::Unsupported);
    }
    let (y, q, heads, group) = (step.y, step.inputs[0], op.heads, op.group());
    let [bias, chosen] = [op.bias_input(), op.keys_input()].map(|input| Some(step.inputs[input?]));
    let p = Parameters {
        depth: op.head_dim,
        heads,
        group,
        window,
        factor: op.scale as f32,
        ..Parameters::default()
    };
    let scores = Layout::of_rows(0..positions.len(), heads * window);
    let by_token = [y, q].into_iter().chain(bias).chain(chosen).map(|operand| operand.layout).chain([scores]);
    let work = window * (heads * op.head_dim.max(op.value_dim)).max(op.chosen_keys.unwrap_or(0));
    let batch = queue.rows_at_once(&Vec::from_iter(by_token), work)?;
    let run = queue.rows_at_once(&[keys.layout, values.layout], 1)?.min(MAX_ITERATIONS);
    let scratch = queue.device.reserve(4 * batch * scores.columns)?;
    for positions in cut(positions, batch) {
        let tokens = positions.start - step.call.start..positions.end - step.call.start;
        let p = step.rounded(Parameters { start: positions.start - origin, ..p });
        let scores = Operand { memory: &scratch, layout: Layout { rows: tokens.len(), ..scores } };
        let paged = step.segment.cache_runs(op.visible(positions.start).start..positions.end);
        let runs = paged.into_iter().flat_map(|[positions, rows]| cut(positions, run).zip(cut(rows, run)));
        let over = |run: &Range<usize>| Parameters { first: run.start - origin, count: run.len(), ..p };
        for (run, rows) in runs.clone() {
            queue.launch(Scores, over(&run), &[scores, q.rows(&tokens), keys.rows(&rows)], &[])?;
        }
        if let Some(chosen) = chosen {
            let p = Parameters { first: origin, count: chosen.layout.columns, ..p };
            queue.launch(KeyMask, p, &[scores, chosen.rows(&tokens)], &[])?;
        }
        let capped = |cap: f64| Parameters { operation: Operation::SoftCap, factor: cap as f32, ..p };
        // With no distances the bias is not read, so anything may stand for it.
        let terms = step.constants.into_iter().flat_map(|of_heads| [bias.unwrap_or(of_heads), of_heads]);
        let operands = Vec::from_iter([scores].into_iter().chain(terms.map(|operand| operand.rows(&tokens))));
        let count = op.distances.unwrap_or(0);
        queue.launch(softmax, Parameters { count, ..op.soft_cap.map_or(p, capped) }, &operands, &[])?;
        for (run, rows) in runs {
            let p = Parameters { depth: op.value_dim, ..over(&run) };
            queue.launch(Mix, p, &[y.rows(&tokens), scores, values.rows(&rows)], &[])?;
        }
    }
    Ok(())
}
