//! Gives each sequence of a run a slot, and each slot its pages of the KV cache.

use std::collections::BTreeMap;

use layerdiff_core::{Append, PAGE, Schedule, Segment};

/// One step as the executor runs it.
#[derive(Clone, Debug)]
pub(crate) struct PlannedStep {
    pub tokens: Vec<u32>,
    /// Each segment of the step, with its slot and with its pages.
    pub segments: Vec<(Append, Segment)>,
}

impl PlannedStep {
    /// How many rows a paged cache needs for it, which are no fewer than its positions.
    pub fn cache_length(&self) -> usize {
        self.segments.iter().map(|(_, segment)| segment.cache_length()).max().unwrap_or(0)
    }

    /// One past the highest position.
    pub fn positions(&self) -> usize {
        self.segments.iter().map(|(append, _)| append.end()).max().unwrap_or(0)
    }
}

/// The steps of `schedule`. Several sequences get their pages out of order and with free ones between, as in a server
/// that has run for a while. Without a cache, they get none.
pub(crate) fn plan(schedule: &Schedule, has_cache: bool) -> Vec<PlannedStep> {
    let mut pages =
        Pages { is_shuffled: schedule.has_several_sequences(), is_unused: !has_cache, ..Pages::default() };
    let steps = schedule.steps.iter().zip(appends(schedule));
    steps.map(|(step, appends)| pages.plan(&step.tokens, &appends)).collect()
}

/// For each step, what its segments add to which slots. A slot is used again as soon as no later row needs what it holds,
/// so one sequence with rollbacks stays in slot 0.
pub(crate) fn appends(schedule: &Schedule) -> Vec<Vec<Append>> {
    if !schedule.has_several_sequences() {
        return schedule
            .steps
            .iter()
            .map(|step| vec![Append::to(0, step.start(), step.tokens.len())])
            .collect();
    }
    let parents = Vec::from_iter(schedule.parents());
    // The last row that has each row in its history.
    let mut last_use = Vec::from_iter(0..parents.len());
    for (row, parent) in parents.iter().enumerate().rev() {
        parent.iter().for_each(|&parent| last_use[parent] = last_use[parent].max(last_use[row]));
    }
    // The rows that each slot holds. Rows that the run lacks are left out.
    let (mut slots, mut all) = (Vec::<Vec<usize>>::new(), Vec::new());
    for (step, span) in schedule.spans() {
        let is_spare = |rows: &[usize]| rows.first().is_none_or(|&row| last_use[row] < span.start);
        let mut appends = Vec::new();
        for segment in step.segments() {
            let parent = parents[span.start + segment.start];
            let kept =
                |rows: &[usize]| parent.map_or(Some(0), |parent| Some(rows.binary_search(&parent).ok()? + 1));
            let own = slots.iter().position(|rows| kept(rows).is_some_and(|kept| is_spare(&rows[kept..])));
            let from = slots
                .iter()
                .position(|rows| kept(rows).is_some())
                .filter(|_| own.is_none() && parent.is_some());
            let slot = own.or_else(|| slots.iter().position(|rows| is_spare(rows))).unwrap_or(slots.len());
            slots.resize(slots.len().max(slot + 1), Vec::new());
            from.into_iter().for_each(|from| slots[slot] = slots[from].clone());
            let kept = kept(&slots[slot]).unwrap_or(0);
            slots[slot].truncate(kept);
            slots[slot].extend(span.start + segment.start..span.start + segment.end);
            appends.push(Append {
                slot,
                from,
                start: step.places[segment.start].position,
                length: segment.len(),
            });
        }
        all.push(appends);
    }
    all
}

/// The pages of a KV cache, and the slots that hold them.
#[derive(Default)]
pub(crate) struct Pages {
    /// The pages of each slot. One that has the first pages in their order, and is alone, is not listed.
    tables: BTreeMap<usize, Vec<usize>>,
    /// How many slots hold each page.
    holders: Vec<usize>,
    /// The positions in slot 0, for as long as it is the only slot in use.
    plain_length: usize,
    is_shuffled: bool,
    is_unused: bool,
}

