//! What guesses the next tokens in speculative decoding.

mod eagle;
mod lookup;
mod model;

use layerdiff_trace::logits::{LOGITS, top_token};
use ndarray::{ArrayView2, aview1};

pub use layerdiff_model::Eagle3;

pub use self::eagle::EagleDrafter;
pub use self::lookup::PromptLookup;
pub use self::model::ModelDrafter;
use crate::engine::first_non_finite;
use crate::{Error, Tap};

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
    /// Takes the results of a step, and adds its best token, whose id `id_of` gives for the index of its logit.
    /// It gives that token back if drafting goes on, which it does up to `count` tokens while all is finite.
    fn advance(&mut self, taps: Vec<Tap>, count: usize, id_of: impl Fn(u32) -> u32) -> Option<u32> {
        self.taps = taps;
        let logits = self.taps.iter().find(|tap| tap.name() == LOGITS && tap.rows() > 0)?;
        let values = logits.values();
        let last = &values[values.len() - values.len() / logits.rows()..];
        let may_draft = count > 0 && first_non_finite(&self.taps).is_none();
        let token = may_draft.then(|| id_of(top_token(aview1(last))))?;
        self.tokens.push(token);
        (self.tokens.len() < count).then_some(token)
    }
}

/// How many tokens two lists start with alike.
pub(crate) fn common_start(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}
