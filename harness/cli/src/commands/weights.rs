//! The `weights` command.

use std::path::PathBuf;

use clap::Args;
use layerdiff::{Error, Weights, select};
use layerdiff_report::wording::escaped;
use serde_json::json;

use crate::answer::Answer;
use crate::options::{Ignored, ReportFiles};
use crate::progress::with_bar;

#[derive(Args)]
pub struct Arguments {
    /// A checkpoint folder, a GGUF file or a Hugging Face id
    model: String,
    /// A conversion of MODEL, to hold against it
    other: Option<String>,
    /// Write every tensor to this safetensors file, dequantized to f32
    #[arg(long, value_name = "FILE", conflicts_with_all = ["other", "Ignored", "ReportFiles"])]
    export: Option<PathBuf>,
    /// The backend whose decoders --export uses [default: cpu]
    #[arg(long, value_name = "NAME", requires = "export")]
    backend: Option<String>,
    /// Read the checkpoints through the graph in this file, as for a conversion of a family with no built-in one
    #[arg(long, value_name = "FILE")]
    graph: Option<PathBuf>,
    #[command(flatten)]
    ignored: Ignored,
    #[command(flatten)]
    pub reports: ReportFiles,
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let weights = self.graph.iter().fold(Weights::default(), Weights::graph);
        let weights = self.ignored.apply(weights, Weights::ignore);
        if let Some(path) = &self.export {
            let backend = select(self.backend.as_deref().unwrap_or("cpu"))?.open()?;
            let left_out = with_bar(|progress| weights.export(&self.model, backend, path, progress))?;
            let path = path.to_string_lossy();
            let note = (!left_out.is_empty()).then(|| format!(", without the integers in {left_out:?}"));
            let text = format!("wrote {}{}\n", escaped(&path), note.unwrap_or_default());
            return Ok(Answer::done(text, json!({ "export": path, "left_out": left_out })));
        }
        let report = with_bar(|progress| match &self.other {
            Some(other) => weights.compare(&self.model, other, progress),
            None => weights.audit(&self.model, progress),
        })?;
        Ok(report.into())
    }
}
