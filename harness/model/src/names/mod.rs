//! The names of modules, which name both a checkpoint's tensors and a trace's taps.

pub mod canonical;
pub mod gguf;
pub mod order;
