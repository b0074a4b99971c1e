//! The one report that every command gives, as data. Its JSON form is what `--json` prints.

mod answer;
mod builder;
mod coverage;
mod model_run;
mod model_summary;
mod model_text;
mod verdict;

use std::fmt::{self, Debug, Formatter};
use std::ops::{Deref, DerefMut};

pub(crate) use builder::RunBuilder;
pub use coverage::Coverage;
pub(crate) use coverage::op_by_name;
use layerdiff_core::Precision;
use layerdiff_judge::{Fault, Gap};
pub use model_run::{LayerError, ModelInput, ModelRun, Prediction, Token};
use serde::Serialize;
pub use verdict::Verdict;
pub(crate) use verdict::{Evidence, Ignore};

use crate::summary::Section;

/// The figures that one kind of command adds to each run of its report, and their words.
pub trait Details: Clone + Debug + Default + Serialize {
    /// What the command was given. It prints as the report's title.
    type Subject: Clone + Debug + Serialize + fmt::Display;

    /// What a run that passed or failed says in its first line.
    fn outcome(run: &Run<Self>) -> String;

    /// Adds remarks and figures to the answer for one run.
    fn add_to(_section: &mut Section, _run: &Run<Self>, _subject: &Self::Subject) {}

    /// Prints the figures that follow the answers in a terminal.
    fn print(_report: &Report<Self>, _f: &mut Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

/// What a command found. It prints as the `layerdiff` program shows it.
///
/// The fields of its `subject` can be read as its own, as in `report.model`, and so it is in JSON.
#[derive(Clone, Debug, Serialize)]
#[must_use = "a report holds the verdict; call `assert_passed` or read it"]
pub struct Report<D: Details = ModelRun> {
    /// The worst verdict of any run.
    pub verdict: Verdict,
    /// What was run.
    #[serde(flatten)]
    pub subject: D::Subject,
    /// What the input could not expose, and other things that bear on every run.
    pub warnings: Vec<String>,
    /// One for each backend, engine or trace.
    pub runs: Vec<Run<D>>,
}

/// What was found in one engine's run.
///
/// The fields of its `details` can be read as its own, as in `run.layers`, and so it is in JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Run<D = ModelRun> {
    /// The backend's name, or what an engine or a file is called.
    pub engine: String,
    /// The hardware that a backend ran on.
    pub device: Option<String>,
    /// The answer.
    pub verdict: Verdict,
    /// Why the run was skipped or is inconclusive.
    pub reason: Option<String>,
    /// What stopped the engine part of the way. The other fields hold the results until then.
    pub error: Option<String>,
    /// The type of the engine's activations, or the coarsest of several.
    pub precision: Option<Precision>,
    /// The roundings that were declared.
    pub allow: Vec<&'static str>,
    /// How many ops, taps, cases or tensors were judged. An op counts in each step.
    pub judged: usize,
    /// What they cover.
    pub coverage: Coverage,
    /// The taps of the `gaps`, and then whatever the command makes no claim about.
    pub unjudged: Vec<String>,
    /// What was recorded or asked for and was not judged. With any, the run does not pass.
    pub gaps: Vec<Gap>,
    /// The taps that would be gaps, had the user not left them out.
    pub ignored: Vec<String>,
    /// In graph order, or in the order in which they were found.
    pub faults: Vec<Fault>,
    /// What may be a fault and may be healthy. With any, the run does not pass.
    pub doubts: Vec<Fault>,
    /// Things that look odd, and lie within rounding.
    pub warnings: Vec<String>,
    /// The command's own figures.
    #[serde(flatten)]
    pub details: D,
}

impl<D: Details> Report<D> {
    pub(crate) fn new(subject: D::Subject, runs: Vec<Run<D>>, warnings: Vec<String>) -> Self {
        let worst = runs.iter().map(|run| run.verdict).filter(|&verdict| verdict != Verdict::Skipped).max();
        Self { verdict: worst.unwrap_or(Verdict::Inconclusive), subject, warnings, runs }
    }

    /// This report with the runs of the same check on other engines.
    pub fn merged(self, other: Self) -> Self {
        Self::new(self.subject, [self.runs, other.runs].concat(), self.warnings)
    }

    /// Lists a backend that did not run. It never counts as passed.
    pub fn add_skipped(&mut self, engine: &str, reason: &str) {
        self.runs.push(Run::skipped(engine, reason));
    }

    /// What stopped an engine part of the way, if anything did.
    pub fn error(&self) -> Option<&str> {
        self.runs.iter().find_map(|run| run.error.as_deref())
    }

    /// # Panics
    /// With the whole report, unless the verdict is a pass.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.verdict == Verdict::Pass, "\n{self}{}", self.error().unwrap_or_default());
    }
}

impl<D: Default> Run<D> {
    pub(crate) fn skipped(engine: &str, reason: &str) -> Self {
        let idle = Evidence::new(engine).conclude(&Ignore::default(), D::default());
        Self { verdict: Verdict::Skipped, reason: Some(reason.to_owned()), gaps: Vec::new(), ..idle }
    }
}

impl<D> Run<D> {
    /// The engine's name, with its device.
    pub(crate) fn full_name(&self) -> String {
        self.device.iter().fold(self.engine.clone(), |name, device| format!("{name} ({device})"))
    }
}

impl<D: Details> Deref for Report<D> {
    type Target = D::Subject;

    fn deref(&self) -> &D::Subject {
        &self.subject
    }
}

impl<D> Deref for Run<D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.details
    }
}

impl<D> DerefMut for Run<D> {
    fn deref_mut(&mut self) -> &mut D {
        &mut self.details
    }
}
