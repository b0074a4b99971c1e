//! An indexer's choice of keys, as three kernels: the score of each group, the best groups, and their positions.

use std::ops::Range;

use layerdiff_core::{BackendError, ChooseKeys, Layout};

use crate::limits::MAX_ITERATIONS;
use crate::lowering::{Lowering, StepTensors};
use crate::ops::cache::append;
use crate::parameters::Parameters;
use crate::queue::{Operand, Queue, Queued, cut};
use crate::routine::Routine::{KeyPositions, KeyScores, TopK};

pub fn choose_keys<M>(op: ChooseKeys) -> Lowering<M> {
    let is_supported = op.heads.saturating_mul(op.head_dim) <= MAX_ITERATIONS;
    Lowering::new(move |queue, step| choose(queue, step, &op)).supported_if(is_supported)
}

fn choose<M>(queue: &mut Queue<M>, step: &StepTensors<M>, op: &ChooseKeys) -> Queued {
    let ([cache], q, weights) = (append(queue, step)?, step.inputs[0], step.inputs[2]);
    let (groups, budget) = (op.candidates(step.call.start + step.tokens() - 1), op.budget());
    let has_choice = groups > budget;
    if has_choice && groups > MAX_ITERATIONS {
        return Err(BackendError::Unsupported);
    }
    // Each token's queries and weights side by side, the score of each group, and the best groups.
    let widths = [q.layout.columns + op.heads, groups.max(1), budget];
    let layouts = widths.map(|width| Layout::of_rows(0..step.tokens(), width));
    let work = if has_choice { groups * groups.max(q.layout.columns) } else { op.width() };
    let batch = queue.rows_at_once(&[&layouts[..], &[step.y.layout]].concat(), work)?;
    let mut reserve = |index: usize| queue.device.reserve(4 * batch * widths[index]);
    let scratch = [reserve(0)?, reserve(1)?, reserve(2)?];
    let p = Parameters { depth: op.head_dim, heads: op.heads, group: op.group, ..Parameters::default() };
    for tokens in cut(0..step.tokens(), batch) {
        let p = Parameters { start: step.call.start + tokens.start, ..p };
        let [queries, scores, best] = [0, 1, 2].map(|index| Operand {
            memory: &*scratch[index],
            layout: Layout { rows: tokens.len(), ..layouts[index] },
        });
        if has_choice {
            queue.copy(queries.columns(0, q.layout.columns), q.rows(&tokens))?;
            queue.copy(queries.columns(q.layout.columns, op.heads), weights.rows(&tokens))?;
            let over = |run: &Range<usize>| Parameters { first: run.start, count: run.len(), ..p };
            for [positions, _] in step.segment.cache_runs(0..groups * op.group) {
                // These are the groups whose last position lies in this run of the cache.
                let own = positions.start / op.group..positions.end / op.group;
                let first = step.segment.cache_row((own.start + 1) * op.group - 1);
                let last_keys = cache.rows(&(first..first + 1)).layout;
                let layout = Layout { rows: own.len().max(1), stride: op.group * op.head_dim, ..last_keys };
                for run in cut(own.clone(), queue.rows_at_once(&[layout], 1)?) {
                    let keys =
                        Operand { layout, ..cache }.rows(&(run.start - own.start..run.end - own.start));
                    queue.launch(KeyScores, over(&run), &[scores, queries, keys], &[])?;
                }
            }
            queue.launch(TopK, Parameters { count: groups, ..p }, &[best, scores], &[])?;
        }
        queue.launch(KeyPositions, Parameters { count: budget, ..p }, &[step.y.rows(&tokens), best], &[])?;
    }
    Ok(())
}
