//! Drafts with no model.

use ndarray::ArrayView2;

use super::{Draft, Drafter};
use crate::Error;

/// The most tokens at the end of a text that are looked for earlier in it.
const MAX_MATCH: usize = 3;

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
        let tokens = (1..=MAX_MATCH).rev().find_map(after_match).unwrap_or_default();
        Ok(Draft { tokens, taps: Vec::new() })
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
