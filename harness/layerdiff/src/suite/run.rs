//! Runs trials on a backend, and shrinks and saves the first failure of each.

use layerdiff_core::{Allow, Backend, BackendError};

use super::Suite;
use super::nearest::{self, Nearest};
use super::report::{SuiteReport, SuiteRun, SuiteRunBuilder};
use super::seed::Seed;
use super::shrink::shrink;
use super::spec::CaseSpec;
use super::trial::Trial;
use crate::case::{CaseResult, NotPassed, Passed, SavedFault, note_saved};
use crate::progress::SILENT;
use crate::{Candidate, Case, Error, Fault, Gap, Progress, Run, Verdict};

/// A broken kernel fails in every format, so only this many faults of one op are shrunk and saved.
const MAX_SHRUNK_FAULTS: usize = 2;
pub(super) const NEVER_RAN: &str = "it was asked for, and the backend has no kernel for it or declines all of its cases; leave it out, or give a --shape that it takes";

impl Suite {
    /// Runs every trial on one backend.
    pub fn run(&self, mut backend: impl Backend) -> Result<SuiteReport, Error> {
        Ok(SuiteReport::of(self.run_trials(&self.chosen()?, &mut backend, None, SILENT)?))
    }

    /// Runs every trial on each backend. One that is missing is listed as skipped.
    pub fn run_all(&self, backends: &[Candidate], progress: Progress) -> Result<SuiteReport, Error> {
        let trials = self.chosen()?;
        SuiteReport::of_each(backends, |index, candidate, backend| {
            let progress = |done, each| progress(index * each + done, backends.len() * each);
            self.run_trials(&trials, backend, Some(candidate), &progress)
        })
    }

    /// `candidate` is where `backend` came from, which the command that reproduces a fault names.
    pub(super) fn run_trials(
        &self,
        trials: &[Trial],
        backend: &mut impl Backend,
        candidate: Option<&Candidate>,
        progress: Progress,
    ) -> Result<Run<SuiteRun>, Error> {
        let allow = self.allow_on(backend);
        let run = SuiteRunBuilder::on(backend, allow);
        let mut runner = TrialRunner { suite: self, run, backend, candidate, allow, has_declined: false };
        for (index, trial) in trials.iter().enumerate() {
            runner.run_trial(trial)?;
            if self.stops_at_first_fault && !runner.run.evidence.faults.is_empty() {
                break;
            }
            progress(index + 1, trials.len());
        }
        let mut run = runner.run;
        if let Some(mistake) = self.options.mistake.filter(|_| run.evidence.faults.is_empty()) {
            return Err(Error::IdleMistake(mistake.id));
        }
        for filter in &self.filters {
            let mut ran = trials.iter().zip(&run.trials).filter(|(trial, _)| trial.matches(filter));
            if ran.all(|(_, outcome)| outcome.verdict == Verdict::Skipped) {
                run.evidence.gaps.push(Gap { can_be_ignored: false, ..Gap::at(filter, NEVER_RAN) });
            }
        }
        Ok(run.finish())
    }

    /// Whether `backend` has a kernel for any case of `trial`, or for one that can run in its place. It runs nothing.
    pub(super) fn is_supported(&self, trial: &Trial, backend: &mut impl Backend) -> bool {
        (!trial.has_sequences || backend.takes_segments())
            && (self.specs(trial).any(|spec| nearest::is_prepared(&spec, backend))
                || self.precisions.iter().any(|&precision| {
                    nearest::usual_cases(trial, precision).any(|spec| nearest::is_prepared(&spec, backend))
                }))
    }

    /// The roundings that the user has declared, and those that `backend` declares itself.
    pub(super) fn allow_on(&self, backend: &impl Backend) -> Allow {
        self.allow.iter().chain(backend.roundings().iter()).collect()
    }
}

/// Runs trials on one backend, and collects what they find.
struct TrialRunner<'a, B> {
    suite: &'a Suite,
    backend: &'a mut B,
    candidate: Option<&'a Candidate>,
    run: SuiteRunBuilder,
    allow: Allow,
    /// Whether the backend has declined a case of a trial that it has a kernel for.
    has_declined: bool,
}

