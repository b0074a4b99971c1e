//! ggml's K formats: 256 codes in groups of 16 or 32, whose integer scales are multiples of one f16.
//!
//! Each format has one function for the factors of a block's groups, and one for its values.

use crate::fast::level::SimdLevel;
use crate::fast::scalars::{f16_at, u32_at};
use crate::fast::vector::{Floats, VectorAt, code};
use crate::simd::each;

/// The scale of each group, then the minimum of each.
#[inline(always)]
pub fn q2_k_factors(block: &[u8; 84]) -> [[f32; 16]; 2] {
    let (scale, minimum) = (f16_at(block, 80), f16_at(block, 82));
    [each(|group| scale * f32::from(block[group] & 15)), each(|group| minimum * f32::from(block[group] >> 4))]
}

#[inline(always)]
pub fn q2_k<S: SimdLevel>(
    block: &[u8; 84],
    at: VectorAt<S>,
    [scales, minimums]: &[[f32; 16]; 2],
) -> Floats<S> {
    (at.runs::<2, 32>(&block[16..]) & 3).floats() * scales[at.index / 16] - minimums[at.index / 16]
}

#[inline(always)]
pub fn q3_k_scales(block: &[u8; 110]) -> [f32; 16] {
    let codes: [u8; 16] =
        each(|group| code::<4, 8>(&block[96..], group) | code::<2, 4>(&block[104..], group) << 4);
    let step = f16_at(block, 108);
    each(|group| step * (f32::from(codes[group]) - 32.0))
}

#[inline(always)]
pub fn q3_k<S: SimdLevel>(block: &[u8; 110], at: VectorAt<S>, scales: &[f32; 16]) -> Floats<S> {
    let codes = at.runs::<2, 32>(&block[32..]) & 3 | at.runs::<1, 32>(block) << 2 & 4;
    (codes.floats() - 4.0) * scales[at.index / 16]
}

/// The eight scales of a Q4_K or Q5_K block, then its biases, which are its minimums negated.
///
/// Each code has six bits: those of the first four groups are whole, and the others are a nibble under the two bits that
/// the first ones leave free. So a scale has at most 17 significant bits, and its product with a value's code is exact.
#[inline(always)]
pub fn q4_k_factors<const BYTES: usize>(block: &[u8; BYTES]) -> [[f32; 8]; 2] {
    #[inline(always)]
    fn scaled(first: u32, nibbles: u32, step: f32) -> [f32; 8] {
        let later = first >> 2 & 0x3030_3030 | nibbles & 0x0F0F_0F0F;
        let codes = u64::from(first & 0x3F3F_3F3F) | u64::from(later) << 32;
        // LLVM would otherwise unpack the bits in vectors, with a long chain of shuffles.
        let codes = std::hint::black_box(codes.to_le_bytes());
        each(|group| step * f32::from(codes[group]))
    }
    let (scales, minimums, nibbles) = (u32_at(block, 4), u32_at(block, 8), u32_at(block, 12));
    [scaled(scales, nibbles, f16_at(block, 0)), scaled(minimums, nibbles >> 4, -f16_at(block, 2))]
}

#[inline(always)]
pub fn q4_k<S: SimdLevel>(block: &[u8; 144], at: VectorAt<S>, [scales, biases]: &[[f32; 8]; 2]) -> Floats<S> {
    let (scale, bias) = (scales[at.index / 32], biases[at.index / 32]);
    at.runs::<4, 32>(&block[16..]).of_nibbles(
        #[inline(always)]
        |code| code.exact_mul_add(scale, bias),
    )
}

#[inline(always)]
pub fn q5_k<S: SimdLevel>(block: &[u8; 176], at: VectorAt<S>, [scales, biases]: &[[f32; 8]; 2]) -> Floats<S> {
    let codes = at.runs::<4, 32>(&block[48..]) & 15 | at.runs::<1, 32>(&block[16..]) << 4 & 16;
    codes.floats().exact_mul_add(scales[at.index / 32], biases[at.index / 32])
}

#[inline(always)]
pub fn q6_k_scales(block: &[u8; 210]) -> [f32; 16] {
    let step = f16_at(block, 208);
    each(|group| step * f32::from(block[192 + group].cast_signed()))
}

#[inline(always)]
pub fn q6_k<S: SimdLevel>(block: &[u8; 210], at: VectorAt<S>, scales: &[f32; 16]) -> Floats<S> {
    let codes = at.runs::<4, 64>(block) & 15 | at.runs::<2, 32>(&block[128..]) << 4 & 48;
    (codes.floats() - 32.0) * scales[at.index / 16]
}
