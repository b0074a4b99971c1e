//! Runs a saved case again, or judges the output that was saved with it.

use std::path::Path;

use layerdiff_core::Backend;

use super::Suite;
use super::report::{Results, SuiteReport, SuiteRun, TrialOutcome};
use crate::case::{Found, Tested};
use crate::{Candidate, Case, Error, Fault, Run};

/// Runs a saved case on `backend`, as a test of one line.
///
/// # Panics
/// With the report, unless the backend has a kernel for the case and gets it right.
#[track_caller]
pub fn assert_case(path: impl AsRef<Path>, backend: impl Backend) {
    match Case::open(path).and_then(|case| Suite::default().replay(&case, backend)) {
        Ok(report) => report.assert_passed(),
        Err(error) => panic!("{error}"),
    }
}

impl Suite {
    /// Runs `case` on one backend, with this suite's repeats and declared roundings.
    pub fn replay(&self, case: &Case, mut backend: impl Backend) -> Result<SuiteReport, Error> {
        Ok(SuiteReport::of(self.rerun(case, &mut backend)?))
    }

    /// Runs `case` on each of `backends`. With none, it judges the output that was saved with the case.
    pub fn replay_all(&self, case: &Case, backends: &[Candidate]) -> Result<SuiteReport, Error> {
        let ops = Vec::from_iter(case.stages.iter().map(|stage| stage.op.clone()));
        crate::kernels::check_used(&self.kernels, &ops)?;
        if !backends.is_empty() {
            return SuiteReport::of_each(backends, |_, _, backend| self.rerun(case, backend));
        }
        const REMEDY: &str = "add --backend or --kernel to run it";
        let engine = case.found.as_ref().map_or("the case", |found| &found.engine);
        let (mut run, mut outcome) = (Results::new(engine), TrialOutcome::new(&case.name));
        let fault = match &case.found {
            Some(Found { output: Some(output), .. }) => {
                run.evidence.warnings.push(format!("this is the output that was saved; {REMEDY} again"));
                run.count(&mut outcome, Tested::of(&case.clone().allowing(self.allow), output.clone()))
            }
            _ => {
                run.leave_open(&mut outcome, &format!("no output was saved with it; {REMEDY}"));
                None
            }
        };
        Ok(SuiteReport::of(finish(run, case, outcome, fault)))
    }

    fn rerun(&self, case: &Case, backend: &mut impl Backend) -> Result<Run<SuiteRun>, Error> {
        let description = backend.describe();
        let tested = case.clone().allowing(self.allow).test_any_way(backend, self.rigour);
        let tested = tested.map_err(|cause| Error::Backend {
            backend: description.to_string(),
            tap: case.to_string(),
            cause,
        })?;
        let (mut run, mut outcome) = (Results::on(backend), TrialOutcome::new(&case.name));
        let fault = run.count(&mut outcome, tested);
        Ok(finish(run, case, outcome, fault))
    }
}

fn finish(mut run: Results, case: &Case, outcome: TrialOutcome, fault: Option<Fault>) -> Run<SuiteRun> {
    run.evidence.faults.extend(fault);
    run.trials.push(outcome);
    run.evidence.warnings.extend(
        case.found.iter().map(|found| format!("it was saved from {} for: {}", found.engine, found.problem)),
    );
    run.finish()
}
