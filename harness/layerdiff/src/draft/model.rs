//! Drafts with a second engine.

use ndarray::ArrayView2;

use super::{Draft, Drafter, common_start};
use crate::engine::offered;
use crate::{Engine, EngineError, Error, StepPath, StepRequest, Tap};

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
        self.saved = offered(self.engine.snapshot())?.map(|()| tokens.len());

        let mut draft = Draft::default();
        while let Some(token) = draft.advance(taps, count, |index| index) {
            taps = self.step(StepPath::Decode, &[token])?;
        }
        Ok(draft)
    }
}