impl Pages {
    /// Finds room for a step.
    pub fn plan(&mut self, tokens: &[u32], appends: &[Append]) -> PlannedStep {
        let is_plain = matches!(appends, [Append { slot: 0, from: None, .. }]);
        if !self.is_unused && self.tables.is_empty() && (self.is_shuffled || !is_plain) {
            self.holders = vec![1; self.plain_length.div_ceil(PAGE)];
            self.tables.insert(0, (0..self.holders.len()).collect());
        }
        let mut end = 0;
        let segment = |&append: &Append| {
            let (pages, copied) = self.take(append);
            end += append.length;
            (append, Segment { rows: end - append.length..end, start: append.start, pages, copied, state: 0 })
        };
        PlannedStep { tokens: tokens.to_vec(), segments: appends.iter().map(segment).collect() }
    }

    /// Lets other slots have the pages of `slot`.
    pub fn free(&mut self, slot: usize) {
        self.plain_length *= usize::from(slot != 0);
        self.tables
            .get_mut(&slot)
            .into_iter()
            .flat_map(|table| table.drain(..))
            .for_each(|page| self.holders[page] -= 1);
    }

    /// The slot's pages after `append`, and a page that it may no longer share.
    fn take(&mut self, append: Append) -> (Vec<usize>, Option<usize>) {
        if self.tables.is_empty() {
            self.plain_length = append.end();
            return (Vec::new(), None);
        }
        let source = self.tables.get(&append.from.unwrap_or(append.slot));
        let mut table =
            Vec::from_iter(source.into_iter().flatten().copied().take(append.start.div_ceil(PAGE)));
        table.iter().for_each(|&page| self.holders[page] += 1);
        self.free(append.slot);
        let copied = table.get(append.start / PAGE).copied().filter(|&page| self.holders[page] > 1);
        copied.iter().for_each(|&page| self.holders[page] -= 1);
        table.truncate(table.len() - copied.iter().len());
        let mut order = (0..).map(|index| if self.is_shuffled { index ^ 5 } else { index });
        while table.len() < append.end().div_ceil(PAGE) {
            let page = order.find(|&page| self.holders.get(page).is_none_or(|&it| it == 0)).unwrap_or(0);
            self.holders.resize(self.holders.len().max(page + 1), 0);
            self.holders[page] = 1;
            table.push(page);
        }
        self.tables.insert(append.slot, table.clone());
        (table, copied)
    }
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{Append, Schedule, ScheduleBuilder};

    use super::{appends, plan};

    fn random_schedule(rng: &mut fastrand::Rng) -> Schedule {
        let (mut builder, mut lengths) = (ScheduleBuilder::default(), [0; 4]);
        for _ in 0..8 {
            let mut step = Vec::new();
            for slot in Vec::from_iter((0..4).filter(|_| rng.bool())) {
                let from = Some(rng.usize(0..4)).filter(|&from| from != slot && rng.u8(0..4) == 0);
                let held = lengths[from.unwrap_or(slot)];
                let start = if rng.bool() { held } else { rng.usize(0..=held) };
                step.push(Append { slot, from, start, length: rng.usize(1..24) });
                lengths[slot] = step[step.len() - 1].end();
            }
            if !step.is_empty() {
                builder.step(&vec![0; step.iter().map(|append| append.length).sum()], &step);
            }
        }
        builder.finish()
    }

    #[test]
    fn the_slots_give_each_row_its_parent_and_the_pages_its_history() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (schedule, mut again) = (random_schedule(&mut rng), ScheduleBuilder::default());
            schedule
                .steps
                .iter()
                .zip(appends(&schedule))
                .for_each(|(step, own)| again.step(&step.tokens, &own));
            assert_eq!(again.finish(), schedule);

            let (parents, mut cache) = (Vec::from_iter(schedule.parents()), vec![usize::MAX; 4096]);
            for (step, (_, span)) in plan(&schedule, true).iter().zip(schedule.spans()) {
                for (_, segment) in &step.segments {
                    segment.copy().into_iter().for_each(|[from, to]| cache.copy_within(from, to.start));
                    let rows = segment.positions().zip(span.start + segment.rows.start..);
                    rows.for_each(|(position, row)| cache[segment.cache_row(position)] = row);
                }
                // A kernel may write for all segments before it attends for any.
                for (_, segment) in &step.segments {
                    let last = Some(span.start + segment.rows.end - 1);
                    let held = (0..segment.positions().end).rev().map(|at| cache[segment.cache_row(at)]);
                    assert!(held.eq(std::iter::successors(last, |&row| parents[row])));
                }
            }
        }
    }
}
