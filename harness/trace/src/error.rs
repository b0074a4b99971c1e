//! What can be wrong with a trace.

use std::path::PathBuf;

use layerdiff_core::TensorFileError;

use crate::FORMAT_VERSION;

/// A trace that could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    /// The file is not whole safetensors.
    #[error(transparent)]
    File(#[from] TensorFileError),
    /// The file is safetensors, but not a usable trace.
    #[error("{path}: {problem}")]
    Invalid {
        /// The trace.
        path: PathBuf,
        /// What is wrong with it.
        problem: TraceProblem,
    },
    /// The file could not be written. Whatever was at its path is unchanged.
    #[error("cannot write {path}: {cause}")]
    Write {
        /// The trace.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
}

/// Why a safetensors file is not a usable trace. Keys are as the file spells them.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each field is")]
pub enum TraceProblem {
    #[error("its format version is {0:?}, and this build reads up to {FORMAT_VERSION}; update layerdiff")]
    Version(String),
    #[error("it has no tensor \"{0}/tokens\"; record the token ids of every step, counting steps from 0")]
    NoTokens(usize),
    #[error("{key:?} must be a list of one or more integers from 0 to 2³² − 1, but is {found}")]
    NotIntegers { key: String, found: String },
    #[error("{key:?} must hold {tokens} consecutive positions, one for each token of its step")]
    Positions { key: String, tokens: usize },
    #[error("{first:?} and {second:?} name the same tensor; record it once")]
    Duplicate { first: String, second: String },
    #[error("{key:?} is {dtype}; record activations as F32, F16 or BF16")]
    Dtype { key: String, dtype: String },
    #[error(
        "{key:?} has shape {shape:?}, where this model gives [{tokens}, {width}]; check that the trace comes \
         from this model, and record one row a token"
    )]
    Shape { key: String, shape: Vec<usize>, tokens: usize, width: usize },
}
