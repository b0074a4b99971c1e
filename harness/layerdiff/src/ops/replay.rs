//! Runs a saved case again, or judges the output that was saved with it.

use std::path::Path;

use layerdiff_core::Backend;

use super::Suite;
use super::report::{SuiteReport, SuiteRun, TrialOutcome};
use crate::case::{Found, Tested};
use crate::{Candidate, Case, Error};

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
        Ok(SuiteReport::new(vec![self.rerun(case, &mut backend)?]))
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
        let mut run = SuiteRun::new(engine.to_owned(), None);
        match &case.found {
            Some(Found { output: Some(output), .. }) => {
                run.warnings.push(format!("this is the output that was saved; {REMEDY} again"));
                run = record(run, case, Tested::of(&case.clone().allowing(self.allow), output.clone()));
            }
            _ => {
                run = record(run, case, Tested::Unjudged);
                run.reason = Some(format!("no output was saved with it; {REMEDY}"));
            }
        }
        Ok(SuiteReport::new(vec![run]))
    }

    fn rerun(&self, case: &Case, backend: &mut impl Backend) -> Result<SuiteRun, Error> {
        let description = backend.describe();
        let tested = case.clone().allowing(self.allow).test_any_way(backend, self.rigour);
        let tested = tested.map_err(|cause| Error::Backend {
            backend: description.to_string(),
            tap: case.to_string(),
            cause,
        })?;
        Ok(record(SuiteRun::on(description), case, tested))
    }
}

fn record(mut run: SuiteRun, case: &Case, tested: Tested) -> SuiteRun {
    let mut outcome = TrialOutcome::new(&case.name);
    let fault = run.count(&mut outcome, tested);
    run.faults.extend(fault);
    run.trials.push(outcome);
    run.warnings.extend(
        case.found.iter().map(|found| format!("it was saved from {} for: {}", found.engine, found.problem)),
    );
    run.finish()
}
