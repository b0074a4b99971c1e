//! The options that say where a model's graph comes from.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use clap::Args;
use layerdiff::{Capture, Error, Model};

/// The name of the model that needs no files.
const BUILTIN: &str = "builtin";

#[derive(Args)]
pub struct GraphOptions {
    /// Take the model's graph from this file, which `python -m layerdiff.graph` or `layerdiff graph` wrote
    #[arg(long, value_name = "FILE", requires = "model")]
    graph: Option<PathBuf>,
    #[command(flatten)]
    pub capturing: Capturing,
}

impl GraphOptions {
    pub fn open(&self, name: &str) -> Result<Model, Error> {
        match &self.graph {
            Some(graph) => Ok(Model::with_graph(name, graph)?),
            None => self.capturing.open(name),
        }
    }
}

#[derive(Args)]
pub struct Capturing {
    /// Run the Python code that a checkpoint comes with, if its graph has to be read from that
    #[arg(long)]
    trust_remote_code: bool,
}

impl Capturing {
    /// The model with its built-in graph, or else with the one that transformers gives.
    pub fn open(&self, name: &str) -> Result<Model, Error> {
        if name == BUILTIN {
            return Ok(Model::builtin());
        }
        let announce = || {
            if io::stderr().is_terminal() {
                let _ = writeln!(
                    io::stderr(),
                    "Reading the model's graph from transformers, which is done once…"
                );
            }
        };
        let capture = Capture::default().on_start(&announce);
        if self.trust_remote_code { capture.trust_remote_code() } else { capture }.open(name)
    }
}
