//! The options that say where a model's graph comes from.

use std::path::PathBuf;

use clap::Args;
use layerdiff::{Error, Model};

/// The name of the model that needs no files.
const BUILTIN: &str = "builtin";

#[derive(Args, Default)]
pub struct GraphOptions {
    /// Take the model's graph from this file, which `python -m layerdiff.graph` or `layerdiff graph` wrote
    #[arg(long, value_name = "FILE")]
    graph: Option<PathBuf>,
}

impl GraphOptions {
    pub fn open(&self, name: &str) -> Result<Model, Error> {
        Ok(match &self.graph {
            Some(graph) => Model::with_graph(name, graph)?,
            None if name == BUILTIN => Model::builtin(),
            None => Model::open(name)?,
        })
    }
}
