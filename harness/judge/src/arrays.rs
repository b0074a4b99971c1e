//! Rows of arrays as slices, and their conversion between f32 and f64.
//!
//! Vector loops need slices. Every array that comes from outside is put in [`standard`] layout when it enters the judge,
//! so another layout further in is a bug, and panics. It is never read as an empty slice, which would pass any test.

use layerdiff_core::Row;
use layerdiff_cpu::simd::{all, extend, fill};
use ndarray::{ArcArray2, Array2, ArrayRef2, ArrayView, ArrayViewMut, Dimension};

const LAYOUT: &str = "the judge keeps its arrays in standard layout";

/// `values` with its rows one after another in memory. It is copied only if they are not.
pub(crate) fn standard(values: &ArcArray2<f32>) -> ArcArray2<f32> {
    if values.is_standard_layout() { values.clone() } else { values.as_standard_layout().to_shared() }
}

/// The elements of a view in standard layout.
pub(crate) fn flat<T, D: Dimension>(values: ArrayView<'_, T, D>) -> &[T] {
    values.to_slice().expect(LAYOUT)
}

/// The elements of a mutable view in standard layout.
pub(crate) fn flat_mut<T, D: Dimension>(values: ArrayViewMut<'_, T, D>) -> &mut [T] {
    values.into_slice().expect(LAYOUT)
}

/// Whether each row is free of NaN and infinity.
pub(crate) fn finite_rows(values: &ArrayRef2<f32>) -> Vec<bool> {
    values.outer_iter().map(|row| all(flat(row), f32::is_finite)).collect()
}

/// These `rows` of `values`, which may have any layout, in f64.
pub(crate) fn widen_rows(values: &ArrayRef2<f32>, rows: &[Row]) -> Array2<f64> {
    let mut wide = Vec::with_capacity(rows.len() * values.ncols());
    for row in rows {
        extend(&mut wide, [flat(values.row(row.index).as_standard_layout().view())], |[x]| x.into());
    }
    Array2::from_shape_vec((rows.len(), values.ncols()), wide).expect("whole rows")
}

/// Stores each row of `values`, which may have any layout, in the row of `output` that `rows` gives.
pub(crate) fn narrow_rows(values: &Array2<f64>, rows: &[Row], output: &mut ArrayRef2<f32>) {
    store_rows(values, rows, output, |x| x as f32);
}

/// The same for a `function` of each value.
pub(crate) fn store_rows(
    values: &Array2<f64>,
    rows: &[Row],
    output: &mut ArrayRef2<f32>,
    function: impl Fn(f64) -> f32 + Copy,
) {
    for (wide, row) in values.outer_iter().zip(rows) {
        fill(flat_mut(output.row_mut(row.index)), [flat(wide.as_standard_layout().view())], move |[x]| {
            function(x)
        });
    }
}

/// Orders each row of `ids` so that those which `got` has too lie in the same places.
pub(crate) fn in_order_of(got: &Array2<f64>, ids: &mut Array2<f64>) {
    for (mut ids, got) in ids.outer_iter_mut().zip(got.outer_iter()) {
        let mut others = ids.to_vec();
        others.sort_by(f64::total_cmp);
        let mut take =
            |id: &f64| others.binary_search_by(|other| other.total_cmp(id)).map(|at| others.remove(at)).ok();
        let common = Vec::from_iter(got.iter().map(&mut take));
        let mut others = others.into_iter();
        ids.iter_mut()
            .zip(common)
            .for_each(|(id, common)| *id = common.or_else(|| others.next()).unwrap_or(*id));
    }
}
