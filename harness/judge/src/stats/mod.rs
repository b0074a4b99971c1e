//! The statistics that decide whether an op's errors are rounding, and that fit numbers to them. Nothing here knows any op.
//!
//! Each element has an error *scale*, which is at least √3 standard deviations of what healthy rounding does to it.
//! Throughout, `z` is an element's error over its scale, and `t` is its expected value over its scale.

mod expectation;
mod fitted;
mod least_squares;
mod limits;
mod sums;
mod tally;

pub(crate) use expectation::Expectation;
pub(crate) use fitted::{Fitted, roughly, with_digits};
pub(crate) use least_squares::Cholesky;
pub(crate) use limits::{TIE_LIMIT, USUAL_RMS, Z_LIMIT, rms_limit, typical_mean, without_factor};
pub(crate) use sums::RowSums;
pub(crate) use tally::Tally;

#[cfg(test)]
pub(crate) mod tests {
    use std::f64::consts::TAU;

    use fastrand::Rng;

    /// A standard normal variable, by the Box-Muller transform.
    pub fn normal(rng: &mut Rng) -> f64 {
        (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()
    }
}
