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
const MAX_TRIES: usize = 4000;
const MAX_TIME: Duration = Duration::from_secs(30);

/// The smallest case that `fails`, starting from one that has failed. `finest` is the precision to end in.
pub(super) fn shrink(
    trial: &Trial,
    mut best: CaseSpec,
    finest: Precision,
    fails: &mut dyn FnMut(&CaseSpec) -> bool,
) -> CaseSpec {
    let (started, mut tries) = (Instant::now(), 0..MAX_TRIES);
    let mut ways = simplifications(trial, &best, finest);
    // The ways are tried in rotation, until none of them helps.
    let (mut next, mut unhelpful) = (0, 0);
    while unhelpful < ways.len() {
        let way = next % ways.len();
        (next, unhelpful) = (way + 1, unhelpful + 1);
        let mut specs =
            ways[way].iter().take_while(|_| tries.next().is_some() && started.elapsed() < MAX_TIME);
        if let Some(simpler) = specs.find(|spec| fails(spec)).cloned() {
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
    let mut ways =
        vec![Vec::from_iter(alone.chain(without).map(|steps| trial.fit(spec.clone().steps(&steps))))];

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
    let (plain, fine) = (spec.clone().fill(&ORDINARY), CaseSpec { precision: finest, ..spec.clone() });
    ways.push(Vec::from_iter((spec.fill != &ORDINARY).then_some(plain)));
    ways.push(Vec::from_iter((spec.precision != finest).then_some(fine)));
    ways
}

/// Each step's width and start, the cached rows, the op's sizes and the variant.
fn numbers(spec: &mut CaseSpec) -> Vec<&mut usize> {
    let steps = spec.steps.iter_mut().flat_map(|(start, width)| [width, start]);
    let sizes = spec.shape.sizes().into_iter().map(|(size, _)| size);
    steps.chain([&mut spec.cached]).chain(sizes).chain([&mut spec.variant]).collect()
}

/// Numbers below `now`, in order: all small ones, those at powers of two, and then ever nearer to it.
fn lower_values(now: usize) -> impl Iterator<Item = usize> {
    let edges = (7..32).flat_map(|power| [1 << power, (1 << power) + 1]);
    let nearer = (1..32).map(|halvings| now - (now >> halvings));
    BTreeSet::from_iter((0..=EACH_SIZE_UP_TO).chain(edges).chain(nearer).filter(|&number| number < now))
        .into_iter()
}
