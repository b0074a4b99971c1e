//! The tuned matmul: weights are decoded into cache-sized tiles and multiplied in SIMD registers.
//!
//! For a few tokens, every output is one dot product, summed in one vector of accumulators in the same order. So a token's
//! result has the same bits at any width up to [`NARROW`]. More tokens go to [`wide`], which sums in another order. Both
//! are accurate enough for the judge to replay with.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Mutex;

use layerdiff_core::{Op, Precision, Weight};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};
use pulp::Simd;

use super::attention::NARROW;
use super::bf16::Bf16Rows;
use super::wide::{self, TILE_ROWS, Tile};
use crate::fast::decode::RowDecoder;
use crate::fast::level::{SimdLevel, WithLevel, dispatch};
use crate::fast::matvec::matvec;
use crate::fast::padded::Padded;
use crate::parallel;
use crate::reference::assignments;
use crate::simd::all;

/// Tokens that share a decoding of the weights. More would not stay in the cache while the tiles pass.
const PIECE_TOKENS: usize = 288;
/// The values of a tile that stay in the second-level cache.
const TILE_VALUES: usize = 3 << 15;
/// Weight rows that one pass over a token's values serves.
const REGISTER_ROWS: usize = 4;
/// Columns of a few tokens that stay in the first-level cache while a tile's rows pass.
const PASS_COLUMNS: usize = 768;

thread_local! {
    static TILE: RefCell<Padded> = RefCell::default();
}

/// The rows `x` of a matmul, rounded to f32 and laid out once for products with many blocks of a matrix.
pub struct MatmulInput {
    rows: Padded,
    bf16: Option<Bf16Rows>,
}

impl MatmulInput {
    /// For products with the bits that [`apply`](super::apply) gives.
    pub fn new(x: ArrayView2<f64>) -> Self {
        Self { rows: Padded::of(x, |x| x as f32), bf16: None }
    }

    /// For products with blocks of `weight` only. If it and `x` are in bf16, [`times`](Self::times) uses the processor's
    /// own instruction, where there is one. That is twice as fast, but sums in another order and reads subnormals as zero.
    pub fn allowing_bf16(x: ArrayView2<f64>, weight: &Weight) -> Self {
        let rows = Padded::of(x, |x| x as f32);
        let is_exact = |row| all(rows.row(row), |x| Precision::Bf16.round(x) == x);
        let may_pack = wide::stored_type(weight) == Some(Precision::Bf16) && (0..rows.rows()).all(is_exact);
        Self { bf16: may_pack.then(|| Bf16Rows::rounded(rows.view())).flatten(), rows }
    }

    /// One row, followed by up to 15 zeros.
    pub fn row(&self, index: usize) -> &[f32] {
        self.rows.row(index)
    }

    /// `x · Wᵀ`.
    pub fn times(&self, weight: &Weight) -> Array2<f32> {
        let mut y = Array2::zeros((self.rows.rows(), weight.rows()));
        match &self.bf16 {
            Some(x) => multiply_in_bf16(weight, x, y.view_mut()),
            None => multiply_into(weight, &[&self.rows], &mut [y.view_mut()]),
        }
        y
    }

    /// `x · Wᵀ`, and `other` times the squares of `Wᵀ`, for one decoding of the weights.
    pub fn times_with_squares(&self, weight: &Weight, other: &Self) -> [Array2<f32>; 2] {
        let mut outputs = [(); 2].map(|()| Array2::zeros((self.rows.rows(), weight.rows())));
        multiply_into(weight, &[&self.rows, &other.rows], &mut outputs.each_mut().map(|y| y.view_mut()));
        outputs
    }
}

