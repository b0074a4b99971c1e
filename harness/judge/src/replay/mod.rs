//! Replays ops from what is known of their inputs, and compares the results with the engine's.

mod assess;
mod assumption;
mod edges;
mod estimate;
mod inherited;
mod operands;
mod screened;
mod span;
mod store;

pub use assess::PlainRows;
pub(crate) use assess::{Assessment, ObservedOp, Status, spread, varied};
pub(crate) use assumption::Assumption;
pub(crate) use estimate::{Estimate, Sampling};
pub(crate) use inherited::InheritedNoise;
pub(crate) use operands::Operands;
pub(crate) use span::{Source, UnrecordedSpan};
pub(crate) use store::{ReplayFailure, TensorStore};
