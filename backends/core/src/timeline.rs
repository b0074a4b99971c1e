//! The rows of a run, and the history that each of them sees.

use crate::{Place, Schedule};

/// One token of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// Its row in every tensor of the run.
    pub index: usize,
    /// The token id.
    pub token: u32,
    /// How many tokens its history has before it.
    pub position: usize,
    /// The index of its [history](Timeline::histories). A row has its parent's, unless an earlier row has taken that.
    pub sequence: usize,
    /// Whether the run has [several sequences at once](Schedule::has_several_sequences).
    pub has_neighbours: bool,
    /// The index of its step.
    pub step: usize,
    /// Its index among the rows of its step.
    pub in_step: usize,
    /// The tokens in its step, of all sequences.
    pub step_width: usize,
    /// The position at which its [segment](crate::Step::segments) of the step starts.
    pub step_start: usize,
    /// The tokens in that segment.
    pub own_width: usize,
    /// What RoPE adds to the positions of its sequence.
    pub rope_offset: usize,
    /// The position that RoPE takes on each of M-RoPE's axes. They differ only in an image.
    pub rotary: [usize; 3],
    /// One past the position of the last token of its image, or else of its own.
    pub image_end: usize,
    /// Whether its embedding was given.
    pub is_given: bool,
    /// Whether it sees past a sliding window.
    pub ignores_window: bool,
}

impl Row {
    /// One past the position of its segment's last token.
    pub fn step_end(&self) -> usize {
        self.step_start + self.own_width
    }

    /// Whether its position says all about its angles and the keys that it sees.
    pub fn is_plain(&self) -> bool {
        self.rotary == [self.position; 3]
            && self.rope_offset == 0
            && self.image_end == self.position + 1
            && !self.ignores_window
    }

    /// Its sequence, where a report has to name that.
    pub fn named_sequence(&self) -> Option<usize> {
        self.has_neighbours.then_some(self.sequence)
    }
}

/// A [`Schedule`] spelled out row by row.
#[derive(Clone, Debug)]
pub struct Timeline {
    /// The steps.
    pub schedule: Schedule,
    /// One for each token of each step.
    pub rows: Vec<Row>,
    /// For each sequence, the row at each position. It is empty if the run lacks the first of those.
    pub histories: Vec<Vec<usize>>,
}

impl Timeline {
    /// The rows and histories of `schedule`.
    pub fn new(schedule: &Schedule) -> Self {
        let mut timeline = Self { schedule: schedule.clone(), rows: Vec::new(), histories: Vec::new() };
        let (parents, has_neighbours) =
            (Vec::from_iter(schedule.parents()), schedule.has_several_sequences());
        let (mut has_child, mut turns) = (vec![false; parents.len()], Vec::<Turn>::new());
        for (step, own) in schedule.steps.iter().enumerate() {
            for segment in own.segments() {
                let places = &own.places[segment.clone()];
                for ((in_step, place), image_end) in segment.zip(places).zip(image_ends(places)) {
                    let index = timeline.rows.len();
                    let is_first_child =
                        parents[index].is_some_and(|it| !std::mem::replace(&mut has_child[it], true));
                    turns.push(Turn::after(parents[index].map(|parent| turns[parent]), place));
                    let sequence = timeline.extend(index, place.position, parents[index], is_first_child);
                    timeline.rows.push(Row {
                        index,
                        token: own.tokens[in_step],
                        position: place.position,
                        sequence,
                        has_neighbours,
                        step,
                        in_step,
                        step_width: own.tokens.len(),
                        step_start: places[0].position,
                        own_width: places.len(),
                        rope_offset: parents[index]
                            .map_or(place.options.rope_offset as usize, |it| timeline.rows[it].rope_offset),
                        rotary: turns[index].rotary,
                        image_end,
                        is_given: place.options.is_given,
                        ignores_window: place.options.ignores_window,
                    });
                }
            }
        }
        timeline
    }

    /// Puts a row at the end of its parent's history, or of a new one, and gives the index of that.
    fn extend(&mut self, row: usize, position: usize, parent: Option<usize>, is_first_child: bool) -> usize {
        let sequence = match parent.map(|parent| self.rows[parent].sequence) {
            Some(sequence) if is_first_child => sequence,
            source => {
                let shared = source.and_then(|source| self.histories[source].get(..position));
                self.histories.push(shared.unwrap_or_default().to_vec());
                self.histories.len() - 1
            }
        };
        if self.histories[sequence].len() == position {
            self.histories[sequence].push(row);
        }
        sequence
    }

