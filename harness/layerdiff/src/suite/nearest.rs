//! Finds the case that is nearest to one which a backend declines, among those that it takes.
//!
//! A backend only says yes or no, and its condition may bind every size at once, so changing one size of a declined case
//! shows nothing. The search therefore starts from a *base*: a small case that the backend takes, found among the usual
//! sizes. From there it moves the variant, each size and then the steps as close to the wanted case as the backend allows.

use std::collections::BTreeSet;

use layerdiff_core::{Backend, Precision};

use super::Suite;
use super::spec::{CaseSpec, Origin};
use super::steps::StepRule;
use super::trial::Trial;
use crate::case::has_kernel;

/// Lengths of rows and heads that kernels are written for, from the most usual on.
const USUAL_LENGTHS: [usize; 10] = [64, 128, 32, 256, 512, 96, 80, 192, 576, 1024];
const USUAL_COUNTS: [usize; 4] = [1, 2, 4, 8];
/// A size whose range ends here or before is a count, as of heads, and not a length.
const MAX_COUNT: usize = 16;

/// Whether `backend` has a kernel for the op of `spec`. It may still decline a step.
pub(super) fn is_prepared(spec: &CaseSpec, backend: &mut impl Backend) -> bool {
    has_kernel(backend, &spec.blank_stages(), spec.precision)
}

/// Cases of one token in each variant, with usual sizes. Their counts are equal, and so are their lengths after the first.
pub(super) fn usual_cases(trial: &Trial, precision: Precision) -> impl Iterator<Item = CaseSpec> {
    let first = CaseSpec { precision, ..trial.fit(trial.listed[0].clone()) }.cached(0);
    let (variants, mut seen) = (first.variants(), BTreeSet::new());
    let lengths = USUAL_LENGTHS.into_iter().flat_map(|length| [[length, USUAL_LENGTHS[0]], [length, length]]);
    let counts =
        [false, true].into_iter().flat_map(|has_options| USUAL_COUNTS.map(|count| (has_options, count)));
    let choices = counts.flat_map(move |counts| lengths.clone().map(move |lengths| (counts, lengths)));
    let shapes = choices.map(move |((has_options, count), [mut length, later_length])| {
        let mut spec = first.clone().steps(&vec![(0, 1); first.slots]);
        for (_, size, range) in spec.shape.sizes() {
            *size = match range {
                _ if range.contains(&0) && !has_options => 0,
                _ if *range.end() <= MAX_COUNT => count,
                _ => std::mem::replace(&mut length, later_length),
            };
        }
        spec
    });
    let shapes = shapes.filter(move |spec| seen.insert(spec.sizes()));
    shapes.flat_map(move |spec| spec.each_variant(variants)).map(|spec| trial.fit(spec))
}

/// Searches among the cases of one trial, on one backend.
pub(super) struct Nearest<'a> {
    suite: &'a Suite,
    trial: &'a Trial,
    /// For each type of activation that was asked about, its base, or `None` if the backend takes no case in it.
    bases: Vec<(Precision, Option<CaseSpec>)>,
    /// The rule that last made steps fit, which is tried before the others.
    last_rule: StepRule,
}

impl<'a> Nearest<'a> {
    pub fn new(suite: &'a Suite, trial: &'a Trial) -> Self {
        Self { suite, trial, bases: Vec::new(), last_rule: StepRule::ANY }
    }

    /// The nearest case to `wanted` that `backend` takes. It has the same values, and every size that the user gave.
    pub fn find(&mut self, wanted: &CaseSpec, backend: &mut impl Backend) -> Option<CaseSpec> {
        let (trial, base) = (self.trial, self.base(wanted.precision, backend)?);
        let variants = base.variants();
        let mut variants = (0..variants).map(|step| base.clone().variant((wanted.variant + step) % variants));
        let spec = variants.find(|spec| spec.variant == base.variant || self.takes(spec, backend))?;
        let CaseSpec { shape, variant, .. } = self.with_sizes_near(spec, wanted, backend);

        let spec = CaseSpec { shape, variant, ..wanted.clone() };
        let (mut seen, rules) = (BTreeSet::new(), [StepRule::ANY, self.last_rule].into_iter());
        let (rule, spec) = rules.chain(StepRule::all()).find_map(|rule| {
            let spec = spec.clone().steps(&rule.apply(&wanted.steps, trial.has_history())).cached(0);
            (seen.insert(spec.steps.clone()) && self.takes(&spec, backend)).then_some((rule, spec))
        })?;
        if rule != StepRule::ANY {
            self.last_rule = rule;
        }
        let mut caches = values_near(wanted.cached, 0).map(|cached| spec.clone().cached(cached));
        let spec = trial.fit(caches.find(|spec| self.takes(spec, backend)).unwrap_or(spec));
        match &wanted.origin {
            Origin::Given(shape) => shape.holds_in(&spec).then_some(spec),
            _ => Some(spec),
        }
    }

