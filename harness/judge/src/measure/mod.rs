//! Solves for what a wrong op did, where the list of known mistakes does not say.
//!
//! `measurer` is the entry. It runs an op's own measurements from its file in `ops`, and then those here, which need
//! the rest of the run and of the graph. Each of them takes a `Subject`, and gives a finding only if its replay
//! explains the output. docs/measurements.md lists them.

mod area;
mod choice;
mod context;
mod copies;
mod functions;
mod gains;
mod groups;
mod history;
mod inputs;
mod layouts;
mod leaks;
mod linear;
mod matmul;
mod measurer;
mod mixture;
mod norm;
mod sample;
mod siblings;
mod subject;
mod sums;
mod unit_rows;
mod variants;
mod weights;

pub(crate) use context::Place;
pub(crate) use measurer::{Measurer, used_weights};
