//! Lists of moves that the bisections share.

use crate::engine::{Move, StepPath};

/// One prefill of all tokens.
pub(super) fn prefill(tokens: &[u32]) -> Move {
    Move::Step(StepPath::Prefill, tokens.to_vec())
}

/// One step for each token.
pub(super) fn each(path: StepPath, tokens: &[u32]) -> impl Iterator<Item = Move> {
    tokens.iter().map(move |&token| Move::Step(path, vec![token]))
}

/// One or more tokens, one at a time from an empty cache, as plainly as an engine can run them.
pub(super) fn token_by_token(tokens: &[u32]) -> Vec<Move> {
    let (first, rest) = tokens.split_at(1);
    decoding(first, rest)
}

/// A prefill of `prompt`, and then a decode step for each of `tokens`.
pub(super) fn decoding(prompt: &[u32], tokens: &[u32]) -> Vec<Move> {
    [prefill(prompt)].into_iter().chain(each(StepPath::Decode, tokens)).collect()
}
