//! What a command runs on: our backends, or an engine in another process.

use std::time::Duration;

use clap::Args;
use layerdiff::kernels::KernelFile;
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

pub struct Chosen {
    /// Those that opened, and those that did not.
    pub candidates: Vec<Candidate>,
    pub backends: Vec<(Candidate, AnyBackend)>,
    /// Each with the reason.
    pub skipped: Vec<(String, String)>,
}

impl Chosen {
    /// Opens the named backends, or else the best device of each that is available.
    pub fn open(names: &[String], kernels: &[KernelFile]) -> Result<Self, Error> {
        let wanted = crate::options::backends(names, kernels)?;
        let mut chosen = Self { candidates: wanted.clone(), backends: Vec::new(), skipped: Vec::new() };
        for candidate in wanted {
            match candidate.open() {
                Err(Error::Unavailable { backend, reason }) if !candidate.is_required() => {
                    chosen.skipped.push((backend, reason));
                }
                opened => chosen.backends.push((candidate, opened?)),
            }
        }
        Ok(chosen)
    }
}
