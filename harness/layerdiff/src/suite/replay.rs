//! Runs a saved case again, or judges the output that was saved with it.

use std::path::Path;

use layerdiff_core::Backend;

use super::Suite;
use super::report::{SuiteReport, SuiteRun, SuiteRunBuilder};
use super::run::failed;
use crate::case::CaseResult;
use crate::{Candidate, Case, Error, Run};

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
        crate::kernels::check_used(&self.kernels, case.stages.iter().map(|stage| &stage.op))?;
        if !backends.is_empty() {
            return SuiteReport::of_each(backends, |_, _, backend| self.rerun(case, backend));
        }
        const REMEDY: &str = "add --backend or --kernel to run it";
        let mut run = SuiteRunBuilder::new(case.fault.as_ref().map_or("the case", |fault| &fault.engine));
        let result = case.saved_output().map(|output| case.clone().allowing(self.allow).judge(output));
        match result {
            Some(_) => {
                run.evidence.warnings.push(format!("this is the output that was saved; {REMEDY} again"))
            }
            None => run.count_unjudged(&case.name, &format!("no output was saved with it; {REMEDY}")),
        }
        Ok(SuiteReport::of(finish(run, case, result)))
    }

    fn rerun(&self, case: &Case, backend: &mut impl Backend) -> Result<Run<SuiteRun>, Error> {
        let result = case.clone().allowing(self.allow).test_fused_or_apart(backend, self.options);
        let result = result.map_err(|cause| failed(backend, case, cause))?;
        Ok(finish(SuiteRunBuilder::on(backend), case, Some(result)))
    }
}

fn finish(mut run: SuiteRunBuilder, case: &Case, result: Option<CaseResult>) -> Run<SuiteRun> {
    let fault = result.and_then(|result| run.count(&case.name, result));
    run.evidence.faults.extend(fault);
    if let Some(saved) = &case.fault {
        run.evidence.warnings.push(format!("it was saved from {} for: {}", saved.engine, saved.problem));
    }
    run.finish()
}
