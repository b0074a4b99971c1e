//! Checkpoints and tokenizers in, a graph of ops out, for layerdiff.

mod graph;

pub use graph::{Block, Graph, Node, NodeId};
