//! The steps with several sequences that the default check ends with.

use layerdiff_core::{Append, Schedule, ScheduleBuilder};
use layerdiff_model::Graph;

use crate::random::splitmix;

/// The positions that the other sequences reach, and those that the first one gains.
const OTHERS_REACH: usize = 24;
const FIRST_GAINS: usize = 3;

/// `schedule`, which has one sequence, and then what a server does beside that sequence.
pub(crate) fn with_other_sequences(schedule: &Schedule, graph: &Graph) -> Schedule {
    let (end, limit) = (schedule.positions(), graph.positions.unwrap_or(usize::MAX));
    let to = Append::to;
    let fork = |from, slot, start, length| Append { from: Some(from), ..to(slot, start, length) };
    let steps: [&[Append]; 5] = [
        // Two prompts arrive while the first sequence decodes, and then all three decode.
        &[to(0, end, 1), to(1, 0, 19), to(2, 0, 3)],
        &[to(2, 3, 1), to(0, end + 1, 1), to(1, 19, 1)],
        // A prompt shares a page and a part of the next with another.
        &[fork(1, 3, 17, 4), to(2, 4, 1)],
        // A tree of drafts forks twice.
        &[to(1, 20, 3), fork(1, 4, 21, 2), fork(4, 5, 22, 1)],
        // A new prompt takes the pages of one that has ended, and a branch of the tree goes on.
        &[to(2, 0, 5), to(3, 21, 1), to(4, 23, 1), to(0, end + 2, 1)],
    ];
    let mut builder = ScheduleBuilder::default();
    schedule
        .steps
        .iter()
        .for_each(|step| builder.step(&step.tokens, &[to(0, step.start(), step.tokens.len())]));
    let mut tokens = (0..).map(|index| (splitmix(1, index) % graph.vocabulary as u64) as u32);
    for step in steps.into_iter().filter(|_| OTHERS_REACH <= limit) {
        let appends =
            Vec::from_iter(step.iter().copied().filter(|it| it.slot > 0 || end + FIRST_GAINS <= limit));
        builder
            .step(&Vec::from_iter(tokens.by_ref().take(appends.iter().map(|it| it.length).sum())), &appends);
    }
    builder.finish()
}
