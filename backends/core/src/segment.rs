//! How a call names the sequences of its step, and where their caches lie.

use std::ops::Range;

use crate::{Call, Layout, Op, View, ViewMut};

/// The positions in one page of a paged KV cache.
pub const PAGE: usize = 16;

/// Consecutive tokens of one sequence within a [`Call`].
///
/// Segments run in order. A later one may go on from an earlier one or fork from it, and never overwrites what that reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// Its rows of every view.
    pub rows: Range<usize>,
    /// The first token's position.
    pub start: usize,
    /// For an op with a KV cache, the sequence's pages: position `p` lies in row `pages[p / PAGE] · PAGE + p % PAGE` of each
    /// cache. Sequences may share their full pages. Without any, position `p` lies in row `p`.
    pub pages: Vec<usize>,
    /// A page whose first `start % PAGE` rows must first be copied to the page of `start`, where a sequence forks.
    pub copied: Option<usize>,
    /// For a recurrent op, the index of the sequence's own buffer in [`Call::state`].
    pub state: usize,
}

impl Segment {
    /// The positions of its tokens.
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.rows.len()
    }

    /// The row of a cache that holds `position`.
    pub fn cache_row(&self, position: usize) -> usize {
        self.pages.get(position / PAGE).map_or(position, |page| page * PAGE + position % PAGE)
    }

    /// Cuts `positions` into runs that lie side by side in a cache, and gives each with its rows there.
    pub fn cache_runs(&self, positions: Range<usize>) -> Vec<[Range<usize>; 2]> {
        let (mut runs, mut first) = (Vec::<[Range<usize>; 2]>::new(), positions.start);
        while first < positions.end {
            let end = if self.pages.is_empty() {
                positions.end
            } else {
                positions.end.min((first / PAGE + 1) * PAGE)
            };
            let rows = self.cache_row(first)..self.cache_row(end - 1) + 1;
            match runs.last_mut() {
                Some([held, held_rows]) if held_rows.end == rows.start => {
                    (held.end, held_rows.end) = (end, rows.end)
                }
                _ => runs.push([first..end, rows]),
            }
            first = end;
        }
        runs
    }

    /// The rows of a cache that are to be copied first, and those that take them.
    pub fn copy(&self) -> Option<[Range<usize>; 2]> {
        let (from, count) = (self.copied? * PAGE, self.start % PAGE);
        let to = self.cache_row(self.start - count);
        Some([from..from + count, to..to + count])
    }

    /// How many rows a cache needs for it.
    pub fn cache_length(&self) -> usize {
        let last = self.pages.iter().chain(&self.copied).max();
        last.map_or(self.start.saturating_add(self.rows.len()), |last| {
            last.saturating_add(1).saturating_mul(PAGE)
        })
    }
}

impl<B> Call<'_, B> {
    /// Its segments. A plain call has one, with no pages.
    pub fn all_segments(&self) -> Vec<Segment> {
        match self.segments {
            [] => vec![Segment { rows: 0..self.tokens.len(), start: self.start, ..Segment::default() }],
            segments => segments.to_vec(),
        }
    }

    /// A plain call of `op` on the rows and the state of one `segment`. Its caches are still paged as the segment says.
    pub fn part(&mut self, op: &Op, segment: &Segment) -> Call<'_, B> {
        let cut = |layout: Layout| Layout {
            offset: layout.offset + segment.rows.start * layout.stride,
            rows: segment.rows.len(),
            ..layout
        };
        let (skipped, count) = if op.is_recurrent() { (segment.state, 1) } else { (0, usize::MAX) };
        Call {
            tokens: &self.tokens[segment.rows.clone()],
            start: segment.start,
            segments: &[],
            inputs: self
                .inputs
                .iter()
                .map(|view| View { buffer: view.buffer, layout: cut(view.layout) })
                .collect(),
            state: self.state.iter_mut().skip(skipped).take(count).map(|buffer| &mut **buffer).collect(),
            output: ViewMut { buffer: self.output.buffer, layout: cut(self.output.layout) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Segment;

    #[test]
    fn pages_that_lie_side_by_side_form_one_run() {
        let segment = Segment { rows: 0..3, start: 50, pages: vec![4, 5, 1, 0], copied: Some(7), state: 0 };
        assert_eq!(segment.cache_runs(10..53), [[10..32, 74..96], [32..48, 16..32], [48..53, 0..5]]);
        assert_eq!((segment.copy(), segment.cache_length()), (Some([112..114, 0..2]), 128));
    }
}
