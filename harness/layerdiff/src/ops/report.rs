//! What the op suite found, as data and as text.

use std::fmt::{self, Formatter};

use layerdiff_core::Description;
use serde::Serialize;

use crate::case::Tested;
use crate::summary::{Finding, REPRODUCE, Section, Summary};
use crate::wording::{LISTED, count, grouped, list, titled};
use crate::{AnyBackend, Candidate, Error, OpFault, Verdict};

/// What a [`Suite`](crate::Suite) found. It prints as `layerdiff ops` shows it, and its JSON form is `--json`.
#[derive(Clone, Debug, Serialize)]
#[must_use = "a report holds the verdict; call `assert_passed` or read it"]
pub struct SuiteReport {
    /// The worst verdict of any run.
    pub verdict: Verdict,
    /// One for each backend.
    pub runs: Vec<SuiteRun>,
}

/// What was found on one backend.
#[derive(Clone, Debug, Serialize)]
pub struct SuiteRun {
    /// The backend's name.
    pub engine: String,
    /// The hardware that it ran on.
    pub device: Option<String>,
    /// The answer.
    pub verdict: Verdict,
    /// Why the run was skipped or is inconclusive.
    pub reason: Option<String>,
    /// Cases judged.
    pub judged: usize,
    /// Trials with cases that have no output or no right answer.
    pub unjudged: Vec<String>,
    /// Trials that the backend has no kernel for.
    pub unsupported: Vec<String>,
    /// One for each trial that failed.
    pub faults: Vec<OpFault>,
    /// Things that look odd but prove no fault.
    pub warnings: Vec<String>,
    /// Each trial that ran.
    pub trials: Vec<TrialOutcome>,
}

/// What came of one trial.
#[derive(Clone, Debug, Serialize)]
pub struct TrialOutcome {
    /// Such as `matmul::q4_k`.
    pub name: String,
    /// It is skipped if the backend supports none of the cases.
    pub verdict: Verdict,
    /// Cases judged.
    pub judged: usize,
    /// Cases that the backend declined, if it took any.
    pub unsupported: usize,
    /// A hash of the bits of all outputs, if it passed. It shows whether a change to a kernel changed any.
    pub digest: Option<String>,
}

impl TrialOutcome {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), verdict: Verdict::Skipped, judged: 0, unsupported: 0, digest: None }
    }
}

impl SuiteRun {
    pub(super) fn new(engine: String, device: Option<String>) -> Self {
        let (unjudged, unsupported, faults, warnings, trials) = Default::default();
        Self {
            engine,
            device,
            verdict: Verdict::Skipped,
            reason: None,
            judged: 0,
            unjudged,
            unsupported,
            faults,
            warnings,
            trials,
        }
    }

    pub(super) fn on(backend: Description) -> Self {
        Self::new(backend.name, Some(backend.device))
    }

    /// Counts a case of `trial`, and gives its fault.
    pub(super) fn count(&mut self, trial: &mut TrialOutcome, tested: Tested) -> Option<OpFault> {
        let (verdict, fault) = match tested {
            Tested::Unsupported => (Verdict::Skipped, None),
            Tested::Unjudged => (Verdict::Inconclusive, None),
            Tested::Failed(fault, _) => (Verdict::Fail, Some(*fault)),
            Tested::Passed { note, .. } => {
                let note = note.map(|note| format!("{}: {note}", trial.name));
                self.warnings.extend(note.filter(|note| !self.warnings.contains(note)));
                (Verdict::Pass, None)
            }
        };
        trial.verdict = trial.verdict.max(verdict);
        trial.judged += usize::from(matches!(verdict, Verdict::Pass | Verdict::Fail));
        trial.unsupported += usize::from(verdict == Verdict::Skipped);
        fault
    }

    pub(super) fn finish(mut self) -> Self {
        let named = |verdict| self.trials.iter().filter(move |trial| trial.verdict == verdict);
        let names = |verdict| named(verdict).map(|trial| trial.name.clone()).collect();
        (self.unjudged, self.unsupported) = (names(Verdict::Inconclusive), names(Verdict::Skipped));
        let declined: usize = named(Verdict::Pass).map(|trial| trial.unsupported).sum();
        if declined > 0 {
            self.warnings
                .push(format!("in the trials that passed, the backend declined {}", count(declined, "case")));
        }
        self.judged = self.trials.iter().map(|trial| trial.judged).sum();
        (self.verdict, self.reason) = match self.trials.iter().map(|trial| trial.verdict).max() {
            Some(verdict @ (Verdict::Pass | Verdict::Fail)) => (verdict, None),
            Some(Verdict::Inconclusive) => (
                Verdict::Inconclusive,
                Some("some cases have no right answer; look for NaN or infinity in their weights".to_owned()),
            ),
            _ => (Verdict::Inconclusive, Some("the backend has a kernel for none of these cases".to_owned())),
        };
        self
    }
}

