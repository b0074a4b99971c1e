//! Any history of a cache must end as a fresh run of the surviving tokens does.

use layerdiff_report::{BisectStage, Cause};

use super::checker::EngineResult;
use super::moves::token_by_token;
use super::sweep::Sweep;
use super::{Bisect, BisectReport, check_tokens};
use crate::engine::{Move, Session, StepPath};
use crate::{Engine, Error};

impl Bisect<'_> {
    /// Makes `moves` and decodes one more token. Every tap of the surviving tokens is held against a fresh run.
    ///
    /// It is meant for a property test, so any list is valid: a rollback goes to the nearest position that the
    /// snapshot allows, or is dropped if there is none, and a decode step of several tokens is one step for each.
    pub fn history(&self, engine: &mut dyn Engine, moves: &[Move]) -> Result<BisectReport, Error> {
        let session = Session::new(engine, self.allow);
        let tokens =
            moves.iter().flat_map(|next| if let Move::Step(_, tokens) = next { &tokens[..] } else { &[] });
        check_tokens(tokens, &session.info)?;
        let mut sweep = Sweep::new(self, session, 0, 2);
        let work = sweep.history(moves);
        sweep.finish("history", work.map_err(Error::from))
    }
}

impl Sweep<'_> {
    fn history(&mut self, moves: &[Move]) -> EngineResult {
        let session = &mut self.session;
        session.reset()?;
        for next in moves {
            match next {
                _ if session.now.non_finite.is_some() => break,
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
        let path = if session.position() == 0 { StepPath::Prefill } else { StepPath::Decode };
        session.step(path, &[session.next_token()])?;

        let got = session.outcome();
        let (fresh, last) = (session.run(&token_by_token(&got.tokens))?, got.tokens.len() - 1);
        if self.set_reference("fresh run", BisectStage::Decode, fresh, last) {
            let result = self.ask_judge(self.compare(got, 0))?;
            let text = "the moves end otherwise than a fresh run of the surviving tokens";
            let why = (BisectStage::Decode, Cause::new("history", text));
            self.checker.check_case("history", &result, last, why);
        }
        Ok(())
    }
}
