//! Checkpoints and tokenizers in, a graph of ops out, for layerdiff.
//!
//! ```
//! let model = layerdiff_model::Model::builtin();
//! assert_eq!(model.graph().nodes[0].name(), "model.embed_tokens");
//! ```
//!
//! The feature `hub` opens models by their Hugging Face id, and `text` adds tokenizers and chat templates.

mod absorbed;
mod builtin;
mod checkpoint;
mod components;
mod config;
mod eagle;
mod error;
mod family;
mod file;
mod folder;
mod generation;
mod gguf;
mod graph;
mod graph_file;
#[cfg(feature = "hub")]
mod hub;
mod media;
mod model;
mod names;
mod origins;
mod source;
mod stored;
#[cfg(feature = "text")]
mod tokenizer;
mod uncovered;

pub use absorbed::Absorbed;
pub use checkpoint::{IntendedRoundings, Stored, StoredWeight};
pub use config::is_bookkeeping;
pub use eagle::Eagle3;
pub use error::ModelError;
use error::Result;
pub use file::gguf::{GgufError, GgufFile, MAGIC as GGUF_MAGIC};
pub use file::mapping::{map_file, refuse_lfs_pointer};
pub use file::safetensors::{StoredTensor, TensorFile, TensorFileError, dtype_of};
pub use graph::{Block, Graph, Node, NodeId, UNSCALED};
pub use model::Model;
pub use names::canonical::canonical_path;
pub use names::gguf::{LAYER_MODULES, MODEL_MODULES};
pub use names::order::{graph_order, kind_of, layer_of, split_layer};
#[cfg(feature = "text")]
pub use tokenizer::Tokenizer;
pub use uncovered::Uncovered;
