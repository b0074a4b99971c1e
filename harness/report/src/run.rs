//! What a command found in one engine's run, as data.

use std::ops::Deref;

use layerdiff_core::Precision;
use serde::Serialize;

use crate::{Coverage, Fault, Gap, ModelRun, Verdict};

/// What was found in one engine's run.
///
/// The fields of its `details` can be read as its own, as in `run.layers`, and so it is in JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Run<D = ModelRun> {
    /// The backend's name, or what an engine or a file is called.
    pub engine: String,
    /// The hardware that a backend ran on.
    pub device: Option<String>,
    /// The answer.
    pub verdict: Verdict,
    /// Why the run was skipped or is inconclusive.
    pub reason: Option<String>,
    /// What stopped the engine part of the way. The other fields hold the results until then.
    pub error: Option<String>,
    /// The type of the engine's activations, or the coarsest of several.
    pub precision: Option<Precision>,
    /// The roundings that were declared.
    pub allow: Vec<&'static str>,
    /// How many ops, taps, cases or tensors were judged. An op counts in each step.
    pub judged: usize,
    /// What they cover.
    pub coverage: Coverage,
    /// The taps of the `gaps`, and then whatever the command makes no claim about.
    pub unjudged: Vec<String>,
    /// What was recorded or asked for and was not judged. With any, the run does not pass.
    pub gaps: Vec<Gap>,
    /// The taps that would be gaps, had the user not left them out.
    pub ignored: Vec<String>,
    /// In graph order, or in the order in which they were found.
    pub faults: Vec<Fault>,
    /// What may be a fault and may be healthy. With any, the run does not pass.
    pub doubts: Vec<Fault>,
    /// Things that look odd, and lie within rounding.
    pub warnings: Vec<String>,
    /// The command's own figures.
    #[serde(flatten)]
    pub details: D,
}

impl<D> Run<D> {
    /// The engine's name, with its device.
    pub fn full_name(&self) -> String {
        self.device.iter().fold(self.engine.clone(), |name, device| format!("{name} ({device})"))
    }
}

impl<D> Deref for Run<D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.details
    }
}
