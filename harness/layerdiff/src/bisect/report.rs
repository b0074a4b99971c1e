//! The result of a bisection, as data. Its JSON form is what `--json` prints.

use layerdiff_core::Precision;
use layerdiff_judge::Cause;
use serde::Serialize;

use crate::{Token, Verdict};

/// What a bisection found. It prints as the report that `layerdiff bisect` shows.
#[derive(Clone, Debug, Serialize)]
#[must_use = "a report holds the verdict; call `assert_passed` or read it"]
pub struct BisectReport {
    /// The worst verdict of any run.
    pub verdict: Verdict,
    /// `width`, `speculative`, `lifecycle` or `history`.
    pub check: &'static str,
    /// One for each engine.
    pub runs: Vec<BisectRun>,
}

/// What was found in one engine.
#[derive(Clone, Debug, Serialize)]
pub struct BisectRun {
    /// What it calls itself.
    pub engine: String,
    /// The answer.
    pub verdict: Verdict,
    /// Why the run was skipped or is inconclusive.
    pub reason: Option<String>,
    /// What stopped the engine part of the way. The other fields hold the results until then.
    pub error: Option<String>,
    /// The type of its activations.
    pub precision: Option<Precision>,
    /// The roundings that were declared.
    pub allow: Vec<&'static str>,
    /// Tokens in the prompt.
    pub prompt: usize,
    /// Taps compared, counting each case's.
    pub judged: usize,
    /// Checks that did not run and taps that were not compared, each with the reason.
    pub unjudged: Vec<String>,
    /// In the order in which they were found.
    pub faults: Vec<EngineFault>,
    /// Differences that may be faults or rounding. Each has one cause, which says how to tell.
    pub doubts: Vec<EngineFault>,
    /// Other things that bear on the answer.
    pub warnings: Vec<String>,
    /// Each path, scenario or set-up step, in the order in which they ran.
    pub cases: Vec<BisectCase>,
}

/// How a case compares with the one that it is held against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Agreement {
    /// Later cases are held against this one.
    #[default]
    Reference,
    /// The engine could not step yet.
    NotReady,
    /// The engine's own loop, which shows no values, gave the tokens of plain decoding.
    SameTokens,
    /// Every tap has the same bits.
    SameBits,
    /// Some bits differ, by no more than rounding explains.
    WithinRounding,
    /// Rounding seldom does this much, but it can.
    Unclear,
    /// Rounding does not do this.
    Wrong,
}

/// What is wrong with a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Symptom {
    /// A NaN reaches the logits.
    Nan,
    /// An infinity does.
    Inf,
    /// Values differ by more than rounding.
    Mismatch,
    /// Greedy decoding repeats one token, and did not before.
    Collapse,
    /// Bits differ, in an exact check.
    Bits,
}

/// One path, scenario or set-up step.
#[derive(Clone, Debug, Default, Serialize)]
pub struct BisectCase {
    /// Such as `verify, width 4`.
    pub name: String,
    /// How it compares.
    pub agreement: Agreement,
    /// Why it fails, if it does.
    pub symptom: Option<Symptom>,
    /// The two most likely tokens after the probe.
    pub top: Vec<Token>,
    /// The watched tokens there.
    pub watched: Vec<Token>,
    /// The largest difference in a logit, over all its tokens.
    pub logit_difference: Option<f32>,
    /// The first tap whose bits differ.
    pub first_difference: Option<String>,
    /// The layer whose output is furthest off.
    pub worst_layer: Option<usize>,
    /// That layer's relative error, on its worst token.
    pub worst_error: Option<f64>,
    /// The first tap at which column 0 has other bits than at the width before: a kernel has changed.
    pub kernel_change: Option<String>,
    /// Drafts accepted, and drafts made.
    pub accepted: Option<(usize, usize)>,
    /// The bytes in use after a set-up step.
    pub memory: Option<u64>,
}

/// Where a case first goes wrong, and what that depends on.
#[derive(Clone, Debug, Serialize)]
pub struct EngineFault {
    /// The [`BisectCase::name`].
    pub case: String,
    /// `prefill`, `first-token`, `decode`, `features`, `draft`, `verify`, `accept`, `snapshot`, `rollback`, `reset`,
    /// `generate` or `set-up`. A doubt has `compare`.
    pub stage: &'static str,
    /// What is wrong.
    pub symptom: Symptom,
    /// The first tensor that is.
    pub tap: String,
    /// The kind of op that gives it, if the model or the name tells.
    pub op: Option<&'static str>,
    /// The step, counted from the engine's last reset.
    pub step: usize,
    /// The token's position.
    pub position: usize,
    /// Its relative error.
    pub error: Option<f64>,
    /// What rounding explains.
    pub limit: Option<f64>,
    /// What the fault depends on, and then the known mistakes that fit.
    pub causes: Vec<Cause>,
    /// The fewest set-up steps that break the engine.
    pub set_up: Vec<String>,
}

impl BisectReport {
    /// This report with the runs of the same check on other engines.
    pub fn merged(mut self, other: Self) -> Self {
        self.verdict = self.verdict.max(other.verdict);
        self.runs.extend(other.runs);
        self
    }

    /// Lists an engine that did not run. It never counts as passed.
    pub fn add_skipped(&mut self, engine: &str, reason: &str) {
        self.runs.push(BisectRun { reason: Some(reason.to_owned()), ..BisectRun::new(engine) });
    }

    /// Gives each token the text that `text` has for its id.
    pub fn name_tokens(&mut self, text: impl Fn(u32) -> Option<String>) {
        for case in self.runs.iter_mut().flat_map(|run| &mut run.cases) {
            case.top.iter_mut().chain(&mut case.watched).for_each(|token| token.text = text(token.id));
        }
    }

    /// # Panics
    /// With the whole report, unless the verdict is a pass.
    #[track_caller]
    pub fn assert_passed(&self) {
        let errors = String::from_iter(self.runs.iter().filter_map(|run| run.error.as_deref()));
        assert!(self.verdict == Verdict::Pass, "\n{self}{errors}");
    }
}

impl BisectRun {
    pub(super) fn new(engine: &str) -> Self {
        Self {
            engine: engine.to_owned(),
            verdict: Verdict::Skipped,
            reason: None,
            error: None,
            precision: None,
            allow: Vec::new(),
            prompt: 0,
            judged: 0,
            unjudged: Vec::new(),
            faults: Vec::new(),
            doubts: Vec::new(),
            warnings: Vec::new(),
            cases: Vec::new(),
        }
    }
}
