//! Every tensor of a checkpoint under its stored name, whatever its family.

use std::path::Path;

use layerdiff_core::Weight;

use crate::checkpoint::Checkpoint;
use crate::source::Source;
use crate::{ModelError, folder, gguf};

/// A tensor as a matrix of its last axis. A packed one has taken in its scales and biases.
#[derive(Clone, Debug)]
pub struct StoredWeight {
    /// Its values, still mapped and packed, under the name in the file.
    pub weight: Weight,
    /// Outermost axis first, counted in values.
    pub shape: Vec<usize>,
}

/// The tensors of a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    /// Those that hold floating-point values, packed or not.
    pub weights: Vec<StoredWeight>,
    /// The names of those that hold integers or nothing.
    pub others: Vec<String>,
}

impl Stored {
    /// Takes what [`Model::open`](crate::Model::open) takes.
    pub fn open(spec: &str) -> Result<Self, ModelError> {
        if gguf::is_gguf(Path::new(spec)) {
            return gguf::stored(Path::new(spec));
        }
        let source = Source::find(spec)?;
        let mut checkpoint = Checkpoint::new(source.folder(), &folder::config(source.folder())?)?;
        source.map_weights(&mut checkpoint)?;
        checkpoint.into_stored()
    }
}