impl SuiteReport {
    pub(super) fn new(runs: Vec<SuiteRun>) -> Self {
        let worst = runs.iter().map(|run| run.verdict).max().filter(|&verdict| verdict != Verdict::Skipped);
        Self { verdict: worst.unwrap_or(Verdict::Inconclusive), runs }
    }

    /// Opens each backend for `run`, or lists it as skipped.
    pub(super) fn of_each(
        backends: &[Candidate],
        run: impl Fn(usize, &Candidate, &mut AnyBackend) -> Result<SuiteRun, Error>,
    ) -> Result<Self, Error> {
        let runs = backends.iter().enumerate().map(|(index, candidate)| match candidate.open() {
            Err(Error::Unavailable { backend, reason }) if !candidate.is_required => {
                Ok(SuiteRun { reason: Some(reason), ..SuiteRun::new(backend, None) })
            }
            opened => run(index, candidate, &mut opened?),
        });
        Ok(Self::new(runs.collect::<Result<_, _>>()?))
    }

    /// # Panics
    /// With the whole report, unless the verdict is a pass.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.verdict == Verdict::Pass, "\n{self}");
    }
}

impl fmt::Display for SuiteReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.runs.iter().try_for_each(|run| run.section().fmt(f))
    }
}

impl From<&SuiteReport> for Summary {
    fn from(report: &SuiteReport) -> Self {
        let sections = report.runs.iter().map(SuiteRun::section).collect();
        Self { verdict: report.verdict, subject: "the op suite".to_owned(), sections, notes: Vec::new() }
    }
}

impl SuiteRun {
    fn section(&self) -> Section {
        let engine =
            self.device.iter().fold(self.engine.clone(), |name, device| format!("{name} ({device})"));
        let trials = count(self.trials.len() - self.unsupported.len(), "trial");
        let outcome = match self.verdict {
            Verdict::Pass => format!("{} in {trials}, none wrong", count(self.judged, "case")),
            Verdict::Fail => format!("{} of {trials} wrong", grouped(self.faults.len())),
            Verdict::Inconclusive | Verdict::Skipped => self.reason.clone().unwrap_or_default(),
        };
        let mut section = Section::new(&self.engine, self.verdict, format!("{engine}: {outcome}"));
        // A broken kernel is wrong in every format, and only its first faults are shrunk.
        let has_shrunk = self.faults.iter().any(|fault| fault.shrunk_to.is_some());
        let is_detailed = |&(index, fault): &(usize, &OpFault)| {
            if has_shrunk { fault.shrunk_to.is_some() } else { index < LISTED }
        };
        let (detailed, more): (Vec<_>, Vec<_>) = self.faults.iter().enumerate().partition(is_detailed);
        section.findings = detailed.into_iter().map(|(_, fault)| finding(fault)).collect();
        section
            .remarks
            .extend(titled("also wrong", list(&Vec::from_iter(more.iter().map(|(_, fault)| &fault.tap)))));
        section.left_out.extend(titled("not judged", list(&self.unjudged)));
        section.left_out.extend(titled("no kernel, so ignored", list(&self.unsupported)));
        section.note(&self.warnings);
        section
    }
}

fn finding(fault: &OpFault) -> Finding {
    let worst = fault.worst.as_ref().map(|worst| (worst, fault.precision));
    let mut finding =
        Finding::of_op(&fault.tap, fault.found_in.clone(), worst, &fault.pattern, &fault.causes);
    finding.advice.extend(fault.shrunk_to.iter().map(|case| format!("shrunk to: {case}")));
    let command = fault.reproduce.as_ref().map(|command| format!("{REPRODUCE}{command}"));
    finding.advice.extend(command.or_else(|| Some(format!("case: {}", fault.case.as_ref()?))));
    finding
}
