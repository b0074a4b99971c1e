//! What a command runs on: our backends, or an engine in another process.

use std::time::Duration;

use clap::Args;
use layerdiff::kernels::{LaunchFile, choose_backends};
use layerdiff::{AnyBackend, Candidate, ChildEngine, Error};

#[derive(Args)]
pub struct Child {
    /// Drive this shell command over stdio, as in 'python -m layerdiff.engine MODEL'
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["backend", "kernel"])]
    engine: Option<String>,
    /// How long the engine may take to start, and for each reply
    #[arg(long, value_name = "SECONDS", default_value_t = 300, requires = "engine")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    timeout: u64,
}

impl Child {
    pub fn is_given(&self) -> bool {
        self.engine.is_some()
    }

    pub fn start(&self) -> Result<ChildEngine, Error> {
        Ok(ChildEngine::shell(self.engine.as_deref().unwrap_or_default(), Duration::from_secs(self.timeout))?)
    }
}

/// The backends that a command runs on.
#[derive(Default)]
pub struct Chosen {
    pub backends: Vec<AnyBackend>,
    /// Where each of them came from.
    pub candidates: Vec<Candidate>,
    /// The name of each that is not available, with the reason.
    pub skipped: Vec<(String, String)>,
}

impl Chosen {
    /// Opens the named backends, or else the best device of each that is available.
    pub fn open(names: &[String], kernels: &[LaunchFile]) -> Result<Self, Error> {
        let mut chosen = Self::default();
        for candidate in choose_backends(names, kernels)? {
            match candidate.open_or_skip()? {
                Ok(backend) => {
                    chosen.backends.push(backend);
                    chosen.candidates.push(candidate);
                }
                Err(reason) => chosen.skipped.push((candidate.name, reason)),
            }
        }
        Ok(chosen)
    }
}
