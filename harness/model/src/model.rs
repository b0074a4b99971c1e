//! A model by the name that a user gives it.

use std::path::{Path, PathBuf};

use crate::{Graph, ModelError, builtin, family, folder};

/// A graph with its weights, which stay mapped from their files.
#[derive(Clone, Debug)]
pub struct Model {
    name: String,
    folder: Option<PathBuf>,
    graph: Graph,
}

impl Model {
    /// Opens a checkpoint folder or, with the `hub` feature, a Hugging Face id.
    ///
    /// The path of the folder's `config.json`, index or weights stands for the folder.
    pub fn open(spec: &str) -> Result<Self, ModelError> {
        let path = Path::new(spec);
        let folder = if path.exists() { folder::containing(path)? } else { fetch(spec)? };
        let config = folder::config(&folder)?;
        let graph = family::read(&config)?.graph(folder::checkpoint(&folder, &config)?)?;
        Ok(Self { name: spec.to_owned(), folder: Some(folder), graph })
    }

    /// A small 4-bit Qwen3 that needs no files. Its weights are the same on every platform.
    pub fn builtin() -> Self {
        let graph = builtin::graph().expect("the built-in weights fit the built-in config");
        Self { name: builtin::NAME.to_owned(), folder: None, graph }
    }

    /// The name under which it was opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where its files lie. The built-in model has none.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Its ops and weights.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }
}

fn fetch(spec: &str) -> Result<PathBuf, ModelError> {
    Err(ModelError::NoSuchFolder {
        path: spec.into(),
        remedy: "Hugging Face ids need the cargo feature `hub`",
    })
}