/// The result of a matmul without its bias, or of an expert matmul, for where two or three digits are enough. The inputs
/// and the weights are rounded to bf16 if the processor is faster with that.
///
/// # Panics
/// If the op is of another kind, or the inputs do not fit it.
pub fn rough_product(op: &Op, inputs: &[ArrayView2<f32>]) -> Array2<f32> {
    let width = op.output_width(&Vec::from_iter(inputs.iter().map(|x| x.ncols())));
    let mut y = Array2::zeros((inputs[0].nrows(), width.expect("the inputs fit the op")));
    let multiply = |weight: &Weight, x: ArrayView2<f32>, y: ArrayViewMut2<f32>| {
        for_each_piece(x, y, &|x, y| match Bf16Rows::rounded(x) {
            Some(x) => multiply_in_bf16(weight, &x, y),
            None => multiply_rows(weight, x, y),
        });
    };
    match op {
        Op::Matmul(op) => multiply(&op.weight, inputs[0], y.view_mut()),
        Op::ExpertMatmul(experts) => multiply_experts(experts, inputs[0], inputs[1], y.view_mut(), multiply),
        _ => panic!("{} multiplies by no matrix", op.name()),
    }
    y
}

/// Fills `y`, whose rows must be contiguous, with `x · Wᵀ`.
pub(crate) fn multiply_rows(weight: &Weight, x: ArrayView2<f32>, y: ArrayViewMut2<f32>) {
    for_each_piece(x, y, &|x, y| multiply_into(weight, &[&Padded::of(x, |x| x)], &mut [y]));
}

/// Calls `work` with even pieces of at most [`PIECE_TOKENS`] rows of `x` and `y`, on all cores.
fn for_each_piece(
    x: ArrayView2<f32>,
    mut y: ArrayViewMut2<f32>,
    work: &(dyn Fn(ArrayView2<f32>, ArrayViewMut2<f32>) + Sync),
) {
    let tokens = x.nrows().div_ceil(x.nrows().div_ceil(PIECE_TOKENS).max(1)).max(1);
    let pieces = x.axis_chunks_iter(Axis(0), tokens).zip(y.axis_chunks_iter_mut(Axis(0), tokens));
    parallel::for_each(pieces, |(x, y)| work(x, y));
}

/// Fills its last argument as [`multiply_rows`] does.
type Multiply = fn(&Weight, ArrayView2<f32>, ArrayViewMut2<f32>);

/// [`expert_matmul`](crate::reference::expert_matmul), with `multiply` for each expert.
pub(crate) fn multiply_experts(
    experts: &[Weight],
    x: ArrayView2<f32>,
    ids: ArrayView2<f32>,
    mut y: ArrayViewMut2<f32>,
    multiply: Multiply,
) {
    y.fill(f32::NAN);
    let y = Mutex::new(y);
    parallel::for_each(assignments(experts, ids.mapv(f64::from).view()), |work| {
        let x = work.gather(x);
        let mut result = Array2::zeros((x.nrows(), work.weight.rows()));
        // A narrow step keeps to one order of sums, also if a token names an expert twice.
        let most = if ids.nrows() <= NARROW { NARROW } else { x.nrows() };
        let parts = x.axis_chunks_iter(Axis(0), most).zip(result.axis_chunks_iter_mut(Axis(0), most));
        parts.for_each(|(x, y)| multiply(work.weight, x, y));
        work.scatter(&result, &mut y.lock().expect("scattering does not panic"));
    });
}

/// As [`multiply_rows`], with the weights rounded to bf16.
fn multiply_in_bf16(weight: &Weight, x: &Bf16Rows, mut y: ArrayViewMut2<f32>) {
    let weight = &*weight.row_major();
    parallel::for_each(y.axis_chunks_iter_mut(Axis(1), TILE_ROWS).enumerate(), |(index, y)| {
        TILE.with_borrow_mut(|tile| x.multiply(weight, index * TILE_ROWS, tile, y));
    });
}

