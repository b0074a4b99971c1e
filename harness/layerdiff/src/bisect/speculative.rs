//! Speculative decoding, stage by stage, against plain greedy decoding.

use layerdiff_report::wording::count;
use layerdiff_report::{BisectStage, Cause};
use layerdiff_trace::compare::TapToken;
use ndarray::Array2;

use super::case_diff::CaseDiff;
use super::checker::EngineResult;
use super::explain::Round;
use super::moves::prefill;
use super::sweep::Sweep;
use super::{Agreement, Bisect, BisectReport, check_size};
use crate::draft::{Drafter, PromptLookup, common_start};
use crate::engine::{Outcome, Session, StepPath, first_non_finite, offered};
use crate::{Engine, EngineError, Error};

const PROMPT_TOKENS: usize = 17;
/// The default prompt ends this far before the window's edge, so that rollbacks fall on both sides of it.
const BEFORE_EDGE: usize = 7;

/// What [`Bisect::speculative`] runs.
pub struct Speculation<'a> {
    /// Drafts in each verify step.
    pub drafts: usize,
    /// Tokens to generate in each case.
    pub generate: usize,
    /// Each gets a case. If there are none, and the engine has no `draft` of its own, [`PromptLookup`] does.
    pub drafters: Vec<Box<dyn Drafter + 'a>>,
}

impl Default for Speculation<'_> {
    fn default() -> Self {
        Self { drafts: 4, generate: 16, drafters: Vec::new() }
    }
}

/// Where a case's drafts come from.
enum DraftSource<'s> {
    /// The right tokens, as many as the function gives for the round's index, and then wrong ones.
    Forced(&'s dyn Fn(usize) -> usize),
    Drafter(&'s mut dyn Drafter),
    Engine,
}

enum Drafted {
    Tokens(Vec<u32>),
    /// A stage before the verify step went wrong. This has the stage, the bad value, and the cause in words.
    Broken(BisectStage, (TapToken, f32), String),
    /// The engine lacks what this source needs.
    Impossible(Option<String>),
}

impl Bisect<'_> {
    /// Speculates with none, some and all drafts accepted, with each drafter, and with a tree. Every tap of every accepted
    /// token is held against plain greedy decoding, and so are the tokens of the engine's own `generate`.
    pub fn speculative(
        &self,
        engine: &mut dyn Engine,
        mut options: Speculation,
    ) -> Result<BisectReport, Error> {
        check_size("the number of drafts", options.drafts)?;
        check_size("the number of tokens to generate", options.generate)?;
        let mut session = Session::new(engine, self.allow);
        let length = |window: Option<usize>| {
            window.map_or(PROMPT_TOKENS, |edge| edge.saturating_sub(BEFORE_EDGE).max(2))
        };
        let prompt = self.checked_prompt(&session.info, length)?;
        if options.drafters.iter().any(|drafter| !drafter.captures().is_empty()) {
            session.tapped_rows = prompt.len();
        }
        let mut sweep = Sweep::new(self, session, prompt.len(), options.drafters.len() + 8);
        let plan =
            DraftPlan { prompt: &prompt, drafts: options.drafts, end: prompt.len() + options.generate };
        let work = sweep.speculative(plan, &mut options.drafters);
        sweep.finish("speculative", work)
    }
}

/// What all cases of [`Bisect::speculative`] share.
#[derive(Clone, Copy)]
struct DraftPlan<'a> {
    prompt: &'a [u32],
    /// Drafts in each round.
    drafts: usize,
    /// No round starts at or past this position.
    end: usize,
}

