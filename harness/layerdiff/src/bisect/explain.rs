//! Explains a fault by retrying its step in other ways, to find what it depends on.

use layerdiff_report::{BisectStage, Cause};

use super::Agreement;
use super::case_result::CaseResult;
use super::checker::{Checker, EngineResult};
use crate::engine::{Move, Outcome, Session, StepPath};

/// A verify step, or the decode step after the last one.
pub(super) struct Round {
    pub start: usize,
    pub path: StepPath,
    pub tokens: Vec<u32>,
    /// How many of them stay in the cache.
    pub kept: usize,
}

/// The stage at which something goes wrong, and what it depends on.
pub(super) type Explanation = (BisectStage, Cause);

/// One step for each token.
pub(super) fn each(path: StepPath, tokens: &[u32]) -> impl Iterator<Item = Move> {
    tokens.iter().map(move |&token| Move::Step(path, vec![token]))
}

/// The tokens one at a time from an empty cache, as plainly as an engine can run them.
pub(super) fn token_by_token(tokens: &[u32]) -> Vec<Move> {
    let (first, rest) = tokens.split_at(tokens.len().min(1));
    each(StepPath::Prefill, first).chain(each(StepPath::Decode, rest)).collect()
}

pub(super) fn rollback() -> Cause {
    Cause::new(
        "rollback",
        "a rollback leaves state behind: the same step is right on a cache that never had one",
    )
}

pub(super) fn snapshot() -> Explanation {
    (
        BisectStage::Snapshot,
        Cause::new("snapshot", "a snapshot changes the cache: the same step is right without one"),
    )
}

pub(super) fn not_repeatable() -> Cause {
    Cause::new(
        "not-repeatable",
        "the same steps give other values each time: a race, or state that a reset leaves",
    )
}

fn verb(result: &CaseResult) -> &'static str {
    if result.agreement == Agreement::Wrong { "is wrong" } else { "has other bits than decode" }
}

impl Checker<'_> {
    /// Explains single verify steps that differ from decode steps, from the position `first` on.
    ///
    /// Either path may be the wrong one, so the judge or else a prefill of the same tokens decides.
    pub fn explain_path(
        &self,
        session: &mut Session,
        [decoded, verified]: [&Outcome; 2],
        result: &CaseResult,
        first: usize,
    ) -> EngineResult<Explanation> {
        let is_decode = match &result.judged {
            Some(judged) => judged.is_in_reference,
            None if result.agreement != Agreement::Wrong || result.bad_value.is_some() => false,
            None => {
                let prefilled = session.run(&[Move::Step(StepPath::Prefill, verified.tokens.clone())])?;
                let differs = |other| self.compare(session, other, &prefilled, first).is_like(result);
                differs(decoded) && !differs(verified)
            }
        };
        Ok(if is_decode {
            (
                BisectStage::Decode,
                Cause::new("decode-path", "the decode path is the odd one out, and not the verify path"),
            )
        } else {
            (
                BisectStage::Verify,
                Cause::new("verify-path", format!("the verify path {} even for one token", verb(result))),
            )
        })
    }

    /// Explains a verify step of `tokens` that fails where single tokens do not, by trying it at position 0.
    pub fn explain_width(
        &self,
        session: &mut Session,
        tokens: &[u32],
        result: &CaseResult,
    ) -> EngineResult<Cause> {
        let (width, verb) = (tokens.len(), verb(result));
        let value = Some(width as f64);
        if result.agreement != Agreement::Wrong {
            let text = format!("a kernel changes with the width: a step of {width} tokens {verb}");
            return Ok(Cause { value, ..Cause::new("kernel-change", text) });
        }
        let plain = session.run(&token_by_token(tokens))?;
        let wide = session.run(&[Move::Step(StepPath::Verify, tokens.to_vec())])?;
        let cause = if self.recurs(session, result, [&plain, &wide], 0)? {
            Cause::new("wide-step", format!("a step of {width} tokens {verb}, even at position 0"))
        } else {
            let text =
                format!("a step of {width} tokens {verb} past position 0, and right on an empty cache");
            Cause::new("wide-step-past-start", text)
        };
        Ok(Cause { value, ..cause })
    }

    /// Says whether the width, the cache or the draft causes a failed speculation, and at which stage.
    ///
    /// `plain` is greedy decoding: a prefill, then one step a token.
    pub fn explain_round(
        &self,
        session: &mut Session,
        [plain, got]: [&Outcome; 2],
        (rounds, result): (&[Round], &CaseResult),
        has_drafted_itself: bool,
    ) -> EngineResult<Explanation> {
        let judged = result.only_judged().map(|judged| judged.fault.position);
        let position = judged.or(result.location().map(|at| at.position)).unwrap_or_default();
        let started = rounds.partition_point(|round| round.start <= position);
        // Speculation stops at a value that is not finite, which may be a rejected token's.
        let rounds = if result.bad_value.is_some() { rounds } else { &rounds[..started] };
        let Some((round, earlier)) = rounds.split_last() else {
            return Ok((BisectStage::Prefill, not_repeatable()));
        };
        let first = rounds[0].start;
        let mut is_bad = |script: &[Move], from: usize| -> EngineResult<bool> {
            let retry = session.run(script)?;
            self.recurs(session, result, [plain, &retry], from)
        };
        let after_plain = |moves: Vec<Move>| [&plain.script[..1 + round.start - first], &moves].concat();
        let step = |tokens: &[u32]| Move::Step(round.path, tokens.to_vec());

        if is_bad(&plain.script, 0)? {
            return Ok((BisectStage::Reset, not_repeatable()));
        }
        if is_bad(&after_plain(vec![step(&round.tokens)]), round.start)? {
            let known = &plain.tokens[round.start..][..round.tokens.len()];
            if round.path == StepPath::Decode {
                return Ok((BisectStage::Decode, not_repeatable()));
            } else if known != round.tokens && !is_bad(&after_plain(vec![step(known)]), round.start)? {
                let text = format!(
                    "the drafts {:?} break a step that is right with other tokens",
                    &round.tokens[1..]
                );
                return Ok((BisectStage::Verify, Cause::new("draft-tokens", text)));
            }
            let singly = session.run(&after_plain(each(StepPath::Verify, known).collect()))?;
            if self.recurs(session, result, [plain, &singly], round.start)? {
                return self.explain_path(session, [plain, &singly], result, round.start);
            }
            return Ok((BisectStage::Verify, self.explain_width(session, known, result)?));
        }
        let has_snapshots = got.script.contains(&Move::Snapshot);
        if has_snapshots && is_bad(&after_plain(vec![Move::Snapshot, step(&round.tokens)]), round.start)? {
            return Ok(snapshot());
        }
        if !is_bad(&got.script, first)? {
            let text = "the engine's own drafting changes its cache: the same steps are right without it";
            return Ok(if has_drafted_itself {
                (BisectStage::Draft, Cause::new("draft", text))
            } else {
                (BisectStage::Verify, not_repeatable())
            });
        }
        let accepted =
            earlier.iter().map(|round| Move::Step(round.path, round.tokens[..round.kept].to_vec()));
        let script = plain.script[..1].iter().cloned().chain(accepted).chain([step(&round.tokens)]);
        let has_rolled_back = earlier.iter().any(|round| round.kept < round.tokens.len());
        Ok(if has_rolled_back && !is_bad(&Vec::from_iter(script), first)? {
            (BisectStage::Rollback, rollback())
        } else {
            let text =
                "accepted drafts leave another cache than decoding does: this step is right after decoding";
            (BisectStage::Accept, Cause::new("cache", text))
        })
    }
}
