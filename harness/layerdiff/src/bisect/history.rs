//! Any history of a cache must end as a fresh run of the surviving tokens does.

use std::collections::BTreeSet;

use layerdiff_report::{BisectStage, Cause};

use super::checker::EngineResult;
use super::moves::token_by_token;
use super::sweep::Sweep;
use super::{Bisect, BisectReport, check_tokens};
use crate::engine::{Extension, Move, Outcome, Session, StepPath};
use crate::{Engine, Error};

impl Bisect<'_> {
    /// Makes `moves` and decodes one more token. Every tap of the surviving tokens is held against a fresh run.
    ///
    /// It is meant for a property test, so any list is valid: a rollback goes to the nearest position that the
    /// snapshot allows, or is dropped if there is none, and a decode step of several tokens is one step for each.
    /// Slots wrap around, and a batch takes each slot once. The cache is reset where steps follow batches or the reverse.
    /// After batches, every slot's sequence is held against a fresh run.
    pub fn history(&self, engine: &mut dyn Engine, moves: &[Move]) -> Result<BisectReport, Error> {
        let session = Session::new(engine, self.allow);
        check_tokens(moves.iter().flat_map(Move::tokens), &session.info)?;
        let mut sweep = Sweep::new(self, session, 0, 2);
        let work = sweep.history(moves);
        sweep.finish("history", work.map_err(Error::from))
    }
}

impl Sweep<'_> {
    fn history(&mut self, moves: &[Move]) -> EngineResult {
        let session = &mut self.session;
        session.reset()?;
        let (slots, mut has_batches) = (session.info.slots, false);
        for next in moves {
            if session.now.non_finite.is_some() {
                break;
            } else if matches!(next, Move::Batch(_) | Move::Free(_)) != has_batches {
                has_batches = !has_batches;
                session.reset()?;
            }
            match next {
                Move::Batch(_) | Move::Free(_) if slots == 0 => {
                    self.checker.add_gap("no batch could run; give the engine `batch`, `free` and slots");
                }
                Move::Free(slot) => session.free(slot % slots)?,
                Move::Batch(extensions) => {
                    let mut taken = BTreeSet::new();
                    let valid =
                        extensions.iter().filter(|it| !it.tokens.is_empty() && taken.insert(it.slot % slots));
                    let valid = valid.map(|it| Extension {
                        slot: it.slot % slots,
                        after: it.after % slots,
                        ..it.clone()
                    });
                    Some(Vec::from_iter(valid))
                        .filter(|all| !all.is_empty())
                        .map(|all| session.batch(&all))
                        .transpose()?;
                }
                Move::Step(_, tokens) if tokens.is_empty() => {}
                Move::Step(StepPath::Decode, tokens) => session.each(StepPath::Decode, tokens)?,
                Move::Snapshot if !session.snapshot()? => {
                    self.checker.add_gap("no rollback could run; implement snapshot and rollback");
                }
                Move::Snapshot => {}
                Move::Rollback(position) => {
                    let allowed = (0..=session.position()).filter(|&kept| session.can_keep(kept));
                    if let Some(nearest) = allowed.min_by_key(|kept| kept.abs_diff(*position)) {
                        session.rollback(nearest)?;
                    }
                }
                next => session.apply(next)?,
            }
        }
        let live = Vec::from_iter(session.slots.keys().copied());
        let outcomes = if live.is_empty() {
            has_batches.then(|| session.reset()).transpose()?;
            let path = if session.position() == 0 { StepPath::Prefill } else { StepPath::Decode };
            session.step(path, &[session.next_token()])?;
            vec![session.outcome()]
        } else {
            let next = |(&slot, own): (&usize, &Outcome)| {
                Extension::of(
                    slot,
                    &[own.top(own.tokens.len() - 1, session.info.vocabulary).unwrap_or_default()],
                )
            };
            session.batch(&Vec::from_iter(session.slots.iter().map(next)))?;
            live.into_iter().map(|slot| session.outcome_of(Some(slot))).collect()
        };
        for got in outcomes {
            let (fresh, last) = (self.session.run(&token_by_token(&got.tokens))?, got.tokens.len() - 1);
            let name = got.slot.map_or("history".to_owned(), |slot| format!("history of slot {slot}"));
            if self.set_reference("fresh run", BisectStage::Decode, fresh, last) {
                let result = self.ask_judge(self.compare(got, 0))?;
                let text = "the moves end otherwise than a fresh run of the surviving tokens";
                let why = (BisectStage::Decode, Cause::new("history", text));
                self.checker.check_case(&name, &result, last, why);
            }
        }
        Ok(())
    }
}
