//! Says which op of a run is wrong, and why.
//!
//! Each op is replayed from the engine's own recorded inputs, and the difference is held against what that
//! op's arithmetic can produce at the engine's precision. So an error never counts against a later op, and
//! there is no tolerance to choose.

mod belief;
mod cache;
mod case;
mod cause;
mod choice;
mod diagnose;
mod docket;
mod examine;
mod excerpt;
mod finding;
mod form;
mod grid;
mod knowledge;
mod linearity;
mod mismatch;
mod mistakes;
mod naming;
mod norm_bits;
mod observe;
mod pattern;
mod picture;
mod precision;
mod reading;
mod reproducer;
mod rounded_weights;
mod ruling;
mod scale;
mod sharpness;
mod single;
mod state;
mod stretch;
mod sums;
mod tally;
mod verdict;
mod walk;

pub use finding::{BlockError, Findings};
pub use mistakes::{Mistake, Neighbour};
pub use observe::{Observation, Observer};
pub use precision::Precisions;
pub use single::{Judgement, OpRun, UnfitOperands};
pub use walk::{Judge, Settings};
