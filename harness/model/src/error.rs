//! Why a model could not be opened.

use std::path::{Path, PathBuf};

use crate::{GgufError, TensorFileError};

/// What the crate's own functions give.
pub type Result<T> = std::result::Result<T, ModelError>;

/// Why a model or its tokenizer cannot be used. Each message is one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ModelError {
    /// The model's name is neither a folder nor an id that this build can look up.
    #[error("no such folder: {path}; {remedy}")]
    NoSuchFolder {
        /// The name as it was given.
        path: PathBuf,
        /// What to pass.
        remedy: &'static str,
    },
    /// A file or a folder is not what a model needs: it is of another kind, damaged, or lacks a part.
    #[error("{path} {problem}")]
    File {
        /// The file or the folder.
        path: PathBuf,
        /// What is wrong, and what to do.
        problem: String,
    },
    /// A file is there but cannot be read.
    #[error("cannot read {path}: {cause}")]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A setting is missing, has the wrong type or makes no sense.
    #[error("{path}: {key} is {found}, but must be {expected}")]
    InvalidSetting {
        /// The file that holds it.
        path: PathBuf,
        /// Its name, after those of the objects around it.
        key: String,
        /// Its value.
        found: String,
        /// What would do.
        expected: String,
    },
    /// A setting asks for arithmetic that is not implemented.
    #[error("{path}: {key} = {found} is not supported; use {supported}")]
    Unsupported {
        /// The file that holds it.
        path: PathBuf,
        /// Its name, after those of the objects around it.
        key: String,
        /// Its value.
        found: String,
        /// What is implemented.
        supported: String,
    },
    /// A file of weights is unreadable or damaged.
    #[error(transparent)]
    TensorFile(#[from] TensorFileError),
    /// A GGUF file is unreadable or damaged.
    #[error(transparent)]
    Gguf(#[from] GgufError),
    /// The config calls for a tensor that no file holds.
    #[error("{folder} has no tensor {name}; {CHECK_CONFIG}")]
    MissingTensor {
        /// The checkpoint.
        folder: PathBuf,
        /// The tensor.
        name: String,
    },
    /// A tensor's shape or type does not fit the config, or the config has no use for it.
    #[error("{path}: tensor {name} {problem}")]
    Tensor {
        /// The file that holds it.
        path: PathBuf,
        /// The tensor.
        name: String,
        /// What does not fit, and what to do.
        problem: String,
    },
    /// A graph file is damaged, or does not fit the checkpoint.
    #[error(
        "{path}: {}{problem}; repair the graph, or make it again for this checkpoint",
        node.as_ref().map(|node| format!("node {node}: ")).unwrap_or_default()
    )]
    Graph {
        /// The graph file.
        path: PathBuf,
        /// The name of the node, if the problem lies in one.
        node: Option<String>,
        /// What is wrong, with the key and the tensor.
        problem: String,
    },
    /// The model is the built-in one or a GGUF file, whose tensors a graph file cannot name.
    #[error("{model} is no safetensors checkpoint, so it has no graph file; pass the checkpoint's folder")]
    NoGraphFile {
        /// The model's name.
        model: String,
    },
    /// A model could not be fetched from the Hugging Face Hub.
    #[error("{id} is not a folder here, and {problem}")]
    Hub {
        /// The model's id.
        id: String,
        /// What happened, and what to do.
        problem: String,
    },
    /// The model comes without a tokenizer.
    #[error("{model} has no tokenizer.json; give token ids with --tokens")]
    NoTokenizer {
        /// The model's name.
        model: String,
    },
    /// The tokenizer cannot be loaded or cannot encode the text.
    #[error("cannot use {path} ({cause}); give token ids with --tokens")]
    Tokenizer {
        /// The tokenizer's file.
        path: PathBuf,
        /// What the tokenizer said.
        cause: String,
    },
    /// The chat template cannot be rendered.
    #[error("the chat template in {path} failed ({cause}); leave out --chat and write the prompt in full")]
    ChatTemplate {
        /// The file that holds it.
        path: PathBuf,
        /// What the template engine said.
        cause: String,
    },
}

impl ModelError {
    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.to_owned(), problem: problem.into() }
    }

    /// Whether the checkpoint's family has no built-in graph, so that it needs a graph file.
    pub fn is_unknown_family(&self) -> bool {
        matches!(self, Self::Unsupported { key, .. } if key.ends_with("model_type"))
    }
}

/// The remedy for a tensor that does not fit the settings of a built-in family.
pub(crate) const CHECK_CONFIG: &str = "check that config.json belongs to these weights";
