//! ggml's K formats: 256 codes in groups of 16 or 32, whose integer scales are multiples of one f16.

use super::{f16_at, in_groups, unpack};

/// The scale and the minimum of each group of a Q2_K block.
#[inline(always)]
pub fn q2_k_factors(block: &[u8]) -> [[f32; 2]; 16] {
    let (steps, mut factors) = ([f16_at(block, 80), f16_at(block, 82)], [[0.0; 2]; 16]);
    for (factors, byte) in factors.iter_mut().zip(block) {
        *factors = [steps[0] * f32::from(byte & 15), steps[1] * f32::from(byte >> 4)];
    }
    factors
}

/// The scale and the minimum of each group of a Q4_K or Q5_K block. Each has six bits: those of the first
/// four groups are whole, and the others are a nibble under the two bits that the first ones leave free.
#[inline(always)]
pub fn q4_k_factors(block: &[u8]) -> [[f32; 2]; 8] {
    let mut factors = [[0.0; 2]; 8];
    for kind in 0..2 {
        let step = f16_at(block, 2 * kind);
        for group in 0..4 {
            let (first, nibble) = (block[4 + 4 * kind + group], block[12 + group] >> (4 * kind) & 15);
            factors[group][kind] = step * f32::from(first & 63);
            factors[4 + group][kind] = step * f32::from(first >> 6 << 4 | nibble);
        }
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
fn around_zero(codes: [u8; 256], zero: f32, scales: [f32; 16], out: &mut [f32; 256]) {
    in_groups(&codes, &scales, out, |code, scale| scale * (f32::from(code) - zero));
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
    let codes = join(unpack::<256, 2, 32>(&block[32..]), unpack::<256, 1, 32>(block), 2);
    around_zero(codes, 4.0, q3_k_scales(block), out);
}

#[inline(always)]
pub fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    above_minimums(unpack::<256, 4, 32>(&block[16..]), &q4_k_factors(block), out);
}

#[inline(always)]
pub fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    let codes = join(unpack::<256, 4, 32>(&block[48..]), unpack::<256, 1, 32>(&block[16..]), 4);
    above_minimums(codes, &q4_k_factors(block), out);
}

#[inline(always)]
pub fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let codes = join(unpack::<256, 4, 64>(block), unpack::<256, 2, 32>(&block[128..]), 4);
    around_zero(codes, 32.0, q6_k_scales(block), out);
}
