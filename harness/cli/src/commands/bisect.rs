//! The `bisect` commands.

use clap::{Args, Subcommand};
use layerdiff::draft::{Drafter, Eagle3, EagleDrafter, ModelDrafter, PromptLookup};
use layerdiff::kernels::LaunchFile;
use layerdiff::{
    Bisect, BisectReport, Candidate, Engine, Error, GraphEngine, Lifecycle, Model, ModelError, Precision,
    Speculation, StepWidths, Tokens, Widths, select,
};
use layerdiff_model::Tokenizer;

use crate::answer::Answer;
use crate::options::{
    Child, Chosen, Declared, GraphOptions, Ignored, Kernels, Prompt, ReportFiles, token_list,
};
use crate::progress::with_bar;

#[derive(Subcommand)]
pub enum Bisection {
    /// Run the same tokens as decode, in verify steps of each width, in prefill chunks, and again
    Width {
        #[command(flatten)]
        subject: Subject,
        /// The widths of the verify steps [default: 1 to 9, 16, 31 to 33, 63 to 65]
        #[arg(long, value_name = "LIST")]
        widths: Option<StepWidths>,
        /// Prime the cache token by token, and not with one prefill
        #[arg(long)]
        token_by_token: bool,
        /// Token ids to decode after the prompt, before the snapshot
        #[arg(long, value_name = "IDS", value_parser = token_list)]
        prefix: Option<Tokens>,
        /// The token in column 0 [default: the most likely]
        #[arg(long, value_name = "ID")]
        probe: Option<u32>,
        /// How often to run the same steps again
        #[arg(long, value_name = "N", default_value_t = Widths::default().repeats)]
        repeats: usize,
    },
    /// Serve one request alone, beside others, in another slot, on a shared prefix and in used pages
    Batch {
        #[command(flatten)]
        subject: Subject,
    },
    /// Speculate with none, some and all drafts accepted, and with a tree, against plain greedy decoding
    Speculative {
        #[command(flatten)]
        subject: Subject,
        /// Drafts in each verify step
        #[arg(long, value_name = "N", default_value_t = Speculation::default().drafts)]
        drafts: usize,
        /// Tokens to generate in each case
        #[arg(long, value_name = "N", default_value_t = Speculation::default().generate)]
        generate: usize,
        /// Draft by prompt lookup [default: if there is no other drafter]
        #[arg(long)]
        lookup: bool,
        /// Draft with this second model
        #[arg(long, value_name = "MODEL")]
        draft_model: Option<String>,
        /// Draft with this EAGLE-3 head, which was made for MODEL
        #[arg(long, value_name = "HEAD", requires = "model")]
        eagle: Option<String>,
    },
    /// Probe the engine after each set-up step, and find the fewest steps that break it
    Lifecycle {
        #[command(flatten)]
        subject: Subject,
        /// The steps to run, as in load,warm-up [default: all that the engine lists]
        #[arg(long, value_delimiter = ',', value_name = "NAMES")]
        set_up: Vec<String>,
        /// The steps that are meant to change the output
        #[arg(long, value_delimiter = ',', value_name = "NAMES")]
        changing: Vec<String>,
    },
}

#[derive(Args)]
pub struct Subject {
    /// A checkpoint folder, a GGUF file or a Hugging Face id [default: builtin]. With --engine it is optional, and
    /// gives the tokenizer and the judge's opinion
    model: Option<String>,
    #[command(flatten)]
    graph: GraphOptions,
    /// cpu, wgpu or cuda; wgpu:1 is a second adapter [default: each that is available]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    backend: Vec<String>,
    /// The type of the backends' activations: f32, f16 or bf16
    #[arg(long, value_name = "TYPE", default_value_t, conflicts_with = "engine")]
    activations: Precision,
    #[command(flatten)]
    kernels: Kernels,
    #[command(flatten)]
    child: Child,
    #[command(flatten)]
    prompt: Prompt,
    /// Token ids whose logits to show in each case
    #[arg(long, value_name = "IDS", value_parser = token_list)]
    watch: Option<Tokens>,
    /// Fail on any bit that differs
    #[arg(long)]
    exact: bool,
    #[command(flatten)]
    declared: Declared,
    #[command(flatten)]
    ignored: Ignored,
    #[command(flatten)]
    pub reports: ReportFiles,
}

impl Subject {
    /// An engine in another process needs no model, and may run one for which no graph can be had.
    fn model(&self) -> Result<Option<Model>, Error> {
        match (self.model.as_deref(), self.child.is_given()) {
            (None, true) => Ok(None),
            (name, is_child) => match self.graph.open(name.unwrap_or("builtin")) {
                Err(Error::NoPython { .. } | Error::CaptureFailed { .. }) if is_child => Ok(None),
                opened => opened.map(Some),
            },
        }
    }

