//! The result of comparing two traces, as data. Its JSON form is what `--json` prints.

use layerdiff_core::Precision;
use layerdiff_judge::{Allow, Cause};
use layerdiff_trace::Trace;
use serde::Serialize;

use super::LogitsAgreement;
use super::detail::Detail;
use super::measure::{Level, Measured};
use crate::Verdict;

/// What a comparison found. It prints as the report that `layerdiff diff` shows.
#[derive(Clone, Debug, Serialize)]
#[must_use = "a report holds the verdict; read it"]
pub struct DiffReport {
    /// The answer.
    pub verdict: Verdict,
    /// The trusted run's file.
    pub trusted: String,
    /// What the importers left out.
    pub warnings: Vec<String>,
    /// The run in question, in the place that a run has in every report.
    pub runs: [Comparison; 1],
}

/// One run, held against the trusted one. Errors are relative RMS, each token against its own size.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// Its file.
    pub engine: String,
    /// The answer.
    pub verdict: Verdict,
    /// Why it is inconclusive.
    pub reason: Option<String>,
    /// The type of the trusted run's activations, and of this one's.
    pub precisions: [Precision; 2],
    /// The roundings that either run declares.
    pub allow: Vec<&'static str>,
    /// Tokens compared, in the tap that has the most.
    pub tokens: usize,
    /// Taps compared.
    pub judged: usize,
    /// Taps that only one trace has, or that have no value in common.
    pub unjudged: Vec<String>,
    /// The first divergence that is a fault, if there is one.
    pub faults: Vec<Divergence>,
    /// Earlier jumps that prove nothing.
    pub doubts: Vec<Divergence>,
    /// Other things that bear on the answer.
    pub warnings: Vec<String>,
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

/// A tap at which the distance between two runs jumps.
#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    /// The name that the run in question has for it.
    pub tap: String,
    /// The layer that the name gives.
    pub layer: Option<usize>,
    /// The step of the first token past the limit, in the run in question.
    pub step: usize,
    /// That token's position.
    pub position: usize,
    /// Its error. It is infinite, and null in JSON, where only one run has a NaN or an Inf.
    pub error: f64,
    /// What the earlier taps, or the twin, explain.
    pub limit: f64,
    /// Tokens past the limit.
    pub tokens: usize,
    /// The token's column with the largest difference.
    pub column: usize,
    /// The value there.
    pub got: f32,
    /// The trusted run's.
    pub expected: f32,
    /// Mistakes that fit. Without a model, few can be tried.
    pub causes: Vec<Cause>,
    /// Why the jump is no proof of a fault.
    pub doubt: Option<&'static str>,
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

impl Comparison {
    pub(super) fn new(trace: &Trace, precisions: [Precision; 2], allow: Allow) -> Self {
        Self {
            engine: trace.path().display().to_string(),
            verdict: Verdict::Inconclusive,
            reason: None,
            precisions,
            allow: allow.names(),
            tokens: 0,
            judged: 0,
            unjudged: Vec::new(),
            faults: Vec::new(),
            doubts: Vec::new(),
            warnings: Vec::new(),
            values_compared: 0,
            values: 0,
            sensitivity: [0.0; 2],
            taps: Vec::new(),
            logits: None,
            detail: Detail::default(),
        }
    }

    pub(super) fn first_jump(&self) -> Option<&Divergence> {
        self.doubts.first().or(self.faults.first())
    }
}
