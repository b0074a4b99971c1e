//! Explains a fault by retrying its step in other ways, to find what it depends on.

use layerdiff_report::{BisectStage, Cause};

use super::Agreement;
use super::case_diff::CaseDiff;
use super::checker::{EngineResult, Explanation};
use super::moves::{each, prefill, token_by_token};
use super::sweep::Sweep;
use crate::engine::{Move, Outcome, StepPath};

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

pub(super) fn snapshot() -> Explanation {
    let text = "a snapshot changes the cache: the same step is right without one";
    (BisectStage::Snapshot, Cause::new("snapshot", text))
}

fn verb(case: &CaseDiff) -> &'static str {
    if case.agreement == Agreement::Wrong { "is wrong" } else { "has other bits than decode" }
}

impl Sweep<'_> {
    /// Whether these moves go wrong as `case` did, from the position `first` on.
    pub fn fails_like(&mut self, case: &CaseDiff, script: &[Move], first: usize) -> EngineResult<bool> {
        self.run(script, first).and_then(|retry| self.recurs(case, &retry))
    }

    /// Explains `case` by chance, if it agrees with its reference once either of them is run again. Only the positions
    /// from `first` on count.
    pub fn chance_cause(&mut self, case: &CaseDiff, first: usize) -> EngineResult<Option<Explanation>> {
        // The judge has run both sides again, and got the same values.
        if case.judged.is_some() {
            return Ok(None);
        }
        let reference = self.session.run(&self.plain.script)?;
        let is_chance =
            !self.checker.compare(&self.session, &reference, case.got.clone(), first).is_like(case)
                || !self.fails_like(case, &case.got.script, first)?;
        Ok(is_chance.then(|| not_repeatable(BisectStage::Reset)))
    }

    /// Explains `case`, given that the single verify steps of `got` differ from decode steps from the position
    /// `first` on.
    ///
    /// Either path may be the wrong one, so the judge or else a prefill of the same tokens decides.
    pub fn path_cause(&mut self, case: &CaseDiff, got: &Outcome, first: usize) -> EngineResult<Explanation> {
        let is_decode = match &case.judged {
            Some(judged) => judged.is_in_reference,
            None if case.agreement != Agreement::Wrong || case.bad_value.is_some() => false,
            None => {
                let prefilled = self.run(&[prefill(&got.tokens)], first)?;
                prefilled.is_like(case)
                    && !self.checker.compare(&self.session, got, prefilled.got, first).is_like(case)
            }
        };
        Ok(if is_decode {
            let text = "the decode path is the odd one out, and not the verify path";
            (BisectStage::Decode, Cause::new("decode-path", text))
        } else {
            let text = format!("the verify path {} even for one token", verb(case));
            (BisectStage::Verify, Cause::new("verify-path", text))
        })
    }

    /// Explains a verify step of `tokens` that fails where single tokens do not, by trying it at position 0.
    pub fn width_cause(&mut self, case: &CaseDiff, tokens: &[u32]) -> EngineResult<Explanation> {
        let step = format!("a step of {} tokens {}", tokens.len(), verb(case));
        let cause = if case.agreement == Agreement::Wrong {
            let plain = self.session.run(&token_by_token(tokens))?;
            let wide = self.session.run(&[Move::Step(StepPath::Verify, tokens.to_vec())])?;
            if self.recurs(case, &self.checker.compare(&self.session, &plain, wide, 0))? {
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
    pub fn rounds_cause(
        &mut self,
        case: &CaseDiff,
        rounds: &[Round],
        has_drafted_itself: bool,
    ) -> EngineResult<Explanation> {
        let plain = self.plain.clone();
        let judged = case.only_judged().map(|judged| judged.fault.position);
        let position = judged.or(case.location().map(|at| at.position)).unwrap_or_default();
        let started = rounds.partition_point(|round| round.start <= position);
        // Speculation stops at a value that is not finite, which may be a rejected token's.
        let rounds = if case.bad_value.is_some() { rounds } else { &rounds[..started] };
        let Some((round, earlier)) = rounds.split_last() else {
            return Ok(not_repeatable(BisectStage::Prefill));
        };
        let first = rounds[0].start;
        let context = &plain.script[..1 + round.start - first];
        let step = |tokens: &[u32]| Move::Step(round.path, tokens.to_vec());
        let after_context = |tokens| [context, &[step(tokens)]].concat();

        if self.fails_like(case, &plain.script, 0)? {
            return Ok(not_repeatable(BisectStage::Reset));
        }
        if self.fails_like(case, &after_context(&round.tokens), round.start)? {
            let (known, drafts) = (&plain.tokens[round.start..][..round.tokens.len()], &round.tokens[1..]);
            if round.path == StepPath::Decode {
                return Ok(not_repeatable(BisectStage::Decode));
            } else if known != round.tokens && !self.fails_like(case, &after_context(known), round.start)? {
                let text = format!("the drafts {drafts:?} break a step that is right with other tokens");
                return Ok((BisectStage::Verify, Cause::new("draft-tokens", text)));
            }
            let script = [context, &Vec::from_iter(each(StepPath::Verify, known))].concat();
            let singly = self.run(&script, round.start)?;
            return match self.recurs(case, &singly)? {
                true => self.path_cause(case, &singly.got, round.start),
                false => self.width_cause(case, known),
            };
        }
        let with_snapshot = [context, &[Move::Snapshot, step(&round.tokens)]].concat();
        if case.got.script.contains(&Move::Snapshot) && self.fails_like(case, &with_snapshot, round.start)? {
            return Ok(snapshot());
        }
        if !self.fails_like(case, &case.got.script, first)? {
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
        Ok(if has_rolled_back && !self.fails_like(case, &Vec::from_iter(script), first)? {
            rollback()
        } else {
            let text =
                "accepted drafts leave another cache than decoding does: this step is right after decoding";
            (BisectStage::Accept, Cause::new("cache", text))
        })
    }
}
