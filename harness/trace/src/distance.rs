//! The relative error, which is the one measure of how far some values are from those that were expected.

use std::borrow::Cow;
use std::ops::{Add, AddAssign};

use layerdiff_cpu::simd::{fill, reduce};
use ndarray::ArrayView1;

/// The two sums of squares behind a relative error, ‖got − expected‖ / ‖expected‖.
///
/// They are kept apart so that the distances of parts add up to that of the whole.
#[derive(Clone, Copy, Debug, Default)]
pub struct Distance {
    /// Σ (got − expected)².
    pub squared_error: f64,
    /// Σ expected².
    pub squared_size: f64,
}

impl Distance {
    /// The distance of one value from the expected one.
    pub fn of_value(got: f64, expected: f64) -> Self {
        Self { squared_error: (got - expected).powi(2), squared_size: expected * expected }
    }

    /// The distance of one row from the expected one.
    ///
    /// # Panics
    /// If their lengths differ.
    pub fn between(got: ArrayView1<f32>, expected: ArrayView1<f32>) -> Self {
        assert_eq!(got.len(), expected.len(), "rows of different lengths have no distance");
        let (got, expected) = (contiguous(got), contiguous(expected));
        let mut errors = vec![0.0; got.len()];
        fill(&mut errors, [&got, &expected], |[got, expected]| f64::from(got) - f64::from(expected));
        Self {
            squared_error: reduce(&errors, 0.0, |error| error * error, |sum, square| sum + square),
            squared_size: reduce(&expected, 0.0, |x| f64::from(x) * f64::from(x), |sum, square| sum + square),
        }
    }

    /// The relative error. It is 0 for equal values, even zeros, and a NaN that sorts last if any value is NaN.
    pub fn relative(self) -> f64 {
        if self.squared_error == 0.0 { 0.0 } else { (self.squared_error / self.squared_size).sqrt().abs() }
    }
}

impl Add for Distance {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self.squared_error += other.squared_error;
        self.squared_size += other.squared_size;
        self
    }
}

impl AddAssign for Distance {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// The values of `row` as a slice, which is a copy only if they are not next to each other.
pub(crate) fn contiguous(row: ArrayView1<'_, f32>) -> Cow<'_, [f32]> {
    row.to_slice().map_or_else(|| row.to_vec().into(), Cow::Borrowed)
}

/// The relative errors of a tensor's tokens in two figures: that of the median token, and that of the worst.
///
/// A wrong weight moves every token and shows in the median, while a wrong position may move only one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Level {
    /// On the median token.
    pub median: f64,
    /// On the worst token.
    pub worst: f64,
}

impl Level {
    /// From here on, a layer's output is so far from the reference's that a broken op may be the reason. Whole bf16
    /// models stay below it, and one layer that skips RoPE passes it.
    pub const FAR: Self = Self { median: 0.03, worst: 0.1 };
    /// The same where no layer was recorded. A layer that is broken in one step moves the logits by less than it
    /// moves its own output.
    pub const FAR_WITHOUT_LAYERS: Self = Self { worst: 0.05, ..Self::FAR };

    /// Of these tokens' errors.
    pub fn of(errors: impl IntoIterator<Item = f64>) -> Self {
        let mut errors = Vec::from_iter(errors);
        errors.sort_by(f64::total_cmp);
        let at = |index: usize| errors.get(index).copied().unwrap_or(0.0);
        let last = errors.len().saturating_sub(1);
        Self { median: at(last / 2), worst: at(last) }
    }

    /// The same on every token.
    pub fn flat(error: f64) -> Self {
        Self { median: error, worst: error }
    }

    /// The larger of each figure.
    pub fn max(self, other: Self) -> Self {
        Self { median: self.median.max(other.median), worst: self.worst.max(other.worst) }
    }

    /// Each figure times its factor.
    pub fn times(self, factors: Self) -> Self {
        Self { median: self.median * factors.median, worst: self.worst * factors.worst }
    }

    /// Whether either figure is past the limit's.
    pub fn exceeds(self, limit: Self) -> bool {
        self.median > limit.median || self.worst > limit.worst
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{aview1, s};

    use super::{Distance, Level};

    #[test]
    fn a_distance_is_the_norm_of_the_error_over_that_of_the_expected_values() {
        let (got, expected) = (aview1(&[3.0, 9.0, 5.0]), aview1(&[3.0, 9.0, 4.0]));
        assert_eq!(Distance::between(got.slice(s![..;2]), expected.slice(s![..;2])).relative(), 0.2);
        assert_eq!((Distance::of_value(3.0, 3.0) + Distance::of_value(5.0, 4.0)).relative(), 0.2);
        assert_eq!(Distance::of_value(0.0, 0.0).relative(), 0.0);
        assert!(Level::of([0.5, Distance::of_value(-f64::NAN, 1.0).relative()]).worst.is_nan());
    }
}
