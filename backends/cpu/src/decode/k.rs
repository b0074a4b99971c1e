//! ggml's K formats: 256 codes in groups of 16 or 32, whose integer scales are multiples of one f16.

use super::{f16_at, in_groups, u32_at, unpack};

/// The scale and the minimum of each group of a Q2_K block.
#[inline(always)]
pub fn q2_k_factors(block: &[u8]) -> [[f32; 2]; 16] {
    let (steps, mut factors) = ([f16_at(block, 80), f16_at(block, 82)], [[0.0; 2]; 16]);
    for (factors, byte) in factors.iter_mut().zip(block) {
        *factors = [steps[0] * f32::from(byte & 15), steps[1] * f32::from(byte >> 4)];
    }
    factors
}

/// The eight integer scales of a Q4_K or Q5_K block, then its minimums. Each has six bits: those of the first
/// four groups are whole, and the others are a nibble under the two bits that the first ones leave free.
#[inline(always)]
pub fn q4_k_steps(block: &[u8]) -> [u8; 16] {
    let (scales, minimums, nibbles) = (u32_at(block, 4), u32_at(block, 8), u32_at(block, 12));
    let join = |first: u32, nibbles: u32| {
        let later = first >> 2 & 0x3030_3030 | nibbles & 0x0F0F_0F0F;
        u128::from(first & 0x3F3F_3F3F) | u128::from(later) << 32
    };
    (join(scales, nibbles) | join(minimums, nibbles >> 4) << 64).to_le_bytes()
}

/// The scale and the minimum of each group of such a block.
#[inline(always)]
pub fn q4_k_factors(block: &[u8]) -> [[f32; 2]; 8] {
    let (steps, mut factors) = (q4_k_steps(block), [[0.0; 2]; 8]);
    for group in 0..8 {
        factors[group] =
            [f16_at(block, 0) * f32::from(steps[group]), f16_at(block, 2) * f32::from(steps[8 + group])];
    }
    factors
}

#[inline(always)]
pub fn q3_k_scales(block: &[u8]) -> [f32; 16] {
    let codes = join(unpack::<16, 4, 8>(&block[96..]), unpack::<16, 2, 4>(&block[104..]), 4);
    let (step, mut scales) = (f16_at(block, 108), [0.0; 16]);
    for group in 0..16 {
        scales[group] = step * (f32::from(codes[group]) - 32.0);
    }
    scales
}

#[inline(always)]
pub fn q6_k_scales(block: &[u8]) -> [f32; 16] {
    let (step, mut scales) = (f16_at(block, 208), [0.0; 16]);
    for group in 0..16 {
        scales[group] = step * f32::from(block[192 + group].cast_signed());
    }
    scales
}

#[inline(always)]
fn join<const N: usize>(mut low: [u8; N], high: [u8; N], shift: u32) -> [u8; N] {
    for i in 0..N {
        low[i] |= high[i] << shift;
    }
    low
}

#[inline(always)]
fn above_minimums(codes: [u8; 256], factors: &[[f32; 2]], out: &mut [f32; 256]) {
    in_groups(&codes, factors, out, |code, [scale, minimum]| scale * f32::from(code) - minimum);
}

#[inline(always)]
pub fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    above_minimums(unpack::<256, 2, 32>(&block[16..]), &q2_k_factors(block), out);
}

#[inline(always)]
pub fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let mut codes = join(unpack::<256, 2, 32>(&block[32..]), unpack::<256, 1, 32>(block), 2);
    for code in &mut codes {
        *code = code.wrapping_sub(4);
    }
    in_groups(&codes, &q3_k_scales(block), out, |code, scale| scale * f32::from(code.cast_signed()));
}

#[inline(always)]
pub fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    let codes = join(unpack::<256, 4, 32>(&block[48..]), unpack::<256, 1, 32>(&block[16..]), 4);
    above_minimums(codes, &q4_k_factors(block), out);
}
