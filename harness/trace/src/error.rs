//! What can be wrong with a trace.

use std::path::{Path, PathBuf};

use layerdiff_core::UnknownRounding;
use layerdiff_model::{GgufError, TensorFileError};

use crate::MAX_TOKENS;
use crate::format::{FORMAT_VERSION, MAX_SHARED};

/// A trace that could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    /// The file is not whole safetensors.
    #[error(transparent)]
    File(#[from] TensorFileError),
    /// A trace or another tool's dump is damaged, or lacks something.
    #[error("{path}: {problem}")]
    Invalid {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: TraceProblem,
    },
    /// The file is not whole GGUF.
    #[error(transparent)]
    Gguf(#[from] GgufError),
    /// The file could not be written. Whatever was at its path is unchanged.
    #[error("cannot write {path}: {cause}")]
    Write {
        /// The trace.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// Writing the file would destroy something, so it was not started.
    #[error("cannot write {path}: {problem}; give another name")]
    Protected {
        /// The output.
        path: PathBuf,
        /// What would be lost.
        problem: OutputProblem,
    },
}

/// Why a path cannot be an output.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each field is")]
pub enum OutputProblem {
    #[error("it is not a regular file")]
    NotAFile,
    #[error("it holds other tensors, and may be a checkpoint")]
    Tensors,
    #[error("that would replace or hide a file of the checkpoint in {0}")]
    Checkpoint(PathBuf),
    #[error("that would replace the input {0}")]
    Input(PathBuf),
    #[error("it is the same file as the output {0}")]
    OtherOutput(PathBuf),
}

impl OutputProblem {
    pub(crate) fn at(self, path: &Path) -> TraceError {
        TraceError::Protected { path: path.to_owned(), problem: self }
    }
}

/// Why a trace or another tool's dump cannot be used. Keys are as the file spells them.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each field is")]
pub enum TraceProblem {
    #[error("its format version is {0:?}, and this build reads up to {FORMAT_VERSION}; update layerdiff")]
    Version(String),
    #[error(transparent)]
    Rounding(UnknownRounding),
    #[error("it has no tensor \"{0}/tokens\"; record the token ids of every step, counting steps from 0")]
    NoTokens(usize),
    #[error(
        "{key:?} must be a list of one or more integers from 0 to 2³² − 1, but is {found}; list the sequences of a batch one after another"
    )]
    NotIntegers { key: String, found: String },
    #[error("{key:?} must hold {count} integers of 32 or 64 bits, from -1 on, and is {found}")]
    Column { key: String, count: usize, found: String },
    #[error("row {row}, in step {step}, {problem}")]
    Row { row: usize, step: usize, problem: String },
    #[error("its metadata has the rank {0:?}; give the rank and the number of ranks, such as 0/2")]
    Rank(String),
    #[error(
        "it names no rank; give one trace, or one for each rank with `rank` in its metadata, such as 0/2"
    )]
    NoRank,
    #[error("it is one of {count} ranks, and rank {missing} was not given; give the files of all ranks")]
    MissingRank { missing: usize, count: usize },
    #[error("its tokens or its number of ranks are not those of {0}; give the ranks of one run")]
    OtherRun(PathBuf),
    #[error("it has more than {MAX_TOKENS} tokens; record a shorter run")]
    TooManyTokens,
    #[error(
        "its rollbacks and forks reach over more than {MAX_SHARED} positions in all; record a shorter run"
    )]
    TooManyRollbacks,
    #[error("{first:?} and {second:?} name the same tensor; record it once")]
    Duplicate { first: String, second: String },
    #[error("{key:?} is {dtype}; record activations as F32, F16 or BF16")]
    Dtype { key: String, dtype: String },
    #[error(
        "{key:?} has shape {shape:?}, where this model gives [{tokens}, {width}]; check that the trace comes \
         from this model, and record one row a token, with the sequences of a batch one after another"
    )]
    Shape { key: String, shape: Vec<usize>, tokens: usize, width: usize },
    #[error(
        "it holds no tensors; give safetensors, .npy, .npz, .bin, llama-results or a UTF-8 text dump, and for a \
         file of token ids or messages, the dump that it lies beside"
    )]
    Empty,
    #[error("none of its tensors can be used ({0}); write the dump again")]
    NothingUsable(String),
    #[error("{what} is in {other} too; give one run's file, or a folder with one run")]
    Twice { what: String, other: PathBuf },
    #[error("it is a trace by itself; give this file, and not its folder")]
    TraceInFolder,
    #[error(
        "its token ids are not those of another file of the dump; give one run's file, or a folder with one run"
    )]
    OtherPrompt,
    #[error("--tokens differs from the ids that came with the dump; leave it out")]
    OtherTokens,
    #[error(
        "there are {ids} token ids, but its tensors show {rows} tokens; give the ids that the engine was fed, \
         BOS included, with --tokens, and their steps with --steps, and save one row a token"
    )]
    TokenCount { ids: usize, rows: usize },
    #[error(
        "it has no token ids for {0} of its tokens; give all of them with --tokens, or save them \
         as \"tokens\" (as \"0/tokens\" and so on, if the names start with their step)"
    )]
    UnknownTokens(usize),
    #[error("its shapes claim {0} tokens, which no run has; write the dump again")]
    ClaimedTokens(usize),
    #[error("the step of {0:?} is past any real run's; count steps from 0")]
    Step(String),
    #[error(
        "a text dump holds a few values of each tensor, and no op can be replayed from them; compare it with a \
         trusted run instead, with `layerdiff diff`"
    )]
    OnlyPrinted,
    #[error(
        "{what} takes {expected} bytes, but there are {found}; it is cut short or damaged, so write it again"
    )]
    Size { what: String, expected: usize, found: usize },
    #[error(
        "its {bytes} bytes are not {rows} whole rows of f32; it is cut short, or has another number of steps"
    )]
    RawSize { bytes: usize, rows: usize },
    #[error("{0:?} has a damaged .npy header; save it again with numpy.save")]
    NpyHeader(String),
    #[error("{name:?} has the type {descr:?}; save it as little-endian floats or as 32 or 64-bit integers")]
    NpyType { name: String, descr: String },
    #[error("{0:?} is a pickled Python object; save a dict of arrays with numpy.savez(path, **arrays)")]
    Pickled(String),
    #[error("it is not a whole .npz file ({0}); save it again with numpy.savez")]
    Zip(#[from] zip::result::ZipError),
    #[error("it unpacks to far more than activations do; save it with numpy.savez, which does not compress")]
    Overpacked,
    #[error("line {line} does not describe a graph node ({cause}); write the dump again")]
    IndexLine { line: usize, cause: String },
    #[error("it lacks the I32 `tokens` and F32 `logits` that llama-results writes; a model is not a trace")]
    NotResults,
}

impl TraceProblem {
    pub(crate) fn at(self, path: &Path) -> TraceError {
        TraceError::Invalid { path: path.to_owned(), problem: self }
    }
}
