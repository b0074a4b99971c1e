//! The rows of a run, and which earlier rows each finds in the KV cache.

use std::collections::HashMap;
use std::ops::Range;

use crate::Schedule;

/// One token of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// Its row in every tensor of the run.
    pub index: usize,
    /// The token id.
    pub token: u32,
    /// Its place in the sequence.
    pub position: usize,
    /// The index of its step.
    pub step: usize,
    /// The position of its step's first token.
    pub step_start: usize,
    /// The tokens in its step.
    pub step_width: usize,
}

impl Row {
    /// One past the position of its step's last token.
    pub fn step_end(&self) -> usize {
        self.step_start + self.step_width
    }
}

/// Rows between two jumps in position, which all see the same cache.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Their indices.
    pub rows: Range<usize>,
    /// The row that wrote each position of the cache. Empty if the run skipped some of them.
    pub history: Vec<usize>,
}

/// A [`Schedule`] spelled out row by row.
#[derive(Clone, Debug)]
pub struct Timeline {
    /// One for each token of each step.
    pub rows: Vec<Row>,
    /// They cover the rows, in order.
    pub segments: Vec<Segment>,
}

impl Timeline {
    /// The rows and histories of `schedule`.
    pub fn new(schedule: &Schedule) -> Self {
        let mut rows = Vec::new();
        for (step, (tokens, span)) in schedule.spans().enumerate() {
            let (step_start, step_width) = (tokens.start, span.len());
            for ((index, position), &token) in span.zip(tokens.positions()).zip(&tokens.tokens) {
                rows.push(Row { index, token, position, step, step_start, step_width });
            }
        }
        let (mut cache, mut segments) = (Vec::new(), Vec::new());
        for (step, rows) in schedule.joined().spans() {
            let history = if step.start <= cache.len() {
                cache.truncate(step.start);
                cache.extend(rows.clone());
                cache.clone()
            } else {
                Vec::new()
            };
            segments.push(Segment { rows, history });
        }
        Self { rows, segments }
    }

    /// These rows as a run of their own, for ops that look at no other row.
    pub fn of_rows(&self, rows: Range<usize>) -> Self {
        let renumbered = |(index, row): (usize, &Row)| Row { index, ..*row };
        Self { rows: self.rows[rows].iter().enumerate().map(renumbered).collect(), segments: Vec::new() }
    }

    /// For each row, the latest earlier row at the position before its own. Unlike a [`Segment`]'s history, this is
    /// also known in a run that skips positions.
    pub fn parents(&self) -> impl Iterator<Item = Option<usize>> {
        let mut latest = HashMap::new();
        self.rows.iter().map(move |row| {
            latest.insert(row.position, row.index);
            latest.get(&row.position.checked_sub(1)?).copied()
        })
    }

    /// The index of the segment that `row` is in.
    pub fn segment_of(&self, row: &Row) -> usize {
        self.segments.partition_point(|segment| segment.rows.end <= row.index)
    }

    /// The row that wrote each position of the cache as `step` leaves it, if the run has them all.
    pub fn history_after(&self, step: usize) -> Option<&[usize]> {
        let row = self.rows.get(self.rows.partition_point(|row| row.step < step))?;
        self.segments[self.segment_of(row)].history.get(..row.step_end())
    }
}

#[cfg(test)]
mod tests {
    use crate::{Schedule, Step};

    use super::Timeline;

    #[test]
    fn a_rollback_replaces_rows_and_a_gap_leaves_no_history() {
        let steps = [(0, 3), (3, 2), (4, 2), (100, 1), (1, 1)];
        let steps = steps.map(|(start, width)| Step { start, tokens: vec![7; width] }).to_vec();
        let histories: Vec<_> =
            Timeline::new(&Schedule { steps }).segments.into_iter().map(|s| s.history).collect();
        assert_eq!(histories, [vec![0, 1, 2, 3, 4], vec![0, 1, 2, 3, 5, 6], vec![], vec![0, 8]]);
    }

    #[test]
    fn a_row_follows_the_latest_row_of_the_position_before_it() {
        let steps = [(0, 3), (2, 2), (100, 2), (101, 1)];
        let steps = steps.map(|(start, width)| Step { start, tokens: vec![7; width] }).to_vec();
        let parents = Vec::from_iter(Timeline::new(&Schedule { steps }).parents());
        assert_eq!(parents, [None, Some(0), Some(1), Some(1), Some(3), None, Some(5), Some(5)]);
    }
}
