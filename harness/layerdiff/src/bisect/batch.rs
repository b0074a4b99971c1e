//! One request alone, beside others, in another slot, after a hit on its prefix, and in pages that others have used.

use layerdiff_core::PAGE;
use layerdiff_report::{BisectStage, Cause};

use super::checker::EngineResult;
use super::sweep::Sweep;
use super::{Bisect, BisectReport, seeded};
use crate::engine::{Extension, Move, Session};
use crate::{Engine, Error};

/// Its prefix then ends inside its second page.
const PROMPT_TOKENS: usize = 2 * PAGE + 1;
/// Enough for the request to reach a new page.
const DECODED: usize = PAGE;
/// The slots that the cases take.
pub(super) const SLOTS: usize = 3;

/// One way to serve the request.
struct Serving {
    name: &'static str,
    /// What a fault that only this shows depends on.
    cause: &'static str,
    /// The request's slot.
    slot: usize,
    moves: Vec<Move>,
}

impl Bisect<'_> {
    /// Serves one request in several ways, and compares every tap with those of the request alone.
    ///
    /// It has the same tokens in each step in all cases, so only its neighbours and its place in the cache differ.
    pub fn batch(&self, engine: &mut dyn Engine) -> Result<BisectReport, Error> {
        let session = Session::new(engine, self.allow);
        let prompt =
            self.checked_prompt(&session.info, |window| PROMPT_TOKENS.max(window.unwrap_or(0) + 1))?;
        let mut sweep = Sweep::new(self, session, prompt.len(), 7);
        let work = sweep.batch(&prompt);
        sweep.finish("batch", work.map_err(Error::from))
    }
}

impl Sweep<'_> {
    fn batch(&mut self, prompt: &[u32]) -> EngineResult {
        if self.session.info.slots < SLOTS {
            self.checker.add_gap(format!(
                "no batch could run; give the engine `batch`, `free` and at least {SLOTS} slots"
            ));
            return Ok(());
        }
        let (prefix, rest) = prompt.split_at((2 * prompt.len()).div_ceil(3));
        let decoded = seeded(1, DECODED, &self.session.info);
        let steps =
            Vec::from_iter([prefix, rest].into_iter().chain(decoded.chunks(1)).filter(|it| !it.is_empty()));
        let [alone, others @ ..] = self.servings(&steps);
        let (plain, last) = (self.session.run_for(&alone.moves, Some(alone.slot))?, prompt.len() - 1);
        self.note_window(plain.tokens.len());
        if !self.set_reference(alone.name, BisectStage::Batch, plain, last) {
            return Ok(());
        }
        for (index, Serving { name, cause, slot, moves }) in others.into_iter().enumerate() {
            let got = self.session.run_for(&moves, Some(slot))?;
            let result = self.ask_judge(self.compare(got, 0))?;
            let why = (BisectStage::Batch, Cause::new(name.replace(',', "").replace(' ', "-"), cause));
            self.checker.add_case(name, &result, last);
            if self.is_new_fault(&result) {
                self.add_new_fault(name, &result, why);
            }
            if index == 0 && result.fails() {
                self.checker.skip("all later cases: the engine does not agree with itself even without them");
                break;
            }
        }
        Ok(())
    }

    /// The request has these `steps`. The first case is the reference, and each later one adds one thing to it.
    fn servings(&self, steps: &[&[u32]]) -> [Serving; 7] {
        let info = &self.session.info;
        let other = |slot: usize, seed: usize, count: usize| {
            Extension::of(slot, &seeded(2 + seed as u64, count, info))
        };
        let from = |first: usize, slot: usize| {
            Vec::from_iter(steps[first..].iter().map(|tokens| Move::Batch(vec![Extension::of(slot, tokens)])))
        };
        // A longer and a shorter prompt come with the request's, and a new one while it decodes.
        let beside = steps.iter().enumerate().map(|(index, tokens)| {
            let [before, after] = if index == 0 { [tokens.len() + 5, 2] } else { [1, 1] };
            let after = if index == 4 { other(2, 99, 7).after(2, 0) } else { other(2, 2 * index + 1, after) };
            Move::Batch(vec![other(1, 2 * index, before), Extension::of(0, tokens), after])
        });
        let hit = |then: Move| {
            let source = [Move::Batch(vec![Extension::of(1, steps[0])]), Move::Batch(vec![other(1, 0, 3)])];
            let fork = Move::Batch(vec![Extension::of(0, steps[1]).after(1, steps[0].len())]);
            [&source[..], &[fork, then, Move::Batch(vec![other(1, 1, PAGE + 3)])], &from(2, 0)].concat()
        };
        let length = steps.iter().map(|tokens| tokens.len()).sum::<usize>();
        let used = [other(0, 0, length + 3), other(1, 1, PAGE + 1), other(2, 2, length)]
            .map(|it| Move::Batch(vec![it]));
        let reused = [&used[..], &[Move::Free(2), Move::Free(0)], &from(0, 0)].concat();
        [
            ("alone", "", 0, from(0, 0)),
            ("alone, repeated", "the same request gives other results after a reset", 0, from(0, 0)),
            (
                "in another slot",
                "a request's results depend on its slot",
                info.slots - 1,
                from(0, info.slots - 1),
            ),
            ("beside others", "a request's results depend on the others in its batch", 0, beside.collect()),
            (
                "prefix shared",
                "a request goes wrong where it shares a prefix with one that goes on",
                0,
                hit(Move::Batch(vec![other(1, 2, 1)])),
            ),
            (
                "prefix outlives its source",
                "a request loses a shared prefix when the other request is freed",
                0,
                hit(Move::Free(1)),
            ),
            (
                "pages used again",
                "a request's results depend on what its pages or its slot held before",
                0,
                reused,
            ),
        ]
        .map(|(name, cause, slot, moves)| Serving { name, cause, slot, moves })
    }
}
