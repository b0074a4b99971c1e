//! Whole engines: a model with its cache, which is stepped, rolled back and set up from outside.

mod child;
pub(crate) mod graph;
mod moves;
pub mod protocol;
mod recording;
mod session;
mod slots;

use layerdiff_core::{Allow, Append, Bytes, Precision};
use serde::Serialize;

pub use self::child::ChildEngine;
pub use self::graph::GraphEngine;
pub use self::moves::{Extension, Move};
pub(crate) use self::recording::Recording;
pub(crate) use self::session::{Outcome, Session, first_non_finite};
pub(crate) use crate::error::EngineError;

/// A model with one sequence's cache, and perhaps with slots for several.
///
/// Only [`describe`](Self::describe), [`step`](Self::step) and [`reset`](Self::reset) are required. A check that
/// needs another method is listed as not run.
pub trait Engine {
    /// What the engine is, and what it computes in.
    fn describe(&self) -> EngineInfo;

    /// Whether it runs on a real GPU. A pass says which, if this does.
    fn is_gpu(&self) -> Option<bool> {
        None
    }

    /// The name of the backend that it runs on, if it runs on one. Unlike its own name, that does not give the device.
    fn backend_name(&self) -> Option<String> {
        None
    }

    /// Appends tokens to the cache. Gives a tap named `logits`, after any others in the order in which they ran.
    fn step(&mut self, request: &StepRequest) -> Result<Vec<Tap>, EngineError>;

    /// Empties the cache, as between two requests.
    fn reset(&mut self) -> Result<(), EngineError>;

    /// Runs several sequences in one step, and gives taps as `step` does, with a row for every token.
    ///
    /// Only an engine with [slots](EngineInfo::slots) is asked. Between two resets it gets either steps or batches.
    fn batch(&mut self, _request: &BatchRequest) -> Result<Vec<Tap>, EngineError> {
        Err(EngineError::Unsupported)
    }

    /// Empties a slot, whose sequence has ended. An engine with slots needs this.
    fn free(&mut self, _slot: usize) -> Result<(), EngineError> {
        Err(EngineError::Unsupported)
    }

    /// Makes ready for rollbacks to the present position or a later one. It replaces any earlier snapshot.
    fn snapshot(&mut self) -> Result<(), EngineError> {
        Err(EngineError::Unsupported)
    }

    /// Drops the tokens from `position` on, and says how many are left.
    ///
    /// An engine that can only restore its snapshot gives that one's position, and is fed the rest again.
    fn rollback(&mut self, _position: usize) -> Result<usize, EngineError> {
        Err(EngineError::Unsupported)
    }

    /// Runs one of [`EngineInfo::actions`]. The cache must be empty afterwards.
    fn action(&mut self, _name: &str) -> Result<(), EngineError> {
        Err(EngineError::Unsupported)
    }

    /// The bytes in use.
    fn memory(&mut self) -> Result<u64, EngineError> {
        Err(EngineError::Unsupported)
    }

    /// Guesses up to `count` tokens after `tokens`, of which the cache holds all but the last, and still must.
    fn draft(&mut self, _tokens: &[u32], _count: usize) -> Result<Vec<u32>, EngineError> {
        Err(EngineError::Unsupported)
    }

    /// Up to `count` greedy tokens after `prompt`, from the engine's own loop. It is reset before and after.
    fn generate(&mut self, _prompt: &[u32], _count: usize) -> Result<Vec<u32>, EngineError> {
        Err(EngineError::Unsupported)
    }
}

/// What an [`Engine`] says about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EngineInfo {
    /// What reports call it.
    pub name: String,
    /// It takes the token ids below this.
    pub vocabulary: usize,
    /// The coarsest type that its activations pass through.
    pub precision: Precision,
    /// The roundings that it does on purpose.
    pub allow: Allow,
    /// Its sliding window, which the default inputs then cross.
    pub window: Option<usize>,
    /// How many sequences it can hold for [`Engine::batch`]. With 0, it takes no batches.
    pub slots: usize,
    /// Its set-up steps, in their usual order.
    pub actions: Vec<String>,
    /// Kinds of op that a backend lacks, so that the reference runs them in its place.
    pub filled_in: Vec<&'static str>,
}

/// The code that a step runs. Engines have different code for the same width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum StepPath {
    /// A prompt, or a chunk of one. The last token's logits are enough.
    Prefill,
    /// One token of plain generation.
    Decode,
    /// A token and the drafts after it. Each needs its logits.
    Verify,
}

/// One step of an [`Engine`].
#[derive(Clone, Copy, Debug, Serialize)]
pub struct StepRequest<'a> {
    /// At least one.
    pub tokens: &'a [u32],
    /// The first token's position, which is the number of tokens that the cache should hold.
    pub start: usize,
    /// The code to run.
    pub path: StepPath,
    /// How many of the last tokens' activations are wanted. With 0, only logits are. More do no harm.
    pub taps: usize,
}

/// One step of an [`Engine`] with several sequences.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct BatchRequest<'a> {
    /// Those of all sequences, one sequence after another.
    pub tokens: &'a [u32],
    /// What each slot gets, in the order of the tokens.
    pub sequences: &'a [Append],
}

/// An activation of a step's last tokens, one row each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tap {
    name: String,
    rows: usize,
    precision: Precision,
    bytes: Bytes,
}

impl Tap {
    /// `values` are `rows` rows, one after another. `name` is the one that a trace would have.
    pub fn new(name: &str, rows: usize, precision: Precision, values: &[f32]) -> Self {
        Self { name: name.to_owned(), rows, precision, bytes: precision.encode(values).into() }
    }

    /// Such as `model.layers.3.mlp.down_proj`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Tokens.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// All rows, one after another.
    pub fn values(&self) -> Vec<f32> {
        self.precision.decode(&self.bytes)
    }

    fn width(&self) -> usize {
        (self.bytes.len() / self.precision.size()).checked_div(self.rows).unwrap_or(0)
    }
}

/// `None` for what an engine does not offer.
pub(crate) fn offered<T>(result: Result<T, EngineError>) -> Result<Option<T>, EngineError> {
    match result {
        Err(EngineError::Unsupported) => Ok(None),
        result => result.map(Some),
    }
}
