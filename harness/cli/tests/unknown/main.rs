//! Families with no built-in graph: fixtures under another `model_type`, with the graph files of their real family.

#[cfg(unix)]
mod capture;
mod conversions;
mod damaged;
mod fixture;
mod judging;
#[path = "../cli/program.rs"]
mod program;
mod writing;
