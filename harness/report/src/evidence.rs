//! What a pass means. Every command gathers [`Evidence`], and only [`Evidence::conclude`] turns that into a verdict.

use std::collections::BTreeSet;

use layerdiff_core::{Allow, Description, Precision};
use layerdiff_model::canonical_path;
use wildmatch::WildMatch;

use crate::{Coverage, Fault, Gap, Run, Verdict};

/// Patterns for the names of tensors that a user knowingly leaves unjudged. `*` is any text, and `?` one character.
#[derive(Clone, Debug, Default)]
pub struct Ignore(Vec<WildMatch>);

impl Ignore {
    /// These patterns and one more.
    #[must_use]
    pub fn with(mut self, pattern: &str) -> Self {
        self.0.push(WildMatch::new(pattern.trim()));
        self
    }

    /// Whether any of the patterns fits `name`.
    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name) || pattern.matches(&canonical_path(name)))
    }
}

/// All that a command found in one engine's run. The fields that [`Run`] has too mean the same here.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the fields of `Run` have the same names")]
pub struct Evidence {
    pub engine: String,
    pub device: Option<String>,
    pub precision: Option<Precision>,
    pub allow: Allow,
    pub judged: usize,
    pub coverage: Coverage,
    /// Those with a [`Fault::doubt`] prove nothing, and keep the run from passing.
    pub faults: Vec<Fault>,
    pub gaps: Vec<Gap>,
    /// What the command makes no claim about, such as a tap that only one of two traces has.
    pub out_of_scope: Vec<String>,
    pub warnings: Vec<String>,
    pub error: Option<String>,
}

impl Evidence {
    /// No evidence yet, about the engine of this name.
    pub fn new(engine: impl Into<String>) -> Self {
        Self { engine: engine.into(), ..Self::default() }
    }

    /// No evidence yet, about a backend that does or does not run on a GPU.
    pub fn of_backend(Description { name, device }: Description, gpu: Option<bool>) -> Self {
        Self { device: Some(device), coverage: Coverage { gpu, ..Coverage::default() }, ..Self::new(name) }
    }

    /// The faults that are proven.
    pub fn proven(&self) -> impl Iterator<Item = &Fault> {
        self.faults.iter().filter(|fault| fault.doubt.is_none())
    }

    /// A run fails if a fault is proven. It passes if something was judged, and there is no doubt and no gap that
    /// `ignore` does not cover. Anything else is inconclusive.
    pub fn conclude<D>(mut self, ignore: &Ignore, details: D) -> Run<D> {
        let (doubts, faults): (Vec<_>, Vec<_>) =
            self.faults.into_iter().partition(|fault| fault.doubt.is_some());
        if self.error.is_some() {
            self.gaps.insert(0, Gap::new("the engine stopped before the check was done"));
        }
        let (mut gaps, ignored) = without_ignored(self.gaps, ignore);
        if self.judged == 0 && gaps.is_empty() && faults.is_empty() {
            gaps.push(Gap::new("nothing was judged"));
        }
        let doubt = doubts.first().and_then(|Fault { tap, doubt, .. }| {
            Some(format!("{tap} differs, with no proof of a fault: {}", doubt.as_ref()?))
        });
        let (verdict, reason) = match doubt.or(gaps.first().map(Gap::sentence)) {
            _ if !faults.is_empty() => (Verdict::Fail, None),
            Some(reason) => (Verdict::Inconclusive, Some(reason)),
            None => (Verdict::Pass, None),
        };
        let unjudged = gaps.iter().flat_map(|gap| gap.taps.iter().cloned()).chain(self.out_of_scope);
        Run {
            engine: self.engine,
            device: self.device,
            verdict,
            reason,
            error: self.error,
            precision: self.precision,
            allow: self.allow.names(),
            judged: self.judged,
            coverage: self.coverage,
            unjudged: unjudged.collect(),
            gaps,
            ignored,
            faults,
            doubts,
            warnings: self.warnings,
            details,
        }
    }
}

/// The gaps, joined by their reasons, and the taps that were taken out of them.
fn without_ignored(all: Vec<Gap>, ignore: &Ignore) -> (Vec<Gap>, Vec<String>) {
    let (mut gaps, mut ignored, mut seen) = (Vec::<Gap>::new(), Vec::new(), BTreeSet::new());
    for mut gap in all {
        let is_of_taps = !gap.taps.is_empty();
        gap.taps.retain(|tap| seen.insert((tap.clone(), gap.can_be_ignored)));
        ignored.extend(gap.taps.extract_if(.., |tap| gap.can_be_ignored && ignore.matches(tap)));
        let is_like =
            |other: &&mut Gap| other.reason == gap.reason && other.can_be_ignored == gap.can_be_ignored;
        match gaps.iter_mut().find(is_like) {
            Some(other) => other.taps.append(&mut gap.taps),
            None if is_of_taps && gap.taps.is_empty() => {}
            None => gaps.push(gap),
        }
    }
    // A NaN says more than the tensors that it left unjudged.
    gaps.sort_by_key(|gap| gap.can_be_ignored || gap.taps.is_empty());
    (gaps, ignored)
}

impl<D: Default> Run<D> {
    /// The run of a backend that is not available.
    pub fn skipped(engine: &str, reason: &str) -> Self {
        let idle = Evidence::new(engine).conclude(&Ignore::default(), D::default());
        Self { verdict: Verdict::Skipped, reason: Some(reason.to_owned()), gaps: Vec::new(), ..idle }
    }
}