    /// These rows as a run of their own, for ops that look at no other row.
    pub fn select(&self, rows: &[usize]) -> Self {
        let renumbered = rows.iter().enumerate().map(|(index, &row)| Row { index, ..self.rows[row] });
        Self { schedule: self.schedule.select(rows), rows: renumbered.collect(), histories: Vec::new() }
    }

    /// The row at each position of the history of `row`, up to the end of its segment, if the run has them all.
    pub fn history_of(&self, row: &Row) -> Option<&[usize]> {
        self.histories.get(row.sequence)?.get(..row.step_end())
    }

    /// The row that wrote each position of the cache as `step` leaves it, if that step has one sequence.
    pub fn history_after(&self, step: usize) -> Option<&[usize]> {
        let row = self.rows.get(self.rows.partition_point(|row| row.step < step))?;
        self.history_of(row).filter(|_| row.own_width == row.step_width)
    }
}

/// The positions that M-RoPE gives a token. An image's cells count from where the text before it has come to, and the
/// text after it goes on from the highest of them.
#[derive(Clone, Copy)]
struct Turn {
    rotary: [usize; 3],
    /// Where the token's image starts, if it is in one.
    origin: Option<usize>,
    next: usize,
}

impl Turn {
    fn after(parent: Option<Self>, place: &Place) -> Self {
        let next = parent.map_or(place.position + place.options.rope_offset as usize, |parent| parent.next);
        let Some(cell) = place.options.image_cell else {
            return Self { rotary: [next; 3], origin: None, next: next + 1 };
        };
        let origin = parent.and_then(|parent| parent.origin).filter(|_| cell != [0; 3]).unwrap_or(next);
        let rotary = cell.map(|index| origin + index as usize);
        Self { rotary, origin: Some(origin), next: rotary.iter().fold(next, |next, own| next.max(own + 1)) }
    }
}

/// [`Row::image_end`] for each row of a segment.
fn image_ends(places: &[Place]) -> impl Iterator<Item = usize> {
    let goes_on = |a: &Place, b: &Place| {
        a.options.image_cell.is_some() && b.options.image_cell.is_some_and(|cell| cell != [0; 3])
    };
    places
        .chunk_by(goes_on)
        .flat_map(|image| std::iter::repeat_n(image[0].position + image.len(), image.len()))
}

#[cfg(test)]
mod tests {
    use super::Timeline;
    use crate::{Append, Schedule, ScheduleBuilder};

    #[test]
    fn a_rollback_replaces_rows_and_a_gap_leaves_no_history() {
        let steps = [(0, 3), (3, 2), (4, 2), (100, 1), (1, 1)].map(|(start, width)| (start, vec![7; width]));
        let histories = Timeline::new(&Schedule::starting_at(steps)).histories;
        assert_eq!(histories, [vec![0, 1, 2, 3, 4], vec![0, 1, 2, 3, 5, 6], vec![], vec![0, 8]]);
    }

    #[test]
    fn sequences_that_take_turns_keep_their_histories() {
        let mut builder = ScheduleBuilder::default();
        builder.step(&[7; 3], &[Append::to(0, 0, 2), Append::to(1, 0, 1)]);
        builder.step(&[7; 2], &[Append::to(1, 1, 1), Append::to(0, 2, 1)]);
        assert_eq!(Timeline::new(&builder.finish()).histories, [vec![0, 1, 4], vec![2, 3]]);
    }

    /// The expected positions are those of `get_rope_index` in transformers' Qwen2-VL, for an image of 2 by 3 cells.
    #[test]
    fn an_image_takes_as_many_positions_as_its_longest_side() {
        let mut schedule = Schedule::consecutive([&[7; 9][..], &[7]]);
        for (place, index) in schedule.steps[0].places[2..8].iter_mut().zip(0..) {
            place.options.image_cell = Some([0, index / 3, index % 3]);
        }
        let rows = Timeline::new(&schedule).rows;
        let axis = |axis: usize| Vec::from_iter(rows.iter().map(|row| row.rotary[axis]));
        assert_eq!(axis(0), [0, 1, 2, 2, 2, 2, 2, 2, 5, 6]);
        assert_eq!(axis(1), [0, 1, 2, 2, 2, 3, 3, 3, 5, 6]);
        assert_eq!(axis(2), [0, 1, 2, 3, 4, 2, 3, 4, 5, 6]);
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row.image_end)), [1, 2, 8, 8, 8, 8, 8, 8, 9, 10]);
    }
}
