//! How near two tensors are, on the rows that both have.
//!
//! These figures only decide what a tensor is taken for. Whether it is right is left to the judge.

use layerdiff_trace::Distance;
use ndarray::{Array2, ArrayRef2, ArrayView1, Axis};

/// Within this distance, a tensor is its replay from recorded inputs, give or take any engine's rounding.
pub(super) const NEAR: f64 = 0.05;
/// A replay from inputs that have drifted, or a tensor with a small fault, may be this far.
pub(super) const RELATED: f64 = 0.25;
/// One reading is clearly better than another if its distance is this many times smaller.
pub(super) const MARGIN: f64 = 3.0;
/// Two f32 computations of one tensor are within this distance.
pub(super) const SAME: f64 = 1e-5;

pub(super) fn is_finite(row: ArrayView1<f32>) -> bool {
    row.iter().all(|value| value.is_finite())
}

/// The relative error of the median row, so that neither a few wrong rows nor one huge row decides. It is infinite
/// if the widths differ, or if no row is finite in both.
pub(super) fn distance(got: &ArrayRef2<f32>, expected: &ArrayRef2<f32>) -> f64 {
    if got.dim() != expected.dim() {
        return f64::INFINITY;
    }
    let pairs = got.outer_iter().zip(expected.outer_iter());
    let errors = pairs.map(|(got, expected)| Distance::between(got, expected));
    median(errors.filter(|error| error.squared_error.is_finite()).map(Distance::relative))
}

/// The same for rows of ids, whose order does not count. Each row is 0 or 1 apart.
pub(super) fn distance_of_ids(got: &ArrayRef2<f32>, expected: &ArrayRef2<f32>) -> f64 {
    let sorted = |row: ArrayView1<f32>| {
        let mut ids = row.to_vec();
        ids.sort_by(f32::total_cmp);
        ids
    };
    let pairs = got.outer_iter().zip(expected.outer_iter()).filter(|(a, b)| is_finite(*a) && is_finite(*b));
    median(pairs.map(|(got, expected)| f64::from(sorted(got) != sorted(expected))))
}

/// Of two middle values it takes the larger, as the first token's row often shows nothing.
fn median(errors: impl Iterator<Item = f64>) -> f64 {
    let mut errors = Vec::from_iter(errors);
    errors.sort_by(f64::total_cmp);
    errors.get(errors.len() / 2).copied().unwrap_or(f64::INFINITY)
}

/// A quick look at a few values, which rules out most pairs of tensors of one width that are not [`RELATED`].
pub(super) fn may_be_related(got: &ArrayRef2<f32>, expected: &ArrayRef2<f32>) -> bool {
    const COLUMNS: usize = 64;
    const ROWS: usize = 3;
    let rows =
        (0..got.nrows()).rev().filter(|&row| got[[row, 0]].is_finite() && expected[[row, 0]].is_finite());
    rows.take(ROWS).any(|row| {
        let columns = (0..got.ncols()).step_by(got.ncols().div_ceil(COLUMNS));
        let errors = columns.map(|at| Distance::of_value(got[[row, at]].into(), expected[[row, at]].into()));
        errors.fold(Distance::default(), |sum, error| sum + error).relative() < 3.0 * RELATED
    })
}

/// The rows that are finite in all of `arrays`, each divided by the length that it has in the first of them. Every
/// token then weighs the same in a sum.
pub(super) fn normalised<const N: usize>(arrays: [&ArrayRef2<f32>; N]) -> [Array2<f32>; N] {
    let lengths = arrays[0].pow2().sum_axis(Axis(1)).sqrt();
    let is_usable = |&row: &usize| lengths[row].is_normal() && arrays.iter().all(|x| is_finite(x.row(row)));
    let rows = Vec::from_iter((0..lengths.len()).filter(is_usable));
    let lengths = lengths.select(Axis(0), &rows).insert_axis(Axis(1));
    arrays.map(|values| values.select(Axis(0), &rows) / &lengths)
}
