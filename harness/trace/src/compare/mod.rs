//! Finds where one run leaves another. `diff` uses it for two engines, and `bisect` for two paths of one engine.
//!
//! 1. [`Alignment`] pairs the tokens that both runs computed after the same tokens.
//! 2. [`Activations`] holds each run's taps, in the order in which they ran.
//! 3. [`Differences`] goes through the taps, and measures each token's relative error.
//! 4. Healthy error grows slowly from the [`NoiseFloor`]. Where it jumps instead, there is a [`Divergence`].
//!
//! The first run of a pair is the trusted one, which messages call A. The run in question is B.

mod activations;
mod align;
mod differences;
mod gaps;
mod limits;
mod magnified;
mod measure;
mod names;
mod noise;
mod routing;
mod walk;

pub use activations::Activations;
pub use align::{Alignment, TokenPair};
pub use differences::{Caveat, Differences, Divergence, DivergenceKind, TapDistance, TapToken};
pub use gaps::gaps;
pub use limits::Doubt;
pub use measure::TapPair;
pub use names::{is_embedding, may_have_experts};
pub use noise::{NoiseFloor, activation_precision};
pub use walk::TwoEngines;
