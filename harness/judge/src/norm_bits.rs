//! The bits that a healthy 16-bit norm gives.

use std::collections::BTreeSet;

use layerdiff_core::{Op, Precision};
use ndarray::Array2;

use crate::case::Case;

/// Compares a 16-bit norm bit for bit, which shows mistakes far smaller than its rounding.
///
/// Nearly all engines round once at the end, or once before and once after the weight. Others exist, so
/// odd bits alone prove nothing. A mistake that makes them all match does.
#[derive(Clone, Copy)]
pub(crate) struct NormBits<'a> {
    weight: &'a [f32],
    precision: Precision,
}

impl<'a> NormBits<'a> {
    /// Rows that are enough to compare.
    pub const ROWS: usize = 24;

    /// Some engines round each row's factor, which one fitted value could mimic in fewer tokens than this.
    const TOKENS: usize = 8;

    pub fn of(case: &Case<'a>) -> Option<Self> {
        let Op::RmsNorm(norm) = case.op else { return None };
        // Rows that eps outweighs all have the same factor, so they do not count.
        let rows = case.rows.iter().zip(case.inputs[0].outer_iter());
        let rows = rows.filter(|(_, x)| x.dot(x) >= x.len() as f64 * norm.eps);
        let tokens = BTreeSet::from_iter(rows.map(|(row, _)| row.token)).len();
        let can_tell = case.precision != Precision::F32 && tokens >= Self::TOKENS;
        can_tell.then_some(Self { weight: &norm.weight, precision: case.precision })
    }

    /// The share of the elements whose bits differ, if it is too large for chance.
    pub fn odd_share(self, got: &Array2<f64>, right: &Array2<f64>) -> Option<f64> {
        let mismatches = self.mismatches(got, right);
        Self::are_many(mismatches, got.len()).then(|| mismatches as f64 / got.len() as f64)
    }

    fn are_many(mismatches: usize, count: usize) -> bool {
        mismatches >= 40.max(count / 200)
    }

    pub fn explains(self, got: &Array2<f64>, replay: &Array2<f64>, right_mismatches: usize) -> bool {
        Self::are_many(right_mismatches, got.len()) && self.mismatches(got, replay) * 20 <= right_mismatches
    }

    /// Elements that differ, under the order of rounding that agrees best.
    pub fn mismatches(self, got: &Array2<f64>, replay: &Array2<f64>) -> usize {
        let round = |x: f64| f64::from(self.precision.round(x as f32));
        let mut counts = [0; 5];
        for ((&got, &y), &w) in got.iter().zip(replay).zip(self.weight.iter().cycle()) {
            let w = f64::from(w);
            let t = if w == 0.0 { 0.0 } else { y / w };
            // The weight may be rounded on loading, and in some families it is stored less 1.
            let (loaded, offset) = (round(w), 1.0 + round(w - 1.0));
            let products = [y, loaded * t, offset * t, loaded * round(t), round(offset) * round(t)];
            counts.iter_mut().zip(products).for_each(|(count, y)| *count += usize::from(got != round(y)));
        }
        counts.into_iter().min().unwrap_or_default()
    }
}
