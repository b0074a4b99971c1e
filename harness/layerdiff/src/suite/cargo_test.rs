//! The suite as tests of `cargo test` and nextest.

use std::process::ExitCode;
use std::sync::Arc;

use layerdiff_core::{Backend, BackendError};

use super::Suite;
use super::report::SuiteReport;
use super::run::NEVER_RAN;
use crate::progress::SILENT;
use crate::{Candidate, Trials, Verdict};

impl Suite {
    /// The whole `main` of a test target with `harness = false`. Each trial gets a backend from `open`.
    #[must_use = "return this from `main`, or a failure goes unnoticed"]
    pub fn main<B: Backend + 'static>(
        &self,
        open: impl Fn() -> Result<B, BackendError> + Send + Sync + 'static,
    ) -> ExitCode {
        let mut trials = Trials::default();
        match open().map(|backend| backend.describe()) {
            Ok(description) => self.add_to(&mut trials, &[Candidate::new(description, open)]),
            Err(reason @ BackendError::Unavailable(_)) => trials.add_missing("backend", &reason.to_string()),
            Err(error) => trials.add("backend::opens", || Err(error.into())),
        }
        trials.run()
    }

    /// Adds a test for each trial and backend, named `{backend} ({device})::ops::{trial}`.
    ///
    /// It is ignored if the backend's `prepare` answers `Unsupported` to every one of its cases. If that holds
    /// for all trials of one [filter](Suite::only), a further test fails.
    pub fn add_to(&self, tests: &mut Trials, backends: &[Candidate]) {
        let trials = match self.chosen() {
            Ok(trials) => trials,
            Err(error) => return tests.add("ops", || Err(error.into())),
        };
        // Each test runs one trial, so the filters have done their work, and are checked here.
        let suite = Arc::new(Self { filters: Vec::new(), ..self.clone() });
        for candidate in backends {
            // Test runners must know what is ignored before they run anything. If the backend does not open, its
            // tests must run, to say why.
            let mut backend = candidate.open().ok();
            let is_supported =
                |trial| backend.as_mut().is_none_or(|backend| self.is_supported(trial, backend));
            let supported = Vec::from_iter(trials.iter().map(is_supported));
            for filter in &self.filters {
                if !trials.iter().zip(&supported).any(|(trial, &runs)| runs && trial.matches(filter)) {
                    let (name, failure) = (&candidate.name, format!("{filter}: {NEVER_RAN}"));
                    tests.add(&format!("{name}::ops::{filter}::has_a_kernel"), || Err(failure.into()));
                }
            }
            for (trial, is_supported) in trials.iter().cloned().zip(supported) {
                let (name, suite, own) = (format!("ops::{}", trial.name), suite.clone(), candidate.clone());
                tests.add_for(candidate, &name, !is_supported, move |backend| {
                    let report = SuiteReport::of(suite.run_trials(&[trial], backend, Some(&own), SILENT)?);
                    if report.verdict != Verdict::Pass {
                        return Err(report.to_string().into());
                    }
                    report.runs[0].left_out().inspect(|cases| eprintln!("note: of the cases, {cases}"));
                    report.runs[0].warnings.iter().for_each(|warning| eprintln!("note: {warning}"));
                    Ok(())
                });
            }
        }
    }
}
