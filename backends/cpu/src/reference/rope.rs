//! The rotary position embedding. Each function takes a `&Rope` or a [`GeneralRope`].

use layerdiff_core::{GeneralRope, Row};
use ndarray::{Array2, ArrayView2};

/// Turns each pair of each head by `position · frequency`. The rows count as one step.
pub fn rope(op: impl Into<GeneralRope>, x: ArrayView2<f64>, positions: &[usize]) -> Array2<f64> {
    let op = op.into();
    rotate(op.clone(), x, rope_angles(op, positions).view())
}

/// The angle of each pair at each position, `[positions, rotary_dim / 2]`. The rows count as one step.
pub fn rope_angles(op: impl Into<GeneralRope>, positions: &[usize]) -> Array2<f64> {
    let (op, step_end) = (op.into(), positions.iter().max().map_or(0, |last| last + 1));
    let frequencies = op.frequencies();
    Array2::from_shape_fn((positions.len(), op.rope.rotary_dim / 2), |(row, pair)| {
        (positions[row] as f64 + op.offset) * frequencies.at(positions[row], step_end)[pair]
    })
}

/// The same for rows of any steps, which may lie in an image.
pub fn row_angles(op: &GeneralRope, rows: &[Row]) -> Array2<f64> {
    let frequencies = op.frequencies();
    Array2::from_shape_fn((rows.len(), op.rope.rotary_dim / 2), |(row, pair)| {
        op.position(&rows[row], pair) * frequencies.at(rows[row].position, rows[row].step_end())[pair]
    })
}

/// RoPE with given angles.
pub fn rotate(op: impl Into<GeneralRope>, x: ArrayView2<f64>, angles: ArrayView2<f64>) -> Array2<f64> {
    map_pairs(&op.into(), x, angles, |[a, b], cos, sin| [a * cos - b * sin, b * cos + a * sin])
}

/// Puts each pair through `formula`, with the cosine and the sine of its angle times the amplitude.
pub fn map_pairs(
    op: &GeneralRope,
    x: ArrayView2<f64>,
    angles: ArrayView2<f64>,
    formula: impl Fn([f64; 2], f64, f64) -> [f64; 2],
) -> Array2<f64> {
    let mut y = x.to_owned();
    for ((row, pair), angle) in angles.indexed_iter() {
        let (cos, sin) = (angle.cos() * op.amplitude, angle.sin() * op.amplitude);
        for head in (0..x.ncols()).step_by(op.rope.head_dim) {
            let [first, second] = op.pair(pair).map(|column| (row, head + column));
            [y[first], y[second]] = formula([x[first], x[second]], cos, sin);
        }
    }
    y
}
