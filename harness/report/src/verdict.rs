//! The answer that every command gives.

use serde::Serialize;

/// The answer for one run, or for all of them. It prints as the word that a report leads with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Verdict {
    /// The backend did not run. Only a run has this verdict.
    Skipped,
    /// All that was recorded or asked for was judged closely enough to show a fault, and is right.
    Pass,
    /// Nothing is proven wrong, but the evidence does not cover everything.
    #[default]
    Inconclusive,
    /// Something is wrong.
    Fail,
}
