//! A model by the name that a user gives it.

use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
#[cfg(feature = "hub")]
use crate::hub::Snapshot;
use crate::{Graph, ModelError, builtin, family, folder};

/// A graph with its weights, which stay mapped from their files.
#[derive(Clone, Debug)]
pub struct Model {
    name: String,
    source: Source,
    graph: Graph,
}

#[derive(Clone, Debug)]
enum Source {
    Builtin,
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(Snapshot),
}

impl Model {
    /// Opens a checkpoint folder or, with the `hub` feature, a Hugging Face id.
    ///
    /// The path of the folder's `config.json`, index or weights stands for the folder.
    pub fn open(spec: &str) -> Result<Self, ModelError> {
        let path = Path::new(spec);
        if !path.exists() {
            return Self::open_id(spec);
        }
        let folder = folder::containing(path)?;
        let graph = load(&folder, || Ok(()))?;
        Ok(Self { name: spec.to_owned(), source: Source::Folder(folder), graph })
    }

    /// A small 4-bit Qwen3 that needs no files. Its weights are the same on every platform.
    pub fn builtin() -> Self {
        let graph = builtin::graph().expect("the built-in weights fit the built-in config");
        Self { name: builtin::NAME.to_owned(), source: Source::Builtin, graph }
    }

    /// The name under which it was opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where its files lie. The built-in model has none.
    pub fn folder(&self) -> Option<&Path> {
        match &self.source {
            Source::Builtin => None,
            Source::Folder(folder) => Some(folder),
            #[cfg(feature = "hub")]
            Source::Hub(snapshot) => Some(&snapshot.folder),
        }
    }

    /// Its ops and weights.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Reads its tokenizer, after downloading it if need be. That is slow, so keep the result.
    #[cfg(feature = "text")]
    pub fn tokenizer(&self) -> Result<crate::Tokenizer, ModelError> {
        #[cfg(feature = "hub")]
        if let Source::Hub(snapshot) = &self.source {
            snapshot.fetch_tokenizer()?;
        }
        match self.folder().filter(|folder| folder.join(folder::TOKENIZER).is_file()) {
            Some(folder) => crate::Tokenizer::open(folder),
            None => Err(ModelError::NoTokenizer { model: self.name.clone() }),
        }
    }

    #[cfg(feature = "hub")]
    fn open_id(id: &str) -> Result<Self, ModelError> {
        let snapshot = Snapshot::open(id)?;
        let graph = load(&snapshot.folder, || snapshot.fetch_weights())?;
        Ok(Self { name: id.to_owned(), source: Source::Hub(snapshot), graph })
    }

    #[cfg(not(feature = "hub"))]
    fn open_id(id: &str) -> Result<Self, ModelError> {
        Err(ModelError::NoSuchFolder {
            path: id.into(),
            remedy: "Hugging Face ids need the cargo feature `hub`",
        })
    }
}

/// The config is read first, so that no weights are fetched for a model that it rules out.
fn load(folder: &Path, fetch_weights: impl FnOnce() -> Result<(), ModelError>) -> Result<Graph, ModelError> {
    let config = folder::config(folder)?;
    let decoder = family::read(&config)?;
    let mut checkpoint = Checkpoint::new(folder, &config)?;
    fetch_weights()?;
    folder::map_weights(folder, &mut checkpoint)?;
    decoder.graph(checkpoint)
}
