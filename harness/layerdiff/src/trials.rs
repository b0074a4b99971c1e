//! One `cargo test` trial for each backend and device that is found at run time.

use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};

use crate::backends::is_required;
use crate::{AnyBackend, Candidate};

/// What a trial gives. Any error fails it, and so does a panic.
pub type TrialResult = Result<(), Box<dyn std::error::Error>>;

/// The tests of a target with `harness = false`.
///
/// A missing backend shows as ignored, with its reason. It fails instead if the environment variable
/// `LAYERDIFF_REQUIRE` names it, as in `LAYERDIFF_REQUIRE=wgpu,cuda`.
///
/// ```no_run
/// use layerdiff::{Check, Model, Trials, candidates};
///
/// fn main() -> std::process::ExitCode {
///     let mut trials = Trials::default();
///     trials.for_each(&candidates(), "builtin", |backend| {
///         Check::new(&Model::builtin()).run(backend)?.assert_passed();
///         Ok(())
///     });
///     trials.run()
/// }
/// ```
#[derive(Default)]
pub struct Trials {
    trials: Vec<Trial>,
    missing: Vec<String>,
}

impl Trials {
    /// Adds `test` for each of `candidates`, named `{backend} ({device})::{name}`.
    pub fn for_each(
        &mut self,
        candidates: &[Candidate],
        name: &str,
        test: impl Fn(&mut AnyBackend) -> TrialResult + Send + Sync + 'static,
    ) {
        let test = Arc::new(test);
        for candidate in candidates {
            let test = test.clone();
            self.add_for(candidate, name, false, move |backend| test(backend));
        }
    }

    pub(crate) fn add_for(
        &mut self,
        candidate: &Candidate,
        name: &str,
        is_ignored: bool,
        test: impl FnOnce(&mut AnyBackend) -> TrialResult + Send + 'static,
    ) {
        let (Some(device), None) = (&candidate.device, &candidate.unavailable) else {
            return self.add_missing(&candidate.name, candidate.unavailable.as_deref().unwrap_or_default());
        };
        let (name, candidate) = (format!("{} ({device})::{name}", candidate.name), candidate.clone());
        let trial = Trial::test(name, move || Ok(test(&mut candidate.open()?)?));
        self.trials.push(trial.with_ignored_flag(is_ignored));
    }

    /// Adds one test.
    pub fn add(&mut self, name: &str, test: impl FnOnce() -> TrialResult + Send + 'static) {
        self.trials.push(Trial::test(name, || Ok(test()?)));
    }

    /// Lists, once, something that tests need and that this machine lacks.
    pub fn add_missing(&mut self, name: &str, reason: &str) {
        if self.missing.iter().any(|listed| listed == name) {
            return;
        }
        self.missing.push(name.to_owned());
        let failure = format!("{name} is missing: {reason}");
        // The reason is in the name, which every test runner shows for an ignored test.
        let trial = Trial::test(format!("{name}::missing ({reason})"), || Err(failure.into()));
        self.trials.push(trial.with_ignored_flag(!is_required(name)));
    }

    /// Runs the tests that the command line asks for.
    #[must_use = "return this from `main`, or a failure goes unnoticed"]
    pub fn run(self) -> ExitCode {
        libtest_mimic::run(&Arguments::from_args(), self.trials).exit_code()
    }
}
