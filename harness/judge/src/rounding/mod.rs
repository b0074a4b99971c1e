//! How engines do the roundings that they may declare, so that the judge can do the same in its replay.
//!
//! A `Grid` is a set of numbers that values are rounded to. A `Scheme` says which grids an op's inputs and weights go to.

mod grid;
mod scheme;
mod weights;

pub(crate) use grid::{Bounds, Grid, Rounded};
pub(crate) use scheme::{Scheme, schemes};
pub(crate) use weights::RoundedWeights;
