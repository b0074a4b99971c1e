//! What the op suite found, as data and in words.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};

use layerdiff_core::{Allow, Backend, BackendError};
use layerdiff_report::summary::{ErrorRow, ErrorTable, Section};
use layerdiff_report::wording::{count, grouped, list, titled};
use layerdiff_report::{Details, Evidence, Gap, Ignore};
use serde::Serialize;

use crate::case::{Case, CaseResult, NotPassed, Passed};
use crate::{AnyBackend, Candidate, Error, Fault, Report, Run, Verdict};

const NO_RIGHT_ANSWER: &str = "a case has no right answer; look for NaN or infinity in its weights";

/// What a [`Suite`](crate::Suite) found.
pub type SuiteReport = Report<SuiteRun>;

/// The op suite makes its own input.
#[derive(Clone, Debug, Serialize)]
pub struct SuiteInput {}

/// The trials of one backend.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SuiteRun {
    /// Trials that the backend has no kernel for.
    pub unsupported: Vec<String>,
    /// Each trial that ran.
    pub trials: Vec<TrialOutcome>,
}

/// What came of one trial.
#[derive(Clone, Debug, Serialize)]
pub struct TrialOutcome {
    /// Such as `matmul::q4_k`.
    pub name: String,
    /// The worst of its cases. It is skipped if the backend supports none of them.
    pub verdict: Verdict,
    /// Cases judged.
    pub judged: usize,
    /// Cases that the backend declined, and for which no other was found, if it has a kernel for the trial.
    pub unsupported: usize,
    /// Cases that it declined, and in whose place the nearest that it takes was judged.
    pub replaced: usize,
    /// Cases that were emitted, and were gone when their folder was judged.
    pub deleted: usize,
    /// A hash of the bits of all outputs, if it passed. It shows whether a change to a kernel changed any.
    pub digest: Option<String>,
}

/// Collects the results of cases into the run of one backend.
pub(super) struct SuiteRunBuilder {
    /// What computed the outputs, with its device.
    pub engine: String,
    pub evidence: Evidence,
    pub trials: Vec<TrialOutcome>,
    /// For a trial and a kind of case that it needs, whether there was one.
    required: BTreeMap<(String, String), bool>,
}

impl SuiteRunBuilder {
    pub fn new(engine: &str) -> Self {
        let evidence = Evidence::new(engine);
        Self { engine: engine.to_owned(), evidence, trials: Vec::new(), required: BTreeMap::new() }
    }

    pub fn on(backend: &impl Backend, allow: Allow) -> Self {
        let evidence = Evidence { allow, ..Evidence::of_backend(backend.describe(), backend.is_gpu()) };
        Self { evidence, ..Self::new(&backend.describe().to_string()) }
    }

    /// The trial with this name, which starts out as skipped.
    pub fn trial(&mut self, name: &str) -> &mut TrialOutcome {
        let index = self.trials.iter().rposition(|trial| trial.name == name).unwrap_or_else(|| {
            let (name, verdict) = (name.to_owned(), Verdict::Skipped);
            let (judged, unsupported, replaced, deleted) = (0, 0, 0, 0);
            self.trials.push(TrialOutcome {
                name,
                verdict,
                judged,
                unsupported,
                replaced,
                deleted,
                digest: None,
            });
            self.trials.len() - 1
        });
        &mut self.trials[index]
    }

    /// Counts a case in its trial. It gives the case's fault back, for the caller to add to and report.
    pub fn count(&mut self, case: &Case, result: CaseResult) -> Result<Option<Fault>, Error> {
        let (verdict, fault) = match result {
            Ok(Passed { note, .. }) => {
                let note = note.map(|note| format!("{}: {note}", case.name));
                let warnings = &mut self.evidence.warnings;
                warnings.extend(note.filter(|note| !warnings.contains(note)));
                (Verdict::Pass, None)
            }
            Err(NotPassed::Failed(fault, _)) => (Verdict::Fail, Some(*fault)),
            Err(NotPassed::Backend(BackendError::Unsupported)) => (Verdict::Skipped, None),
            Err(NotPassed::Backend(cause)) => return Err(Error::of_backend(&self.engine, case, cause)),
            Err(NotPassed::Unjudged) => {
                self.count_unjudged(&case.name, NO_RIGHT_ANSWER);
                return Ok(None);
            }
        };
        self.evidence.coverage.precisions.extend((verdict != Verdict::Skipped).then_some(case.precision));
        let trial = self.trial(&case.name);
        trial.verdict = trial.verdict.max(verdict);
        trial.judged += usize::from(verdict != Verdict::Skipped);
        trial.unsupported += usize::from(verdict == Verdict::Skipped);
        Ok(fault)
    }

    /// Notes that a case of the trial `name` could not be judged.
    pub fn count_unjudged(&mut self, name: &str, reason: &str) {
        let trial = self.trial(name);
        trial.verdict = trial.verdict.max(Verdict::Inconclusive);
        self.evidence.gaps.push(Gap { can_be_ignored: false, ..Gap::at(name, reason) });
    }

    /// Notes a case's [requirement](super::Trial::requirement), and whether the case was there to meet it.
    pub fn require(&mut self, trial: &str, requirement: Option<String>, is_met: bool) {
        if let Some(kind) = requirement {
            *self.required.entry((trial.to_owned(), kind)).or_default() |= is_met;
        }
    }

