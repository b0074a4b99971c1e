//! Opens the fixtures, and damaged copies of them, as a user would.

mod builtin;
mod copy;
mod files;
mod gguf;
mod graphs;
mod quantized;
mod settings;
mod text;
