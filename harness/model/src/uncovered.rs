//! A checkpoint that no built-in graph covers, with all that decides which graph is captured for it.

use std::hash::{Hash, Hasher};
use std::path::Path;

use crate::checkpoint::Quantization;
use crate::config::{Config, read_text};
use crate::source::{CheckpointSource, Location};
use crate::{ModelError, family, folder};

/// A checkpoint of an unknown family, or with a setting that its built-in family does not support.
pub struct Uncovered {
    source: CheckpointSource,
    config: Config,
}

impl Uncovered {
    /// `None` if a graph file could not help the model that [`Model::open`](crate::Model::open) takes `spec` for.
    pub fn find(spec: &str) -> Result<Option<Self>, ModelError> {
        let Location::Checkpoint(source) = Location::find(spec)? else { return Ok(None) };
        let config = folder::config(source.folder())?;
        if !matches!(family::read(&config), Err(ModelError::Unsupported { .. })) {
            return Ok(None);
        }
        Quantization::read(&config)?;
        Ok(Some(Self { source, config }))
    }

    /// Where its files lie.
    pub fn folder(&self) -> &Path {
        self.source.folder()
    }

    /// Whether it is a folder of the user's, and not one in the cache of a Hugging Face id.
    pub fn is_local(&self) -> bool {
        matches!(self.source, CheckpointSource::Folder(_))
    }

    /// Hashes its config and the names, types and shapes of its tensors, after downloading them if need be.
    pub fn hash_layout(&self, hasher: &mut impl Hasher) -> Result<(), ModelError> {
        read_text(&self.folder().join(folder::CONFIG))?.hash(hasher);
        let checkpoint = self.source.map_weights(Quantization::read(&self.config)?)?;
        checkpoint.is_from_mlx.hash(hasher);
        for (_, entry) in checkpoint.entries() {
            (&entry.name, entry.tensor.dtype.to_string(), &entry.tensor.shape).hash(hasher);
        }
        Ok(())
    }

    /// Hashes the Python files that it comes with, after downloading them if need be.
    ///
    /// It says whether those are all of its code, as a config may also name that of another repository.
    pub fn hash_code(&self, hasher: &mut impl Hasher) -> Result<bool, ModelError> {
        for file in self.source.python_files()? {
            (read_text(&self.folder().join(&file))?, file).hash(hasher);
        }
        Ok(self.config.value("auto_map").is_none_or(|classes| !classes.to_string().contains("--")))
    }
}
