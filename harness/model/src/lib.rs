//! Checkpoints and tokenizers in, a graph of ops out, for layerdiff.

mod builder;
mod builtin;
mod checkpoint;
mod config;
mod decoder;
mod error;
mod family;
mod folder;
mod graph;
mod model;
mod quantization;
mod rope;

pub use error::ModelError;
pub use graph::{Block, Graph, Node, NodeId};
pub use model::Model;
