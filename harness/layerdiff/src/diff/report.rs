//! What a comparison of two traces adds to a report.

use layerdiff_core::Precision;
use layerdiff_report::Token;
use layerdiff_trace::compare::{TapDistance, TapPair, TokenPair};
use layerdiff_trace::logits::{kl_divergence, top_token, top_tokens};
use ndarray::ArrayView1;
use serde::Serialize;

use crate::Report;

/// What a comparison found. It has one run, which is the one in question, and counts the taps compared.
pub type DiffReport = Report<Comparison>;

/// What a run was held against.
#[derive(Clone, Debug, Serialize)]
pub struct DiffInput {
    /// The trusted run's file.
    pub trusted: String,
    /// The file of the run in question.
    pub other: String,
}

/// One run's distance from the trusted one. Errors are relative RMS, each token against its own size.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Comparison {
    /// The type of the trusted run's activations, and of this one's.
    pub precisions: [Precision; 2],
    /// Tokens compared, in the tap that has the most.
    pub tokens: usize,
    /// Values compared.
    pub values_compared: usize,
    /// Values in the compared taps. A text dump has few of them.
    pub values: usize,
    /// The smallest error in all tokens that could show: at the tap with the lowest limit, and at that with the highest.
    pub sensitivity: [f64; 2],
    /// Every compared tap, in graph order.
    pub taps: Vec<TapDistance>,
    /// The predictions, if both runs have whole logits.
    pub logits: Option<LogitsAgreement>,
    /// The step and the position of each shared token.
    #[serde(skip)]
    pub(super) places: Vec<(usize, usize)>,
}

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

impl LogitsAgreement {
    pub(super) fn of(logits: &TapPair, pairs: &[TokenPair]) -> Option<Self> {
        let whole = |&pair: &TokenPair| {
            let rows = logits.rows(pair).filter(|rows| rows.iter().all(|row| row.columns.is_none()))?;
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
        Some(Self { position, trusted_top, top, kl, worst_kl, agreement: (agreed, all) })
    }
}
