//! What an op should give, and how far a healthy kernel may be from that.

use layerdiff_core::Precision;
use ndarray::Array2;

/// A replayed result and its error scale. The two arrays have one shape.
pub(crate) struct Expectation {
    pub value: Array2<f64>,
    /// The square of each element's scale.
    pub variance: Array2<f64>,
    /// The relative bias that a healthy kernel may have over all elements.
    pub bias: f64,
    /// The relative error that the elements of one row may share.
    pub shared: f64,
}

impl Expectation {
    /// That of an op with no bias, whose rows may each share one factor that is rounded to `precision`.
    pub fn unbiased(value: Array2<f64>, variance: Array2<f64>, precision: Precision) -> Self {
        Self { value, variance, bias: 0.0, shared: precision.unit_roundoff() / 2.0 }
    }
}
