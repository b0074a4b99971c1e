//! The `layerdiff` program, run as a user runs it.

mod bad_input;
mod bench;
mod bisect;
mod cases;
mod diff;
mod diff_dumps;
mod diff_imports;
mod diff_llama;
mod fuzz;
mod gguf;
mod input_forms;
mod kernels;
mod limits;
mod overwrites;
mod page;
mod program;
mod recording;
mod report_files;
mod show;
mod tensors;
mod terminal;
mod verdicts;
mod weights;
