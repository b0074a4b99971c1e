//! What the ops' own files are written with.

pub(crate) mod by_head;
mod measurement;
mod mistake;
mod norm;
mod piece;
mod recurrence;
mod rules;
mod scale;
mod weights;

pub(crate) use measurement::{Replay, WrongOp, z2};
pub(crate) use mistake::{Guess, MistakeKind, Site, forms, tails, values};
pub use mistake::{Mistake, Neighbour};
pub(crate) use norm::{by_heads, eps_guesses, mean, serial_sum};
pub(crate) use piece::Piece;
pub(crate) use recurrence::{after_first_step, between_steps, with_step};
pub(crate) use rules::{Edge, Effort, OpRules, OutputKind, Sampler, UNBIASED, expect_copy};
pub(crate) use scale::{
    E, accumulator, constant_error, expect_binary, flushed, intermediate, square, stored, with_running_sums,
};
pub(crate) use weights::{
    WEIGHT_CASTS, fits, held_in, is_rounded, loading_error, loading_variance, rounds_scales,
};
