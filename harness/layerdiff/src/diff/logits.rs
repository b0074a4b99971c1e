//! What two runs' logits predict.

use layerdiff_trace::logits::{kl_divergence, top_token, top_tokens};
use ndarray::ArrayView1;
use serde::Serialize;

use super::align::Pair;
use super::measure::Sides;
use crate::Token;

/// How far two runs' predictions agree. It does not decide the verdict.
#[derive(Clone, Debug, Serialize)]
pub struct LogitsAgreement {
    /// The last position at which both runs have whole logits.
    pub position: usize,
    /// The trusted run's best tokens there.
    pub trusted_top: Vec<Token>,
    /// The other run's.
    pub top: Vec<Token>,
    /// KL(trusted ‖ other) there, in nats.
    pub kl: f64,
    /// The highest KL at any position.
    pub worst_kl: f64,
    /// Of the positions with logits, how many have the same best token, and how many there are.
    pub agreement: (usize, usize),
}

pub(super) fn agreement(sides: &Sides, pairs: &[Pair]) -> Option<LogitsAgreement> {
    let whole = |&pair: &Pair| {
        let rows = sides.rows(pair).filter(|rows| rows.iter().all(|row| row.columns.is_none()))?;
        Some((pair.position, rows.map(|row| row.values)))
    };
    let (mut agreed, mut all, mut worst_kl, mut last) = (0, 0, 0.0_f64, None);
    for (position, rows) in pairs.iter().filter_map(whole) {
        let [trusted, other] = rows.each_ref().map(ArrayView1::from);
        let kl = kl_divergence(trusted, other);
        (agreed, all) = (agreed + usize::from(top_token(trusted) == top_token(other)), all + 1);
        (worst_kl, last) = (worst_kl.max(kl), Some((position, kl, rows)));
    }
    let (position, kl, rows) = last?;
    let [trusted_top, top] = rows.each_ref().map(|row| top_tokens(row.into()));
    Some(LogitsAgreement { position, trusted_top, top, kl, worst_kl, agreement: (agreed, all) })
}
