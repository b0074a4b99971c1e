//! The `graph` command.

use std::path::PathBuf;

use clap::Args;
use layerdiff::{Error, write_graph};
use layerdiff_report::wording::escaped;
use serde_json::json;

use crate::answer::Answer;
use crate::options::Capturing;

#[derive(Args)]
pub struct Arguments {
    /// A checkpoint folder or a Hugging Face id
    model: String,
    /// The graph file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    capturing: Capturing,
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        write_graph(&self.capturing.open(&self.model)?, &self.output)?;
        let path = self.output.to_string_lossy();
        Ok(Answer::done(format!("wrote {}\n", escaped(&path)), json!({ "graph": path })))
    }
}
