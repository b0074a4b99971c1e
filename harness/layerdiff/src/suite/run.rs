//! Runs trials on a backend, and shrinks and saves the first failure of each.

use layerdiff_core::{Backend, BackendError};

use super::Suite;
use super::report::{SuiteReport, SuiteRun, SuiteRunBuilder};
use super::seed::Seed;
use super::shrink::shrink;
use super::spec::CaseSpec;
use super::trial::{Trial, blank_stages};
use crate::case::{CaseResult, SavedFault, has_kernel};
use crate::progress::SILENT;
use crate::{Candidate, Case, Error, Fault, Gap, OpsError, Progress, Run, Verdict};

/// A broken kernel fails in every format, so only this many faults of one op are shrunk and saved.
const MAX_SHRUNK_FAULTS: usize = 2;
pub(super) const NEVER_RAN: &str =
    "it was asked for by name, and the backend has no kernel for it; leave it out";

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
        let mut run = SuiteRunBuilder::on(backend);
        for (index, trial) in trials.iter().enumerate() {
            if let Some((spec, mut fault)) = self.run_trial(trial, backend, &mut run)? {
                if self.stops_at_first_fault {
                    run.evidence.faults.push(fault);
                    break;
                }
                if run.evidence.faults.iter().filter(|other| other.op == fault.op).count() < MAX_SHRUNK_FAULTS
                {
                    let smallest = self.smallest_failure(trial, spec, &fault, backend);
                    fault.shrunk_to = Some(smallest.to_string());
                    if let Err(error) = self.save(&smallest, &mut fault, candidate) {
                        run.evidence.warnings.push(format!("no case was saved for {}: {error}", trial.name));
                    }
                }
                run.evidence.faults.push(fault);
            }
            progress(index + 1, trials.len());
        }
        if let Some(mistake) = self.options.mistake.filter(|_| run.evidence.faults.is_empty()) {
            return Err(OpsError::IdleMistake(mistake.id).into());
        }
        for filter in &self.filters {
            let mut ran = trials.iter().zip(&run.trials).filter(|(trial, _)| trial.matches(filter));
            if ran.all(|(_, outcome)| outcome.verdict == Verdict::Skipped) {
                run.evidence.gaps.push(Gap { can_be_ignored: false, ..Gap::at(filter, NEVER_RAN) });
            }
        }
        Ok(run.finish())
    }

    /// Whether `backend` has a kernel for any case of `trial`.
    pub(super) fn is_supported(&self, trial: &Trial, backend: &mut impl Backend) -> bool {
        self.specs(trial).any(|spec| has_kernel(backend, &blank_stages(&spec), spec.precision))
    }

    /// Counts the trial's cases in `run`, up to the first that fails, which it gives back.
    fn run_trial(
        &self,
        trial: &Trial,
        backend: &mut impl Backend,
        run: &mut SuiteRunBuilder,
    ) -> Result<Option<(CaseSpec, Fault)>, Error> {
        let mut digest = Seed(0);
        if self.is_supported(trial, backend) {
            for spec in self.specs(trial) {
                let case = trial.case(&spec, self.allow);
                let result =
                    case.test(backend, self.options).map_err(|cause| failed(backend, &case, cause))?;
                if let CaseResult::Passed { output, .. } = &result {
                    digest = output.iter().fold(digest, |digest, y| digest.at(y.to_bits() as usize));
                }
                if let Some(fault) = run.count(&trial.name, result) {
                    return Ok(Some((spec, fault)));
                }
            }
        }
        let outcome = run.trial(&trial.name);
        outcome.digest = (outcome.verdict == Verdict::Pass).then(|| format!("{:016x}", digest.0));
        Ok(None)
    }

    /// The smallest case that fails in the same way as `spec`, with what the backend gave for it.
    fn smallest_failure(
        &self,
        trial: &Trial,
        spec: CaseSpec,
        fault: &Fault,
        backend: &mut impl Backend,
    ) -> Case {
        let (engine, problem) = (backend.describe().to_string(), fault.summary().to_owned());
        // A wrong value must stay a wrong value, and a misuse of memory a misuse of memory.
        let mut failure = |case: &Case| match case.test(backend, self.options) {
            Ok(CaseResult::Failed { fault: new, output }) if new.worst.is_some() == fault.worst.is_some() => {
                Some((new.worst, output))
            }
            _ => None,
        };
        let mut fails = |spec: &CaseSpec| failure(&trial.case(spec, self.allow)).is_some();
        let mut case = trial.case(&shrink(trial, spec, self.precisions[0], &mut fails), self.allow);
        // A model's op has no sizes to lower, but its weights can be cut.
        if self.model.is_some() {
            let column = failure(&case).and_then(|(worst, _)| worst).map_or(0, |worst| worst.column);
            case = case.with_fewer_weights(column, |cut| failure(cut).is_some());
        }
        let output = failure(&case).and_then(|(_, output)| output);
        Case { fault: Some(SavedFault { engine, problem, output }), ..case }
    }

    /// Saves `case` unless that is turned off, and notes in `fault` where it is and how to run it again.
    fn save(&self, case: &Case, fault: &mut Fault, candidate: Option<&Candidate>) -> Result<(), Error> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let path = case.save(folder)?;
        fault.reproduce = Some(match candidate.filter(|candidate| candidate.arguments.is_some()) {
            // A planted mistake is only in the saved output, and not in the backend.
            _ if self.options.mistake.is_some() => Candidate::replay_command(None, &path),
            Some(candidate) => Candidate::replay_command(Some(candidate), &path),
            None => format!("layerdiff::assert_case({path:?}, backend)"),
        });
        fault.case = Some(path.display().to_string());
        Ok(())
    }
}

/// The error for a backend that could not run `case`.
pub(super) fn failed(backend: &impl Backend, case: &Case, cause: BackendError) -> Error {
    Error::Backend { backend: backend.describe().to_string(), tap: case.to_string(), cause }
}
