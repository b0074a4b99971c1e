//! Finds the smallest case that still fails.
//!
//! One number at a time is lowered, and its lower values are tried from the smallest up. Bisection, as proptest
//! does it, would miss the smallest shape, because a kernel that is wrong at a tile's edge fails and passes in turn.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use layerdiff_core::Precision;

use super::fill::ORDINARY;
use super::spec::CaseSpec;
use super::trial::Trial;

/// Every size up to this is tried, so that the edge of a tile is found exactly.
const EACH_SIZE_UP_TO: usize = 72;
/// The widths and starts of steps are lowered once there are no more steps than this.
const FEW_STEPS: usize = 16;
const MAX_TRIES: usize = 4000;
const MAX_TIME: Duration = Duration::from_secs(30);

/// The smallest case that `fails`, starting from one that has failed. `finest` is the precision to end in.
///
/// `fails` gives `None` for a case that the backend declines, which does not count as a try.
pub(super) fn shrink(
    trial: &Trial,
    mut best: CaseSpec,
    finest: Precision,
    fails: &mut dyn FnMut(&CaseSpec) -> Option<bool>,
) -> CaseSpec {
    let (started, mut tries) = (Instant::now(), 0);
    let mut ways = simplifications(trial, &best, finest);
    // The ways are tried in rotation, until none of them helps.
    let (mut next, mut unhelpful) = (0, 0);
    while unhelpful < ways.len() {
        let way = next % ways.len();
        (next, unhelpful) = (way + 1, unhelpful + 1);
        let still_fails = |spec: &&CaseSpec| {
            let has_failed =
                (tries < MAX_TRIES && started.elapsed() < MAX_TIME).then(|| fails(spec)).flatten();
            tries += usize::from(has_failed.is_some());
            has_failed == Some(true)
        };
        if let Some(simpler) = ways[way].iter().find(still_fails).cloned() {
            // Fewer steps may allow fewer still, and steps are the costly part.
            next = if simpler.steps.len() < best.steps.len() { 0 } else { next };
            (ways, unhelpful) = (simplifications(trial, &simpler, finest), 0);
            best = simpler;
        }
    }
    best
}

/// For each way to simplify `spec`, the cases that it gives, from the simplest on.
fn simplifications(trial: &Trial, spec: &CaseSpec, finest: Precision) -> Vec<Vec<CaseSpec>> {
    let steps = if spec.steps.len() > 1 { 0..spec.steps.len() } else { 0..0 };
    let alone = steps.clone().map(|step| vec![spec.steps[step]]);
    let without = steps.rev().map(|step| [&spec.steps[..step], &spec.steps[step + 1..]].concat());
    let with = |steps: Vec<_>| spec.clone().steps(&steps);
    // Of many narrow steps, as a kernel for decoding gets them, one is kept and the earlier ones are cached.
    let after_cache = spec.steps.iter().filter(|_| trial.has_cache() && spec.steps.len() > FEW_STEPS);
    let after_cache = after_cache.map(|&(start, width)| with(vec![(0, width)]).cached(spec.cached + start));
    let fewer = alone.map(with).chain(after_cache).chain(without.map(with));
    let mut ways = vec![Vec::from_iter(fewer.map(|spec| trial.fit(spec)))];

    for (index, &mut now) in numbers(&mut spec.clone()).into_iter().enumerate() {
        // Fitting may raise a number again, as to whole blocks, so many tries come to the same.
        let mut seen = BTreeSet::new();
        let lowered = lower_values(now).filter_map(|lower| {
            let mut spec = spec.clone();
            *numbers(&mut spec)[index] = lower;
            let mut spec = trial.fit(spec);
            let fitted = *numbers(&mut spec)[index];
            (fitted < now && seen.insert(fitted)).then_some(spec)
        });
        ways.push(lowered.collect());
    }
    for (index, (_, now)) in spec.sizes().into_iter().enumerate() {
        let equal = spec.equal_sizes(index);
        let lowered = lower_values(now).filter(|_| equal.len() > 1);
        let lowered = lowered.map(|lower| trial.fit(spec.clone().sized(&equal, lower)));
        ways.push(lowered.filter(|lowered| lowered.sizes()[index].1 < now).collect());
    }
    let (plain, fine) = (spec.clone().fill(&ORDINARY), CaseSpec { precision: finest, ..spec.clone() });
    ways.push(Vec::from_iter((spec.fill != &ORDINARY).then_some(plain)));
    ways.push(Vec::from_iter((spec.precision != finest).then_some(fine)));
    ways
}

/// Each step's width and start, the cached rows, the op's sizes and the variant.
fn numbers(spec: &mut CaseSpec) -> Vec<&mut usize> {
    let count = if spec.steps.len() > FEW_STEPS { 0 } else { FEW_STEPS };
    let steps = spec.steps.iter_mut().take(count).flat_map(|(start, width)| [width, start]);
    let sizes = spec.shape.sizes().into_iter().map(|(_, size, _)| size);
    steps.chain([&mut spec.cached]).chain(sizes).chain([&mut spec.variant]).collect()
}

/// Numbers below `now`, in order: all small ones, those at powers of two, and then ever nearer to it. The last
/// multiple of each power of two is among them, for a kernel that takes only such.
fn lower_values(now: usize) -> impl Iterator<Item = usize> {
    let edges = (7..32).flat_map(|power| [1 << power, (1 << power) + 1]);
    let nearer = (1..32).map(|halvings| now - (now >> halvings));
    let nearer = nearer.chain((1..32).map(|power| now.saturating_sub(1) >> power << power));
    BTreeSet::from_iter((0..=EACH_SIZE_UP_TO).chain(edges).chain(nearer).filter(|&number| number < now))
        .into_iter()
}
