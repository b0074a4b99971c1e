//! bitsandbytes' NF4 and FP4, whose blocks need not start where a row does.

use layerdiff_core::{Bnb4, Precision};

use crate::fast::level::{SimdLevel, WithLevel};
use crate::fast::scalars::float_at;
use crate::fast::vector::VectorAt;

/// The values that are decoded in vectors at once, if they start with a byte and lie in one block.
const RUN: usize = 32;

/// Fills `out` with one row.
pub(super) struct Bnb4Row<'a> {
    pub packed: &'a Bnb4,
    pub row: usize,
    pub out: &'a mut [f32],
}

impl WithLevel for Bnb4Row<'_> {
    #[inline(always)]
    fn with<S: SimdLevel>(self, simd: S) {
        let Self { packed, row, out } = self;
        let levels: [f32; 16] = crate::simd::each(|code| float_at(Precision::F32, &packed.levels, code));
        let (first, shift) = (packed.skipped + row * out.len(), packed.block.ilog2());
        let mut done = 0;
        while done < out.len() {
            let (index, is_whole) = (first + done, packed.block >= RUN && done + RUN <= out.len());
            let scale = block_scale(packed, index >> shift);
            if !(is_whole && index.is_multiple_of(RUN)) {
                out[done] = levels[usize::from(packed.codes[index / 2] >> (4 - index % 2 * 4) & 15)] * scale;
                done += 1;
                continue;
            }
            // With its nibbles swapped, a byte has its first code in the low bits, where the loads expect it.
            let bytes = &packed.codes[index / 2..][..RUN / 2];
            let swapped: [u8; RUN / 2] = crate::simd::each(|byte| bytes[byte].rotate_left(4));
            for (vector, out) in S::as_mut_simd_f32s(&mut out[done..done + RUN]).0.iter_mut().enumerate() {
                let at = VectorAt { simd, index: vector * S::F32_LANES };
                *out = (at.stream::<4>(&swapped).among(&levels) * scale).1;
            }
            done += RUN;
        }
    }
}

#[inline(always)]
fn block_scale(packed: &Bnb4, block: usize) -> f32 {
    let Some(nested) = &packed.nested else { return float_at(Precision::F32, &packed.scales, block) };
    let scale = float_at(Precision::F32, &packed.scales, (nested.skipped + block) >> nested.block.ilog2());
    float_at(Precision::F32, &nested.levels, nested.codes[block].into()) * scale + nested.offset
}
