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
