//! Runs a saved case again, or judges the output that was saved with it.

use std::path::Path;

use layerdiff_core::Backend;

use super::Suite;
use super::report::{SuiteReport, SuiteRunBuilder};
use crate::case::CaseResult;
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
    /// Runs `case` on one backend, with this suite's repeats, and the roundings that it and the backend declare.
    pub fn replay(&self, case: &Case, mut backend: impl Backend) -> Result<SuiteReport, Error> {
        let allowing = case.clone().allowing(self.allow_on(&backend));
        let mut result = allowing.test_fused_or_apart(&mut backend, self.options);
        allowing.measure(&mut backend, &mut result);
        conclude(SuiteRunBuilder::on(&backend, allowing.allow), case, Some(result))
    }

    /// Runs `case` on each of `backends`. With none, it judges the output that was saved with the case.
    pub fn replay_all(&self, case: &Case, backends: &[Candidate]) -> Result<SuiteReport, Error> {
        const REMEDY: &str = "add --backend or --kernel to run it";
        if !backends.is_empty() {
            let replay = |_, _: &_, backend: &mut _| Ok(self.replay(case, backend)?.runs.remove(0));
            return SuiteReport::of_each(backends, replay);
        }
        let mut run = SuiteRunBuilder::new(case.fault.as_ref().map_or("the case", |fault| &fault.engine));
        let result = case.saved_output().map(|output| case.clone().allowing(self.allow).judge(output));
        if result.is_some() {
            run.evidence.warnings.push(format!("this is the output that was saved; {REMEDY} again"));
        } else {
            run.count_unjudged(&case.name, &format!("no output was saved with it; {REMEDY}"));
        }
        conclude(run, case, result)
    }
}

fn conclude(mut run: SuiteRunBuilder, case: &Case, result: Option<CaseResult>) -> Result<SuiteReport, Error> {
    let fault = result.map_or(Ok(None), |result| run.count(case, result))?;
    run.evidence.faults.extend(fault);
    if let Some(saved) = &case.fault {
        run.evidence.warnings.push(format!("it was saved from {} for: {}", saved.engine, saved.problem));
    }
    Ok(SuiteReport::of(run.finish()))
}