    fn takes(&self, spec: &CaseSpec, backend: &mut impl Backend) -> bool {
        let spec = self.trial.fit(spec.clone());
        !spec.is_too_large()
            && is_prepared(&spec, backend)
            && !self.trial.blank_case(&spec).is_declined_by(backend)
    }

    fn base(&mut self, precision: Precision, backend: &mut impl Backend) -> Option<CaseSpec> {
        if let Some((_, base)) = self.bases.iter().find(|(known, _)| *known == precision) {
            return base.clone();
        }
        // A kernel for one model's sizes takes none of the usual cases, but may take one of the trial's own.
        let own = self.suite.specs(self.trial).filter(|spec| spec.precision == precision);
        // A kernel may need the keys to fill whole tiles.
        let widths = if self.trial.has_cache() { &[1, 4, 32, 256][..] } else { &[1, 4, 32] };
        let taken = usual_cases(self.trial, precision).chain(own).find_map(|spec| {
            is_prepared(&spec, backend).then_some(())?;
            let steps =
                widths.iter().map(|&width| spec.clone().cached(0).steps(&vec![(0, width); spec.slots]));
            steps.chain([spec.clone()]).find(|spec| self.takes(spec, backend))
        });
        // In a small base, one size can grow without meeting a limit on the product of several.
        let base = taken.map(|spec| {
            let smallest = self.trial.fit(spec.clone().sized(&Vec::from_iter(0..spec.sizes().len()), 0));
            self.trial.fit(self.with_sizes_near(spec, &smallest, backend))
        });
        self.bases.push((precision, base.clone()));
        base
    }

    /// Moves each size of `spec`, which the backend takes, towards that of `wanted`: alone, or else with its equals.
    fn with_sizes_near(&self, mut spec: CaseSpec, wanted: &CaseSpec, backend: &mut impl Backend) -> CaseSpec {
        for (index, (_, size)) in wanted.sizes().into_iter().enumerate() {
            let (now, equal) = (spec.sizes()[index].1, spec.equal_sizes(index));
            let groups = [&equal[..1], &equal[..]];
            let mut moved = values_near(size, now).flat_map(|value| {
                let groups = groups.into_iter().take(equal.len());
                Vec::from_iter(groups.map(|indices| spec.clone().sized(indices, value)))
            });
            if let Some(nearer) = moved.find(|spec| self.takes(spec, backend)) {
                spec = nearer;
            }
        }
        spec
    }
}

/// The values that kernels tend to take and that are nearer to `wanted` than `now` is, from the nearest on.
///
/// Those up to twice as large come before any smaller one, so that a case which is past some limit stays past it.
fn values_near(wanted: usize, now: usize) -> impl Iterator<Item = usize> {
    let powers = (0..18).map(|power| 1_usize << power);
    let rounded = powers.flat_map(|tile| [tile, wanted.next_multiple_of(tile), wanted / tile * tile]);
    let all = BTreeSet::from_iter(rounded.chain(0..=MAX_COUNT).chain(USUAL_LENGTHS).chain([now]));
    let distance = |&value: &usize| {
        let ratio = (value.max(wanted) + 1) as f64 / (value.min(wanted) + 1) as f64;
        // Positive floats have the order of their bits.
        (!(wanted..=2 * wanted).contains(&value), ratio.to_bits())
    };
    let mut all = Vec::from_iter(all);
    all.sort_by_key(distance);
    all.into_iter().take_while(move |&value| value != now)
}
