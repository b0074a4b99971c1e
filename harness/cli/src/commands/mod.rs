//! The command line. Each command has a file, with its arguments and its calls into the library.

mod backends;
mod bench;
mod bisect;
mod check;
mod diff;
mod graph;
mod ops;
mod python;
mod record;
mod show;
mod verify;
mod weights;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use layerdiff::Error;
use serde_json::json;

use crate::answer::Answer;
use crate::invocation::Given;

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
pub struct CommandLine {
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
    Check(check::Arguments),
    /// Judge every op in another engine's trace
    #[command(after_help = "\
Examples:
  layerdiff verify ./my-model my-engine.safetensors --html report.html
  layerdiff verify model.gguf run.jsonl --junit report.xml
  layerdiff verify ./my-model --prompt 'The capital of France is' --generated 7042,30,198
  layerdiff verify ./my-model dump/ --tokens @ids.txt --map 'blk{N}_out=model.layers.{N}'")]
    #[command(mut_arg("prompt", |prompt| prompt.help("With --generated, the text that the engine was given")))]
    Verify(verify::Arguments),
    /// Find where two traces first diverge, with no model
    #[command(after_help = "\
Examples:
  layerdiff diff trusted.safetensors mine.safetensors --html report.html
  layerdiff diff ./transformers-dump eval-callback.txt")]
    Diff(diff::Arguments),
    /// Print a trace's tensors, their statistics, NaN positions and top logits
    #[command(after_help = "\
Examples:
  layerdiff show run.safetensors
  layerdiff show run.safetensors layers.0.self_attn.q_rope --step 0")]
    Show(show::Arguments),
    /// Run tokens through one backend, and write every op's output to a trace
    #[command(after_help = "\
Examples:
  layerdiff record -o run.safetensors
  layerdiff record ./my-model --tokens 1,2,3 --backend wgpu --activations bf16 -o run.safetensors")]
    Record(record::Arguments),
    /// Write a model's graph to a file that --graph takes
    #[command(after_help = "\
Examples:
  layerdiff graph ./my-model -o graph.json
  layerdiff verify ./my-model my-engine.safetensors --graph graph.json")]
    Graph(graph::Arguments),
    /// Test each op on its own, shrink what fails, and replay saved cases
    Ops(ops::Arguments),
    /// Run the op suite on a function of the Python process that started this one
    #[command(hide = true)]
    Python(python::Arguments),
    /// Hold an engine against itself: across step widths, in speculation, or through its set-up
    #[command(
        subcommand,
        after_help = "\
Examples:
  layerdiff bisect width --backend wgpu --exact
  layerdiff bisect speculative ./my-model --eagle ./my-head
  layerdiff bisect lifecycle --engine 'python my_engine.py'"
    )]
    Bisect(bisect::Bisection),
    /// Audit a checkpoint, compare it with a conversion, or dequantize it
    #[command(after_help = "\
Examples:
  layerdiff weights model.gguf
  layerdiff weights ./my-model model.gguf
  layerdiff weights model.gguf --export f32.safetensors")]
    Weights(weights::Arguments),
    /// Say which backends are available, and why the others are not
    Backends(backends::Arguments),
    /// Time each backend on a model, or on one matmul in each weight format
    #[command(after_help = "\
Examples:
  layerdiff bench model.gguf --backend cpu --prefill 512
  layerdiff bench --formats q4_0,q4_k,affine4 --side 4096")]
    Bench(bench::Arguments),
    /// Print a shell's completion script
    #[command(after_help = "\
Examples:
  source <(layerdiff completions bash)
  layerdiff completions fish > ~/.config/fish/completions/layerdiff.fish")]
    Completions { shell: Shell },
}

impl Command {
    /// Runs the command, and writes the reports that it was asked for.
    pub fn run(self, given: &Given) -> Result<Answer, Error> {
        match self {
            Self::Check(command) => command.reports.around(given, || command.run()),
            Self::Verify(command) => command.reports.around(given, || command.run()),
            Self::Diff(command) => command.reports.around(given, || command.run()),
            Self::Ops(command) => command.reports.around(given, || command.run()),
            Self::Python(command) => command.ops.reports.around(given, || command.run()),
            Self::Weights(command) => command.reports.around(given, || command.run()),
            Self::Bisect(command) => command.subject().reports.around(given, || command.run()),
            Self::Show(command) => command.run(),
            Self::Record(command) => command.run(),
            Self::Graph(command) => command.run(),
            Self::Backends(command) => command.run(),
            Self::Bench(command) => command.run(),
            Self::Completions { shell } => Ok(completions(shell)),
        }
    }
}

fn completions(shell: Shell) -> Answer {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut CommandLine::command(), "layerdiff", &mut script);
    let script = String::from_utf8_lossy(&script);
    Answer::done(script.to_string(), json!({ "script": script }))
}
