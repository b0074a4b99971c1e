//! The answer that every command gives.

use serde::Serialize;

/// The answer for one run, or for all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The backend did not run. Only a run has this verdict.
    Skipped,
    /// All that was recorded or asked for was judged closely enough to show a fault, and is right.
    Pass,
    /// Nothing is proven wrong, but the evidence does not cover everything.
    Inconclusive,
    /// Something is wrong.
    Fail,
}

impl Verdict {
    /// The word that a report leads with.
    pub fn word(self) -> &'static str {
        match self {
            Self::Skipped => "SKIPPED",
            Self::Pass => "PASS",
            Self::Inconclusive => "INCONCLUSIVE",
            Self::Fail => "FAIL",
        }
    }
}
