//! Checkpoints and tokenizers in, a graph of ops out, for layerdiff.
//!
//! ```
//! let model = layerdiff_model::Model::builtin();
//! assert_eq!(model.graph().nodes[0].name(), "model.embed_tokens");
//! ```
//!
//! The feature `hub` opens models by their Hugging Face id, and `text` adds tokenizers and chat templates.

mod builder;
mod builtin;
#[cfg(feature = "text")]
mod byte_level;
#[cfg(feature = "text")]
mod chat;
mod checkpoint;
mod config;
mod decoder;
mod eagle;
mod error;
mod family;
mod folder;
mod gguf;
mod graph;
#[cfg(feature = "hub")]
mod hub;
mod model;
mod modules;
mod names;
mod order;
mod quantization;
mod rope;
mod source;
mod tensor_file;
#[cfg(feature = "text")]
mod tokenizer;

pub use checkpoint::{Stored, StoredWeight};
pub use eagle::Eagle3;
pub use error::ModelError;
pub use gguf::file::{GgufError, GgufFile, MAGIC as GGUF_MAGIC};
pub use gguf::names::{LAYER_MODULES, MODEL_MODULES};
pub use graph::{Block, Graph, Node, NodeId};
pub use model::Model;
pub use modules::{Module, Modules};
pub use names::canonical_path;
pub use order::{graph_order, kind_of, layer_of, split_layer};
pub use tensor_file::{StoredTensor, TensorFile, TensorFileError, dtype_of, map_file, refuse_lfs_pointer};
#[cfg(feature = "text")]
pub use tokenizer::Tokenizer;
