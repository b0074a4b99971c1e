//! Runs trials on a backend, and shrinks and saves the first failure of each.

use layerdiff_core::Backend;

use super::noise::Noise;
use super::recipe::{Kind, Recipe};
use super::report::{Results, SuiteReport, SuiteRun, TrialOutcome};
use super::trial::Trial;
use super::{OpsError, Suite};
use crate::case::{Found, Tested};
use crate::progress::SILENT;
use crate::{Candidate, Case, Error, Fault, Gap, Progress, Run, Verdict};

/// A broken kernel fails in every format, so only this many faults of one op are shrunk and saved.
const SHRUNK_FAULTS: usize = 2;
pub(super) const NEVER_RAN: &str =
    "it was asked for by name, and the backend has no kernel for it; leave it out";

impl Suite {
    /// Runs every trial on one backend.
    pub fn run(&self, mut backend: impl Backend) -> Result<SuiteReport, Error> {
        Ok(SuiteReport::of(self.run_chosen(&self.chosen()?, &mut backend, None, SILENT)?))
    }

    /// Runs every trial on each backend. One that is missing is listed as skipped.
    pub fn run_all(&self, backends: &[Candidate], progress: Progress) -> Result<SuiteReport, Error> {
        let trials = self.chosen()?;
        SuiteReport::of_each(backends, |index, candidate, backend| {
            let progress = |done, each| progress(index * each + done, backends.len() * each);
            self.run_chosen(&trials, backend, Some(candidate), &progress)
        })
    }

    /// Runs all of the suite's `trials`, among which each filter must have one that was judged.
    fn run_chosen<B: Backend>(
        &self,
        trials: &[Trial],
        backend: &mut B,
        candidate: Option<&Candidate>,
        progress: Progress,
    ) -> Result<Run<SuiteRun>, Error> {
        let mut results = self.run_trials(trials, backend, candidate, progress)?;
        for filter in &self.filters {
            let mut ran = trials.iter().zip(&results.trials).filter(|(trial, _)| trial.matches(filter));
            if ran.all(|(_, outcome)| outcome.verdict == Verdict::Skipped) {
                results.evidence.gaps.push(Gap { can_be_ignored: false, ..Gap::at(filter, NEVER_RAN) });
            }
        }
        Ok(results.finish())
    }

    pub(super) fn run_trials<B: Backend>(
        &self,
        trials: &[Trial],
        backend: &mut B,
        candidate: Option<&Candidate>,
        progress: Progress,
    ) -> Result<Results, Error> {
        let mut run = Results::on(backend);
        for (index, trial) in trials.iter().enumerate() {
            let (outcome, failure) = self.run_trial(trial, backend, &mut run)?;
            run.trials.push(outcome);
            if let Some((recipe, mut fault)) = failure {
                let earlier = run.evidence.faults.iter().filter(|earlier| earlier.op == fault.op).count();
                if earlier < SHRUNK_FAULTS && !self.stops_at_first_fault {
                    let smallest = self.shrink(trial, recipe, &fault, backend);
                    fault.shrunk_to = Some(smallest.to_string());
                    match self.folder.as_ref().map(|folder| smallest.save(folder)) {
                        Some(Ok(path)) => {
                            fault.reproduce = Some(match candidate.filter(|each| each.arguments.is_some()) {
                                _ if self.rigour.mistake.is_some() => Candidate::replay_command(None, &path),
                                Some(candidate) => Candidate::replay_command(Some(candidate), &path),
                                None => format!("layerdiff::assert_case({path:?}, backend)"),
                            });
                            fault.case = Some(path.display().to_string());
                        }
                        Some(Err(error)) => run
                            .evidence
                            .warnings
                            .push(format!("no case was saved for {}: {error}", trial.name)),
                        None => {}
                    }
                }
                run.evidence.faults.push(fault);
                if self.stops_at_first_fault {
                    break;
                }
            }
            progress(index + 1, trials.len());
        }
        match self.rigour.mistake {
            Some(mistake) if run.evidence.faults.is_empty() => Err(OpsError::IdleMistake(mistake.id).into()),
            _ => Ok(run),
        }
    }

    /// Stops at the first case that fails.
    fn run_trial<B: Backend>(
        &self,
        trial: &Trial,
        backend: &mut B,
        run: &mut Results,
    ) -> Result<(TrialOutcome, Option<(Recipe, Fault)>), Error> {
        let (mut outcome, mut digest) = (TrialOutcome::new(&trial.name), Noise(0));
        if !self.is_supported(trial, backend) {
            return Ok((outcome, None));
        }
        for recipe in self.recipes(trial) {
            let case = self.case(trial, &recipe);
            let tested = case.test(backend, self.rigour).map_err(|cause| Error::Backend {
                backend: backend.describe().to_string(),
                tap: case.to_string(),
                cause,
            })?;
            if let Tested::Passed { output, .. } = &tested {
                digest = output.iter().fold(digest, |digest, y| digest.at(y.to_bits() as usize));
            }
            if let Some(fault) = run.count(&mut outcome, tested) {
                return Ok((outcome, Some((recipe, fault))));
            }
        }
        outcome.digest = (outcome.verdict == Verdict::Pass).then(|| format!("{:016x}", digest.0));
        Ok((outcome, None))
    }

    /// The smallest case that fails in the same way, with what the backend gave for it.
    fn shrink<B: Backend>(&self, trial: &Trial, recipe: Recipe, fault: &Fault, backend: &mut B) -> Case {
        let engine = backend.describe().to_string();
        let mut failure = |case: &Case| match case.test(backend, self.rigour) {
            Ok(Tested::Failed(found, output)) if found.worst.is_some() == fault.worst.is_some() => {
                Some((found, output))
            }
            _ => None,
        };
        let smallest = trial
            .kind
            .shrink(recipe, &self.precisions, |recipe| failure(&self.case(trial, recipe)).is_some());
        let mut case = self.case(trial, &smallest);
        if let Kind::Given(_) = trial.kind {
            let column = failure(&case).and_then(|(found, _)| found.worst).map_or(0, |worst| worst.column);
            case = case.with_fewer_weights(column, |cut| failure(cut).is_some());
        }
        let output = failure(&case).and_then(|(_, output)| output);
        Case { found: Some(Found { engine, problem: fault.summary().to_owned(), output }), ..case }
    }
}
