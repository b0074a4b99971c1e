//! What the judge concludes.

use std::sync::Arc;

use layerdiff_core::Precision;
use serde::Serialize;

use crate::{Exhibit, Picture};

/// A known mistake that reproduces what the engine gave.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cause {
    /// A stable name, such as `rope-adjacent-pairs`.
    pub id: String,
    /// The mistake in words, with its fitted value.
    pub text: String,
    /// The fitted theta, eps, scale, offset or window, if the mistake has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<f64>,
}

impl Cause {
    /// One with no fitted value.
    pub fn new(id: impl Into<String>, text: impl Into<String>) -> Self {
        Self { id: id.into(), text: text.into(), value: None }
    }
}

/// The element that rounding explains least.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WorstElement {
    /// Its token's step.
    pub step: usize,
    /// Its token's position.
    pub position: usize,
    /// Its index in the token's row.
    pub column: usize,
    /// What the engine gave.
    pub got: f32,
    /// What it should have given.
    pub expected: f64,
    /// The error as a multiple of the op's rounding scale. Infinite for NaN and infinity.
    pub ratio: f64,
}

/// An op whose result is wrong for the inputs that it got.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fault {
    /// The engine's own name for the wrong tensor.
    pub tap: String,
    /// The kind of op.
    pub op: &'static str,
    /// The first step that is wrong.
    pub step: usize,
    /// The first wrong position in that step.
    pub position: usize,
    /// How many steps are wrong.
    pub steps: usize,
    /// The precision that the op was held to.
    pub precision: Precision,
    /// The largest error.
    pub worst: WorstElement,
    /// Which positions, steps, heads and columns are wrong.
    pub pattern: String,
    /// The known mistakes that fit, best first. May be empty.
    pub causes: Vec<Cause>,
    /// Taps that the trace lacks, so that the fault may lie in any of their ops. Recording them narrows it.
    pub missing_taps: Vec<String>,
    /// The file that reproduces it, once one has been saved.
    pub case: Option<String>,
    /// The command that replays that file.
    pub reproduce: Option<String>,
    /// What a case is saved from. Of the faults with one kind of op and one cause, only the first has it.
    #[serde(skip)]
    pub exhibit: Option<Arc<Exhibit>>,
    /// Where in the tensor it is wrong. Only the first few faults of a run have one.
    #[serde(skip)]
    pub picture: Option<Box<Picture>>,
}

/// The error that a block's ops add, apart from what their inputs bring.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BlockError {
    /// The tap with the largest error.
    pub tap: String,
    /// The norm of its error over the norm of its replay, on its worst token.
    pub relative: f64,
    /// Whether any op of the block is wrong.
    pub failed: bool,
    /// The largest such error on each token of the run: infinite for a NaN, and NaN where nothing was judged.
    #[serde(skip)]
    pub by_token: Vec<f32>,
}

/// Everything that the judge found in one run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Findings {
    /// Ops judged, counting each step's.
    pub judged: usize,
    /// In graph order.
    pub faults: Vec<Fault>,
    /// Recorded tensors of which some rows could not be judged.
    pub unjudged: Vec<String>,
    /// Things that look odd but prove no fault.
    pub warnings: Vec<String>,
    /// Why the lack of a fault proves nothing, if that is so.
    pub inconclusive: Option<String>,
}
