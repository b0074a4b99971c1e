//! Products in bf16 by AVX-512's own instruction, which is twice as fast as one in f32. The products are exact and the
//! sums are in f32, but subnormals count as zero, and the order is not that of the tuned matmul.

use layerdiff_core::{Precision, Weight};
use ndarray::{ArrayView2, ArrayViewMut2};

use crate::fast::decode::RowDecoder;
use crate::fast::padded::Padded;
use crate::fast::wide::{TILE_ROWS, Tile, stored_rows, stored_type};
use crate::simd::fill;

/// The bf16 values in a cache line.
const LINE: usize = 32;

/// Rows of bf16 values, two in each word. One exists only where the processor has the instruction.
pub(super) struct Bf16Rows(Padded);

impl Bf16Rows {
    /// `x` rounded to bf16, if the processor can multiply that.
    pub fn rounded(x: ArrayView2<f32>) -> Option<Self> {
        (kernel::is_available() && x.ncols().is_multiple_of(LINE)).then_some(())?;
        let mut pairs = Padded::default();
        pairs.reshape(x.nrows(), x.ncols() / 2);
        for (index, row) in x.outer_iter().enumerate() {
            pack(row.as_standard_layout().as_slice()?, pairs.values_mut(index));
        }
        Some(Self(pairs))
    }

    /// Fills `y` with `x · Wᵀ` for at most [`TILE_ROWS`] rows of a row-major `weight`, from `first` on. Weights in another
    /// format are rounded to bf16 in `tile`.
    pub fn multiply(&self, weight: &Weight, first: usize, tile: &mut Padded, y: ArrayViewMut2<f32>) {
        let (chosen, columns) = (first..first + y.ncols(), weight.columns());
        let rows = if stored_type(weight) == Some(Precision::Bf16) {
            chosen.clone().map(|row| stored_rows(weight, row..row + 1)).collect()
        } else {
            let (mut decoder, mut values) = (RowDecoder::until(weight, chosen.end), vec![0.0; columns]);
            tile.reshape(TILE_ROWS, columns / 2);
            for row in chosen.clone() {
                decoder.fill(row, &mut values);
                pack(&values, tile.values_mut(row - first));
            }
            tile.bytes(chosen.len())
        };
        let ahead = stored_rows(weight, chosen.end..chosen.end + TILE_ROWS);
        kernel::multiply(Tile { rows: &rows, precision: Precision::F32, ahead }, &self.0, y);
    }
}

/// Rounds `values` to bf16, and puts the bits of two in each of `words`.
fn pack(values: &[f32], words: &mut [f32]) {
    fill(
        pulp::bytemuck::cast_slice_mut(words),
        [values],
        #[inline(always)]
        |[value]| (Precision::Bf16.round(value).to_bits() >> 16) as u16,
    );
}

#[cfg(not(target_arch = "x86_64"))]
mod kernel {
    pub fn is_available() -> bool {
        false
    }

    pub fn multiply(_: super::Tile, _: &super::Padded, _: ndarray::ArrayViewMut2<f32>) {
        unreachable!("no rows are packed without the instruction")
    }
}

#[cfg(target_arch = "x86_64")]
mod kernel {
    use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};

    use ndarray::ArrayViewMut2;
    use pulp::x86::V4;
    use pulp::{cast, f32x16};

    use super::{Padded, Tile};
    use crate::fast::wide;

    pub fn is_available() -> bool {
        V4::is_available() && is_x86_feature_detected!("avx512bf16")
    }

    pub fn multiply(tile: Tile, x: &Padded, y: ArrayViewMut2<f32>) {
        let simd = V4::try_new().expect("`Bf16Rows::rounded` checked");
        // SAFETY: rows are packed only if `is_available`.
        unsafe { with_features(simd, tile, x, y) }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
    fn with_features(simd: V4, tile: Tile, x: &Padded, y: ArrayViewMut2<f32>) {
        // SAFETY: any 64 bytes are such a vector.
        let pairs = |words: f32x16| unsafe { std::mem::transmute::<__m512, __m512bh>(cast(words)) };
        wide::multiply(simd, tile, &[x], &mut [y], |x, w, sums| {
            cast(_mm512_dpbf16_ps(cast(sums), pairs(x), pairs(w)))
        });
    }
}
