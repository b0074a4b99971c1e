//! Reads a trace's taps as the tensors of a graph's nodes. A tap is one named tensor of a trace.

mod cache;
mod given;
mod mismatch;
mod naming;
mod observer;
mod precision;
mod state;

pub(crate) use mismatch::{CopyKind, Mismatch, is_cast};
pub(crate) use observer::names_by_node;
pub use observer::{Observation, Observer};
pub use precision::Precisions;
pub(crate) use state::{StateTap, decoded};
