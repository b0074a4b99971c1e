//! The one report that every command gives, as data. Its JSON form is what `--json` prints.
//!
//! Its runs, their verdicts and all of its wording are in `layerdiff-report`. The type itself is here because some of
//! its methods, such as [`Report::save_cases`], need backends.

use std::fmt::{self, Formatter};
use std::ops::Deref;

use layerdiff_report::wording::line;
pub use layerdiff_report::{
    BisectStage, Coverage, Details, FoundForm, GreedyTokens, LayerError, MapAxis, ModelInput, ModelRun,
    Picture, Prediction, Symptom, Token, ValueMap, WorstElement,
};
use layerdiff_report::{Run, Summary, Verdict};
use serde::Serialize;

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

    /// Gives each token in the report the text that `text` has for its id.
    pub fn name_tokens(&mut self, text: impl Fn(u32) -> Option<String>) {
        for token in self.runs.iter_mut().flat_map(|run| run.details.tokens_mut()) {
            token.text = text(token.id);
        }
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

impl<D: Details> Deref for Report<D> {
    type Target = D::Subject;

    fn deref(&self) -> &D::Subject {
        &self.subject
    }
}

impl<D: Details> fmt::Display for Report<D> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.runs.iter().try_for_each(|run| run.section(&self.subject).fmt(f))?;
        self.warnings.iter().try_for_each(|warning| line(f, 0, &format!("note: {warning}")))?;
        D::print(&self.runs, &self.subject, f)
    }
}

/// ```
/// use layerdiff::{Check, Cpu, Model, Summary};
///
/// let report = Check::new(&Model::builtin()).inject("rope-adjacent-pairs@2".parse()?).run(Cpu)?;
/// assert!(Summary::from(&report).html().contains("model.layers.2.self_attn.q_rope"));
/// # Ok::<(), layerdiff::Error>(())
/// ```
impl<D: Details> From<&Report<D>> for Summary {
    fn from(report: &Report<D>) -> Self {
        let error = report.error().into_iter().flat_map(str::lines).map(str::to_owned);
        Self {
            verdict: report.verdict,
            subject: report.subject.to_string(),
            sections: report.runs.iter().map(|run| run.section(&report.subject)).collect(),
            notes: report.warnings.iter().cloned().chain(error).collect(),
            ..Self::default()
        }
    }
}