    fn tokenizer(&self, model: Option<&Model>) -> Result<Tokenizer, ModelError> {
        match (model, &self.model) {
            (Some(model), _) => model.tokenizer(),
            (None, Some(name)) => Tokenizer::of_checkpoint(name),
            (None, None) => Err(ModelError::NoTokenizer { model: "an engine without MODEL".to_owned() }),
        }
    }

    fn configure<'a>(&self, model: Option<&'a Model>, prompt: Option<Vec<u32>>) -> Bisect<'a> {
        let bisect = if self.exact { Bisect::default().exact() } else { Bisect::default() };
        let bisect = prompt.into_iter().fold(model.into_iter().fold(bisect, Bisect::model), Bisect::prompt);
        let bisect = self.declared.apply(self.ignored.apply(bisect, Bisect::ignore), Bisect::allow);
        self.watch.iter().flat_map(|Tokens(ids)| ids).copied().fold(bisect, Bisect::watch)
    }
}

impl Bisection {
    pub fn subject(&self) -> &Subject {
        let (Self::Width { subject, .. }
        | Self::Batch { subject }
        | Self::Speculative { subject, .. }
        | Self::Lifecycle { subject, .. }) = self;
        subject
    }

    pub fn run(&self) -> Result<Answer, Error> {
        self.subject().kernels.with(false, |kernels| self.run_with(kernels))
    }

    fn run_with(&self, kernels: &[LaunchFile]) -> Result<Answer, Error> {
        let (subject, model) = (self.subject(), self.subject().model()?);
        let model = model.as_ref();
        let prompt = subject.prompt.tokens(|| subject.tokenizer(model))?;
        let bisect = subject.configure(model, prompt.map(|Tokens(ids)| ids));

        let mut report = match model.filter(|_| !subject.child.is_given()) {
            None => self.on(&bisect, model, &select("cpu")?, || subject.child.start())?,
            Some(own) => {
                let Chosen { candidates, skipped, .. } = Chosen::open(&subject.backend, kernels)?;
                let mut reports = candidates.iter().map(|candidate| {
                    let start = || Ok(GraphEngine::new(own, candidate.open()?, subject.activations)?);
                    self.on(&bisect, model, candidate, start)
                });
                let first = reports.next().expect("a backend is named, or else cpu opens")?;
                let mut report = reports.try_fold(first, |all, next| next.map(|next| all.merged(next)))?;
                skipped.iter().for_each(|(backend, reason)| report.add_skipped(backend, reason));
                report
            }
        };
        if let Ok(tokenizer) = subject.tokenizer(model) {
            report.name_tokens(|id| tokenizer.token_text(id));
        }
        Ok(report.into())
    }

    /// Runs the check on the engines that `start` gives. Drafters run on `backend`.
    fn on<E: Engine>(
        &self,
        bisect: &Bisect,
        model: Option<&Model>,
        backend: &Candidate,
        start: impl Fn() -> Result<E, Error>,
    ) -> Result<BisectReport, Error> {
        with_bar(|progress| {
            let bisect = bisect.clone().progress(progress);
            match self {
                Self::Width { widths, token_by_token, prefix, probe, repeats, .. } => {
                    let options = Widths {
                        token_by_token: *token_by_token,
                        prefix: prefix.clone().map(|Tokens(ids)| ids).unwrap_or_default(),
                        probe: *probe,
                        widths: widths.clone().map_or(Widths::default().widths, |StepWidths(widths)| widths),
                        repeats: *repeats,
                    };
                    bisect.width(&mut start()?, options)
                }
                Self::Batch { .. } => bisect.batch(&mut start()?),
                Self::Speculative { drafts, generate, lookup, draft_model, eagle, .. } => {
                    let second = draft_model
                        .as_deref()
                        .map(|name| self.subject().graph.capturing.open(name))
                        .transpose()?;
                    let head = eagle.as_deref().map(|name| open_head(name, model)).transpose()?;
                    let precision = self.subject().activations;
                    let mut drafters: Vec<Box<dyn Drafter>> = Vec::new();
                    if *lookup {
                        drafters.push(Box::new(PromptLookup));
                    }
                    if let Some(second) = &second {
                        let engine = GraphEngine::new(second, backend.open()?, precision)?;
                        drafters.push(Box::new(ModelDrafter::new("second model", engine)));
                    }
                    if let Some(head) = &head {
                        drafters.push(Box::new(EagleDrafter::new(head, backend.open()?, precision)?));
                    }
                    let options = Speculation { drafts: *drafts, generate: *generate, drafters };
                    bisect.speculative(&mut start()?, options)
                }
                Self::Lifecycle { set_up, changing, .. } => {
                    bisect.lifecycle(start, Lifecycle { steps: set_up.clone(), changing: changing.clone() })
                }
            }
        })
    }
}

fn open_head(name: &str, target: Option<&Model>) -> Result<Eagle3, Error> {
    let problem = "MODEL has no graph, so its layers cannot be captured".to_owned();
    Ok(Eagle3::open(name, target.ok_or(Error::UnfitDrafter { drafter: name.to_owned(), problem })?)?)
}
