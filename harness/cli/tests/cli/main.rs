//! The `layerdiff` program, run as a user runs it.

mod bad_input;
mod diff;
mod diff_dumps;
mod diff_imports;
mod diff_llama;
mod gguf;
mod program;
mod recording;
mod show;
mod verdicts;
mod weights;
