//! What the judge concludes.

use std::collections::BTreeSet;

use layerdiff_model::NodeId;
use layerdiff_report::{Fault, Gap};
use serde::Serialize;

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
    /// What was recorded and could not be judged, or not sharply.
    pub gaps: Vec<Gap>,
    /// Things that look odd but prove no fault.
    pub warnings: Vec<String>,
    /// The nodes that were judged by their own taps.
    pub nodes: BTreeSet<NodeId>,
    /// The nodes that were not recorded, and were judged through a later tap.
    pub unrecorded: BTreeSet<NodeId>,
    /// The steps in which anything but a plain table lookup was judged.
    pub steps: BTreeSet<usize>,
}
