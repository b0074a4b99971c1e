//! What a bisection adds to a report: its cases.

use layerdiff_report::{Symptom, Token};
use serde::Serialize;

use crate::Report;

/// What a bisection found. It counts the taps that were compared in each case.
pub type BisectReport = Report<BisectRun>;

/// Which bisection ran.
#[derive(Clone, Debug, Serialize)]
pub struct BisectInput {
    /// `width`, `batch`, `speculative`, `lifecycle` or `history`.
    pub check: &'static str,
}

/// The cases of one engine.
#[derive(Clone, Debug, Default, Serialize)]
pub struct BisectRun {
    /// Tokens in the prompt.
    pub prompt: usize,
    /// Each path, scenario or set-up step, in the order in which they ran.
    pub cases: Vec<BisectCase>,
    /// The engine's [backend](crate::Engine::backend_name), by which CI follows its result from device to device.
    #[serde(skip)]
    pub(super) backend: Option<String>,
}

/// How a case compares with the one that it is held against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Agreement {
    /// Later cases are held against this one.
    #[default]
    Reference,
    /// The engine could not step yet.
    NotReady,
    /// The engine's own loop, which shows no values, gave the tokens of plain decoding.
    SameTokens,
    /// Every tap has the same bits.
    SameBits,
    /// Some bits differ, by no more than rounding explains.
    WithinRounding,
    /// Rounding seldom does this much, but it can.
    Unclear,
    /// Rounding does not do this.
    Wrong,
}

/// One path, scenario or set-up step.
#[derive(Clone, Debug, Default, Serialize)]
pub struct BisectCase {
    /// Such as `verify, width 4`.
    pub name: String,
    /// How it compares.
    pub agreement: Agreement,
    /// Why it fails, if it does.
    pub symptom: Option<Symptom>,
    /// The two most likely tokens after the probe.
    pub top: Vec<Token>,
    /// The watched tokens there.
    pub watched: Vec<Token>,
    /// The largest difference in a logit, over all its tokens.
    pub logit_difference: Option<f32>,
    /// The first tap whose bits differ.
    pub first_difference: Option<String>,
    /// The layer whose output is furthest off.
    pub worst_layer: Option<usize>,
    /// That layer's relative error, on its worst token.
    pub worst_error: Option<f64>,
    /// The width of its verify step, if `width` ran one.
    #[serde(skip)]
    pub width: Option<usize>,
    /// The first tap at which column 0 has other bits than at the width before: a kernel has changed.
    pub kernel_change: Option<String>,
    /// Drafts accepted, and drafts made.
    pub accepted: Option<(usize, usize)>,
    /// The bytes in use after a set-up step.
    pub memory: Option<u64>,
}
