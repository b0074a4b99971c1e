//! Retries that say what a fault depends on.

use layerdiff_report::Cause;

use super::Agreement;
use super::examiner::{Attempt, Examiner};
use super::finding::Finding;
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
pub(super) type Blame = (&'static str, Cause);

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

pub(super) fn snapshot() -> Blame {
    ("snapshot", Cause::new("snapshot", "a snapshot changes the cache: the same step is right without one"))
}

pub(super) fn not_repeatable() -> Cause {
    Cause::new(
        "not-repeatable",
        "the same steps give other values each time: a race, or state that a reset leaves",
    )
}

fn verb(finding: &Finding) -> &'static str {
    if finding.agreement == Agreement::Wrong { "is wrong" } else { "has other bits than decode" }
}

impl Examiner<'_> {
    /// Explains single verify steps that differ from decode steps, from the position `first` on.
    ///
    /// Either path may be the wrong one, so the judge or else a prefill of the same tokens decides.
    pub fn blame_path(
        &self,
        session: &mut Session,
        [decoded, verified]: [&Outcome; 2],
        finding: &Finding,
        first: usize,
    ) -> Attempt<Blame> {
        let is_decode = match &finding.judged {
            Some((_, is_in_reference)) => *is_in_reference,
            None if finding.agreement != Agreement::Wrong || finding.non_finite.is_some() => false,
            None => {
                let prefilled = session.run(&[Move::Step(StepPath::Prefill, verified.tokens.clone())])?;
                let differs = |other| self.compare(session, other, &prefilled, first).is_like(finding);
                differs(decoded) && !differs(verified)
            }
        };
        Ok(if is_decode {
            (
                "decode",
                Cause::new("decode-path", "the decode path is the odd one out, and not the verify path"),
            )
        } else {
            (
                "verify",
                Cause::new("verify-path", format!("the verify path {} even for one token", verb(finding))),
            )
        })
    }

    /// Explains a verify step of `tokens` that fails where single tokens do not, by trying it at position 0.
    pub fn blame_width(&self, session: &mut Session, tokens: &[u32], finding: &Finding) -> Attempt<Cause> {
        let (width, verb) = (tokens.len(), verb(finding));
        let value = Some(width as f64);
        if finding.agreement != Agreement::Wrong {
            let text = format!("a kernel changes with the width: a step of {width} tokens {verb}");
            return Ok(Cause { value, ..Cause::new("kernel-change", text) });
        }
        let plain = session.run(&token_by_token(tokens))?;
        let wide = session.run(&[Move::Step(StepPath::Verify, tokens.to_vec())])?;
        let found = if self.recurs(session, finding, [&plain, &wide], 0)? {
            Cause::new("wide-step", format!("a step of {width} tokens {verb}, even at position 0"))
        } else {
            let text =
                format!("a step of {width} tokens {verb} past position 0, and right on an empty cache");
            Cause::new("wide-step-past-start", text)
        };
        Ok(Cause { value, ..found })
    }

    /// Says whether the width, the cache or the draft is to blame for a failed speculation, and at which stage.
    ///
    /// `plain` is greedy decoding: a prefill, then one step a token.
    pub fn blame_round(
        &self,
        session: &mut Session,
        [plain, got]: [&Outcome; 2],
        (rounds, finding): (&[Round], &Finding),
        has_drafted_itself: bool,
    ) -> Attempt<Blame> {
        let judged = finding.judged.as_ref().filter(|_| finding.contrast.leap.is_none());
        let position =
            judged.map(|(fault, _)| fault.position).or(finding.place().map(|place| place.position));
        let position = position.unwrap_or_default();
        let started = rounds.partition_point(|round| round.start <= position);
        // Speculation stops at a value that is not finite, which may be a rejected token's.
        let rounds = if finding.non_finite.is_some() { rounds } else { &rounds[..started] };
        let Some((round, earlier)) = rounds.split_last() else { return Ok(("prefill", not_repeatable())) };
        let first = rounds[0].start;
        let mut is_bad = |script: &[Move], from: usize| -> Attempt<bool> {
            let retry = session.run(script)?;
            self.recurs(session, finding, [plain, &retry], from)
        };
        let after_plain = |moves: Vec<Move>| [&plain.script[..1 + round.start - first], &moves].concat();
        let step = |tokens: &[u32]| Move::Step(round.path, tokens.to_vec());

        if is_bad(&plain.script, 0)? {
            return Ok(("reset", not_repeatable()));
        }
        if is_bad(&after_plain(vec![step(&round.tokens)]), round.start)? {
            let known = &plain.tokens[round.start..][..round.tokens.len()];
            if round.path == StepPath::Decode {
                return Ok(("decode", not_repeatable()));
            } else if known != round.tokens && !is_bad(&after_plain(vec![step(known)]), round.start)? {
                let text = format!(
                    "the drafts {:?} break a step that is right with other tokens",
                    &round.tokens[1..]
                );
                return Ok(("verify", Cause::new("draft-tokens", text)));
            }
            let singly = session.run(&after_plain(each(StepPath::Verify, known).collect()))?;
            if self.recurs(session, finding, [plain, &singly], round.start)? {
                return self.blame_path(session, [plain, &singly], finding, round.start);
            }
            return Ok(("verify", self.blame_width(session, known, finding)?));
        }
        let has_snapshots = got.script.contains(&Move::Snapshot);
        if has_snapshots && is_bad(&after_plain(vec![Move::Snapshot, step(&round.tokens)]), round.start)? {
            return Ok(snapshot());
        }
        if !is_bad(&got.script, first)? {
            let text = "the engine's own drafting changes its cache: the same steps are right without it";
            return Ok(if has_drafted_itself {
                ("draft", Cause::new("draft", text))
            } else {
                ("verify", not_repeatable())
            });
        }
        let accepted =
            earlier.iter().map(|round| Move::Step(round.path, round.tokens[..round.kept].to_vec()));
        let script = plain.script[..1].iter().cloned().chain(accepted).chain([step(&round.tokens)]);
        let has_rolled_back = earlier.iter().any(|round| round.kept < round.tokens.len());
        Ok(if has_rolled_back && !is_bad(&Vec::from_iter(script), first)? {
            ("rollback", rollback())
        } else {
            let text =
                "accepted drafts leave another cache than decoding does: this step is right after decoding";
            ("accept", Cause::new("cache", text))
        })
    }
}
