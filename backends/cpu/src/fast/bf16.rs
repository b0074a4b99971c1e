//! bf16 inputs times bf16 weights by AVX-512's own instruction, which is twice as fast as widening them. The products
//! are exact and the sums are in f32, but subnormals count as zero, and the order is not that of the tuned matmul.

use layerdiff_core::{Encoding, Precision, Weight};
use ndarray::{Array2, ArrayView2};

/// Values in a vector.
const LANES: usize = 32;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Bf16Vector([u16; LANES]);

/// Rows of bf16 values. One exists only where the processor has the instruction.
pub(super) struct Bf16Rows {
    vectors: Vec<Bf16Vector>,
    rows: usize,
}

impl Bf16Rows {
    /// `None` unless `weight` is in bf16, bf16 holds all of `x`, and the processor can multiply the two.
    pub fn of(x: ArrayView2<f64>, weight: &Weight) -> Option<Self> {
        let is_bf16 = |source: &Weight| matches!(source.format(), Encoding::Dense(Precision::Bf16, _));
        if !(kernel::is_available()
            && x.ncols().is_multiple_of(LANES)
            && weight.sources().iter().all(is_bf16))
        {
            return None;
        }
        let (values, mut vectors) = (x.as_slice()?, vec![Bf16Vector([0; LANES]); x.len() / LANES]);
        let is_exact = crate::simd::vectorised(
            #[inline(always)]
            || {
                let mut is_exact = true;
                for (vector, values) in vectors.iter_mut().zip(values.as_chunks::<LANES>().0) {
                    for (half, &value) in vector.0.iter_mut().zip(values) {
                        let bits = (value as f32).to_bits() & 0xFFFF_0000;
                        is_exact &= f64::from(f32::from_bits(bits)) == value;
                        *half = (bits >> 16) as u16;
                    }
                }
                is_exact
            },
        );
        is_exact.then_some(Self { vectors, rows: x.nrows() })
    }

    /// `x · Wᵀ`, on this thread, for some rows of the matrix that [`Self::of`] was given.
    pub fn times(&self, weight: &Weight) -> Array2<f32> {
        let weight = weight.row_major();
        let row = |row: usize| {
            let (source, row) = weight.place_of(row);
            let Encoding::Dense(_, bytes) = weight.sources()[source].encoding() else {
                unreachable!("`of` checked")
            };
            bytes[2 * row * weight.columns()..][..2 * weight.columns()].as_chunks().0
        };
        let mut y = Array2::zeros((self.rows, weight.rows()));
        kernel::multiply(self, &Vec::from_iter((0..weight.rows()).map(row)), &mut y);
        y
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod kernel {
    pub fn is_available() -> bool {
        false
    }

    pub fn multiply(x: &super::Bf16Rows, _: &[&[[u8; 64]]], _: &mut ndarray::Array2<f32>) {
        unreachable!("{} vectors exist without the instruction", x.vectors.len())
    }
}

#[cfg(target_arch = "x86_64")]
mod kernel {
    use std::arch::x86_64::{__m512bh, _mm512_dpbf16_ps, _mm512_setzero_ps};

    use ndarray::Array2;
    use pulp::cast;
    use pulp::x86::V4;

    use super::Bf16Rows;
    use crate::fast::level::SimdLevel;

    /// Tokens that stay in registers, and weight rows that stay in the cache while all tokens pass.
    const TOKENS: usize = 6;
    const TILE_ROWS: usize = 16;

    pub fn is_available() -> bool {
        V4::is_available() && is_x86_feature_detected!("avx512bf16")
    }

    pub fn multiply(x: &Bf16Rows, rows: &[&[[u8; 64]]], y: &mut Array2<f32>) {
        let simd = V4::try_new().expect("`Bf16Rows::of` checked");
        // SAFETY: `x` exists only if `is_available`.
        unsafe { with_features(simd, x, rows, y) }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
    fn with_features(simd: V4, x: &Bf16Rows, rows: &[&[[u8; 64]]], y: &mut Array2<f32>) {
        // SAFETY: any 64 bytes are such a vector.
        let vector = |bytes: [u8; 64]| unsafe { std::mem::transmute::<[u8; 64], __m512bh>(bytes) };
        let length = rows[0].len();
        for tile in (0..rows.len()).step_by(TILE_ROWS) {
            for token in (0..x.rows).step_by(TOKENS) {
                // Tokens and rows past the edge repeat the last one, and are not written.
                let xs: [_; TOKENS] =
                    std::array::from_fn(|t| &x.vectors[(token + t).min(x.rows - 1) * length..][..length]);
                for first in (tile..rows.len().min(tile + TILE_ROWS)).step_by(4) {
                    let ws: [_; 4] =
                        std::array::from_fn(|r| &rows[(first + r).min(rows.len() - 1)][..length]);
                    let mut sums = [[_mm512_setzero_ps(); 4]; TOKENS];
                    for k in 0..length {
                        for t in 0..TOKENS {
                            for r in 0..4 {
                                sums[t][r] =
                                    _mm512_dpbf16_ps(sums[t][r], vector(cast(xs[t][k].0)), vector(ws[r][k]));
                            }
                        }
                    }
                    let mut totals = [[0.0; 4]; TOKENS];
                    for t in 0..TOKENS {
                        totals[t] = simd.four_sums(cast(sums[t]));
                    }
                    let all = y.as_slice_mut().expect("a new array is contiguous");
                    for (token, totals) in (token..x.rows).zip(totals) {
                        match &mut all[token * rows.len()..][first..rows.len()] {
                            [a, b, c, d, ..] => [*a, *b, *c, *d] = totals,
                            rest => rest.copy_from_slice(&totals[..rest.len()]),
                        }
                    }
                }
            }
        }
    }
}
