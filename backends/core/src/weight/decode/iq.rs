//! ggml's IQ formats, whose codes select entries of a codebook. Each function takes a block, and gives its value `i`.
//!
//! An entry has eight values in IQ1 and IQ2, four in IQ3 and one in IQ4. `d` is the block's f16 scale, as in ggml.

use super::numbers::{binary16, f16, field, interleaved, parts, word16, word32};

/// The scale of a group whose code is `n` is `2n + 1` times a step.
fn odd(n: impl Into<u32>) -> f32 {
    (2 * n.into() + 1) as f32
}

/// −1 if the bit is set.
fn sign(bit: impl Into<u32>) -> f32 {
    1.0 - 2.0 * bit.into() as f32
}

/// The sign of value `i` of eight. Seven signs are stored, and the eighth makes the number of negative values even.
fn sign_of_seven(stored: u32, i: usize) -> f32 {
    let seven = stored % 128;
    sign(if i < 7 { seven >> i & 1 } else { seven.count_ones() % 2 })
}

/// Each 32 values have a u16: three more bits for each of their four codes, a scale of three bits, and the sign of an
/// eighth that is added to each value.
pub fn iq1_s(block: &[u8], codebook: &[i8]) -> impl Fn(usize) -> f32 {
    let [d, low, groups] = parts(block, [2, 32, 16]);
    let d = f16(d);
    move |i| {
        let group = word16(groups, i / 32);
        let code = usize::from(low[i / 8]) + 256 * usize::from(group >> (i / 8 % 4 * 3) & 7);
        d * odd(group >> 12 & 7) * (f32::from(codebook[8 * code + i % 8]) + sign(group >> 15) / 8.0)
    }
}

/// Each code has a nibble: three more bits, and the sign of the eighth. Each 64 values have a u16: four scales of three
/// bits, and one nibble of `d`.
pub fn iq1_m(block: &[u8], codebook: &[i8]) -> impl Fn(usize) -> f32 {
    let [low, nibbles, scales] = parts(block, [32, 16, 8]);
    let d = binary16((0..4).map(|j| word16(scales, j) >> 12 << (4 * j)).sum());
    move |i| {
        let (nibble, scale) = (field(nibbles, 4, i / 8), word16(scales, i / 64) >> (i / 16 % 4 * 3) & 7);
        let code = usize::from(low[i / 8]) + 256 * usize::from(nibble % 8);
        d * odd(scale) * (f32::from(codebook[8 * code + i % 8]) + sign(nibble / 8) / 8.0)
    }
}

/// Each 32 values have four bytes of codes, then a u32: seven signs for each code, and a scale of four bits.
pub fn iq2_xxs(block: &[u8], codebook: &[i8]) -> impl Fn(usize) -> f32 {
    let [d, groups] = parts(block, [2, 64]);
    let d = f16(d);
    move |i| {
        let (group, entry) = (&groups[i / 32 * 8..], i / 8 % 4);
        let (code, rest) = (usize::from(group[entry]), word32(group, 1));
        let sign = sign_of_seven(rest >> (7 * entry), i % 8);
        d * odd(rest >> 28) / 8.0 * f32::from(codebook[8 * code + i % 8]) * sign
    }
}

/// Each eight values have a u16: a code of nine bits, and seven signs. Each 16 values have a scale of four bits.
pub fn iq2_xs(block: &[u8], codebook: &[i8]) -> impl Fn(usize) -> f32 {
    let [d, entries, scales] = parts(block, [2, 64, 8]);
    let d = f16(d);
    move |i| {
        let entry = word16(entries, i / 8);
        let (code, sign) = (usize::from(entry % 512), sign_of_seven((entry / 512).into(), i % 8));
        d * odd(field(scales, 4, i / 16)) / 8.0 * f32::from(codebook[8 * code + i % 8]) * sign
    }
}

/// Codes have ten bits, each value has a sign, and each 16 values have a scale of four bits.
pub fn iq2_s(block: &[u8], codebook: &[i8]) -> impl Fn(usize) -> f32 {
    let [d, low, signs, high, scales] = parts(block, [2, 32, 32, 8, 8]);
    let d = f16(d);
    move |i| {
        let code = usize::from(low[i / 8]) + 256 * usize::from(field(high, 2, i / 8));
        let scale = d * odd(field(scales, 4, i / 16)) / 8.0;
        scale * f32::from(codebook[8 * code + i % 8]) * sign(field(signs, 1, i))
    }
}

/// Codes have a byte. Each 32 values have a u32: seven signs for each eight values, and a scale of four bits.
pub fn iq3_xxs(block: &[u8], codebook: &[i8]) -> impl Fn(usize) -> f32 {
    let [d, codes, groups] = parts(block, [2, 64, 32]);
    let d = f16(d);
    move |i| {
        let (code, group) = (usize::from(codes[i / 4]), word32(groups, i / 32));
        let sign = sign_of_seven(group >> (i / 8 % 4 * 7), i % 8);
        d * odd(group >> 28) / 4.0 * f32::from(codebook[4 * code + i % 4]) * sign
    }
}

/// Codes have nine bits, each value has a sign, and each 32 values have a scale of four bits.
pub fn iq3_s(block: &[u8], codebook: &[i8]) -> impl Fn(usize) -> f32 {
    let [d, low, high, signs, scales] = parts(block, [2, 64, 8, 32, 4]);
    let d = f16(d);
    move |i| {
        let code = usize::from(low[i / 4]) + 256 * usize::from(field(high, 1, i / 4));
        d * odd(field(scales, 4, i / 32)) * f32::from(codebook[4 * code + i % 4]) * sign(field(signs, 1, i))
    }
}

pub fn iq4_nl(block: &[u8], codebook: &[i8]) -> impl Fn(usize) -> f32 {
    let [d, codes] = parts(block, [2, 16]);
    let d = f16(d);
    move |i| d * f32::from(codebook[usize::from(interleaved(codes, 4, 16, i))])
}

/// Each 32 values have a scale of 6 bits, which counts from −32.
pub fn iq4_xs(block: &[u8], codebook: &[i8]) -> impl Fn(usize) -> f32 {
    let [d, scales_high, scales_low, codes] = parts(block, [2, 2, 4, 128]);
    let d = f16(d);
    move |i| {
        let scale = field(scales_low, 4, i / 32) + 16 * field(scales_high, 2, i / 32);
        d * (f32::from(scale) - 32.0) * f32::from(codebook[usize::from(interleaved(codes, 4, 16, i))])
    }
}
