//! The ops that pick, place or join the columns of one token. An id that names no row or column gives NaN.

use layerdiff_core::{Reduction, Weight, expert_index};
use ndarray::{Array2, ArrayView2, Axis, Zip, concatenate};

/// The table's row for each of a token's `ids`, side by side.
pub fn lookup(table: &Weight, ids: ArrayView2<f64>) -> Array2<f64> {
    let row = |&id: &f64| match expert_index(id, table.rows()) {
        Some(row) => table.row_range(row, 1).decode(),
        None => vec![f32::NAN; table.columns()],
    };
    let values = ids.iter().flat_map(row).map(f64::from).collect();
    Array2::from_shape_vec((ids.nrows(), ids.ncols() * table.columns()), values).expect("one row for each id")
}

/// The `inputs` side by side.
pub fn concat(inputs: &[ArrayView2<f64>]) -> Array2<f64> {
    concatenate(Axis(1), inputs).expect("each input has one row a token").as_standard_layout().into_owned()
}

/// `a` where the `condition` is not 0, and otherwise `b`.
pub fn either(condition: ArrayView2<f64>, a: ArrayView2<f64>, b: ArrayView2<f64>) -> Array2<f64> {
    Zip::from(condition).and(a).and(b).map_collect(|&condition, &a, &b| if condition == 0.0 { b } else { a })
}

/// `function` of each `run` consecutive columns.
pub fn reduce(function: Reduction, run: usize, x: ArrayView2<f64>) -> Array2<f64> {
    Array2::from_shape_fn((x.nrows(), x.ncols() / run), |(row, index)| {
        function.apply((index * run..(index + 1) * run).map(|column| x[[row, column]]))
    })
}

/// `x[ids[i]]`.
pub fn gather(x: ArrayView2<f64>, ids: ArrayView2<f64>) -> Array2<f64> {
    Array2::from_shape_fn(ids.dim(), |(row, slot)| {
        expert_index(ids[[row, slot]], x.ncols()).map_or(f64::NAN, |column| x[[row, column]])
    })
}

/// `x` with `values[i]` in column `ids[i]`.
pub fn scatter(x: ArrayView2<f64>, ids: ArrayView2<f64>, values: ArrayView2<f64>) -> Array2<f64> {
    let mut y = x.to_owned();
    for ((row, slot), &id) in ids.indexed_iter() {
        match expert_index(id, x.ncols()) {
            Some(column) => y[[row, column]] = values[[row, slot]],
            None => y.row_mut(row).fill(f64::NAN),
        }
    }
    y
}
