//! The `diff` command.

use std::path::PathBuf;

use clap::Args;
use layerdiff::{Diff, Error};

use crate::answer::Answer;
use crate::options::{Declared, Ignored, ImportOptions, ReportFiles};

#[derive(Args)]
pub struct Arguments {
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
    import: ImportOptions,
    #[command(flatten)]
    pub reports: ReportFiles,
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let (trusted, other) = (self.import.open(&self.a)?, self.import.open(&self.b)?);
        let twin = self.twin.as_deref().map(|path| self.import.open(path)).transpose()?;
        let diff = self.declared.apply(Diff::new(&trusted), Diff::allow);
        Ok(twin.iter().fold(self.ignored.apply(diff, Diff::ignore), Diff::twin).run(&other)?.into())
    }
}