/// The first operand times `Wᵀ`, and a second times the squares of `Wᵀ`. The rows of each output must be contiguous.
fn multiply_into(weight: &Weight, operands: &[&Padded], outputs: &mut [ArrayViewMut2<f32>]) {
    let weight = &*weight.row_major();
    if let ([x], [y]) = (operands, &mut *outputs)
        && x.rows() == 1
        && matvec(weight, x.row(0), y.row_mut(0).into_slice().expect("contiguous rows"))
    {
        return;
    }
    // A single token is bound by memory, so its tile should stay in the first-level cache.
    let most = operands[0].rows().clamp(1, NARROW).next_power_of_two() * REGISTER_ROWS;
    let tile_rows =
        (TILE_VALUES / weight.columns()).max(2 * REGISTER_ROWS).min(most) / REGISTER_ROWS * REGISTER_ROWS;
    let is_wide = operands[0].rows() > NARROW;
    let stored = is_wide.then(|| wide::stored_type(weight)).flatten();
    let task_rows = if is_wide { TILE_ROWS } else { TILE_ROWS / tile_rows * tile_rows };
    let mut blocks = Vec::from_iter(outputs.iter_mut().map(|y| y.axis_chunks_iter_mut(Axis(1), task_rows)));
    let tasks = (0..weight.rows())
        .step_by(task_rows)
        .map(|first_row| (first_row, blocks.iter_mut().filter_map(Iterator::next).collect()));
    parallel::for_each(tasks, |(first_row, outputs)| {
        TILE.with_borrow_mut(|tile| {
            let task = MatmulTask { weight, first_row, tile, operands, outputs };
            if is_wide {
                return dispatch(WideTask(task, stored));
            }
            task.tile.reshape(tile_rows, weight.columns());
            dispatch(task);
        });
    });
}

/// The products for as many weight rows as each output has columns, from `first_row` on.
struct MatmulTask<'a, 'y> {
    weight: &'a Weight,
    first_row: usize,
    tile: &'a mut Padded,
    operands: &'a [&'a Padded],
    outputs: Vec<ArrayViewMut2<'y, f32>>,
}

/// The same for more than [`NARROW`] tokens, with the type of the weights if they can be read in place.
struct WideTask<'a, 'y>(MatmulTask<'a, 'y>, Option<Precision>);

impl WithLevel for WideTask<'_, '_> {
    #[inline(always)]
    fn with<S: SimdLevel>(self, simd: S) {
        let Self(MatmulTask { weight, first_row, tile, operands, mut outputs }, stored) = self;
        let (total, most) = (outputs[0].ncols(), wide::tile_rows::<S>());
        let mut decoder = RowDecoder::until(weight, first_row + total);
        for first in (0..total).step_by(most) {
            let count = most.min(total - first);
            let chosen = first_row + first..first_row + first + count;
            let ahead = wide::stored_rows(weight, chosen.end..chosen.end + most);
            let rows = if stored.is_some() {
                chosen.map(|row| wide::stored_rows(weight, row..row + 1)).collect()
            } else {
                tile.reshape(most, weight.columns());
                chosen.enumerate().for_each(|(index, row)| decoder.fill(row, tile.values_mut(index)));
                tile.bytes(count)
            };
            let mut own =
                Vec::from_iter(outputs.iter_mut().map(|y| y.slice_mut(s![.., first..first + count])));
            wide::multiply(
                simd,
                Tile { rows: &rows, precision: stored.unwrap_or(Precision::F32), ahead },
                operands,
                &mut own,
                #[inline(always)]
                |x, w, sums| simd.mul_add_e_f32s(x, w, sums),
            );
        }
    }
}

