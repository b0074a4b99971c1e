//! Drives an engine that holds several sequences, and keeps what it has computed for each.

use layerdiff_core::Append;
use layerdiff_trace::compare::TapToken;
use layerdiff_trace::{StepTensor, Values};

use super::{BatchRequest, EngineError, Extension, Move, Outcome, Session, Tap, first_non_finite, offered};

fn lacking(operation: &str) -> EngineError {
    EngineError::Failed(format!("it declares slots, and has no `{operation}`; implement that"))
}

impl Session<'_> {
    /// How many tokens `slot` holds.
    pub fn held(&self, slot: usize) -> usize {
        self.slots.get(&slot).map_or(0, |own| own.tokens.len())
    }

    /// Runs one step. Each extension must have tokens, and a slot that comes again must only go on.
    pub fn batch(&mut self, extensions: &[Extension]) -> Result<(), EngineError> {
        let mut lengths = Vec::from_iter((0..self.info.slots).map(|slot| self.held(slot)));
        let appends =
            Vec::from_iter(extensions.iter().map(|&Extension { slot, after, keep, ref tokens }| {
                let start = lengths[after].min(keep);
                lengths[slot] = start + tokens.len();
                Append {
                    slot,
                    from: (after != slot && start > 0).then_some(after),
                    start,
                    length: tokens.len(),
                }
            }));
        let tokens = Vec::from_iter(extensions.iter().flat_map(|it| &it.tokens).copied());
        let taps = offered(self.engine.batch(&BatchRequest { tokens: &tokens, sequences: &appends }))?;
        let what = format!("a batch of {} tokens in {} sequences", tokens.len(), appends.len());
        let taps =
            self.accept(taps.ok_or_else(|| lacking("batch"))?, (&tokens, &appends), tokens.len(), &what)?;
        let (step, mut first) = (self.now.steps, 0);
        for append in &appends {
            let rows = first..first + append.length;
            first = rows.end;
            let part = |tap: &Tap| {
                let size = tap.bytes.len() / tap.rows;
                Tap {
                    rows: rows.len(),
                    bytes: tap.bytes.slice(rows.start * size..rows.end * size),
                    ..tap.clone()
                }
            };
            let parts = Vec::from_iter(taps.iter().filter(|tap| tap.rows == tokens.len()).map(part));
            let mut own = self.slots.get(&append.from.unwrap_or(append.slot)).cloned().unwrap_or_default();
            own.tokens.truncate(append.start);
            own.tokens.extend(&tokens[rows]);
            own.taps.truncate(append.start);
            own.taps.add_step(parts.iter().map(|tap| {
                let values = Values::Whole(tap.precision, tap.bytes.clone());
                (
                    tap.name(),
                    StepTensor { step, rows: append.start..append.end(), width: tap.width(), values },
                )
            }));
            self.slots.insert(append.slot, own);
            let found = first_non_finite(&parts).map(|(tap, back, value)| {
                (TapToken { tap: tap.to_owned(), step, position: append.end() - back }, value)
            });
            self.now.non_finite = self.now.non_finite.take().or(found);
        }
        self.now.steps += 1;
        self.now.script.push(Move::Batch(extensions.to_vec()));
        Ok(())
    }

    pub fn free(&mut self, slot: usize) -> Result<(), EngineError> {
        self.slots.remove(&slot);
        self.now.script.push(Move::Free(slot));
        offered(self.engine.free(slot))?.ok_or_else(|| lacking("free"))
    }

    /// The state of `slot` so far, or without one that of the engine's only sequence.
    pub fn outcome_of(&mut self, slot: Option<usize>) -> Outcome {
        let whole = self.outcome();
        let Outcome { tokens, taps, .. } =
            slot.and_then(|slot| self.slots.get(&slot)).unwrap_or(&whole).clone();
        Outcome { tokens, taps, slot, ..whole }
    }

    /// Makes the moves from an empty cache, and gives the [outcome of](Self::outcome_of) `slot`.
    pub fn run_for(&mut self, script: &[Move], slot: Option<usize>) -> Result<Outcome, EngineError> {
        self.reset()?;
        script.iter().try_for_each(|next| self.apply(next))?;
        Ok(self.outcome_of(slot))
    }
}
