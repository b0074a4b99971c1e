//! Which tokens an engine is fed, in which steps, and which token each one follows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::Serialize;

/// Where one token of a step stands.
///
/// Its *parent* is the row before it in its own history. That covers batches, rollbacks, shared prefixes, beams and trees
/// of drafts alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// How many tokens its history has before it.
    pub position: usize,
    /// How many rows before its own its parent lies. It is 0 for a sequence's first token, and for one whose history
    /// the run lacks.
    pub to_parent: usize,
    /// What else the engine was told about it.
    pub options: RowOptions,
}

/// What an engine may be told about a token besides its place. Only the judge takes these, and no backend does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RowOptions {
    /// Whether its embedding was given, as those of images and audio are.
    pub is_given: bool,
    /// Its frame, row and column in an image.
    pub image_cell: Option<[u32; 3]>,
    /// What RoPE adds to the positions of the sequence that this token starts, as where padding is counted.
    pub rope_offset: u32,
    /// Whether the caller's mask lets it see past a sliding window.
    pub ignores_window: bool,
}

/// Tokens that an engine computes at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// One for each token.
    pub places: Vec<Place>,
}

impl Step {
    /// The first token's position.
    pub fn start(&self) -> usize {
        self.places.first().map_or(0, |place| place.position)
    }

    /// One past the highest position.
    pub fn end(&self) -> usize {
        self.positions().max().map_or(0, |last| last + 1)
    }

    /// The tokens' positions.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.places.iter().map(|place| place.position)
    }

    /// Its segments, which are the longest runs of its rows in which each is the parent of the next.
    pub fn segments(&self) -> impl Iterator<Item = Range<usize>> {
        let lengths = self.places.chunk_by(|_, next| next.to_parent == 1).map(<[Place]>::len);
        lengths.scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end))
    }
}

/// Consecutive tokens that a step adds to one of an engine's slots. A slot holds the cache of one sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Append {
    /// The slot.
    pub slot: usize,
    /// Another slot, whose first `start` tokens replace all that this one holds. An earlier append of the same step may
    /// have put them there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<usize>,
    /// The first token's position. The slot drops what it holds from there on.
    pub start: usize,
    /// How many of the step's tokens it takes.
    pub length: usize,
}

impl Append {
    /// To `slot`, from no other.
    pub fn to(slot: usize, start: usize, length: usize) -> Self {
        Self { slot, from: None, start, length }
    }

    /// One past the last token's position.
    pub fn end(&self) -> usize {
        self.start + self.length
    }
}

/// Makes a [`Schedule`] of steps that append to slots.
#[derive(Clone, Debug, Default)]
pub struct ScheduleBuilder {
    steps: Vec<Step>,
    rows: usize,
    /// The position and the row of each token that a slot holds.
    slots: BTreeMap<usize, Vec<(usize, usize)>>,
}

impl ScheduleBuilder {
    /// Adds a step, whose `appends` take its `tokens` in order.
    pub fn step(&mut self, tokens: &[u32], appends: &[Append]) {
        let mut places = Vec::new();
        for append in appends {
            let source = append.from.map(|from| self.slots.get(&from).cloned().unwrap_or_default());
            let held = self.slots.entry(append.slot).or_default();
            source.into_iter().for_each(|source| *held = source);
            held.truncate(held.partition_point(|&(position, _)| position < append.start));
            for position in append.start..append.end() {
                let parent = held.last().filter(|&&(before, _)| before + 1 == position);
                let to_parent = parent.map_or(0, |(_, row)| self.rows - row);
                places.push(Place { position, to_parent, ..Place::default() });
                held.push((position, self.rows));
                self.rows += 1;
            }
        }
        self.steps.push(Step { tokens: tokens.to_vec(), places });
    }

    /// How many steps it has.
    pub fn steps(&self) -> usize {
        self.steps.len()
    }

    /// The steps so far.
    pub fn finish(self) -> Schedule {
        Schedule { steps: self.steps }
    }
}

/// The steps of a run. A tensor of the run has one row for each token of each step, in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// The steps, in the order in which they run.
    pub steps: Vec<Step>,
}

