//! What guesses the next tokens in speculative decoding.

mod eagle;

use ndarray::{ArrayView2, aview1};

pub use self::eagle::EagleDrafter;
use crate::engine::{LOGITS, first_non_finite};
use crate::measures::top_token;
use crate::{Engine, EngineError, Error, StepPath, StepRequest, Tap};

/// The most tokens at the end of a text that are looked for earlier in it.
const LONGEST_MATCH: usize = 3;

/// Guesses tokens, for [`Bisect::speculative`](crate::Bisect::speculative).
pub trait Drafter {
    /// What reports call it.
    fn name(&self) -> String;

    /// The taps of the target that it reads.
    fn captures(&self) -> &[String] {
        &[]
    }

    /// Guesses up to `count` tokens after `tokens`.
    ///
    /// `features` holds the captured taps side by side, with a row for each token but the last.
    fn draft(&mut self, tokens: &[u32], features: ArrayView2<f32>, count: usize) -> Result<Draft, Error>;
}

/// Guessed tokens.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    /// They follow the given ones.
    pub tokens: Vec<u32>,
    /// The taps of the drafter's last step, which is the first whose `logits` are not finite, if any are not.
    pub taps: Vec<Tap>,
}

impl Draft {
    /// Takes the results of a step, and gives the index of its best token unless drafting must stop.
    fn best(&mut self, taps: Vec<Tap>) -> Option<u32> {
        self.taps = taps;
        let logits = self.taps.iter().find(|tap| tap.name() == LOGITS && tap.rows() > 0)?;
        let values = logits.values();
        let last = &values[values.len() - values.len() / logits.rows()..];
        first_non_finite(&self.taps).is_none().then(|| top_token(aview1(last)))
    }
}

/// How many tokens two lists start with alike.
pub(crate) fn common_start(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

/// Guesses that the text goes on as it did after the latest earlier place that ends in the same tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct PromptLookup;

impl Drafter for PromptLookup {
    fn name(&self) -> String {
        "prompt lookup".to_owned()
    }

    fn draft(&mut self, tokens: &[u32], _: ArrayView2<f32>, count: usize) -> Result<Draft, Error> {
        let after_match = |length: usize| {
            let end = &tokens[tokens.len().checked_sub(length)?..];
            let found = tokens[..tokens.len() - 1].windows(length).rposition(|earlier| earlier == end)?;
            Some(tokens[found + length..].iter().copied().take(count).collect())
        };
        let tokens = (1..=LONGEST_MATCH).rev().find_map(after_match).unwrap_or_default();
        Ok(Draft { tokens, taps: Vec::new() })
    }
}

/// A second model with the same tokenizer, which decodes greedily.
pub struct ModelDrafter<E> {
    name: String,
    engine: E,
    /// The tokens in its cache, and how many of them its snapshot has.
    fed: Vec<u32>,
    saved: Option<usize>,
}

impl<E: Engine> ModelDrafter<E> {
    /// Drafts with `engine`, under this name in reports.
    pub fn new(name: &str, engine: E) -> Self {
        Self { name: name.to_owned(), engine, fed: Vec::new(), saved: None }
    }

    fn step(&mut self, path: StepPath, tokens: &[u32]) -> Result<Vec<Tap>, EngineError> {
        let taps =
            self.engine.step(&StepRequest { tokens, start: self.fed.len(), path, taps: tokens.len() })?;
        self.fed.extend(tokens);
        Ok(taps)
    }
}

impl<E: Engine> Drafter for ModelDrafter<E> {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn draft(&mut self, tokens: &[u32], _: ArrayView2<f32>, count: usize) -> Result<Draft, Error> {
        // The target may pad its vocabulary further. A poor guess does no harm.
        let last = u32::try_from(self.engine.describe().vocabulary.saturating_sub(1)).unwrap_or(u32::MAX);
        let tokens = Vec::from_iter(tokens.iter().map(|&token| token.min(last)));
        let kept = common_start(&self.fed, tokens.split_last().ok_or(Error::NoTokens)?.1);
        let left = match self.saved {
            Some(saved) if saved <= kept => self.engine.rollback(kept)?.min(kept),
            _ => self.engine.reset().map(|()| 0)?,
        };
        self.fed.truncate(left);
        let mut taps = self.step(StepPath::Prefill, &tokens[left..])?;
        self.saved = crate::engine::offered(self.engine.snapshot())?.map(|()| tokens.len());

        let mut draft = Draft::default();
        while let Some(token) = draft.best(taps).filter(|_| count > 0) {
            draft.tokens.push(token);
            if draft.tokens.len() == count {
                break;
            }
            taps = self.step(StepPath::Decode, &[token])?;
        }
        Ok(draft)
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::{Drafter, PromptLookup};

    #[test]
    fn lookup_prefers_the_longest_match_and_then_the_latest() {
        let draft =
            |tokens: &[u32]| PromptLookup.draft(tokens, Array2::zeros((0, 0)).view(), 2).unwrap().tokens;
        assert_eq!(draft(&[1, 2, 7, 8, 3, 2, 9, 1, 2]), [7, 8]);
        assert_eq!(draft(&[2, 7, 3, 2, 9, 2]), [9, 2]);
        assert_eq!(draft(&[5, 5]), [5]);
        for unmatched in [&[][..], &[4], &[1, 2, 3]] {
            assert!(draft(unmatched).is_empty());
        }
    }
}
