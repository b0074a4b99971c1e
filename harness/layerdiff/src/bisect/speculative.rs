//! Speculative decoding, stage by stage, against plain greedy decoding.

use layerdiff_report::wording::count;
use layerdiff_report::{BisectStage, Cause};
use layerdiff_trace::compare::TapToken;
use ndarray::Array2;

use super::case_diff::CaseDiff;
use super::checker::{Checker, EngineResult};
use super::explain::{Explainer, Round};
use super::moves::prefill;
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
    /// Speculates with none, some and all drafts accepted, and with each drafter. Every tap of every accepted
    /// token is held against plain greedy decoding, and so are the tokens of the engine's own `generate`.
    pub fn speculative(
        &self,
        engine: &mut dyn Engine,
        mut options: Speculation,
    ) -> Result<BisectReport, Error> {
        check_size("the number of drafts", options.drafts)?;
        check_size("the number of tokens to generate", options.generate)?;
        let mut session = Session::new(engine);
        let length = |window: Option<usize>| {
            window.map_or(PROMPT_TOKENS, |edge| edge.saturating_sub(BEFORE_EDGE).max(2))
        };
        let prompt = self.checked_prompt(&session.info, length)?;
        if options.drafters.iter().any(|drafter| !drafter.captures().is_empty()) {
            session.tapped_rows = prompt.len();
        }
        let checker = Checker::new(self, &session, prompt.len(), options.drafters.len() + 7);
        let (drafts, end) = (options.drafts, prompt.len() + options.generate);
        let (plain, explained) = Default::default();
        let mut sweep = SpeculationSweep { checker, session, prompt, drafts, end, plain, explained };
        let work = sweep.run(&mut options.drafters);
        sweep.checker.note_engine(&sweep.session);
        sweep.checker.finish("speculative", work)
    }
}

/// [`Bisect::speculative`] in progress.
struct SpeculationSweep<'a, 'e> {
    checker: Checker<'a>,
    session: Session<'e>,
    prompt: Vec<u32>,
    drafts: usize,
    /// No round starts at or past this position.
    end: usize,
    /// Greedy decoding, far enough to know the right drafts of every round.
    plain: Outcome,
    /// The worst that has been explained. Later cases would only repeat it.
    explained: Agreement,
}

