//! The file formats that hold tensors. They know nothing of models, and traces use them too.

pub mod gguf;
pub mod mapping;
pub mod safetensors;
