//! The `layerdiff` program, run as a user runs it.

mod bad_input;
mod program;
mod recording;
mod verdicts;
