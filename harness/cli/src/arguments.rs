//! The command line.

use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use clap_complete::Shell;
use layerdiff::{Injection, Layers, Precision, Rounding, StepWidths};

use crate::bench::BenchArguments;
use crate::bisect::Bisection;
use crate::engines::Child;
use crate::kernels::Kernels;
use crate::ops::OpsArguments;
use crate::prompt::Prompt;
use crate::report_files::ReportFiles;
use crate::saving::Saving;
use crate::traces::{DiffArguments, Lacking, ShowArguments};
use crate::weights::WeightsArguments;

/// Differential testing for LLM inference: says which op is wrong, and why.
#[derive(Parser)]
#[command(
    name = "layerdiff",
    version,
    max_term_width = crate::terminal::COLUMNS,
    after_help = "\
Exit codes: 0 pass, 1 a fault, 2 could not run, 3 no fault, but not everything could be judged.

Examples:
  layerdiff check
  layerdiff check --inject rope-adjacent-pairs@2
  layerdiff check HuggingFaceTB/SmolLM2-135M-Instruct --prompt \"The capital of France is\"
  layerdiff verify ./my-model my-engine.safetensors
  layerdiff diff ./transformers-dump eval-callback.txt"
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON object, and nothing else, on stdout
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the same tokens through each backend, and judge every op
    #[command(after_help = "\
Examples:
  layerdiff check --backend wgpu --activations f16
  layerdiff check --inject rope-adjacent-pairs@2 --html report.html
  layerdiff check ./my-model --prompt-file prompt.txt --chat --generate 8")]
    #[command(mut_arg("engine", |engine| engine.conflicts_with("inject").requires("model")))]
    Check {
        #[command(flatten)]
        run: Run,
        /// cpu, wgpu or cuda; wgpu:1 is a second adapter [default: each that is available]
        #[arg(long, value_delimiter = ',', value_name = "NAMES")]
        backend: Vec<String>,
        #[command(flatten)]
        child: Child,
        #[command(flatten)]
        ignored: Ignored,
        /// Skip the reference's own run, which gives the drift and never the verdict
        #[arg(long)]
        no_drift: bool,
        /// List the faults that --inject takes
        #[arg(long)]
        list_faults: bool,
        #[command(flatten)]
        kernels: Kernels,
        #[command(flatten)]
        saving: Saving,
        #[command(flatten)]
        reports: ReportFiles,
    },
    /// Judge every op in another engine's trace
    #[command(after_help = "\
Examples:
  layerdiff verify ./my-model my-engine.safetensors --html report.html
  layerdiff verify model.gguf run.jsonl --junit report.xml
  layerdiff verify ./my-model dump/ --tokens @ids.txt --map 'blk{N}_out=model.layers.{N}'")]
    Verify(Verification),
    /// Find where two traces first diverge, with no model
    #[command(after_help = "\
Examples:
  layerdiff diff trusted.safetensors mine.safetensors --html report.html
  layerdiff diff ./transformers-dump eval-callback.txt")]
    Diff(DiffArguments),
    /// Print a trace's tensors, their statistics, NaN positions and top logits
    #[command(after_help = "\
Examples:
  layerdiff show run.safetensors
  layerdiff show run.safetensors layers.0.self_attn.q_rope --step 0")]
    Show(ShowArguments),
    /// Run tokens through one backend, and write every op's output to a trace
    #[command(after_help = "\
Examples:
  layerdiff record -o run.safetensors
  layerdiff record ./my-model --tokens 1,2,3 --backend wgpu --activations bf16 -o run.safetensors")]
    Record {
        #[command(flatten)]
        run: Run,
        /// cpu, wgpu or cuda; wgpu:1 is a second adapter
        #[arg(long, default_value = "cpu", value_name = "NAME")]
        backend: String,
        /// The trace to write
        #[arg(short, long, value_name = "TRACE")]
        output: PathBuf,
    },
    /// Test each op on its own, shrink what fails, and replay saved cases
    Ops(OpsArguments),
    /// Hold an engine against itself: across step widths, in speculation, or through its set-up
    #[command(
        subcommand,
        after_help = "\
Examples:
  layerdiff bisect width --backend wgpu --exact
  layerdiff bisect speculative ./my-model --eagle ./my-head
  layerdiff bisect lifecycle --engine 'python my_engine.py'"
    )]
    Bisect(Bisection),
    /// Audit a checkpoint, compare it with a conversion, or dequantize it
    #[command(after_help = "\
