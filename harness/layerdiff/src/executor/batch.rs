//! The batches in which a run goes through a graph.
//!
//! A batch is usually one block over all rows. But the logits of a long run take gigabytes, and no op of the
//! head looks at another row, so the head gets a batch of rows at a time.

use std::ops::Range;

use layerdiff_core::Schedule;
use layerdiff_model::{Block, Graph};

/// The logits in one batch.
const MAX_VALUES: usize = 1 << 24;
/// Whatever the vocabulary, a step this wide stays whole.
const MIN_ROWS: usize = 96;

/// A block over some rows of a run.
#[derive(Clone, Debug)]
pub(crate) struct Batch<'a> {
    pub block: &'a Block,
    pub rows: Range<usize>,
}

impl<'a> Batch<'a> {
    pub fn whole(block: &'a Block, schedule: &Schedule) -> Self {
        Self { block, rows: 0..schedule.rows() }
    }

    /// Every block over every row, in order.
    pub fn all(graph: &'a Graph, schedule: &Schedule) -> Vec<Self> {
        let Some((head, body)) = graph.blocks.split_last() else { return Vec::new() };
        let most = (MAX_VALUES / graph.vocabulary).max(MIN_ROWS);
        let batches = pack(schedule, most).into_iter().map(|rows| Self { block: head, rows });
        body.iter().map(|block| Self::whole(block, schedule)).chain(batches).collect()
    }
}

/// Runs of at most `most` rows. Only a step that is wider than that is cut.
fn pack(schedule: &Schedule, most: usize) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (_, span) in schedule.spans() {
        for first in span.clone().step_by(most) {
            let end = span.end.min(first + most);
            match runs.last_mut() {
                Some(last) if end - last.start <= most => last.end = end,
                _ => runs.push(first..end),
            }
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use layerdiff_core::Schedule;

    use super::pack;

    #[test]
    fn only_steps_wider_than_a_batch_are_cut() {
        let schedule = Schedule::consecutive([23, 1, 6, 9, 1].map(|width| &[0; 23][..width]));
        assert_eq!(pack(&schedule, 10), [0..10, 10..20, 20..30, 30..40]);
        assert_eq!(pack(&schedule, 25), [0..24, 24..40]);
        assert_eq!(pack(&schedule, 40).len(), 1);
    }
}
