//! The `bench` command.

use clap::Args;
use layerdiff::suite::WeightFormat;
use layerdiff::{Bench, Error, Precision};
use serde_json::json;

use crate::answer::Answer;
use crate::options::{Chosen, GraphOptions};
use crate::terminal::entry;

#[derive(Args)]
pub struct Arguments {
    /// A checkpoint folder, a GGUF file, a Hugging Face id, or `builtin` for a small 4-bit model
    #[arg(default_value = "builtin")]
    model: String,
    #[command(flatten)]
    graph: GraphOptions,
    /// cpu, wgpu or cuda; wgpu:1 is a second adapter [default: each that is available]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    backend: Vec<String>,
    /// Tokens in the prefill
    #[arg(long, value_name = "N", default_value_t = Bench::default().prefill)]
    prefill: usize,
    /// Steps of one token after it
    #[arg(long, value_name = "N", default_value_t = Bench::default().decode)]
    decode: usize,
    /// Timed runs, of which the median counts
    #[arg(long, value_name = "N", default_value_t = Bench::default().runs)]
    runs: usize,
    /// The type of the activations: f32, f16 or bf16
    #[arg(long, value_name = "TYPE", default_value_t)]
    activations: Precision,
    /// In place of a model, time one matmul in each of these formats, or in all
    #[arg(long, num_args = 0..=1, value_delimiter = ',', value_name = "FORMATS", conflicts_with = "model")]
    formats: Option<Vec<WeightFormat>>,
    /// The rows and the columns of that matrix
    #[arg(long, value_name = "N", default_value_t = 2048, requires = "formats")]
    side: usize,
    /// In place of a model, time attention with the heads of Llama 3 8B
    #[arg(long, conflicts_with_all = ["model", "formats"])]
    attention: bool,
}

impl Arguments {
    pub fn run(self) -> Result<Answer, Error> {
        let Self { prefill, decode, runs, activations, .. } = self;
        let bench = Bench { prefill, decode, runs, activations };
        let Chosen { backends, skipped, .. } = Chosen::open(&self.backend, &[])?;
        let backends = backends.into_iter();
        let timings: Vec<_> = if let Some(named) = self.formats {
            let formats = if named.is_empty() { WeightFormat::all().collect() } else { named };
            backends.map(|backend| bench.formats(&formats, self.side, backend)).collect::<Result<_, _>>()?
        } else if self.attention {
            backends.map(|backend| bench.attention(backend)).collect::<Result<_, _>>()?
        } else {
            let model = self.graph.open(&self.model)?;
            backends.map(|backend| bench.model(&model, backend)).collect::<Result<_, _>>()?
        };
        let missing =
            skipped.iter().map(|(name, reason)| entry(name, 8, &format!("not available: {reason}")));
        let text = timings.iter().map(ToString::to_string).chain(missing).collect();
        let skipped =
            Vec::from_iter(skipped.iter().map(|(name, reason)| json!({ "engine": name, "reason": reason })));
        Ok(Answer::done(text, json!({ "timings": timings, "skipped": skipped })))
    }
}
