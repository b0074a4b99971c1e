//! Why the op suite, a saved case or a user's kernel could not run.

use std::path::PathBuf;

use layerdiff_model::TensorFileError;

/// Something that kept the op suite from reaching a verdict.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each variant and field is")]
pub enum OpsError {
    #[error(transparent)]
    File(#[from] TensorFileError),
    #[error("cannot use {path}: {cause}")]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("{0} is not a saved case; pass a file that `ops`, `check` or `verify` wrote")]
    NotACase(PathBuf),
    #[error("{path} is a case of format version {version:?}, which this layerdiff cannot read; upgrade it")]
    NewerCase { path: PathBuf, version: String },
    #[error("{path} is damaged: {problem}; copy or save it again")]
    DamagedCase { path: PathBuf, problem: String },
    #[error("{0} exists and is not a case; move it away, or choose another folder")]
    InTheWay(PathBuf),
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
    #[error("{0:?} is not a kernel to swap in; write NAME=FILE.wgsl or NAME=FILE.cu")]
    NotAKernel(String),
    #[error("there is no kernel {name:?}; use {known}")]
    UnknownKernel { name: String, known: String },
    #[error("{path} would not run: {reason}")]
    IdleKernel { path: String, reason: String },
    #[error("{0}")]
    BrokenKernel(String),
}
