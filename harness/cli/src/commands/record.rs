//! The `record` command.

use std::path::PathBuf;

use clap::Args;
use layerdiff::{Error, select};
use layerdiff_report::wording::escaped;
use serde_json::json;

use crate::answer::Answer;
use crate::options::RunOptions;
use crate::progress::with_bar;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    run: RunOptions,
    /// cpu, wgpu or cuda; wgpu:1 is a second adapter
    #[arg(long, default_value = "cpu", value_name = "NAME")]
    backend: String,
    /// The trace to write
    #[arg(short, long, value_name = "TRACE")]
    output: PathBuf,
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let (backend, model) = (select(&self.backend)?.open()?, self.run.open()?);
        let check = self.run.check(&model)?;
        with_bar(|progress| check.progress(progress).record(backend, &self.output))?;
        let path = self.output.to_string_lossy();
        Ok(Answer::done(format!("wrote {}\n", escaped(&path)), json!({ "trace": path })))
    }
}
