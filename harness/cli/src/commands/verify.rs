//! The `verify` command.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use layerdiff::{Error, Layers, Precision, Progress, Tokens, Verify};
use layerdiff_report::wording::{escaped, list};

use crate::answer::{Answer, with_token_text};
use crate::invocation::without_root;
use crate::options::{
    Declared, GraphOptions, Ignored, ImportOptions, PromptText, ReportFiles, Saving, token_list,
};
use crate::progress::with_bar;

#[derive(Args)]
#[command(group = clap::ArgGroup::new("start").args(["prompt", "prompt_file", "tokens"]))]
pub struct Arguments {
    /// A checkpoint folder, a GGUF file, a Hugging Face id, or `builtin`
    model: String,
    #[command(flatten)]
    graph: GraphOptions,
    /// The trace, another tool's dump, or the traces of all ranks of a tensor-parallel run
    #[arg(required_unless_present = "generated", conflicts_with = "text")]
    trace: Vec<PathBuf>,
    /// The engine chose each token greedily, so judge those that are a step on their own
    #[arg(long)]
    greedy: bool,
    /// As --greedy, where the prompt has this many tokens and all later ones were generated
    #[arg(long, value_name = "POSITION")]
    generated_from: Option<usize>,
    /// In place of a trace, the ids that were generated greedily after --prompt or --tokens, or @FILE
    #[arg(long, value_name = "IDS", allow_hyphen_values = true, value_parser = token_list, requires = "start",
          conflicts_with_all = ["trace", "generated_from", "steps", "map", "head_dim", "layers"])]
    generated: Option<Tokens>,
    #[command(flatten)]
    prompt: PromptText,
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
    /// How long to look for a cause behind many unrecorded ops, in seconds of two usual cores [default: 20]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    search_seconds: Option<Duration>,
    #[command(flatten)]
    saving: Saving,
    #[command(flatten)]
    import: ImportOptions,
    #[command(flatten)]
    pub reports: ReportFiles,
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let traces = self.trace.iter().map(|path| self.import.open(path)).collect::<Result<Vec<_>, _>>()?;
        let model = match (self.graph.open(&self.model), traces.first()) {
            (Err(why @ (Error::NoPython { .. } | Error::CaptureFailed { .. })), Some(trace)) => {
                // The report's own text is wrapped, which would break the command in it.
                let text = format!("INCONCLUSIVE  {}\n", escaped(&why.to_string()));
                return Ok(Answer { text, ..Verify::without_graph(&self.model, trace, &why).into() });
            }
            (opened, _) => opened?,
        };
        let verify = self.activations.into_iter().fold(Verify::new(&model), Verify::activations);
        let verify = self.ignored.apply(self.declared.apply(verify, Verify::allow), Verify::ignore);
        let verify = self.layers.into_iter().fold(verify.drift(!self.no_drift), Verify::layers);
        let verify = self.search_seconds.into_iter().fold(verify, Verify::search_time);
        let verify = if self.greedy { verify.greedy() } else { verify };
        let verify = self.generated_from.into_iter().fold(verify, Verify::generated_from);
        let prompt = self.prompt.tokens(|| model.tokenizer())?.or_else(|| self.import.tokens.clone());
        let [prompt, generated] =
            [prompt, self.generated.clone()].map(|ids| ids.map(|ids| ids.0).unwrap_or_default());
        let run = |progress: Progress| match &traces[..] {
            [] => verify.run_tokens(&prompt, &generated),
            traces => verify.progress(progress).run_ranks(traces),
        };
        let mut answer = with_token_text(&model, || Ok(self.saving.save(with_bar(run)?, &[])))?;
        if let Some(summary) = answer.summary.as_mut().filter(|_| !self.trace.is_empty()) {
            let names = Vec::from_iter(self.trace.iter().map(|path| without_root(path)));
            summary.subject = format!("{}, a run of {}", list(&names), summary.subject);
        }
        Ok(answer)
    }
}

fn seconds(argument: &str) -> Result<Duration, &'static str> {
    let time = argument.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("it must be a number of seconds, 0 or more")
}
