//! Speculation with a tree of drafts, whose branches fork from each other within one step.

use layerdiff_report::{BisectStage, Cause};

use super::batch::SLOTS;
use super::checker::EngineResult;
use super::sweep::Sweep;
use crate::engine::Extension;

const NAME: &str = "a tree of drafts";

impl Sweep<'_> {
    /// Speculates after the reference's first `prompt` tokens up to the position `end`, with `drafts` in each branch.
    ///
    /// Each round has three branches: one forks after the round's first token, and another from that. Each is the right one
    /// in turn, so that accepted tokens lie before, between and after rejected ones.
    pub(super) fn tree(&mut self, prompt: usize, drafts: usize, end: usize) -> EngineResult {
        if self.session.info.slots < SLOTS {
            self.checker.skip(format!("{NAME}: the engine has fewer than {SLOTS} slots"));
            return Ok(());
        }
        let (right, vocabulary) = (self.plain.tokens.clone(), self.session.info.vocabulary as u32);
        let (mut slot, mut accepted, mut drafted) = (0, 0, 0);
        self.session.reset()?;
        self.session.batch(&[Extension::of(slot, &right[..prompt])])?;
        for round in 0.. {
            let start = self.session.held(slot);
            if start >= end || self.session.now.non_finite.is_some() {
                break;
            }
            let (winner, forks) = (round % SLOTS, [0, 1, drafts.min(2)]);
            let branch = |index: usize| {
                // A branch is right as far as the winner descends from it.
                let until = if index == winner {
                    usize::MAX
                } else {
                    forks[(index + 1).min(winner)].max(forks[index.max(1)])
                };
                let token = |at: usize| {
                    (right[start + at] + if at < until { 0 } else { 1 + index as u32 }) % vocabulary
                };
                let tokens = Vec::from_iter((forks[index]..=drafts).map(token));
                Extension::of((slot + index) % SLOTS, &tokens)
                    .after((slot + index.saturating_sub(1)) % SLOTS, start + forks[index])
            };
            let branches = [0, 1, 2].map(branch);
            self.session.batch(&branches)?;
            (accepted, drafted) =
                (accepted + drafts, drafted + branches.iter().map(|it| it.tokens.len()).sum::<usize>() - 1);
            slot = branches[winner].slot;
            (0..SLOTS).filter(|&other| other != slot).try_for_each(|other| self.session.free(other))?;
        }
        let got = self.session.outcome_of(Some(slot));
        let result = self.ask_judge(self.compare(got, prompt))?;
        self.checker.add_case(NAME, &result, prompt).accepted = Some((accepted, drafted));
        if self.is_new_fault(&result) {
            let text = "a branch of a tree of drafts gives other results than the same tokens in a row";
            self.add_new_fault(NAME, &result, (BisectStage::Verify, Cause::new("tree", text)));
        }
        Ok(())
    }
}
