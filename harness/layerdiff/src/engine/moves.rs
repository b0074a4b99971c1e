//! What can be done to an engine's cache.

use super::StepPath;

/// One thing that is done to an engine's cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Move {
    /// Appends these tokens.
    Step(StepPath, Vec<u32>),
    /// Allows rollbacks to the present position and later ones.
    Snapshot,
    /// Keeps this many tokens.
    Rollback(usize),
    /// Empties the cache.
    Reset,
    /// Extends several slots in one step.
    Batch(Vec<Extension>),
    /// Empties a slot.
    Free(usize),
}

impl Move {
    /// The tokens that it feeds.
    pub fn tokens(&self) -> impl Iterator<Item = &u32> {
        let (own, extensions): (&[u32], &[Extension]) = match self {
            Self::Step(_, tokens) => (tokens, &[]),
            Self::Batch(extensions) => (&[], extensions),
            _ => (&[], &[]),
        };
        own.iter().chain(extensions.iter().flat_map(|extension| &extension.tokens))
    }
}

/// Tokens that a [`Move::Batch`] adds to one slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extension {
    /// The slot.
    pub slot: usize,
    /// The slot whose tokens they follow. If it is another one, the sequence forks from that.
    pub after: usize,
    /// How many of those tokens they follow at most.
    pub keep: usize,
    /// The tokens.
    pub tokens: Vec<u32>,
}

impl Extension {
    /// `tokens` after all that `slot` holds.
    pub fn of(slot: usize, tokens: &[u32]) -> Self {
        Self { slot, after: slot, keep: usize::MAX, tokens: tokens.to_vec() }
    }

    /// The same after the first `keep` tokens of the slot `after`.
    #[must_use]
    pub fn after(self, after: usize, keep: usize) -> Self {
        Self { after, keep, ..self }
    }
}
