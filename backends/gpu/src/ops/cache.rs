//! Writing and reading the `N` caches of an op, which may be paged.

use std::ops::Range;

use layerdiff_core::{BackendError, Layout, Segment};

use crate::lowering::StepTensors;
use crate::parameters::Parameters;
use crate::queue::{Operand, Queue, Queued, Scratch};
use crate::routine::Routine;

/// Appends the step's rows, which are its inputs after the first, and gives all rows of each cache.
pub fn append<'a, M, const N: usize>(
    queue: &mut Queue<M>,
    step: &StepTensors<'a, M>,
) -> Result<[Operand<'a, M>; N], BackendError> {
    let (segment, new) = (step.segment, std::array::from_fn(|cache| step.inputs[cache + 1]));
    let caches: [_; N] = std::array::from_fn(|cache| {
        step.call.state[cache].view(Layout::of_rows(0..segment.cache_length(), new[cache].layout.columns))
    });
    if let Some([from, to]) = segment.copy() {
        // A launch may not read and write one buffer.
        let between = scratch(queue, from.len(), caches)?;
        let between = std::array::from_fn(|cache| between[cache].view());
        copy(queue, between, rows(caches, &from))?;
        copy(queue, rows(caches, &to), between)?;
    }
    for [positions, own] in segment.cache_runs(segment.positions()) {
        copy(
            queue,
            rows(caches, &own),
            rows(new, &(positions.start - segment.start..positions.end - segment.start)),
        )?;
    }
    Ok(caches)
}

/// Calls `read` with the rows of these `positions`. If their pages do not lie side by side, it gets a copy.
pub fn consecutive<M, const N: usize>(
    queue: &mut Queue<M>,
    segment: &Segment,
    caches: [Operand<M>; N],
    positions: Range<usize>,
    read: impl FnOnce(&mut Queue<M>, [Operand<M>; N]) -> Queued,
) -> Queued {
    let runs = segment.cache_runs(positions.clone());
    if let [[_, only]] = &runs[..] {
        return read(queue, rows(caches, only));
    }
    let joined = scratch(queue, positions.len(), caches)?;
    let joined = std::array::from_fn(|cache| joined[cache].view());
    for [run, own] in runs {
        copy(
            queue,
            rows(joined, &(run.start - positions.start..run.end - positions.start)),
            rows(caches, &own),
        )?;
    }
    read(queue, joined)
}

fn rows<'a, M, const N: usize>(all: [Operand<'a, M>; N], rows: &Range<usize>) -> [Operand<'a, M>; N] {
    all.map(|each| each.rows(rows))
}

fn scratch<M, const N: usize>(
    queue: &mut Queue<M>,
    rows: usize,
    like: [Operand<M>; N],
) -> Result<Vec<Scratch<M>>, BackendError> {
    like.iter().map(|cache| queue.scratch(rows, cache.layout.columns)).collect()
}

/// Keys and values go in one launch.
fn copy<M, const N: usize>(queue: &mut Queue<M>, to: [Operand<M>; N], from: [Operand<M>; N]) -> Queued {
    let (&[y, z], &[a, b]) = (&to[..], &from[..]) else {
        return to.into_iter().zip(from).try_for_each(|(to, from)| queue.copy(to, from));
    };
    let p = Parameters { count: z.layout.columns, ..Parameters::default() };
    queue.launch_rows(Routine::CopyBoth, p, &[y, z, a, b], &[])
}
