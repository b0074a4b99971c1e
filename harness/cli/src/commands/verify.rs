//! The `verify` command.

use std::path::PathBuf;

use clap::Args;
use layerdiff::{Error, Layers, Precision, Verify};
use layerdiff_report::wording::escaped;

use crate::answer::{Answer, with_token_text};
use crate::options::{Declared, GraphOptions, Ignored, ImportOptions, ReportFiles, Saving};
use crate::progress::with_bar;

#[derive(Args)]
pub struct Arguments {
    /// A checkpoint folder, a GGUF file, a Hugging Face id, or `builtin`
    model: String,
    #[command(flatten)]
    graph: GraphOptions,
    /// The trace, or another tool's dump
    trace: PathBuf,
    /// The type that the engine computes in, if the trace has only finer tensors: f16 or bf16
    #[arg(long, value_name = "TYPE")]
    activations: Option<Precision>,
    #[command(flatten)]
    declared: Declared,
    #[command(flatten)]
    ignored: Ignored,
    /// Judge only these layers, as in 0..16 or 16.., to split the work over jobs
    #[arg(long, value_name = "A..B")]
    layers: Option<Layers>,
    /// Skip the reference's own run, which gives the drift and never the verdict
    #[arg(long)]
    no_drift: bool,
    #[command(flatten)]
    saving: Saving,
    #[command(flatten)]
    import: ImportOptions,
    #[command(flatten)]
    pub reports: ReportFiles,
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let trace = self.import.open(&self.trace)?;
        let model = match self.graph.open(&self.model) {
            Err(why @ (Error::NoPython { .. } | Error::CaptureFailed { .. })) => {
                // The report's own text is wrapped, which would break the command in it.
                let text = format!("INCONCLUSIVE  {}\n", escaped(&why.to_string()));
                return Ok(Answer { text, ..Verify::without_graph(&self.model, &trace, &why).into() });
            }
            opened => opened?,
        };
        let verify = self.activations.into_iter().fold(Verify::new(&model), Verify::activations);
        let verify = self.ignored.apply(self.declared.apply(verify, Verify::allow), Verify::ignore);
        let verify = self.layers.into_iter().fold(verify.drift(!self.no_drift), Verify::layers);
        with_token_text(&model, || {
            Ok(self.saving.save(with_bar(|progress| verify.progress(progress).run(&trace))?, &[]))
        })
    }
}