    pub fn finish(mut self) -> Run<SuiteRun> {
        for ((name, kind), is_met) in std::mem::take(&mut self.required) {
            let has_run = matches!(self.trial(&name).verdict, Verdict::Pass | Verdict::Inconclusive);
            if has_run && !is_met {
                let remedy = "give --shape with sizes that the kernel takes";
                self.count_unjudged(&name, &format!("no {kind} ran; {remedy}"));
            }
        }
        let Self { mut evidence, trials, .. } = self;
        evidence.judged = trials.iter().map(|trial| trial.judged).sum();
        evidence.coverage.ops =
            trials.iter().filter(|trial| trial.judged > 0).map(|trial| trial.name.clone()).collect();
        if evidence.judged == 0 && evidence.gaps.is_empty() {
            evidence.gaps.push(Gap::new("the backend has a kernel for none of these cases"));
        }
        let skipped = trials.iter().filter(|trial| trial.verdict == Verdict::Skipped);
        let unsupported = skipped.map(|trial| trial.name.clone()).collect();
        evidence.conclude(&Ignore::default(), SuiteRun { unsupported, trials })
    }
}

impl SuiteRun {
    /// A row for each trial that ran.
    fn table(&self) -> ErrorTable {
        let ran = || self.trials.iter().filter(|trial| trial.verdict != Verdict::Skipped);
        let row = |trial: &TrialOutcome| {
            let (name, is_wrong) = (trial.name.clone(), trial.verdict == Verdict::Fail);
            ErrorRow { name, is_wrong, errors: Vec::new(), by_token: Vec::new() }
        };
        let counts = |of: fn(&TrialOutcome) -> usize| {
            ran().map(of).map(|cases| if cases == 0 { String::new() } else { grouped(cases) }).collect()
        };
        ErrorTable {
            caption: "Each row is a trial. One that fails stops at its first wrong case.",
            text_columns: vec![
                ("verdict", ran().map(|trial| trial.verdict.to_string()).collect()),
                ("cases judged", counts(|trial| trial.judged)),
                ("cases declined", counts(|trial| trial.unsupported + trial.replaced)),
            ],
            rows: ran().map(row).collect(),
            ..ErrorTable::default()
        }
    }

    /// Counts the cases that did not run as they were, as in `70 declined (25 replaced)`.
    pub(super) fn left_out(&self) -> Option<String> {
        let ran = || self.trials.iter().filter(|trial| trial.verdict != Verdict::Skipped);
        let replaced: usize = ran().map(|trial| trial.replaced).sum();
        let declined = replaced + ran().map(|trial| trial.unsupported).sum::<usize>();
        match (self.trials.iter().map(|trial| trial.deleted).sum(), declined, replaced) {
            (0, 0, _) => None,
            (0, _, 0) => Some(format!("{} declined", grouped(declined))),
            (0, ..) => Some(format!("{} declined ({} replaced)", grouped(declined), grouped(replaced))),
            (deleted, ..) => Some(format!("{} deleted", grouped(deleted))),
        }
    }
}

impl SuiteReport {
    pub(super) fn of(run: Run<SuiteRun>) -> Self {
        Self::new(SuiteInput {}, vec![run], Vec::new())
    }

    /// Opens each backend for `run`, or lists it as skipped.
    pub(super) fn of_each(
        backends: &[Candidate],
        run: impl Fn(usize, &Candidate, &mut AnyBackend) -> Result<Run<SuiteRun>, Error>,
    ) -> Result<Self, Error> {
        let runs = backends.iter().enumerate().map(|(index, candidate)| match candidate.open_or_skip()? {
            Ok(mut backend) => run(index, candidate, &mut backend),
            Err(reason) => Ok(Run::skipped(&candidate.name, &reason)),
        });
        Ok(Self::new(SuiteInput {}, runs.collect::<Result<_, _>>()?, Vec::new()))
    }
}

impl fmt::Display for SuiteInput {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("the op suite")
    }
}

impl Details for SuiteRun {
    type Subject = SuiteInput;

    fn outcome(run: &Run<Self>) -> String {
        let trials = count(run.trials.len() - run.unsupported.len(), "trial");
        let (cases, left_out) = (count(run.judged, "case"), run.left_out());
        match (run.faults.len(), left_out) {
            (0, None) => format!("{cases} in {trials}, none wrong"),
            (0, Some(left_out)) => format!("{cases} in {trials}, none wrong, {left_out}"),
            (wrong, _) => format!("{} of {trials} wrong", grouped(wrong)),
        }
    }

    fn add_to(section: &mut Section, run: &Run<Self>, _: &SuiteInput) {
        // The outcome is not in the first line if that has a reason to give, or no room.
        if let Some(left_out) = run.left_out().filter(|left_out| !section.headline.contains(left_out)) {
            section.headline =
                format!("{} judged, {left_out}; {}", count(run.judged, "case"), section.headline);
        }
        let is_emitted = run.trials.iter().any(|trial| trial.deleted > 0);
        let title = if is_emitted { "all cases deleted, so ignored" } else { "no kernel, so ignored" };
        section.left_out.extend(titled(title, list(&run.unsupported)));
        section.table = run.table();
    }
}