impl Sweep<'_> {
    fn speculative(&mut self, plan: DraftPlan, drafters: &mut [Box<dyn Drafter + '_>]) -> Result<(), Error> {
        let (first, drafts) = (plan.prompt.len(), plan.drafts);
        let primed = self.session.run(&[prefill(plan.prompt)])?;
        if !self.set_reference("prefill", BisectStage::Prefill, primed, first - 1) {
            return Ok(());
        }
        // The reference decodes far enough to know the right drafts of every round.
        while self.session.position() <= plan.end + drafts && self.session.now.non_finite.is_none() {
            self.session.step(StepPath::Decode, &[self.session.next_token()])?;
        }
        let plain = self.session.outcome();
        let stage =
            if plain.tokens.len() == first + 1 { BisectStage::FirstToken } else { BisectStage::Decode };
        if !self.set_reference("plain decoding", stage, plain, first) {
            return Ok(());
        }
        self.note_window(plan.end);

        self.speculate(plan, "all accepted", DraftSource::Forced(&|_| drafts))?;
        if self.session.snapshot()? {
            self.speculate(plan, "some accepted", DraftSource::Forced(&|round| (round + 1) % drafts.max(2)))?;
            self.speculate(plan, "none accepted", DraftSource::Forced(&|_| 0))?;
            if !self.speculate(plan, "the engine's drafts", DraftSource::Engine)? && drafters.is_empty() {
                self.speculate(plan, &PromptLookup.name(), DraftSource::Drafter(&mut PromptLookup))?;
            }
            for drafter in drafters {
                let name = drafter.name();
                self.speculate(plan, &name, DraftSource::Drafter(drafter.as_mut()))?;
                if let Some((_, 0)) = self.checker.run.cases.last().and_then(|case| case.accepted) {
                    let reason = format!("{name} was asked for, and guessed no token; give another prompt");
                    self.checker.add_gap(reason);
                }
            }
        } else {
            self.checker.skip("rejected drafts, and every drafter: the engine has no rollback");
            self.checker.add_gap("no draft could be rejected; implement snapshot and rollback");
        }
        self.tree(first, drafts, plan.end)?;
        if self.checker.evidence.faults.iter().any(|fault| fault.stage == Some(BisectStage::Reset)) {
            self.checker.skip("the engine's loop: plain decoding does not agree with itself");
            return Ok(());
        }
        Ok(self.generation(plan.prompt, plan.end - first)?)
    }

    /// Speculates to the end, and says whether that was possible.
    fn speculate(&mut self, plan: DraftPlan, name: &str, mut source: DraftSource) -> Result<bool, Error> {
        let (first, mut rounds, mut broken) = (plan.prompt.len(), Vec::new(), None);
        self.session.reset()?;
        self.session.step(StepPath::Prefill, plan.prompt)?;
        while self.session.position() < plan.end && self.session.now.non_finite.is_none() && broken.is_none()
        {
            match self.draft(&mut source, plan.drafts, rounds.len())? {
                Drafted::Tokens(drafts) => rounds.push(self.verify(&drafts)?),
                Drafted::Broken(stage, value, text) => broken = Some((stage, value, text)),
                Drafted::Impossible(reason) => {
                    if let Some(reason) = reason {
                        self.checker.skip(format!("{name}: {reason}"));
                        self.checker.add_gap(format!("{name} could not run"));
                    }
                    return Ok(false);
                }
            }
        }
        let drafts = |count: fn(&Round) -> usize| rounds.iter().map(|round| count(round) - 1).sum::<usize>();
        let accepted = (drafts(|round| round.kept), drafts(|round| round.tokens.len()));
        if accepted.1 == 0 && broken.is_none() && self.session.now.non_finite.is_none() {
            self.checker.skip(format!("{name}: it guessed no token after this prompt"));
        }
        if self.session.now.non_finite.is_none() {
            let start = self.session.position();
            let tokens = vec![self.plain.tokens[start]];
            self.session.step(StepPath::Decode, &tokens)?;
            rounds.push(Round { start, path: StepPath::Decode, tokens, kept: 1 });
        }

        let got = self.session.outcome();
        let result = self.ask_judge(self.compare(got, first))?;
        // Wrong features would also break the draft, so a fault of the engine itself comes first.
        if let Some((stage, value, text)) = broken.filter(|_| result.agreement < Agreement::Wrong) {
            let (got, bad_value) = (result.got, Some(value));
            let broken = CaseDiff { got, agreement: Agreement::Wrong, bad_value, ..CaseDiff::default() };
            self.checker.add_case(name, &broken, first).accepted = Some(accepted);
            self.checker.add_fault(name, &broken, (stage, Cause::new(stage.to_string(), text)));
            return Ok(true);
        }
        self.checker.add_case(name, &result, first).accepted = Some(accepted);
        if self.is_new_fault(&result) {
            let why = self.rounds_cause(&result, &rounds, matches!(source, DraftSource::Engine))?;
            self.add_new_fault(name, &result, why);
        } else if result.agreement == Agreement::WithinRounding {
            self.note_ties(name, &result.got, first);
        }
        Ok(true)
    }

    /// Runs the next token with `drafts` after it, and rolls back those that plain decoding does not give.
    fn verify(&mut self, drafts: &[u32]) -> EngineResult<Round> {
        let start = self.session.position();
        let tokens = [&self.plain.tokens[start..=start], drafts].concat();
        let kept = common_start(&tokens, &self.plain.tokens[start..]);
        self.session.snapshot()?;
        self.session.step(StepPath::Verify, &tokens)?;
        if kept < tokens.len() && self.session.now.non_finite.is_none() {
            self.session.rollback(start + kept)?;
        }
        Ok(Round { start, path: StepPath::Verify, tokens, kept })
    }

    /// At `most` so many drafts for the round with this index.
    fn draft(&mut self, source: &mut DraftSource, most: usize, round: usize) -> Result<Drafted, Error> {
        let (start, vocabulary) = (self.session.position(), self.session.info.vocabulary);
        let (tokens, later) = self.plain.tokens.split_at(start + 1);
        let broken = |stage, tap: &str, position, value, text: String| {
            let at = TapToken { tap: tap.to_owned(), step: self.session.now.steps, position };
            Drafted::Broken(stage, (at, value), text)
        };
        let mut drafts = match source {
            DraftSource::Forced(right) => {
                let spoil = |(index, &token): (usize, &u32)| {
                    (token + u32::from(index >= right(round))) % vocabulary as u32
                };
                later.iter().take(most).enumerate().map(spoil).collect()
            }
            DraftSource::Engine => {
                let Some(drafts) = offered(self.session.engine.draft(tokens, most))? else {
                    return Ok(Drafted::Impossible(None));
                };
                if let Some(token) = drafts.iter().find(|&&token| token as usize >= vocabulary) {
                    let text =
                        format!("the engine drafts token {token}, past its vocabulary of {vocabulary}");
                    return Ok(broken(BisectStage::Draft, "tokens", start + 1, 0.0, text));
                }
                drafts
            }
            DraftSource::Drafter(drafter) => {
                let mut features = Vec::new();
                let captures = drafter.captures();
                for (position, tap) in (0..start).flat_map(|at| captures.iter().map(move |tap| (at, tap))) {
                    let Some(row) = self.session.now.taps.row(tap, position) else {
                        let reason = format!("the engine does not tap {tap} for every token");
                        return Ok(Drafted::Impossible(Some(reason)));
                    };
                    if let Some(&value) = row.iter().find(|value| !value.is_finite()) {
                        let text = "a captured feature is not finite".to_owned();
                        return Ok(broken(BisectStage::Features, tap, position, value, text));
                    }
                    features.extend(row);
                }
                let features =
                    Array2::from_shape_vec((start, features.len() / start), features).map_err(|_| {
                        EngineError::Failed("a captured tap changes its width between steps".to_owned())
                    })?;
                let draft = drafter.draft(tokens, features.view(), most)?;
                if let Some((tap, back, value)) = first_non_finite(&draft.taps) {
                    let position = (start + 1 + draft.tokens.len()).saturating_sub(back);
                    let text = "the drafter's own logits are not finite".to_owned();
                    return Ok(broken(BisectStage::Draft, tap, position, value, text));
                }
                // A second model may pad its vocabulary further.
                Vec::from_iter(draft.tokens.into_iter().take_while(|&token| (token as usize) < vocabulary))
            }
        };
        drafts.truncate(most);
        Ok(Drafted::Tokens(drafts))
    }

    /// Logits within rounding of each other can only disagree on the best token where two nearly tie.
    fn note_ties(&mut self, name: &str, got: &Outcome, first: usize) {
        let top = |outcome: &Outcome, position| outcome.top(position, self.session.info.vocabulary);
        let ties =
            Vec::from_iter((first..got.tokens.len()).filter(|&at| top(got, at) != top(&self.plain, at)));
        if let Some(position) = ties.first() {
            self.checker.note(format!(
                "{name}: rounding tips a near tie at {}, from {position}, so the text would differ from plain decoding",
                count(ties.len(), "position"),
            ));
        }
    }
}
