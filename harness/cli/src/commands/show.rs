//! The `show` command.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use layerdiff::Error;
use layerdiff::show::{Overview, TapLayout, TapView};
use serde_json::json;

use crate::answer::Answer;
use crate::options::ImportOptions;

#[derive(Clone, Copy, ValueEnum)]
enum LayoutName {
    /// Statistics and the first values of each token
    Stats,
    /// The corners and the sum, as llama-eval-callback prints them
    Llama,
}

#[derive(Args)]
pub struct Arguments {
    /// A trace, or another tool's file or folder
    trace: PathBuf,
    /// A tap's name, or the end of it [default: a line for each tap]
    tap: Option<String>,
    /// Only this step, counting from 0
    #[arg(long, value_name = "N")]
    step: Option<usize>,
    /// How to print the tap
    #[arg(long, value_enum, default_value = "stats", requires = "tap")]
    layout: LayoutName,
    #[command(flatten)]
    import: ImportOptions,
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let trace = self.import.open(&self.trace)?;
        let Some(tap) = &self.tap else {
            let overview = Overview::new(&trace, self.step)?;
            return Ok(Answer::done(overview.to_string(), json!(overview)));
        };
        let layout = match self.layout {
            LayoutName::Stats => TapLayout::Statistics,
            LayoutName::Llama => TapLayout::Llama,
        };
        let view = TapView::new(&trace, tap, self.step, layout)?;
        Ok(Answer::done(view.to_string(), json!(view)))
    }
}
