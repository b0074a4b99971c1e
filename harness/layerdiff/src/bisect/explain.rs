//! Explains a fault by retrying its step in other ways, to find what it depends on.

use layerdiff_report::{BisectStage, Cause};

use super::Agreement;
use super::case_diff::CaseDiff;
use super::checker::{Checker, EngineResult, Explanation};
use super::moves::{each, prefill, token_by_token};
use crate::engine::{Move, Outcome, Session, StepPath};

/// A verify step, or the decode step after the last one.
pub(super) struct Round {
    pub start: usize,
    pub path: StepPath,
    pub tokens: Vec<u32>,
    /// How many of them stay in the cache.
    pub kept: usize,
}

pub(super) fn rollback() -> Explanation {
    let text = "a rollback leaves state behind: the same step is right on a cache that never had one";
    (BisectStage::Rollback, Cause::new("rollback", text))
}

pub(super) fn not_repeatable(stage: BisectStage) -> Explanation {
    let text = "the same steps give other values each time: a race, or state that a reset leaves";
    (stage, Cause::new("not-repeatable", text))
}

/// A failed case, and what it takes to retry it.
pub(super) struct Explainer<'r, 'e> {
    pub checker: &'r Checker<'r>,
    pub session: &'r mut Session<'e>,
    /// The reference, which decodes one token at a time.
    pub plain: &'r Outcome,
    pub got: &'r Outcome,
    pub result: &'r CaseDiff,
}

impl Explainer<'_, '_> {
    /// Whether these moves go wrong as the case did, from the position `first` on.
    fn fails(&mut self, script: &[Move], first: usize) -> EngineResult<bool> {
        let retry = self.session.run(script)?;
        self.checker.recurs(self.session, self.result, [self.plain, &retry], first)
    }

    fn verb(&self) -> &'static str {
        if self.result.agreement == Agreement::Wrong { "is wrong" } else { "has other bits than decode" }
    }

    /// Explains the fault by a snapshot, if the case had one, and `step` also fails after `context` and a snapshot.
    pub fn snapshot(
        &mut self,
        context: &[Move],
        step: Move,
        first: usize,
    ) -> EngineResult<Option<Explanation>> {
        let is_cause = self.got.script.contains(&Move::Snapshot)
            && self.fails(&[context, &[Move::Snapshot, step]].concat(), first)?;
        let text = "a snapshot changes the cache: the same step is right without one";
        Ok(is_cause.then(|| (BisectStage::Snapshot, Cause::new("snapshot", text))))
    }

    /// Explains single verify steps that differ from decode steps, from the position `first` on.
    ///
    /// Either path may be the wrong one, so the judge or else a prefill of the same tokens decides.
    pub fn path(&mut self, verified: &Outcome, first: usize) -> EngineResult<Explanation> {
        let is_decode = match &self.result.judged {
            Some(judged) => judged.is_in_reference,
            None if self.result.agreement != Agreement::Wrong || self.result.bad_value.is_some() => false,
            None => {
                let prefilled = self.session.run(&[prefill(&verified.tokens)])?;
                let against = |other| self.checker.compare(self.session, other, &prefilled, first);
                against(self.plain).is_like(self.result) && !against(verified).is_like(self.result)
            }
        };
        Ok(if is_decode {
            let text = "the decode path is the odd one out, and not the verify path";
            (BisectStage::Decode, Cause::new("decode-path", text))
        } else {
            let text = format!("the verify path {} even for one token", self.verb());
            (BisectStage::Verify, Cause::new("verify-path", text))
        })
    }

    /// Explains a verify step of `tokens` that fails where single tokens do not, by trying it at position 0.
    pub fn width(&mut self, tokens: &[u32]) -> EngineResult<Explanation> {
        let step = format!("a step of {} tokens {}", tokens.len(), self.verb());
        let cause = if self.result.agreement == Agreement::Wrong {
            let plain = self.session.run(&token_by_token(tokens))?;
            let wide = self.session.run(&[Move::Step(StepPath::Verify, tokens.to_vec())])?;
            if self.checker.recurs(self.session, self.result, [&plain, &wide], 0)? {
                Cause::new("wide-step", step + ", even at position 0")
            } else {
                Cause::new("wide-step-past-start", step + " past position 0, and right on an empty cache")
            }
        } else {
            Cause::new("kernel-change", format!("a kernel changes with the width: {step}"))
        };
        Ok((BisectStage::Verify, Cause { value: Some(tokens.len() as f64), ..cause }))
    }

    /// Says whether the width, the cache or the draft causes a failed speculation, and at which stage.
    pub fn rounds(&mut self, rounds: &[Round], has_drafted_itself: bool) -> EngineResult<Explanation> {
        let Self { plain, got, result, .. } = *self;
        let judged = result.only_judged().map(|judged| judged.fault.position);
        let position = judged.or(result.location().map(|at| at.position)).unwrap_or_default();
        let started = rounds.partition_point(|round| round.start <= position);
        // Speculation stops at a value that is not finite, which may be a rejected token's.
        let rounds = if result.bad_value.is_some() { rounds } else { &rounds[..started] };
        let Some((round, earlier)) = rounds.split_last() else {
            return Ok(not_repeatable(BisectStage::Prefill));
        };
        let first = rounds[0].start;
        let context = &plain.script[..1 + round.start - first];
        let step = |tokens: &[u32]| Move::Step(round.path, tokens.to_vec());
        let after_context = |tokens| [context, &[step(tokens)]].concat();

        if self.fails(&plain.script, 0)? {
            return Ok(not_repeatable(BisectStage::Reset));
        }
        if self.fails(&after_context(&round.tokens), round.start)? {
            let (known, drafts) = (&plain.tokens[round.start..][..round.tokens.len()], &round.tokens[1..]);
            if round.path == StepPath::Decode {
                return Ok(not_repeatable(BisectStage::Decode));
            } else if known != round.tokens && !self.fails(&after_context(known), round.start)? {
                let text = format!("the drafts {drafts:?} break a step that is right with other tokens");
                return Ok((BisectStage::Verify, Cause::new("draft-tokens", text)));
            }
            let singly =
                self.session.run(&[context, &Vec::from_iter(each(StepPath::Verify, known))].concat())?;
            let is_path = self.checker.recurs(self.session, result, [plain, &singly], round.start)?;
            return if is_path { self.path(&singly, round.start) } else { self.width(known) };
        }
        if let Some(explanation) = self.snapshot(context, step(&round.tokens), round.start)? {
            return Ok(explanation);
        }
        if !self.fails(&got.script, first)? {
            let text = "the engine's own drafting changes its cache: the same steps are right without it";
            return Ok(if has_drafted_itself {
                (BisectStage::Draft, Cause::new("draft", text))
            } else {
                not_repeatable(BisectStage::Verify)
            });
        }
        let accepted =
            earlier.iter().map(|round| Move::Step(round.path, round.tokens[..round.kept].to_vec()));
        let script = plain.script[..1].iter().cloned().chain(accepted).chain([step(&round.tokens)]);
        let has_rolled_back = earlier.iter().any(|round| round.kept < round.tokens.len());
        Ok(if has_rolled_back && !self.fails(&Vec::from_iter(script), first)? {
            rollback()
        } else {
            let text =
                "accepted drafts leave another cache than decoding does: this step is right after decoding";
            (BisectStage::Accept, Cause::new("cache", text))
        })
    }
}
