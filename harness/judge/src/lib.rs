//! Says which op of a run is wrong, and why.
//!
//! Each op is replayed from the engine's own recorded inputs, and the difference is held against what that op's
//! arithmetic can produce at the engine's precision. So an error never counts against a later op, and there is no
//! tolerance to choose. [`Judge`] does this for a graph, block by block, and [`OpRun`] for one op on its own.
//!
//! # From recorded tensors to a fault
//!
//! 1. `taps` finds a node's tensors in a trace, and checks that their copies agree. The result is an [`Observation`].
//!    A trace with names or forms of its own goes through [`Matching`] first.
//! 2. `replay::store` keeps an `Estimate` of every tensor that a later op reads: the record if there is one, and else a
//!    replay with its uncertainty. From those it puts together an `ObservedOp`: the op, its inputs and the engine's output.
//!    The uncertainty is first only screened, and a block that this does not settle is replayed again.
//! 3. `replay::assess` cuts the rows into `Piece`s, and asks the op's file in `ops` for an `Expectation` of each: the
//!    right values and an error scale for every element. `rounding` supplies what the engine declares that it rounds.
//! 4. `stats` sums each error over its scale into a `Tally`, whose tests say whether the op is right, suspect or wrong.
//!    That is its `Assessment`. Tuned code may pass an op, but only the plain reference fails one.
//! 5. `diagnose` tries the op's known [`Mistake`]s on the wrong rows, and writes the fault with those that fit. A suspect
//!    op is a fault only if one does.
//! 6. `measure` solves for what a wrong op did instead, and adds each finding whose replay leaves mere rounding.
//! 7. `collector` calls those two for each node, and gathers the faults and the gaps into [`Findings`].
//!
//! A recorded recurrent state takes the same path by way of `state`. What follows the logits is in `logprobs`, and
//! `reference_logits` has what a generated token is held against.

mod arrays;
mod budget;
mod collector;
mod columns;
mod diagnose;
mod findings;
mod judge;
mod logprobs;
mod matching;
mod measure;
mod ops;
mod reference_logits;
mod replay;
mod rounding;
mod single;
mod state;
mod stats;
mod taps;

pub use budget::SearchBudget;
pub use findings::{BlockError, Findings};
pub use judge::{Judge, Settings};
pub use logprobs::{SamplerChange, VocabularyTap, judge_logprobs, sampler_change, unnormalised};
pub use matching::Matching;
pub use ops::{Mistake, Neighbour, affects};
pub use reference_logits::{LogitsRow, ReferenceLogits};
pub use replay::PlainRows;
pub use single::{Judgement, OpRun, UnfitOperands};
pub use taps::{Observation, Observer, Precisions};
