//! The repository's files, found at run time, and traces written to temporary ones.

use std::error::Error;
use std::path::PathBuf;

use layerdiff::ndarray::ArcArray2;
use layerdiff::{Backend, Check, Input, Model, Precision, Schedule, Trace, TrialResult};

use crate::case::same_bits;

pub type Outcome<T> = Result<T, Box<dyn Error>>;

/// Checkpoints with f32 and bf16 traces from transformers.
pub const TRANSFORMERS_MODELS: [&str; 17] = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3-fp8",
    "ministral3-fp8",
    "gemma2",
    "gemma3",
    "gemma4",
    "gemma4_moe",
    "gemma4_unified",
    "mistral3",
    "qwen3_moe",
    "qwen3_omni",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
];
/// Quantized checkpoints with a trace from MLX.
pub const MLX_MODELS: [&str; 7] = [
    "llama-mlx-floats",
    "qwen2-mlx-mixed",
    "qwen3-mlx-4bit",
    "gemma4-mlx-4bit",
    "gemma4_moe-mlx-4bit",
    "mistral3-mlx-4bit",
    "qwen3_next-mlx-4bit",
];
pub const BUILTIN: &str = "builtin";

pub fn root() -> PathBuf {
    std::env::var_os("CARGO_MANIFEST_DIR")
        .map_or_else(|| std::env::current_dir().expect("the current directory exists"), PathBuf::from)
}

pub fn model_names() -> impl Iterator<Item = &'static str> {
    [BUILTIN].into_iter().chain(TRANSFORMERS_MODELS).chain(MLX_MODELS)
}

pub fn model(name: &str) -> Outcome<Model> {
    let folder = root().join("fixtures/models").join(name);
    let folder = folder.to_str().ok_or("the repository's path is not UTF-8")?;
    Ok(if name == BUILTIN { Model::builtin() } else { Model::open(folder)? })
}

pub fn fixture_trace(model: &str, kind: &str) -> Outcome<Trace> {
    Ok(Trace::open(&root().join(format!("fixtures/models/{model}/{kind}.trace.safetensors")))?)
}

/// Seeded tokens in steps such as `19,1x3`.
pub fn steps(model: &Model, widths: &str) -> Outcome<Schedule> {
    Ok(Input { steps: Some(widths.parse()?), ..Input::default() }.schedule(model)?)
}

/// Gives `read` the trace that `check` records on `backend`.
pub fn with_trace<T>(
    check: &Check,
    backend: impl Backend,
    read: impl Fn(&Trace) -> Outcome<T>,
) -> Outcome<T> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("trace.safetensors");
    check.record(backend, &path)?;
    read(&Trace::open(&path)?)
}

/// The output of each op of a model, in graph order.
pub struct Outputs<'a> {
    model: &'a Model,
    values: Vec<ArcArray2<f32>>,
}

impl<'a> Outputs<'a> {
    pub fn of(
        model: &'a Model,
        backend: impl Backend,
        schedule: Schedule,
        precision: Precision,
    ) -> Outcome<Self> {
        let nodes = &model.graph().nodes;
        with_trace(&Check::new(model).schedule(schedule).activations(precision), backend, |trace| {
            let read = nodes.iter().enumerate().map(|(id, node)| {
                let tap = if id + 1 == nodes.len() { "logits" } else { node.name() };
                Ok(trace.read(tap, node.width)?.ok_or_else(|| format!("{tap} was not recorded"))?.values)
            });
            Ok(Self { model, values: read.collect::<Outcome<_>>()? })
        })
    }

    pub fn logits(&self) -> &ArcArray2<f32> {
        self.values.last().expect("a graph has nodes")
    }

    /// Names the first op that differs at all.
    pub fn same_bits_as(&self, expected: &Self, context: &str) -> TrialResult {
        let pairs = self.values.iter().zip(&expected.values);
        self.model.graph().nodes.iter().zip(pairs).try_for_each(|(node, (got, expected))| {
            same_bits(got, expected, &format!("{} at {}, {context}", node.op.name(), node.name()))
        })
    }
}