Examples:
  layerdiff weights model.gguf
  layerdiff weights ./my-model model.gguf
  layerdiff weights model.gguf --export f32.safetensors")]
    Weights(WeightsArguments),
    /// Say which backends are available, and why the others are not
    Backends {
        /// Measure each wgpu adapter's sin, exp, tanh, subnormals and NaN handling
        #[arg(long)]
        probe: bool,
    },
    /// Time each backend on a model, or on one matmul in each weight format
    #[command(after_help = "\
Examples:
  layerdiff bench model.gguf --backend cpu --prefill 512
  layerdiff bench --formats q4_0,q4_k,affine4 --side 4096")]
    Bench(BenchArguments),
    /// Print a shell's completion script
    #[command(after_help = "\
Examples:
  source <(layerdiff completions bash)
  layerdiff completions fish > ~/.config/fish/completions/layerdiff.fish")]
    Completions { shell: Shell },
}

impl Command {
    pub fn report_files(&self) -> ReportFiles {
        match self {
            Self::Check { reports, .. }
            | Self::Verify(Verification { reports, .. })
            | Self::Ops(OpsArguments { reports, .. })
            | Self::Weights(WeightsArguments { reports, .. })
            | Self::Diff(DiffArguments { reports, .. }) => reports.clone(),
            Self::Bisect(bisection) => bisection.subject().reports.clone(),
            _ => ReportFiles::default(),
        }
    }
}

#[derive(Args)]
pub struct Run {
    /// A checkpoint folder, a GGUF file, a Hugging Face id, or `builtin` for a small 4-bit model
    #[arg(default_value = "builtin")]
    pub model: String,
    #[command(flatten)]
    pub prompt: Prompt,
    /// Tokens in each step: 128,1x16 is one step of 128 and 16 steps of 1
    #[arg(long, value_name = "WIDTHS")]
    pub steps: Option<StepWidths>,
    /// Add N steps of the reference's most likely token
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub generate: usize,
    /// The type of the activations: f32, f16 or bf16
    #[arg(long, value_name = "TYPE", default_value_t)]
    pub activations: Precision,
    /// Plant a known mistake, as in rope-adjacent-pairs@2 or scaled@1.mlp.down_proj
    #[arg(long, value_name = "FAULT@LAYER")]
    pub inject: Option<Injection>,
    #[command(flatten)]
    pub declared: Declared,
}

#[derive(Args)]
pub struct Verification {
    /// A checkpoint folder, a GGUF file, a Hugging Face id, or `builtin`
    pub model: String,
    /// The trace, or another tool's dump
    pub trace: PathBuf,
    /// The type that the engine computes in, if the trace has only finer tensors: f16 or bf16
    #[arg(long, value_name = "TYPE")]
    pub activations: Option<Precision>,
    #[command(flatten)]
    pub declared: Declared,
    #[command(flatten)]
    pub ignored: Ignored,
    /// Judge only these layers, as in 0..16 or 16.., to split the work over jobs
    #[arg(long, value_name = "A..B")]
    pub layers: Option<Layers>,
    /// Skip the reference's own run, which gives the drift and never the verdict
    #[arg(long)]
    pub no_drift: bool,
    #[command(flatten)]
    pub saving: Saving,
    #[command(flatten)]
    pub lacking: Lacking,
    #[command(flatten)]
    pub reports: ReportFiles,
}

#[derive(Args)]
pub struct Ignored {
    /// Pass although these tensors cannot be judged, as in 'debug.*'; may be repeated, and hides no fault
    #[arg(long, value_name = "PATTERN")]
    ignore: Vec<String>,
}

impl Ignored {
    /// `command`, after `ignore` has given it each pattern.
    pub fn apply<T>(&self, command: T, ignore: impl Fn(T, &str) -> T) -> T {
        self.ignore.iter().map(String::as_str).fold(command, ignore)
    }
}

#[derive(Args)]
pub struct Declared {
    /// Accept a rounding that the engine does on purpose
    #[arg(long, value_delimiter = ',', value_name = "ROUNDING", value_parser = roundings())]
    pub allow: Vec<Rounding>,
}

fn roundings() -> impl TypedValueParser<Value = Rounding> {
    let names =
        Rounding::ALL.map(|rounding| PossibleValue::new(rounding.name()).help(rounding.description()));
    PossibleValuesParser::new(names).try_map(|name| name.parse::<Rounding>())
}
