//! The tuned matmul for many tokens.
//!
//! A block of the weights is transposed, so that a vector holds one column of several rows. Each of a token's values
//! then multiplies whole vectors, and no sum runs across lanes. An output is summed in order within a block, and then
//! from block to block, so a token's bits do not depend on the other tokens.

use std::ops::Range;

use layerdiff_core::{Encoding, Precision, Weight};
use ndarray::ArrayViewMut2;
use pulp::bytemuck::cast_slice;

use crate::fast::level::SimdLevel;
use crate::fast::padded::Padded;
use crate::fast::vector::VectorAt;

/// The columns of a block. It stays in the first-level cache, and its sums are short enough to be accurate.
const DEPTH: usize = 128;
/// The most lanes in a vector.
const LANES: usize = 16;

/// The most weight rows that [`multiply`] takes at once, at any level.
pub(super) const TILE_ROWS: usize = 64;

/// The weight rows of one call of [`multiply`].
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    /// Each has a value for each one in the operands' padded rows.
    pub rows: &'a [&'a [u8]],
    /// The type of those values. The bits of an f32 are passed on as they are, so it may hold two bf16.
    pub precision: Precision,
    /// The bytes to fetch from memory meanwhile.
    pub ahead: &'a [u8],
}

/// How many weight rows [`multiply`] takes at once.
pub(super) fn tile_rows<S: SimdLevel>() -> usize {
    S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The bytes of these `rows` of a row-major `weight`, as far as it has them, if they are floats that lie together.
pub(super) fn stored_rows(weight: &Weight, rows: Range<usize>) -> &[u8] {
    let Some((source, first)) = (rows.start < weight.rows()).then(|| weight.place_of(rows.start)) else {
        return &[];
    };
    let Encoding::Dense(precision, bytes) = weight.sources()[source].encoding() else { return &[] };
    let size = weight.columns() * precision.size();
    &bytes[first * size..bytes.len().min((first + rows.len()) * size)]
}

/// The type that all of `weight` is stored in, if its rows are floats that [`multiply`] can read in place.
pub(super) fn stored_type(weight: &Weight) -> Option<Precision> {
    let of = |source: &Weight| {
        if let Encoding::Dense(precision, _) = source.format() { Some(precision) } else { None }
    };
    let first = of(&weight.sources()[0]).filter(|_| weight.columns().is_multiple_of(LANES));
    first.filter(|_| weight.sources().iter().all(|source| of(source) == first))
}

/// Fills the first output with the first operand times the weights of `tile`, and a second with the second operand times
/// their squares. `multiply_add` adds the products of two vectors to a third, which holds floats.
#[inline(always)]
pub(super) fn multiply<S: SimdLevel>(
    simd: S,
    tile: Tile,
    operands: &[&Padded],
    outputs: &mut [ArrayViewMut2<f32>],
    multiply_add: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s + Copy,
) {
    if S::REGISTER_COUNT >= 32 {
        with_vectors::<S, 4>(simd, tile, operands, outputs, multiply_add);
    } else {
        with_vectors::<S, 2>(simd, tile, operands, outputs, multiply_add);
    }
}

#[inline(always)]
fn with_vectors<S: SimdLevel, const VECTORS: usize>(
    simd: S,
    Tile { rows, precision, ahead }: Tile,
    operands: &[&Padded],
    outputs: &mut [ArrayViewMut2<f32>],
    multiply_add: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s + Copy,
) {
    let (zeros, tokens, words) = ([simd.splat_f32s(0.0); VECTORS], operands[0].rows(), operands[0].stride());
    let (mut block, mut totals) = ([zeros; DEPTH], vec![zeros; operands.len() * tokens]);
    let mut lines = ahead.chunks(64);
    let lines_at_once = lines.len().div_ceil(words.div_ceil(DEPTH) * tokens.div_ceil(6).max(1));
    for start in (0..words).step_by(DEPTH) {
        let block = &mut block[..DEPTH.min(words - start)];
        // Each arm is compiled for its own type.
        match precision {
            Precision::F32 => transpose(simd, (rows, Precision::F32), start, block),
            Precision::F16 => transpose(simd, (rows, Precision::F16), start, block),
            Precision::Bf16 => transpose(simd, (rows, Precision::Bf16), start, block),
        }
        for (index, (x, totals)) in operands.iter().zip(totals.chunks_mut(tokens.max(1))).enumerate() {
            for w in block.as_flattened_mut().iter_mut().filter(|_| index == 1) {
                *w = simd.mul_f32s(*w, *w);
            }
            let mut token = 0;
            while token < tokens {
                lines.by_ref().take(lines_at_once).for_each(|line| simd.prefetch(line.as_ptr()));
                let (x, totals) = ((*x, token, start), &mut totals[token..]);
                token += match totals.len() {
                    6.. => add_products::<S, VECTORS, 6>(simd, x, block, totals, multiply_add),
                    2.. => add_products::<S, VECTORS, 2>(simd, x, block, totals, multiply_add),
                    _ => add_products::<S, VECTORS, 1>(simd, x, block, totals, multiply_add),
                };
            }
        }
    }
    for (y, totals) in outputs.iter_mut().zip(totals.chunks(tokens.max(1))) {
        for (y, totals) in y.outer_iter_mut().zip(totals) {
            y.into_slice().expect("contiguous rows").copy_from_slice(&cast_slice(totals)[..rows.len()]);
        }
    }
}

/// Fills `block` with the columns of `rows` from `start` on. Lanes past the last row repeat it.
#[inline(always)]
fn transpose<S: SimdLevel, const VECTORS: usize>(
    simd: S,
    (rows, precision): (&[&[u8]], Precision),
    start: usize,
    block: &mut [[S::f32s; VECTORS]],
) {
    let size = precision.size();
    let (lanes, zeros) = (S::F32_LANES, [simd.splat_f32s(0.0); LANES]);
    for vector in 0..VECTORS {
        let mut own = [&[][..]; LANES];
        for (lane, own) in own[..lanes].iter_mut().enumerate() {
            *own = &rows[(vector * lanes + lane).min(rows.len() - 1)][size * start..][..size * block.len()];
        }
        for (index, columns) in block.chunks_exact_mut(lanes).enumerate() {
            let mut square = zeros;
            for lane in 0..lanes {
                square[lane] = VectorAt { simd, index: lanes * index }.stored(precision, own[lane]).1;
            }
            // Each round moves one bit of an element's column into its row, and one of its row into its column.
            for _ in 0..lanes.ilog2() {
                let before = square;
                for pair in 0..lanes / 2 {
                    [square[2 * pair], square[2 * pair + 1]] =
                        simd.zip(before[pair], before[pair + lanes / 2]);
                }
            }
            for lane in 0..lanes {
                columns[lane][vector] = square[lane];
            }
        }
    }
}

/// Adds the products of `block` with the values from `start` on of the tokens from `first` on. Gives `TOKENS`.
#[inline(always)]
fn add_products<S: SimdLevel, const VECTORS: usize, const TOKENS: usize>(
    simd: S,
    (x, first, start): (&Padded, usize, usize),
    block: &[[S::f32s; VECTORS]],
    totals: &mut [[S::f32s; VECTORS]],
    multiply_add: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s,
) -> usize {
    let (mut xs, mut sums) = ([&[][..]; TOKENS], [[simd.splat_f32s(0.0); VECTORS]; TOKENS]);
    for (token, values) in xs.iter_mut().enumerate() {
        *values = &x.row(first + token)[start..][..block.len()];
    }
    for (column, w) in block.iter().enumerate() {
        for token in 0..TOKENS {
            let x = simd.splat_f32s(xs[token][column]);
            for vector in 0..VECTORS {
                sums[token][vector] = multiply_add(x, w[vector], sums[token][vector]);
            }
        }
    }
    for (totals, sums) in totals[..TOKENS].iter_mut().zip(&sums) {
        for vector in 0..VECTORS {
            totals[vector] = simd.add_f32s(totals[vector], sums[vector]);
        }
    }
    TOKENS
}
