//! Cases that one engine runs one after another, and the reference that they are held against.

use layerdiff_report::{BisectStage, Cause};
use layerdiff_trace::logits::{LOGITS, are_constant};

use super::case_diff::CaseDiff;
use super::checker::{Checker, EngineResult, Explanation};
use super::{Agreement, Bisect, BisectReport};
use crate::Error;
use crate::engine::{Move, Outcome, Session};

/// The tokens that the judge may replay for one engine.
const JUDGE_BUDGET: usize = 4096;

/// A bisection that keeps one engine from start to end, in progress.
pub(super) struct Sweep<'a> {
    pub checker: Checker<'a>,
    pub session: Session<'a>,
    /// The reference: the plainest way to run the tokens of the present cases.
    pub plain: Outcome,
    /// The worst agreement with it that has been explained. Later cases would only repeat that.
    pub explained: Agreement,
    /// The tokens that the judge may still replay.
    pub budget: usize,
}

impl<'a> Sweep<'a> {
    /// `prompt` counts the prompt's tokens, and `total` the cases that are planned.
    pub fn new(bisect: &'a Bisect, session: Session<'a>, prompt: usize, total: usize) -> Self {
        let (checker, plain) = (Checker::new(bisect, &session, prompt, total), Outcome::default());
        Self { checker, session, plain, explained: Agreement::Reference, budget: JUDGE_BUDGET }
    }

    /// Lists the case that later ones are held against, and says whether it is fit for that.
    pub fn set_reference(&mut self, name: &str, stage: BisectStage, plain: Outcome, position: usize) -> bool {
        let result = CaseDiff::of_reference(plain);
        let cause = Cause::new("plain-step", format!("a plain {stage} step is not finite"));
        let is_fit = self.checker.check_case(name, &result, position, (stage, cause));
        (self.plain, self.explained) = (result.got, Agreement::Reference);
        if !is_fit {
            self.checker.skip("all later cases: there is nothing sound to hold them against");
        } else if are_constant(self.plain.taps.tensors(LOGITS), &self.plain.tokens) {
            self.checker.add_gap(
                "the logits do not depend on the tokens, so any two paths agree; check that the model runs",
            );
        }
        is_fit
    }

    /// Holds `got` against the reference, from the position `first` on.
    pub fn compare(&self, got: Outcome, first: usize) -> CaseDiff {
        self.checker.compare(&self.session, &self.plain, got, first)
    }

    /// The same for what `script` gives from an empty cache.
    pub fn run(&mut self, script: &[Move], first: usize) -> EngineResult<CaseDiff> {
        self.session.run(script).map(|got| self.compare(got, first))
    }

    /// Whether a case fails in a worse way than any that has been explained.
    pub fn is_new_fault(&self, result: &CaseDiff) -> bool {
        result.fails() && result.agreement > self.explained
    }

    /// Reports such a fault.
    pub fn add_new_fault(&mut self, name: &str, result: &CaseDiff, why: Explanation) {
        self.checker.add_fault(name, result, why);
        self.explained = result.agreement.max(Agreement::Unclear);
    }

    /// Notes that a run this long stays inside the engine's window.
    pub fn note_window(&mut self, positions: usize) {
        if let Some(window) = self.session.info.window.filter(|&window| window >= positions) {
            let edge = format!("the edge of the sliding window of {window}: give a prompt about that long");
            self.checker.skip(edge);
        }
    }

    /// The report of the bisection called `check`, whose `work` has ended so.
    pub fn finish(mut self, check: &'static str, work: Result<(), Error>) -> Result<BisectReport, Error> {
        self.checker.note_engine(&self.session);
        self.checker.finish(check, work)
    }
}
