//! How large `z` may be, for one element and on average, and two estimates that ignore a part of the errors.

use ndarray::Array2;

/// The most that `|z|` may be. That is over ten standard deviations, which no healthy element reaches.
pub(crate) const Z_LIMIT: f64 = 6.0;

/// A tie takes an error in each of two scores, so each may move by 1/√2 of the limit.
pub(crate) const TIE_LIMIT: f64 = Z_LIMIT * std::f64::consts::FRAC_1_SQRT_2;

/// After unrecorded ops, healthy engines stay under this RMS of `z`. Above it, the judge looks for a known mistake.
pub(crate) const USUAL_RMS: f64 = 0.46;

/// The most that the RMS of `z` may be over `count` independent elements. For one element it is [`Z_LIMIT`].
pub(crate) fn rms_limit(count: usize) -> f64 {
    1.2 + 4.8 / (count as f64).sqrt()
}

/// The mean of squared normal `errors`, taken from their median so that a few far ones do not count.
pub(crate) fn typical_mean(errors: Array2<f64>) -> f64 {
    /// The median of the square of a standard normal variable.
    const MEDIAN: f64 = 0.455;
    let mut errors = errors.into_raw_vec_and_offset().0;
    let middle = errors.len() / 2;
    *errors.select_nth_unstable_by(middle, f64::total_cmp).1 / MEDIAN
}

/// The errors of `got` against the multiple of `expected` that fits it best, by least squares.
pub(crate) fn without_factor(got: &Array2<f64>, expected: &Array2<f64>) -> Array2<f64> {
    let factor = (got * expected).sum() / expected.pow2().sum();
    got - expected * if factor.is_finite() { factor } else { 1.0 }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use ndarray::Array2;

    use super::{Z_LIMIT, rms_limit, typical_mean};
    use crate::stats::tests::normal;

    /// With normal errors whose scale is √3 standard deviations, 3·Σz² is chi-square with n degrees of freedom. By
    /// Chernoff's bound, that exceeds r·n with a probability of at most (r·e^(1 − r))^(n/2).
    #[test]
    fn healthy_noise_passes_the_limit_for_any_count() {
        assert_eq!(rms_limit(1), Z_LIMIT);
        for count in (0..40).flat_map(|power| [1 << power, 3 << power]) {
            let ratio = 3.0 * rms_limit(count).powi(2);
            let log_probability = count as f64 / 2.0 * (ratio.ln() + 1.0 - ratio);
            assert!(log_probability < 1e-20_f64.ln(), "{count}: {log_probability}");
        }
    }

    #[test]
    fn the_median_gives_the_variance_whatever_the_outliers() {
        let mut rng = Rng::with_seed(1);
        let mut squares = Array2::from_shape_simple_fn((200, 200), || (3.0 * normal(&mut rng)).powi(2));
        // The median of this many has a relative standard error of 1.2%.
        assert!((typical_mean(squares.clone()) / 9.0 - 1.0).abs() < 0.04);
        squares.row_mut(0).fill(1e30);
        assert!((typical_mean(squares) / 9.0 - 1.0).abs() < 0.05);
    }
}
