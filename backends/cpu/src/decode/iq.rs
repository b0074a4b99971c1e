//! ggml's IQ formats, whose codes select entries of a codebook. An octet is eight consecutive values.

use super::floats::f16;
use super::{f16_at, u16_at, u32_at, unpack};

#[inline(always)]
fn octets(out: &mut [f32; 256]) -> impl Iterator<Item = (usize, &mut [f32; 8])> {
    out.as_chunks_mut().0.iter_mut().enumerate()
}

#[inline(always)]
fn entry<const N: usize>(codebook: &[i8], code: usize) -> [i8; N] {
    codebook.as_chunks().0[code]
}

/// An IQ3 octet is two entries of four.
#[inline(always)]
fn two_entries(codebook: &[i8], first: usize, second: usize) -> [i8; 8] {
    let mut both = [0; 8];
    both[..4].copy_from_slice(&entry::<4>(codebook, first));
    both[4..].copy_from_slice(&entry::<4>(codebook, second));
    both
}

/// Seven signs are stored, and the eighth makes the number of negative values even.
#[inline(always)]
fn with_parity(signs: u32) -> u32 {
    signs & 127 | (signs & 127).count_ones() << 7
}

#[inline(always)]
fn signed(magnitudes: [i8; 8], signs: u32, scale: f32, out: &mut [f32; 8]) {
    for i in 0..8 {
        let sign = signs << (31 - i) & 1 << 31;
        out[i] = f32::from_bits((scale * f32::from(magnitudes[i])).to_bits() ^ sign);
    }
}

/// An IQ1 octet: ternary values, all moved up or down by an eighth.
#[inline(always)]
fn shifted(values: [i8; 8], is_down: bool, scale: f32, out: &mut [f32; 8]) {
    let shift = if is_down { -0.125 } else { 0.125 };
    for i in 0..8 {
        out[i] = scale * (f32::from(values[i]) + shift);
    }
}

/// The scale that a group's code `n` stands for is 2n + 1 steps.
#[inline(always)]
fn odd(code: impl Into<u32>) -> f32 {
    (2 * code.into() + 1) as f32
}

#[inline(always)]
fn nibble(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 2] >> (index % 2 * 4) & 15
}

#[inline(always)]
pub fn iq1_s(block: &[u8; 50], codebook: &[i8], out: &mut [f32; 256]) {
    let step = f16_at(block, 0);
    for (octet, out) in octets(out) {
        let group = u16_at(block, 34 + octet / 4 * 2);
        let code = usize::from(block[2 + octet]) | usize::from(group >> (octet % 4 * 3) & 7) << 8;
        shifted(entry(codebook, code), group >> 15 == 1, step * odd(group >> 12 & 7), out);
    }
}

#[inline(always)]
pub fn iq1_m(block: &[u8; 56], codebook: &[i8], out: &mut [f32; 256]) {
    // Each of the last four u16 holds four scales under one nibble of the f16.
    let step = (0..4).fold(0, |step, word| step | u16_at(block, 48 + 2 * word) >> 12 << (4 * word));
    let step = f16(step);
    for (octet, out) in octets(out) {
        let high = nibble(&block[32..], octet);
        let code = usize::from(block[octet]) | usize::from(high & 7) << 8;
        let scale = u16_at(block, 48 + octet / 8 * 2) >> (octet / 2 % 4 * 3) & 7;
        shifted(entry(codebook, code), high >= 8, step * odd(scale), out);
    }
}

#[inline(always)]
pub fn iq2_xxs(block: &[u8; 66], codebook: &[i8], out: &mut [f32; 256]) {
    let step = f16_at(block, 0) / 8.0;
    for (octet, out) in octets(out) {
        let group = &block[2 + octet / 4 * 8..];
        let (code, word) = (group[octet % 4].into(), u32_at(group, 4));
        signed(entry(codebook, code), with_parity(word >> (octet % 4 * 7)), step * odd(word >> 28), out);
    }
}

#[inline(always)]
pub fn iq2_xs(block: &[u8; 74], codebook: &[i8], out: &mut [f32; 256]) {
    let step = f16_at(block, 0) / 8.0;
    for (octet, out) in octets(out) {
        let (word, scale) = (u16_at(block, 2 + 2 * octet), step * odd(nibble(&block[66..], octet / 2)));
        signed(entry(codebook, usize::from(word & 511)), with_parity(u32::from(word >> 9)), scale, out);
    }
}

#[inline(always)]
pub fn iq2_s(block: &[u8; 82], codebook: &[i8], out: &mut [f32; 256]) {
    let step = f16_at(block, 0) / 8.0;
    for (octet, out) in octets(out) {
        let high = block[66 + octet / 4] >> (octet % 4 * 2) & 3;
        let code = usize::from(block[2 + octet]) | usize::from(high) << 8;
        let scale = step * odd(nibble(&block[74..], octet / 2));
        signed(entry(codebook, code), block[34 + octet].into(), scale, out);
    }
}

#[inline(always)]
pub fn iq3_xxs(block: &[u8; 98], codebook: &[i8], out: &mut [f32; 256]) {
    let step = f16_at(block, 0) / 4.0;
    for (octet, out) in octets(out) {
        let magnitudes = two_entries(codebook, block[2 + 2 * octet].into(), block[3 + 2 * octet].into());
        let word = u32_at(block, 66 + octet / 4 * 4);
        signed(magnitudes, with_parity(word >> (octet % 4 * 7)), step * odd(word >> 28), out);
    }
}

#[inline(always)]
pub fn iq3_s(block: &[u8; 110], codebook: &[i8], out: &mut [f32; 256]) {
    let step = f16_at(block, 0);
    let code = |index: usize| {
        usize::from(block[2 + index]) | usize::from(block[66 + index / 8] >> (index % 8) & 1) << 8
    };
    for (octet, out) in octets(out) {
        let magnitudes = two_entries(codebook, code(2 * octet), code(2 * octet + 1));
        signed(magnitudes, block[74 + octet].into(), step * odd(nibble(&block[106..], octet / 4)), out);
    }
}

/// 32 nibbles, each of which selects one of 16 levels.
#[inline(always)]
fn levels(nibbles: &[u8], codebook: &[i8], scale: f32, out: &mut [f32; 32]) {
    let (levels, codes) = (entry::<16>(codebook, 0), unpack::<32, 4, 16>(nibbles));
    for i in 0..32 {
        out[i] = scale * f32::from(levels[usize::from(codes[i] & 15)]);
    }
}

#[inline(always)]
pub fn iq4_nl(block: &[u8; 18], codebook: &[i8], out: &mut [f32; 32]) {
    levels(&block[2..], codebook, f16_at(block, 0), out);
}

#[inline(always)]
pub fn iq4_xs(block: &[u8; 136], codebook: &[i8], out: &mut [f32; 256]) {
    let (step, high) = (f16_at(block, 0), u16_at(block, 2));
    for (group, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let scale = u16::from(nibble(&block[4..], group)) | (high >> (2 * group) & 3) << 4;
        levels(&block[8 + 16 * group..], codebook, step * (f32::from(scale) - 32.0), out);
    }
}
