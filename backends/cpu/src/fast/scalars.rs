//! Reads single numbers from little-endian bytes that need not be aligned.

use layerdiff_core::Precision;

/// A 1 in each byte.
pub const EACH_BYTE: u64 = u64::MAX / 255;

/// This compiles to one load, where bytemuck's reads leave shifts of single bytes.
#[inline(always)]
fn array_at<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].as_chunks().0[0]
}

#[inline(always)]
pub fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(array_at(bytes, at))
}

#[inline(always)]
pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(array_at(bytes, at))
}

#[inline(always)]
pub fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(array_at(bytes, at))
}

#[inline(always)]
pub fn f16_at(bytes: &[u8], at: usize) -> f32 {
    f16(u16_at(bytes, at))
}

/// Value `index` of a sequence of floats, such as scales or biases.
#[inline(always)]
pub fn float_at(precision: Precision, bytes: &[u8], index: usize) -> f32 {
    match precision {
        Precision::F32 => f32::from_bits(u32_at(bytes, 4 * index)),
        Precision::F16 => f16_at(bytes, 2 * index),
        Precision::Bf16 => f32::from_bits(u32::from(u16_at(bytes, 2 * index)) << 16),
    }
}

/// A float of a sign, `EXPONENT` bits and `MANTISSA` bits that has subnormals, but no infinity or NaN.
#[inline(always)]
pub const fn minifloat<const EXPONENT: u32, const MANTISSA: u32>(code: u16) -> f32 {
    let (width, bias) = (EXPONENT + MANTISSA, (1 << (EXPONENT - 1)) - 1);
    let (sign, magnitude) = ((code as u32) >> width << 31, code as u32 & ((1 << width) - 1));
    let normal = f32::from_bits((magnitude << (23 - MANTISSA)) + ((127 - bias) << 23));
    let subnormal = magnitude as i32 as f32 / (1 << (bias + MANTISSA - 1)) as f32;
    f32::from_bits(sign | if magnitude >> MANTISSA == 0 { subnormal } else { normal }.to_bits())
}

/// The value of an f16.
#[inline(always)]
pub const fn computed_f16(code: u16) -> f32 {
    let finite = minifloat::<5, 10>(code).to_bits();
    f32::from_bits(if code & 0x7C00 == 0x7C00 { finite | 0xFF << 23 } else { finite })
}

/// Looks the value up in a table. Most blocks have an f16 scale, and converting it takes as long as the rest of the block.
#[inline(always)]
pub fn f16(code: u16) -> f32 {
    static ALL: [f32; 1 << 16] = {
        let (mut all, mut code) = ([0.0; 1 << 16], 0);
        while code < all.len() {
            all[code] = computed_f16(code as u16);
            code += 1;
        }
        all
    };
    ALL[usize::from(code)]
}