impl SpeculationSweep<'_, '_> {
    fn run(&mut self, drafters: &mut [Box<dyn Drafter + '_>]) -> Result<(), Error> {
        let (first, drafts) = (self.prompt.len(), self.drafts);
        let primed = self.session.run(&[prefill(&self.prompt)])?;
        if !self.checker.add_reference("prefill", BisectStage::Prefill, &primed, first - 1) {
            return Ok(());
        }
        while self.session.position() <= self.end + drafts && self.session.now.non_finite.is_none() {
            self.session.step(StepPath::Decode, &[self.session.next_token()])?;
        }
        self.plain = self.session.outcome();
        let stage =
            if self.plain.tokens.len() == first + 1 { BisectStage::FirstToken } else { BisectStage::Decode };
        if !self.checker.add_reference("plain decoding", stage, &self.plain, first) {
            return Ok(());
        }
        self.checker.note_window(&self.session, self.end);

        self.case("all accepted", DraftSource::Forced(&|_| drafts))?;
        if self.session.snapshot()? {
            self.case("some accepted", DraftSource::Forced(&|round| (round + 1) % drafts.max(2)))?;
            self.case("none accepted", DraftSource::Forced(&|_| 0))?;
            if !self.case("the engine's drafts", DraftSource::Engine)? && drafters.is_empty() {
                self.case(&PromptLookup.name(), DraftSource::Drafter(&mut PromptLookup))?;
            }
            for drafter in drafters {
                let name = drafter.name();
                self.case(&name, DraftSource::Drafter(drafter.as_mut()))?;
                if let Some((_, 0)) = self.checker.cases.last().and_then(|case| case.accepted) {
                    self.checker
                        .add_gap(format!("{name} was asked for, and guessed no token; give another prompt"));
                }
            }
        } else {
            self.checker.skip("rejected drafts, and every drafter: the engine has no rollback");
            self.checker.add_gap("no draft could be rejected; implement snapshot and rollback");
        }
        if self.checker.evidence.faults.iter().any(|fault| fault.stage == Some(BisectStage::Reset)) {
            self.checker.skip("the engine's loop: plain decoding does not agree with itself");
            return Ok(());
        }
        Ok(self.checker.generation(&mut self.session, &self.prompt, self.end - first, &self.plain)?)
    }

    /// Speculates to the end, and says whether that was possible.
    fn case(&mut self, name: &str, mut source: DraftSource) -> Result<bool, Error> {
        let (first, mut rounds, mut broken) = (self.prompt.len(), Vec::new(), None);
        self.session.reset()?;
        self.session.step(StepPath::Prefill, &self.prompt)?;
        while self.session.position() < self.end && self.session.now.non_finite.is_none() && broken.is_none()
        {
            match self.draft(&mut source, rounds.len())? {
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
        let accepted = rounds
            .iter()
            .fold((0, 0), |(kept, all), round| (kept + round.kept - 1, all + round.tokens.len() - 1));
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
        let result = self.checker.compare_and_judge(&mut self.session, [&self.plain, &got], first)?;
        // Wrong features would also break the draft, so a fault of the engine itself comes first.
        if let Some((stage, value, text)) = broken.filter(|_| result.agreement < Agreement::Wrong) {
            let broken =
                CaseDiff { agreement: Agreement::Wrong, bad_value: Some(value), ..CaseDiff::default() };
            self.checker.add_case(name, &broken, &got, first).accepted = Some(accepted);
            self.checker.add_fault(name, &broken, (stage, Cause::new(stage.to_string(), text)));
            return Ok(true);
        }
        self.checker.add_case(name, &result, &got, first).accepted = Some(accepted);
        if result.fails() && result.agreement > self.explained {
            let Self { checker, session, plain, .. } = self;
            let mut explainer = Explainer { checker, session, plain, got: &got, result: &result };
            let explanation = explainer.rounds(&rounds, matches!(source, DraftSource::Engine))?;
            checker.add_fault(name, &result, explanation);
            self.explained = result.agreement.max(Agreement::Unclear);
        } else if result.agreement == Agreement::WithinRounding {
            self.note_ties(name, &got);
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

    fn draft(&mut self, source: &mut DraftSource, round: usize) -> Result<Drafted, Error> {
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
                later.iter().take(self.drafts).enumerate().map(spoil).collect()
            }
            DraftSource::Engine => {
                let Some(drafts) = offered(self.session.engine.draft(tokens, self.drafts))? else {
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
                let draft = drafter.draft(tokens, features.view(), self.drafts)?;
                if let Some((tap, back, value)) = first_non_finite(&draft.taps) {
                    let position = (start + 1 + draft.tokens.len()).saturating_sub(back);
                    let text = "the drafter's own logits are not finite".to_owned();
                    return Ok(broken(BisectStage::Draft, tap, position, value, text));
                }
                // A second model may pad its vocabulary further.
                Vec::from_iter(draft.tokens.into_iter().take_while(|&token| (token as usize) < vocabulary))
            }
        };
        drafts.truncate(self.drafts);
        Ok(Drafted::Tokens(drafts))
    }

    /// Logits within rounding of each other can only disagree on the best token where two nearly tie.
    fn note_ties(&mut self, name: &str, got: &Outcome) {
        let top = |outcome: &Outcome, position| outcome.top(position, self.session.info.vocabulary);
        let positions = self.prompt.len()..got.tokens.len();
        let ties =
            Vec::from_iter(positions.filter(|&position| top(got, position) != top(&self.plain, position)));
        if let Some(position) = ties.first() {
            self.checker.evidence.warnings.push(format!(
                "{name}: rounding tips a near tie at {}, from {position}, so the text would differ from plain decoding",
                count(ties.len(), "position"),
            ));
        }
    }
}
