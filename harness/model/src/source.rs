//! Where a checkpoint's files come from.

use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
#[cfg(feature = "hub")]
use crate::hub::Snapshot;
use crate::{ModelError, folder};

/// A checkpoint of which only the config is sure to be on this machine.
#[derive(Clone, Debug)]
pub enum Source {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(Snapshot),
}

impl Source {
    pub fn find(spec: &str) -> Result<Self, ModelError> {
        let path = Path::new(spec);
        if path.exists() { folder::containing(path).map(Self::Folder) } else { Self::find_id(spec) }
    }

    pub fn folder(&self) -> &Path {
        match self {
            Self::Folder(folder) => folder,
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => &snapshot.folder,
        }
    }

    /// Maps the weights, after downloading them if need be.
    pub fn map_weights(&self, checkpoint: &mut Checkpoint) -> Result<(), ModelError> {
        #[cfg(feature = "hub")]
        if let Self::Hub(snapshot) = self {
            snapshot.fetch_weights()?;
        }
        folder::map_weights(self.folder(), checkpoint)
    }

    /// Reads the tokenizer of the model that a user calls `name`, after downloading it if need be.
    #[cfg(feature = "text")]
    pub fn tokenizer(&self, name: &str) -> Result<crate::Tokenizer, ModelError> {
        #[cfg(feature = "hub")]
        if let Self::Hub(snapshot) = self {
            snapshot.fetch_tokenizer()?;
        }
        if !self.folder().join(folder::TOKENIZER).is_file() {
            return Err(ModelError::NoTokenizer { model: name.to_owned() });
        }
        crate::Tokenizer::open(self.folder())
    }

    #[cfg(feature = "hub")]
    fn find_id(id: &str) -> Result<Self, ModelError> {
        Snapshot::open(id).map(Self::Hub)
    }

    #[cfg(not(feature = "hub"))]
    fn find_id(id: &str) -> Result<Self, ModelError> {
        Err(ModelError::NoSuchFolder {
            path: id.into(),
            remedy: "Hugging Face ids need the cargo feature `hub`",
        })
    }
}
