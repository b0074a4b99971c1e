//! The parts that a family's forward pass is made of. Each appends some ops to a [`Builder`].
//!
//! A component takes the path of its module, which names both its tensors in the checkpoint and its taps in a trace.

mod attention;
mod builder;
mod delta;
mod experts;
mod mlp;
mod per_layer;
mod residual;

pub use attention::SelfAttention;
pub use builder::{Builder, CommonSettings, OUTPUT_SCALE, input_of};
pub use delta::LinearAttention;
pub use experts::{ExpertModules, Experts};
pub use residual::{EMBEDDING, LayerPath};
