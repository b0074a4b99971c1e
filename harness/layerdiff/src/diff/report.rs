//! What a comparison of two traces adds to a report.

use layerdiff_core::Precision;
use layerdiff_trace::Level;
use serde::Serialize;

use super::LogitsAgreement;
use super::detail::Detail;
use super::measure::Measured;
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
    /// The smallest error in all tokens that could show: at the sharpest tap, and at the bluntest.
    pub sensitivity: [f64; 2],
    /// Every compared tap, in graph order.
    pub taps: Vec<TapDistance>,
    /// The predictions, if both runs have whole logits.
    pub logits: Option<LogitsAgreement>,
    #[serde(skip)]
    pub(super) detail: Detail,
}

/// How far one tap is from the trusted run's.
#[derive(Clone, Debug, Serialize)]
pub struct TapDistance {
    /// The name that the run in question has for it.
    pub tap: String,
    /// Tokens compared.
    pub tokens: usize,
    /// The median token's error.
    pub median: f64,
    /// The worst token's.
    pub worst: f64,
    /// The largest median that passes.
    pub limit: f64,
    /// The twin's median.
    pub twin: Option<f64>,
    /// Whether the median or the worst token is past its limit.
    pub jumps: bool,
}

impl TapDistance {
    pub(super) fn new(tap: &str, measured: &Measured, limit: f64, twin: Option<Level>, jumps: bool) -> Self {
        let (Level { median, worst }, twin) = (measured.level, twin.map(|twin| twin.median));
        Self { tap: tap.to_owned(), tokens: measured.errors.len(), median, worst, limit, twin, jumps }
    }
}