impl WithLevel for MatmulTask<'_, '_> {
    #[inline(always)]
    fn with<S: SimdLevel>(mut self, simd: S) {
        let total = self.outputs[0].ncols();
        let mut decoder = RowDecoder::until(self.weight, self.first_row + total);
        for first in (0..total).step_by(self.tile.rows()) {
            let rows = self.tile.rows().min(total - first);
            for row in 0..rows {
                decoder.fill(self.first_row + first + row, self.tile.values_mut(row));
            }
            for (index, (x, y)) in self.operands.iter().zip(&mut self.outputs).enumerate() {
                for row in (0..rows).filter(|_| index == 1) {
                    for w in self.tile.values_mut(row) {
                        *w *= *w;
                    }
                }
                let mut y = y.slice_mut(s![.., first..first + rows]);
                let mut token = 0;
                if S::REGISTER_COUNT >= 32 {
                    token = multiply::<S, 6>(simd, x, self.tile, &mut y, token);
                }
                token = multiply::<S, 3>(simd, x, self.tile, &mut y, token);
                token = multiply::<S, 2>(simd, x, self.tile, &mut y, token);
                multiply::<S, 1>(simd, x, self.tile, &mut y, token);
            }
        }
    }
}

type Accumulators<S, const TOKENS: usize> = [[<S as Simd>::f32s; REGISTER_ROWS]; TOKENS];

/// Fills the rows of `y` from `token` on, `TOKENS` at a time, and returns the first that it left.
#[inline(always)]
fn multiply<S: SimdLevel, const TOKENS: usize>(
    simd: S,
    x: &Padded,
    tile: &Padded,
    y: &mut ArrayViewMut2<f32>,
    mut token: usize,
) -> usize {
    if token + TOKENS > x.rows() {
        return token;
    }
    let (vectors, rows) = (x.stride() / S::F32_LANES, y.ncols());
    // One token's row is small enough as it is.
    let pass = if TOKENS == 1 { vectors } else { PASS_COLUMNS / S::F32_LANES };
    let mut sums = vec![[[simd.splat_f32s(0.0); REGISTER_ROWS]; TOKENS]; rows.div_ceil(REGISTER_ROWS)];
    while token + TOKENS <= x.rows() {
        for start in (0..vectors).step_by(pass) {
            let part = start..vectors.min(start + pass);
            simd.vectorize(
                #[inline(always)]
                || accumulate(simd, &mut sums, (x, token), tile, part),
            );
        }
        for t in 0..TOKENS {
            let mut results = [[0.0; REGISTER_ROWS]; TILE_ROWS / REGISTER_ROWS];
            for (results, sums) in results.iter_mut().zip(&sums) {
                *results = simd.four_sums(sums[t]);
            }
            let y = y.row_mut(token + t).into_slice().expect("contiguous rows");
            y.copy_from_slice(&results.as_flattened()[..rows]);
        }
        token += TOKENS;
    }
    token
}

/// Adds `part` of the vectors of the products of the tile with the tokens from `token` on.
#[inline(always)]
fn accumulate<S: Simd, const TOKENS: usize>(
    simd: S,
    all: &mut [Accumulators<S, TOKENS>],
    (x, token): (&Padded, usize),
    tile: &Padded,
    part: Range<usize>,
) {
    let (start, length) = (part.start, part.len());
    let (mut xs, mut ws) = ([&[][..]; TOKENS], [&[][..]; REGISTER_ROWS]);
    for (t, vectors) in xs.iter_mut().enumerate() {
        *vectors = &S::as_simd_f32s(x.row(token + t)).0[start..][..length];
    }
    for (group, kept) in all.iter_mut().enumerate() {
        for (r, vectors) in ws.iter_mut().enumerate() {
            *vectors = &S::as_simd_f32s(tile.row(group * REGISTER_ROWS + r)).0[start..][..length];
        }
        let mut sums = if start == 0 { [[simd.splat_f32s(0.0); REGISTER_ROWS]; TOKENS] } else { *kept };
        for k in 0..length {
            for t in 0..TOKENS {
                for r in 0..REGISTER_ROWS {
                    sums[t][r] = simd.mul_add_e_f32s(xs[t][k], ws[r][k], sums[t][r]);
                }
            }
        }
        *kept = sums;
    }
}
