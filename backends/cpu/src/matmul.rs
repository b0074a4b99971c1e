//! The tuned matmul: weights are decoded into cache-sized tiles and multiplied in SIMD registers.
//!
//! Every output is one dot product, summed in one vector of accumulators in the same order. So a token's
//! result has the same bits at any width, and is accurate enough for the judge to replay with.

use layerdiff_core::Weight;
use ndarray::parallel::prelude::*;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, aview1, s};
use pulp::{Arch, Simd, WithSimd};

use crate::decode::decode_row;

/// Weight rows in one task.
const TASK_ROWS: usize = 64;
/// Weight rows that one pass over a token's values serves.
const REGISTER_ROWS: usize = 4;

/// `x · Wᵀ`.
pub fn project(weight: &Weight, x: ArrayView2<f32>) -> Array2<f32> {
    let [y] = products(weight, [x]);
    y
}

/// [`expert_matmul`](crate::reference::expert_matmul) by the tuned kernel. `x` must hold f32 values.
pub fn project_experts(experts: &[Weight], x: ArrayView2<f64>, ids: ArrayView2<f64>) -> Array2<f64> {
    let tuned =
        |weight: &Weight, x: ArrayView2<f64>| project(weight, x.mapv(|x| x as f32).view()).mapv(f64::from);
    crate::reference::expert_matmul(experts, x, ids, tuned)
}

/// `x · Wᵀ` and `z · (W ∘ W)ᵀ`, for one decoding of the weights.
pub fn project_with_squares(weight: &Weight, x: ArrayView2<f32>, z: ArrayView2<f32>) -> [Array2<f32>; 2] {
    products(weight, [x.view(), z.view()])
}

/// Multiplies the first operand by the weights, and a second by their squares.
fn products<const N: usize>(weight: &Weight, operands: [ArrayView2<f32>; N]) -> [Array2<f32>; N] {
    let mut outputs = operands.map(|x| Array2::zeros((x.nrows(), weight.rows())));
    let operands = operands.map(PaddedRows::copy_of);
    let mut blocks = outputs.each_mut().map(|y| y.axis_chunks_iter_mut(Axis(1), TASK_ROWS));
    let tasks = (0..weight.rows()).step_by(TASK_ROWS).map(|first_row| {
        (first_row, blocks.each_mut().map(|blocks| blocks.next().expect("a block for each task")))
    });
    // A single token is bound by memory, so its tile should stay in the first-level cache.
    let tile_rows = (operands[0].rows.max(1).next_power_of_two() * REGISTER_ROWS).min(TASK_ROWS);
    tasks.collect::<Vec<_>>().into_par_iter().for_each_init(
        || PaddedRows::zeros(tile_rows, weight.columns()),
        |tile, (first_row, outputs)| {
            Arch::new().dispatch(Task { weight, first_row, tile, operands: &operands, outputs });
        },
    );
    outputs
}

/// Rows that each start on a cache line and end in zeros, so that no vector is split or partial.
struct PaddedRows {
    values: Vec<f32>,
    first: usize,
    rows: usize,
    stride: usize,
}

impl PaddedRows {
    const LINE: usize = 16;

    fn zeros(rows: usize, columns: usize) -> Self {
        let stride = columns.next_multiple_of(Self::LINE);
        let values = vec![0.0_f32; rows * stride + Self::LINE];
        let first = values.as_ptr().align_offset(Self::LINE * size_of::<f32>()).min(Self::LINE);
        Self { values, first, rows, stride }
    }

    fn copy_of(x: ArrayView2<f32>) -> Self {
        let mut padded = Self::zeros(x.nrows(), x.ncols());
        for (index, row) in x.outer_iter().enumerate() {
            row.assign_to(&mut padded.row_mut(index)[..x.ncols()]);
        }
        padded
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &[f32] {
        &self.values[self.first + index * self.stride..][..self.stride]
    }

    #[inline(always)]
    fn row_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.values[self.first + index * self.stride..][..self.stride]
    }
}

struct Task<'a, 'y, const N: usize> {
    weight: &'a Weight,
    first_row: usize,
    tile: &'a mut PaddedRows,
    operands: &'a [PaddedRows; N],
    outputs: [ArrayViewMut2<'y, f32>; N],
}

impl<const N: usize> WithSimd for Task<'_, '_, N> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let total = self.outputs[0].ncols();
        for first in (0..total).step_by(self.tile.rows) {
            let rows = self.tile.rows.min(total - first);
            for row in 0..rows {
                let out = &mut self.tile.row_mut(row)[..self.weight.columns()];
                decode_row(self.weight, self.first_row + first + row, out);
            }
            for (index, (x, y)) in self.operands.iter().zip(&mut self.outputs).enumerate() {
                if index == 1 {
                    for w in &mut self.tile.values {
                        *w *= *w;
                    }
                }
                let mut y = y.slice_mut(s![.., first..first + rows]);
                let mut token = 0;
                if S::REGISTER_COUNT >= 32 {
                    token = multiply::<S, 6>(simd, x, self.tile, &mut y, token);
                }
                token = multiply::<S, 3>(simd, x, self.tile, &mut y, token);
                multiply::<S, 1>(simd, x, self.tile, &mut y, token);
            }
        }
    }
}

/// Fills the rows of `y` from `token` on, `TOKENS` at a time, and returns the first that it left.
#[inline(always)]
fn multiply<S: Simd, const TOKENS: usize>(
    simd: S,
    x: &PaddedRows,
    tile: &PaddedRows,
    y: &mut ArrayViewMut2<f32>,
    mut token: usize,
) -> usize {
    let vectors = x.stride / S::F32_LANES;
    let mut results = [[0.0; TASK_ROWS]; TOKENS];
    while token + TOKENS <= x.rows {
        let xs: [_; TOKENS] = std::array::from_fn(|t| &S::as_simd_f32s(x.row(token + t)).0[..vectors]);
        for first in (0..y.ncols()).step_by(REGISTER_ROWS) {
            let ws: [_; REGISTER_ROWS] =
                std::array::from_fn(|r| &S::as_simd_f32s(tile.row(first + r)).0[..vectors]);
            let mut sums = [[simd.splat_f32s(0.0); REGISTER_ROWS]; TOKENS];
            for k in 0..vectors {
                for t in 0..TOKENS {
                    for r in 0..REGISTER_ROWS {
                        sums[t][r] = simd.mul_add_e_f32s(xs[t][k], ws[r][k], sums[t][r]);
                    }
                }
            }
            for t in 0..TOKENS {
                for r in 0..REGISTER_ROWS {
                    results[t][first + r] = simd.reduce_sum_f32s(sums[t][r]);
                }
            }
        }
        for result in &results {
            let result = aview1(&result[..y.ncols()]);
            y.row_mut(token).assign(&result);
            token += 1;
        }
    }
    token
}
