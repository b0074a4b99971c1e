//! The trials in which an op gets several sequences at once: ragged steps, shared prefixes, trees and a paged cache.

use layerdiff_core::{Append, Op, Schedule, ScheduleBuilder};

use super::spec::CaseSpec;
use super::trial::Trial;

/// The names of such trials end in these, for ops with a KV cache and for the others.
pub(super) const PAGED: &str = "paged";
pub(super) const BATCHED: &str = "batched";

/// For three slots, each step's first position and width in each.
const STEPS: [&[[(usize, usize); 3]]; 3] = [
    // Prompts of unequal length leave their last pages partly filled. One token of each follows, and then a mixed step.
    &[[(0, 19), (0, 3), (0, 32)], [(19, 1), (3, 1), (32, 1)], [(20, 1), (4, 14), (33, 2)]],
    // The second and the third sequence fork within a page and at the end of one, and later branches form a tree.
    &[[(0, 35), (18, 3), (16, 2)], [(35, 3), (36, 2), (37, 1)], [(38, 1), (38, 1), (38, 1)]],
    // Every sequence starts with a single token, and new ones take the pages of those that have ended.
    &[
        [(0, 1), (0, 1), (0, 1)],
        [(1, 17), (1, 1), (1, 9)],
        [(0, 2), (2, 16), (0, 1)],
        [(2, 1), (18, 1), (1, 1)],
    ],
];

/// The like of `trial` with several sequences, if its op can tell them apart.
pub(super) fn trial_of(trial: &Trial) -> Option<Trial> {
    let op = trial.op.as_ref().filter(|op| op.reads_position() && op.matrices().is_empty())?;
    let name = format!("{}::{}", trial.name, if op.cache_width().is_some() { PAGED } else { BATCHED });
    let listed = trial.listed.iter().cycle().zip(STEPS);
    let listed =
        listed.map(|(spec, steps)| CaseSpec { slots: 3, ..spec.clone().steps(steps.as_flattened()) });
    Some(Trial { name, listed: listed.collect(), has_sequences: true, ..trial.clone() })
}

/// The steps of `spec` for `op`. A start past the end of its own slot forks from the slot before, if that reaches it and the
/// op has a KV cache. Otherwise a sequence goes on from its end.
pub(super) fn schedule(op: &Op, spec: &CaseSpec) -> Schedule {
    let (mut builder, mut ends, mut tokens) = (ScheduleBuilder::default(), vec![0; spec.slots], 0..);
    for round in spec.steps.chunks(spec.slots) {
        let appends = Vec::from_iter(round.iter().enumerate().map(|(slot, &(start, length))| {
            let before = (slot + spec.slots - 1) % spec.slots;
            let (from, start) = match start {
                0 => (None, 0),
                _ if op.is_recurrent() => (None, ends[slot]),
                _ if start <= ends[slot] || !op.has_history() => (None, start),
                _ if start <= ends[before] => (Some(before), start),
                _ => (None, ends[slot]),
            };
            ends[slot] = start + length;
            Append { slot, from, start, length }
        }));
        builder
            .step(&Vec::from_iter(tokens.by_ref().take(appends.iter().map(|it| it.length).sum())), &appends);
    }
    builder.finish()
}
