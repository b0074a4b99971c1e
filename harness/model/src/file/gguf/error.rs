//! Why a GGUF file could not be read.

use std::path::PathBuf;

/// The largest models have a few thousand tensors, and a hundred keys.
pub(super) const MAX_ENTRIES: usize = 1 << 16;

/// A file that could not be read as GGUF.
#[derive(Debug, thiserror::Error)]
#[error("{path}: {problem}")]
pub struct GgufError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub problem: GgufProblem,
}

/// Why a file is not whole GGUF.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each field is")]
pub enum GgufProblem {
    #[error("cannot read it: {0}")]
    Io(#[from] std::io::Error),
    #[error("it is not a GGUF file; download or write it again")]
    Magic,
    #[error("its GGUF version is {0}, and only little-endian versions 2 and 3 are read; convert it again")]
    Version(u32),
    #[error("its GGUF header is cut short or damaged; download or write it again")]
    HeaderCutShort,
    #[error("metadata {key:?} has the unknown type {kind}; download or write it again")]
    ValueType { key: String, kind: u32 },
    #[error("metadata {0:?} is larger than any real file's; download or write it again")]
    HugeValue(String),
    #[error(
        "it has more than {MAX_ENTRIES} tensors or keys, unlike any real file; download or write it again"
    )]
    TooManyEntries,
    #[error("general.alignment is not a power of two; write the file again")]
    Alignment,
    #[error("it has {0:?} twice; write it again")]
    Duplicate(String),
    #[error("tensor {name:?} has the unknown ggml type {id}; update layerdiff, or quantize to another type")]
    TensorType { name: String, id: u32 },
    #[error("tensor {0:?} has a shape that its type cannot hold; download or write it again")]
    Shape(String),
    #[error("it is cut short, inside or before tensor {0:?}; download or write it again")]
    DataCutShort(String),
    #[error(
        "its Q2_0 tensor {0:?} has no room for ggml's blocks of 64 values, as when a fork writes blocks of 128; \
         use a file that stock llama.cpp loads"
    )]
    ForkedBlocks(String),
}
