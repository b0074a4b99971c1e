//! Why a check could not run.

mod engine;

use std::fmt::Display;
use std::path::PathBuf;

use layerdiff_core::{BackendError, Precision};
use layerdiff_judge::UnfitOperands;
use layerdiff_model::{ModelError, TensorFileError};
use layerdiff_trace::{MAX_TOKENS, TraceError};

pub use self::engine::EngineError;

/// Something that kept a check from reaching a verdict. A wrong op is a verdict, and no error.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each variant and field is")]
pub enum Error {
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Trace(#[from] TraceError),
    #[error(transparent)]
    File(#[from] TensorFileError),
    #[error(transparent)]
    Operands(#[from] UnfitOperands),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error("{cause}")]
    CutShort { report: Box<crate::Report>, cause: EngineError },
    #[error("the engine has no set-up step {name:?}; {remedy}")]
    UnknownAction { name: String, remedy: String },
    #[error("{what} must be from {least} to {most}")]
    OutOfRange { what: &'static str, least: usize, most: usize },
    #[error("the drafter {drafter} does not fit the engine: {problem}")]
    UnfitDrafter { drafter: String, problem: String },
    #[error("{backend} failed at {tap}: {cause}")]
    Backend { backend: String, tap: String, cause: BackendError },
    #[error("the {backend} backend is not available: {reason}")]
    Unavailable { backend: String, reason: String },
    #[error("there is no backend {name:?}; use {known}")]
    UnknownBackend { name: String, known: String },
    #[error("the input has no tokens; give a prompt or token ids")]
    NoTokens,
    #[error("the input has more than {MAX_TOKENS} tokens; use fewer")]
    TooManyTokens,
    #[error(
        "out of memory: one layer's activations for {tokens} tokens take {megabytes} MiB; use fewer tokens"
    )]
    OutOfMemory { tokens: usize, megabytes: usize },
    #[error(
        "token {token} is past the end of this model's vocabulary of {vocabulary}; use ids from its own tokenizer"
    )]
    TokenPastVocabulary { token: u32, vocabulary: usize },
    #[error(
        "the run has {positions} positions, and this model's graph only holds for {limit}; use fewer tokens"
    )]
    PastPositions { positions: usize, limit: usize },
    #[error(
        "the graph cannot be run, as it has a gap at {tap} ({reason}); `verify` takes that tensor from a trace, and \
         judges the rest"
    )]
    GapInGraph { tap: String, reason: String },
    #[error(
        "{reason}, and no Python here can read one from transformers ({problem}); set LAYERDIFF_PYTHON to one that \
         has the packages layerdiff, transformers and torch, or run `{command}` with one and pass --graph graph.json"
    )]
    NoPython { reason: String, problem: String, command: String },
    #[error("{reason}, and `{command}` failed: {problem}")]
    CaptureFailed { reason: String, problem: String, command: String },
    #[error("{0:?} is not a token id; write whole numbers, as in 1,2,3, or @FILE for a file of them")]
    NotAToken(String),
    #[error("the token ids are in several lists, as in a batch; give those of one sequence")]
    SeveralLists,
    #[error("{0:?} is not a step; write widths, as in 128,1x16 for one step of 128 tokens and 16 steps of 1")]
    NotAStep(String),
    #[error(
        "the steps add up to {steps} tokens, but the input has {tokens}; change the steps, or leave them out"
    )]
    StepsDoNotAddUp { steps: usize, tokens: usize },
    #[error("{0:?} is not a range of layers; write 0..16 for layers 0 to 15, or 16.. for the rest")]
    NotLayers(String),
    #[error("layers {layers} lie past the end of a model with {count} layers, counted from 0")]
    NoSuchLayers { layers: String, count: usize },
    #[error("a step is empty or skips positions; start each where an earlier one ended, or before")]
    BrokenSchedule,
    #[error("a backend cannot run the rows of an image, nor other rows with options; give it plain tokens")]
    RowOptions,
    #[error(
        "{0:?} is not a fault to inject; write FAULT@LAYER, with a fault from `layerdiff check --list-faults`"
    )]
    UnknownFault(String),
    #[error("cannot inject {injection}: {problem}")]
    Injection { injection: String, problem: String },
    #[error("{first} and {second} cannot be compared: {reason}")]
    Incomparable { first: PathBuf, second: PathBuf, reason: String },
    #[error("{trace} has no {what}; {remedy}")]
    NotInTrace { trace: PathBuf, what: String, remedy: String },
    #[error(
        "{trace} holds {shown} values, so it cannot show that the engine computes in {stated}; leave --activations \
         out, or save the tensors in {stated}"
    )]
    CoarserThanStated { trace: PathBuf, shown: Precision, stated: Precision },
    #[error("{trace} does not belong to {model}: {evidence}; pass the checkpoint that the engine ran")]
    OtherModel { trace: PathBuf, model: String, evidence: String },

    // The op suite, saved cases and kernel files.
    #[error("cannot use {path}: {cause}")]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("{0} is not a saved case; pass a file that `ops`, `check` or `verify` wrote")]
    NotACase(PathBuf),
    #[error(
        "the page {0} holds no case; a page has one if `check`, `verify` or `ops` saved a case of at most 4 MiB, so ask for \
         the case's own file, or run the command on the page"
    )]
    NoCaseInPage(PathBuf),
    #[error("{path} is a case of format version {version:?}, which this layerdiff cannot read; upgrade it")]
    NewerCase { path: PathBuf, version: String },
    #[error(
        "{path} is a case of the op {op:?}, which is unknown to this version of layerdiff; upgrade it, or if you wrote \
         the case yourself, name an op from `layerdiff ops --list`"
    )]
    UnknownOp { path: PathBuf, op: String },
    #[error("cannot test the shape {shape:?}: {problem}")]
    UnfitShape { shape: String, problem: String },
    #[error("{path} is damaged: {problem}; copy or save it again")]
    DamagedCase { path: PathBuf, problem: String },
    #[error("{0} exists and is not a case; move it away, or choose another folder")]
    InTheWay(PathBuf),
    #[error("{0} is not the list of cases that `layerdiff ops --emit` writes; move it away, and emit again")]
    NotAManifest(PathBuf),
    #[error("{path} does not answer its case: {problem}")]
    UnfitOutput { path: PathBuf, problem: String },
    #[error("{0} holds no cases; write them with `layerdiff ops --emit`")]
    NoCases(PathBuf),
    #[error(
        "no trial is named {0:?}; give an op, a weight format or both, as `layerdiff ops --list` shows them"
    )]
    NoTrial(String),
    #[error("cannot inject {0}: it changes no case of these trials; choose another, or use `check --inject`")]
    IdleMistake(&'static str),
    #[error("{path}:{line}: {problem}")]
    LaunchFile { path: PathBuf, line: usize, problem: String },
    #[error(
        "{argument} needs a launch file, which says how to call it; write one as docs/kernels.md shows, and pass that. \
         OP=FILE is for WGSL and CUDA that are written as our kernels are, and for {ops}"
    )]
    NoLaunchFile { argument: String, ops: String },
    #[error("{path} did not run: {reason}")]
    IdleKernel { path: String, reason: String },
    #[error("{0}")]
    BrokenKernel(String),
}

impl Error {
    /// The error for a backend that failed at `work`.
    pub(crate) fn of_backend(backend: impl Display, work: impl Display, cause: BackendError) -> Self {
        match cause {
            // It starts with the file and the line, where editors and people look for them.
            BackendError::Kernel(message) => {
                Self::BrokenKernel(format!("{message} (on {backend}, at {work})"))
            }
            cause => Self::Backend { backend: backend.to_string(), tap: work.to_string(), cause },
        }
    }
}
