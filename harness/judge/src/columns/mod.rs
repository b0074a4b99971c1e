//! Columns that were moved: where each one came from, and their order in words.

mod sources;
mod wording;

pub(crate) use sources::sources;
pub(crate) use wording::{order, progressions, sequence, some_of};
