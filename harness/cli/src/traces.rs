//! The commands that need only traces, and the options for what a dump lacks.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use layerdiff::{Diff, Error, Import, NameMap, Overview, StepWidths, TapLayout, TapView, Tokens, Trace};
use serde_json::json;

use crate::arguments::{Declared, Ignored};
use crate::commands::Answer;
use crate::prompt::token_list;
use crate::report_files::ReportFiles;

#[derive(Args)]
#[command(next_help_heading = "For a dump that does not say")]
pub struct Lacking {
    /// The token ids of all steps, as in 1,2,3, or @FILE
    #[arg(long, value_name = "IDS", allow_hyphen_values = true, value_parser = token_list)]
    tokens: Option<Tokens>,
    /// Tokens in each step: 5,1x2 is one step of 5 and two steps of 1
    #[arg(long, value_name = "WIDTHS")]
    steps: Option<StepWidths>,
    /// Rename tensors, with {N} for the layer, as in 'blk{N}_out=model.layers.{N}'; may be repeated
    #[arg(long, value_name = "THEIR=OURS")]
    map: Vec<NameMap>,
    /// Values in a head of a KV cache that is stored without a shape
    #[arg(long, value_name = "N")]
    head_dim: Option<usize>,
}

impl Lacking {
    pub fn open(&self, path: &Path) -> Result<Trace, Error> {
        let import = Import {
            tokens: self.tokens.clone().map(|tokens| tokens.0),
            steps: self.steps.clone().map(|steps| steps.0),
            map: self.map.clone(),
            head_dim: self.head_dim,
        };
        Ok(Trace::import(path, &import)?)
    }
}

#[derive(Args)]
pub struct DiffArguments {
    /// The trusted run: a trace, or another tool's file or folder
    a: PathBuf,
    /// The run in question
    b: PathBuf,
    /// The trusted engine's run in B's precision, which gives sharper limits
    #[arg(long, value_name = "C")]
    twin: Option<PathBuf>,
    #[command(flatten)]
    declared: Declared,
    #[command(flatten)]
    ignored: Ignored,
    #[command(flatten)]
    lacking: Lacking,
    #[command(flatten)]
    pub reports: ReportFiles,
}

impl DiffArguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let (trusted, other) = (self.lacking.open(&self.a)?, self.lacking.open(&self.b)?);
        let twin = self.twin.as_deref().map(|path| self.lacking.open(path)).transpose()?;
        let diff = self.declared.allow.iter().copied().fold(Diff::new(&trusted), Diff::allow);
        Ok(twin.iter().fold(self.ignored.apply(diff, Diff::ignore), Diff::twin).run(&other)?.into())
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Layout {
    /// Statistics and the first values of each token
    Stats,
    /// The corners and the sum, as llama-eval-callback prints them
    Llama,
}

#[derive(Args)]
pub struct ShowArguments {
    /// A trace, or another tool's file or folder
    trace: PathBuf,
    /// A tap's name, or the end of it [default: a line for each tap]
    tap: Option<String>,
    /// Only this step, counting from 0
    #[arg(long, value_name = "N")]
    step: Option<usize>,
    /// How to print the tap
    #[arg(long, value_enum, default_value = "stats", requires = "tap")]
    layout: Layout,
    #[command(flatten)]
    lacking: Lacking,
}

impl ShowArguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let trace = self.lacking.open(&self.trace)?;
        let Some(tap) = &self.tap else {
            let overview = Overview::new(&trace, self.step)?;
            return Ok(Answer::done(overview.to_string(), json!(overview)));
        };
        let layout = match self.layout {
            Layout::Stats => TapLayout::Statistics,
            Layout::Llama => TapLayout::Llama,
        };
        let view = TapView::new(&trace, tap, self.step, layout)?;
        Ok(Answer::done(view.to_string(), json!(view)))
    }
}
