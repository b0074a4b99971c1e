//! Where a model's files come from.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::checkpoint::{Checkpoint, Quantization, SETTINGS_FILES};
#[cfg(feature = "hub")]
use crate::hub::Snapshot;
use crate::{ModelError, Result, folder, gguf};

/// What a model's name leads to.
#[derive(Clone, Debug)]
pub enum Location {
    Checkpoint(CheckpointSource),
    /// A GGUF file on this machine, or any of its shards.
    Gguf(PathBuf),
}

impl Location {
    pub fn find(spec: &str) -> Result<Self> {
        match Path::new(spec) {
            path if gguf::is_gguf(path) => Ok(Self::Gguf(path.to_owned())),
            path if path.exists() => {
                Ok(Self::Checkpoint(CheckpointSource::Folder(folder::containing(path)?)))
            }
            #[cfg(feature = "hub")]
            _ => Ok(match crate::hub::find(spec)? {
                (_, Some(gguf)) => Self::Gguf(gguf),
                (snapshot, None) => Self::Checkpoint(CheckpointSource::Hub(snapshot)),
            }),
            #[cfg(not(feature = "hub"))]
            _ => Err(ModelError::NoSuchFolder {
                path: spec.into(),
                remedy: "Hugging Face ids need the cargo feature `hub`",
            }),
        }
    }
}

/// A safetensors checkpoint of which only the config is sure to be on this machine.
#[derive(Clone, Debug)]
pub enum CheckpointSource {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(Snapshot),
}

impl CheckpointSource {
    /// For the callers that cannot use a GGUF file.
    pub fn find(spec: &str) -> Result<Self> {
        const PROBLEM: &str = "is a GGUF file, which cannot be used here; pass a safetensors checkpoint";
        match Location::find(spec)? {
            Location::Checkpoint(source) => Ok(source),
            Location::Gguf(path) => Err(ModelError::file(&path, PROBLEM)),
        }
    }

    pub fn folder(&self) -> &Path {
        match self {
            Self::Folder(folder) => folder,
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => &snapshot.folder,
        }
    }

    /// Maps the weights, after downloading them if need be.
    pub fn map_weights(&self, quantization: Option<Quantization>) -> Result<Checkpoint> {
        #[cfg(feature = "hub")]
        if let Self::Hub(snapshot) = self {
            snapshot.fetch_weights()?;
        }
        let has_settings = quantization.is_some();
        let (checkpoint, mut found) = (folder::map_weights(self.folder(), quantization)?, None);
        for (file, ending, method) in SETTINGS_FILES {
            if !has_settings
                && checkpoint.names().any(|name| name.ends_with(ending))
                && let Some(path) = self.file(file)?
            {
                found = Some(Quantization::read_file(&path, method)?);
            }
        }
        checkpoint.finish(found)
    }

    /// The names of the Python files beside the config, in order, after downloading them if need be.
    pub fn python_files(&self) -> Result<BTreeSet<String>> {
        let is_python = |file: &String| file.ends_with(".py") && !file.contains('/');
        #[cfg(feature = "hub")]
        if let Self::Hub(snapshot) = self {
            snapshot.fetch_wanted(is_python)?;
        }
        Ok(folder::names_in(self.folder()).into_iter().filter(is_python).collect())
    }

    /// The path of a file that a checkpoint may lack, after downloading it if need be.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        #[cfg(feature = "hub")]
        if let Self::Hub(snapshot) = self {
            snapshot.fetch_optional(name)?;
        }
        Ok(Some(self.folder().join(name)).filter(|path| path.is_file()))
    }
}