impl Schedule {
    /// Steps that follow each other from position 0.
    pub fn consecutive<'a>(steps: impl IntoIterator<Item = &'a [u32]>) -> Self {
        let mut schedule = Self::default();
        steps.into_iter().for_each(|tokens| schedule.push(tokens));
        schedule
    }

    /// Steps of one sequence, each with the position of its first token. One that an earlier step has passed is a rollback.
    pub fn starting_at(steps: impl IntoIterator<Item = (usize, impl AsRef<[u32]>)>) -> Self {
        let mut builder = ScheduleBuilder::default();
        for (start, tokens) in steps {
            builder.step(tokens.as_ref(), &[Append::to(0, start, tokens.as_ref().len())]);
        }
        builder.finish()
    }

    /// Adds a step that goes on from the last row.
    pub fn push(&mut self, tokens: &[u32]) {
        let last = self.steps.iter().rev().find_map(|step| step.places.last());
        let positions = (last.map_or(0, |place| place.position + 1)..).take(tokens.len());
        let place = |position| Place { position, to_parent: usize::from(position > 0), ..Place::default() };
        self.steps.push(Step { tokens: tokens.to_vec(), places: positions.map(place).collect() });
    }

    /// Tokens in all steps.
    pub fn rows(&self) -> usize {
        self.steps.iter().map(|step| step.tokens.len()).sum()
    }

    /// The place of each row.
    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.steps.iter().flat_map(|step| &step.places)
    }

    /// Each row's parent, if it has one among these steps.
    pub fn parents(&self) -> impl Iterator<Item = Option<usize>> {
        let parent = |(row, place): (usize, &Place)| row.checked_sub(place.to_parent).filter(|&it| it < row);
        self.places().enumerate().map(parent)
    }

    /// One past the highest position.
    pub fn positions(&self) -> usize {
        self.steps.iter().map(Step::end).max().unwrap_or(0)
    }

    /// How many histories it has, which is the number of rows that no other follows.
    pub fn sequences(&self) -> usize {
        self.rows() - BTreeSet::from_iter(self.parents().flatten()).len()
    }

    /// Whether the run lacks the history of some row.
    pub fn has_gaps(&self) -> bool {
        self.places().zip(self.parents()).any(|(place, parent)| place.position > 0 && parent.is_none())
    }

    /// Whether any row has [options](RowOptions).
    pub fn has_options(&self) -> bool {
        self.places().any(|place| place.options != RowOptions::default())
    }

    /// Whether it has several sequences at once, so that one cache with rollbacks could not run it.
    pub fn has_several_sequences(&self) -> bool {
        let alone = Self::starting_at(self.steps.iter().map(|step| (step.start(), &step.tokens)));
        self.places().zip(alone.places()).any(|(a, b)| (a.position, a.to_parent) != (b.position, b.to_parent))
    }

    /// The positions that lie before each point at which a history forks, summed over the forks. Judging keeps a list of
    /// those, so a reader of files bounds this.
    pub fn shared_positions(&self) -> usize {
        let mut has_child = vec![false; self.rows()];
        let forks = self.places().zip(self.parents()).filter(|(_, parent)| {
            parent.is_some_and(|parent| std::mem::replace(&mut has_child[parent], true))
        });
        let rows = self.rows();
        forks.map(|(place, _)| place.position.min(rows)).sum()
    }

    /// Each step with its rows.
    pub fn spans(&self) -> impl Iterator<Item = (&Step, Range<usize>)> {
        self.steps.iter().scan(0, |row, step| {
            let first = *row;
            *row += step.tokens.len();
            Some((step, first..*row))
        })
    }

    /// The run with only these `rows`, which must be in order. Each stays in its step, and keeps its parent if that is
    /// among them.
    pub fn select(&self, rows: &[usize]) -> Self {
        let mut first = 0;
        let part = |(step, span): (&Step, Range<usize>)| {
            let own = first..rows.partition_point(|&row| row < span.end);
            let kept = |at: usize| {
                let (row, place) = (rows[at], step.places[rows[at] - span.start]);
                let parent =
                    row.checked_sub(place.to_parent).and_then(|parent| rows.binary_search(&parent).ok());
                (step.tokens[row - span.start], Place { to_parent: parent.map_or(0, |it| at - it), ..place })
            };
            first = own.end;
            let (tokens, places) = own.clone().map(kept).unzip();
            (!own.is_empty()).then_some(Step { tokens, places })
        };
        Self { steps: self.spans().filter_map(part).collect() }
    }

    /// The same rows in fewer steps: a step is joined to the one before if it goes on from that one's last row.
    pub fn joined(&self) -> Self {
        let mut steps: Vec<Step> = Vec::new();
        for step in &self.steps {
            match steps.last_mut().filter(|_| step.places.first().is_some_and(|place| place.to_parent == 1)) {
                Some(last) => {
                    last.tokens.extend(&step.tokens);
                    last.places.extend(&step.places);
                }
                None => steps.push(step.clone()),
            }
        }
        Self { steps }
    }
}

#[cfg(test)]
mod tests {
    use super::{Append, Schedule, ScheduleBuilder};

    #[test]
    fn a_row_follows_the_latest_row_of_the_position_before_it() {
        let steps = [(0, 3), (2, 2), (100, 2), (101, 1), (1, 1)];
        let schedule = Schedule::starting_at(steps.map(|(start, width)| (start, vec![7; width])));
        let parents = [None, Some(0), Some(1), Some(1), Some(3), None, Some(5), Some(5), Some(0)];
        assert_eq!(Vec::from_iter(schedule.parents()), parents);
        assert!(schedule.has_gaps() && !schedule.has_several_sequences());
    }

    #[test]
    fn a_fork_follows_a_row_of_its_source_and_keeps_that_in_a_selection() {
        let mut builder = ScheduleBuilder::default();
        builder.step(&[7; 5], &[Append::to(0, 0, 3), Append { from: Some(0), ..Append::to(1, 1, 2) }]);
        builder.step(&[7; 2], &[Append::to(0, 3, 1), Append::to(1, 3, 1)]);
        let schedule = builder.finish();
        let parents = [None, Some(0), Some(1), Some(0), Some(3), Some(2), Some(4)];
        assert_eq!(Vec::from_iter(schedule.parents()), parents);
        assert!(schedule.has_several_sequences());
        assert_eq!(schedule.select(&[0, 3, 4, 6]), Schedule::consecutive([&[7; 3][..], &[7]]));
    }
}
