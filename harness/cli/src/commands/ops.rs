//! The `ops` command.

use std::collections::BTreeMap;
use std::io::{IsTerminal, stdout};
use std::path::PathBuf;

use clap::Args;
use layerdiff::kernels::{LaunchFile, choose_backends};
use layerdiff::{Case, Error, Mistake, Precision, Suite};
use layerdiff_report::wording::escaped;
use serde_json::json;

use crate::answer::Answer;
use crate::options::{Declared, GraphOptions, Kernels, ReportFiles, Saving};
use crate::progress::with_bar;

/// Options that choose cases, which a file or a folder of cases has settled.
const CHOOSING: [&str; 7] = ["filters", "shape", "model", "activations", "cases", "seed", "list"];
/// Options that bear on running a backend.
const RUNNING: [&str; 7] = ["backend", "kernel", "repeats", "bit_exact", "fail_fast", "inject", "save"];

#[derive(Args)]
#[command(after_help = "\
Examples:
  layerdiff ops
  layerdiff ops rms_norm matmul::q4_k --backend wgpu
  layerdiff ops matmul::q4_0 --shape inputs=5120,outputs=1024,tokens=7
  layerdiff ops --kernel rms_norm.toml
  layerdiff ops rope --activations f32 --emit cases && ./my-rope cases && layerdiff ops --judge cases")]
pub struct Arguments {
    /// Ops, weight formats or both, as in rms_norm, q4_k or matmul::q4_k [default: all]
    #[arg(value_name = "TRIAL", value_delimiter = ',')]
    filters: Vec<String>,
    /// cpu, wgpu, cuda or cuda-on-host; wgpu:1 is a second adapter [default: each that is available]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    backend: Vec<String>,
    #[command(flatten)]
    kernels: Kernels,
    /// Test this checkpoint's ops, with its own shapes and weights
    #[arg(long, value_name = "MODEL")]
    model: Option<String>,
    #[command(flatten)]
    graph: GraphOptions,
    /// Test your own sizes, as in inputs=5120,outputs=1024,tokens=7; --list has the names, and this may be repeated
    #[arg(long, value_name = "SIZES")]
    shape: Vec<String>,
    /// The types of the activations [default: f32,f16,bf16]
    #[arg(long, value_delimiter = ',', value_name = "TYPES")]
    activations: Vec<Precision>,
    #[command(flatten)]
    declared: Declared,
    /// Random cases in each trial, after the listed ones [default: 8]
    #[arg(long, value_name = "N")]
    cases: Option<usize>,
    /// Draw other values and other random cases
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Runs of each case in each of its two layouts; more find rarer races
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// Require the same bits from every run of a case
    #[arg(long)]
    bit_exact: bool,
    /// Stop at the first fault, without shrinking or saving it
    #[arg(long)]
    fail_fast: bool,
    /// Plant a mistake from `check --list-faults`, to see a failure
    #[arg(long, value_name = "FAULT", value_parser = mistake)]
    inject: Option<&'static Mistake>,
    #[command(flatten)]
    saving: Saving,
    /// List the trials with the names of their sizes, and run none
    #[arg(long, conflicts_with = "ReportFiles")]
    list: bool,
    /// Judge the output in a saved case or an HTML report, or with --backend or --kernel run the case again
    #[arg(long, value_name = "CASE", conflicts_with_all = CHOOSING, conflicts_with_all = ["inject", "save"])]
    replay: Option<PathBuf>,
    /// Write the cases to this folder, for a program in any language
    #[arg(long, value_name = "FOLDER", conflicts_with_all = RUNNING, conflicts_with_all = ["replay", "list", "ReportFiles"])]
    emit: Option<PathBuf>,
    /// Judge the outputs that a program has written beside emitted cases
    #[arg(long, value_name = "FOLDER", conflicts_with_all = RUNNING, conflicts_with_all = CHOOSING)]
    #[arg(conflicts_with_all = ["replay", "emit"])]
    judge: Option<PathBuf>,
    #[command(flatten)]
    pub reports: ReportFiles,
}

fn mistake(name: &str) -> Result<&'static Mistake, &'static str> {
    Mistake::named(name).ok_or("use a fault from `layerdiff check --list-faults`")
}

/// Scripts read the trials' names from a pipe, so only a terminal and the JSON get their sizes too.
fn listing(trials: &[(String, Vec<&str>)]) -> Answer {
    let names = Vec::from_iter(trials.iter().map(|(name, _)| name));
    let (width, is_terminal) =
        (names.iter().map(|name| name.len()).max().unwrap_or(0), stdout().is_terminal());
    let line = |(name, sizes): &(String, Vec<&str>)| match is_terminal {
        true => format!("{name:width$}  {}\n", sizes.join(", ")),
        false => format!("{name}\n"),
    };
    let sizes = BTreeMap::from_iter(trials.iter().cloned());
    Answer::done(String::from_iter(trials.iter().map(line)), json!({ "trials": names, "sizes": sizes }))
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let is_narrowed = self.replay.is_some() || self.model.is_some() || !self.activations.is_empty();
        self.kernels.with(!is_narrowed && self.shape.is_empty(), |kernels| self.run_with(kernels))
    }

    fn run_with(&self, kernels: &[LaunchFile]) -> Result<Answer, Error> {
        let trials = kernels.iter().map(LaunchFile::trial).filter(|_| self.filters.is_empty());
        let suite = trials.fold(self.suite()?, Suite::only);
        if self.list {
            return Ok(listing(&suite.size_names()?));
        } else if let Some(folder) = &self.emit {
            let paths = suite.emit(folder)?;
            let text = format!("wrote {} cases to {}\n", paths.len(), escaped(&folder.to_string_lossy()));
            let paths = Vec::from_iter(paths.iter().map(|path| path.to_string_lossy()));
            return Ok(Answer::done(text, json!({ "cases": paths })));
        }
        let chosen = || choose_backends(&self.backend, kernels);
        let is_rerun = !self.backend.is_empty() || !kernels.is_empty();
        let report = match (&self.judge, &self.replay) {
            (Some(folder), _) => with_bar(|progress| suite.judge(folder, progress)),
            (_, Some(path)) if is_rerun => suite.replay_all(&Case::open(path)?, &chosen()?),
            (_, Some(path)) => suite.replay_all(&Case::open(path)?, &[]),
            _ => with_bar(|progress| suite.run_all(&chosen()?, progress)),
        };
        report.map(Answer::from)
    }

    pub(super) fn suite(&self) -> Result<Suite, Error> {
        let mut suite = Suite::default()
            .activations(&self.activations)
            .seed(self.seed)
            .repeats(self.repeats.into())
            .save_in(self.saving.folder());
        suite = self.filters.iter().map(String::as_str).fold(suite, Suite::only);
        suite = self.shape.iter().map(String::as_str).fold(suite, Suite::shape);
        suite = self.declared.apply(suite, Suite::allow);
        suite = self.cases.into_iter().fold(suite, Suite::random_cases);
        suite = self.inject.into_iter().fold(suite, Suite::inject);
        if let Some(model) = &self.model {
            suite = suite.model(&self.graph.open(model)?);
        }
        if self.bit_exact {
            suite = suite.bit_exact();
        }
        Ok(if self.fail_fast { suite.fail_fast() } else { suite })
    }
}