impl<B: Backend> TrialRunner<'_, B> {
    /// Counts the trial's cases, up to the first that fails.
    fn run_trial(&mut self, trial: &Trial) -> Result<(), Error> {
        let (suite, mut digest) = (self.suite, Seed(0));
        let is_supported = suite.is_supported(trial, self.backend);
        let mut nearest = Nearest::new(suite, trial);
        let mut untested = suite.precisions.clone();
        for wanted in suite.specs(trial).take_while(|_| is_supported) {
            let mut tested = self.test(trial, wanted.clone());
            if let None | Some((_, _, Ok(Passed { is_partial: true, .. }))) = tested
                && let Some(other) =
                    nearest.find(&wanted, self.backend).and_then(|other| self.test(trial, other))
            {
                self.run.trial(&trial.name).replaced += 1;
                tested = Some(other);
            }
            let is_evidence = tested.as_ref().is_some_and(|(spec, _, result)| {
                Trial::can_stand_for(spec, &wanted) && !matches!(result, Ok(Passed { is_partial: true, .. }))
            });
            self.run.require(&trial.name, trial.requirement(&wanted), is_evidence);
            let Some((spec, case, mut result)) = tested else {
                self.run.trial(&trial.name).unsupported += 1;
                continue;
            };
            untested.retain(|&precision| precision != spec.precision);
            case.measure(self.backend, &mut result);
            let output = result.iter().flat_map(|passed| &passed.output);
            digest = output.fold(digest, |digest, y| digest.at(y.to_bits() as usize));
            if let Some(mut fault) = self.run.count(&case, result)? {
                let earlier = self.run.evidence.faults.iter().filter(|other| other.op == fault.op).count();
                if earlier < MAX_SHRUNK_FAULTS && !suite.stops_at_first_fault {
                    let smallest = self.smallest_failure(trial, spec, &fault);
                    fault.shrunk_to = Some(smallest.to_string());
                    self.save(&smallest, &mut fault);
                }
                self.run.evidence.faults.push(fault);
                return Ok(());
            }
        }
        if (1..suite.precisions.len()).contains(&untested.len()) {
            let types = Vec::from_iter(untested.iter().map(|precision| precision.name())).join(" or ");
            self.run
                .evidence
                .warnings
                .push(format!("{}: the backend declined every case in {types}", trial.name));
        }
        let outcome = self.run.trial(&trial.name);
        outcome.digest = (outcome.verdict == Verdict::Pass).then(|| format!("{:016x}", digest.0));
        Ok(())
    }

    /// Draws and tests `spec`, unless the backend declines all of its steps.
    fn test(&mut self, trial: &Trial, spec: CaseSpec) -> Option<(CaseSpec, Case, CaseResult)> {
        // Once a backend has declined a case, asking it first saves drawing the weights of many others.
        if self.has_declined && !nearest::is_prepared(&spec, self.backend) {
            return None;
        }
        let case = trial.case(&spec, self.allow);
        let result = case.test(self.backend, self.suite.options);
        let is_declined = matches!(result, Err(NotPassed::Backend(BackendError::Unsupported)));
        self.has_declined |= is_declined;
        (!is_declined).then_some((spec, case, result))
    }

    /// The smallest case that fails in the same way as `spec`, with what the backend gave for it.
    fn smallest_failure(&mut self, trial: &Trial, spec: CaseSpec, fault: &Fault) -> Case {
        let (suite, engine, problem) = (self.suite, self.run.engine.clone(), fault.summary().to_owned());
        // A wrong value must stay a wrong value, and a misuse of memory a misuse of memory.
        let alike = |result| match result {
            Err(NotPassed::Failed(new, output)) if new.worst.is_some() == fault.worst.is_some() => {
                Some((new.worst, output))
            }
            _ => None,
        };
        let mut fails = |spec: &CaseSpec| Some(alike(self.test(trial, spec.clone())?.2).is_some());
        let mut case = trial.case(&shrink(trial, spec, suite.precisions[0], &mut fails), self.allow);
        let mut failure = |case: &Case| alike(case.test(self.backend, suite.options));
        // A model's op has no sizes to lower, but its weights can be cut.
        if suite.model.is_some() {
            let column = failure(&case).and_then(|(worst, _)| worst).map_or(0, |worst| worst.column);
            case = case.with_fewer_weights(column, |cut| failure(cut).is_some());
        }
        let output = failure(&case).and_then(|(_, output)| output);
        Case { fault: Some(SavedFault { engine, problem, output }), ..case }
    }

    /// Saves `case` unless that is turned off, and notes in `fault` where it is and how to run it again.
    fn save(&mut self, case: &Case, fault: &mut Fault) {
        let warnings = &mut self.run.evidence.warnings;
        match self.suite.folder.as_ref().map(|folder| case.save(folder)) {
            None => {}
            Some(Err(error)) => warnings.push(format!("no case was saved for {}: {error}", case.name)),
            // A planted mistake is only in the saved output, and not in the backend.
            Some(Ok(path)) if self.suite.options.mistake.is_some() => note_saved(fault, case, &path, None),
            Some(Ok(path)) => {
                note_saved(fault, case, &path, self.candidate);
                if self.candidate.is_none_or(|candidate| candidate.arguments.is_none()) {
                    fault.reproduce = Some(format!("layerdiff::assert_case({path:?}, backend)"));
                }
            }
        }
    }
}
