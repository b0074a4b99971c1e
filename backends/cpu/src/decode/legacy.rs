//! ggml's first formats: 32 codes after an f16 scale and, where the name ends in 1, an f16 minimum.

use super::{f16_at, u32_at, unpack};

#[inline(always)]
pub fn q4_1(block: &[u8; 20], out: &mut [f32; 32]) {
    let (scale, minimum, codes) = (f16_at(block, 0), f16_at(block, 2), unpack::<32, 4, 16>(&block[4..]));
    for i in 0..32 {
        out[i] = scale * f32::from(codes[i]) + minimum;
    }
}

/// A word with the fifth bit of each code, then the nibbles.
#[inline(always)]
fn five_bit_codes(bytes: &[u8]) -> [f32; 32] {
    let (high, low, mut codes) = (u32_at(bytes, 0), unpack::<32, 4, 16>(&bytes[4..]), [0.0; 32]);
    for i in 0..32 {
        codes[i] = f32::from(low[i]) + if high & 1 << i == 0 { 0.0 } else { 16.0 };
    }
    codes
}

#[inline(always)]
pub fn q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let (scale, codes) = (f16_at(block, 0), five_bit_codes(&block[2..]));
    for i in 0..32 {
        out[i] = scale * (codes[i] - 16.0);
    }
}

#[inline(always)]
pub fn q5_1(block: &[u8; 24], out: &mut [f32; 32]) {
    let (scale, minimum, codes) = (f16_at(block, 0), f16_at(block, 2), five_bit_codes(&block[4..]));
    for i in 0..32 {
        out[i] = scale * codes[i] + minimum;
    }
}
