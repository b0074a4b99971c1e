//! ggml's IQ formats, whose codes select entries of a codebook. An octet is eight consecutive values.

use super::floats::f16;
use super::{f16_at, in_groups, u16_at, u32_at, unpack};

type Octets = [[i8; 8]; 32];

/// For each byte, −1 where its bit is set and 1 elsewhere.
const SIGNS: [[i8; 8]; 256] = {
    let (mut signs, mut bit) = ([[1; 8]; 256], 0);
    while bit < 256 * 8 {
        signs[bit / 8][bit % 8] -= 2 * ((bit / 8) >> (bit % 8) & 1) as i8;
        bit += 1;
    }
    signs
};

/// Seven signs are stored, and the eighth makes the number of negative values even.
#[inline(always)]
fn with_parity(signs: u32) -> [i8; 8] {
    SIGNS[((signs & 127) | (signs & 127).count_ones() << 7) as usize & 255]
}

#[inline(always)]
fn entry<const N: usize>(codebook: &[i8], code: usize) -> [i8; N] {
    codebook.as_chunks().0[code]
}

#[inline(always)]
fn nibble(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 2] >> (index % 2 * 4) & 15
}

/// A group whose code is n has a scale of 2n + 1 steps.
#[inline(always)]
fn odd_steps<const GROUPS: usize>(step: f32, codes: [u8; GROUPS]) -> [f32; GROUPS] {
    let mut scales = [0.0; GROUPS];
    for group in 0..GROUPS {
        scales[group] = step * (2.0 * f32::from(codes[group]) + 1.0);
    }
    scales
}

#[inline(always)]
fn signed(magnitudes: &[i8], signs: &Octets, scales: &[f32], out: &mut [f32; 256]) {
    let mut values = [0; 256];
    for (i, value) in values.iter_mut().enumerate() {
        *value = magnitudes[i].wrapping_mul(signs.as_flattened()[i]);
    }
    in_groups(&values, scales, out, |value, scale| scale * f32::from(value));
}

/// IQ1 moves each octet of ternary values up or down by an eighth. `scales` are those of an eighth.
#[inline(always)]
fn shifted(ternary: &Octets, shifts: &Octets, scales: &[f32], out: &mut [f32; 256]) {
    let mut eighths = [0; 256];
    for (i, eighths) in eighths.iter_mut().enumerate() {
        *eighths = (ternary.as_flattened()[i] << 3).wrapping_add(shifts.as_flattened()[i]);
    }
    in_groups(&eighths, scales, out, |eighths, scale| scale * f32::from(eighths));
}

#[inline(always)]
fn shift(is_down: bool) -> [i8; 8] {
    SIGNS[255 * usize::from(is_down)]
}

#[inline(always)]
pub fn iq1_s(block: &[u8; 50], codebook: &[i8], out: &mut [f32; 256]) {
    let (mut ternary, mut shifts, mut scales) = ([[0; 8]; 32], [[0; 8]; 32], [0; 8]);
    for (group, scale) in scales.iter_mut().enumerate() {
        let word = u16_at(block, 34 + 2 * group);
        *scale = (word >> 12 & 7) as u8;
        for i in 0..4 {
            let code = usize::from(block[2 + 4 * group + i]) | usize::from(word >> (3 * i) & 7) << 8;
            (ternary[4 * group + i], shifts[4 * group + i]) = (entry(codebook, code), shift(word >> 15 == 1));
        }
    }
    shifted(&ternary, &shifts, &odd_steps(f16_at(block, 0) / 8.0, scales), out);
}

#[inline(always)]
pub fn iq1_m(block: &[u8; 56], codebook: &[i8], out: &mut [f32; 256]) {
    let (mut ternary, mut shifts, mut scales, mut step) = ([[0; 8]; 32], [[0; 8]; 32], [0; 16], 0);
    for octet in 0..32 {
        let high = nibble(&block[32..], octet);
        ternary[octet] = entry(codebook, usize::from(block[octet]) | usize::from(high & 7) << 8);
        shifts[octet] = shift(high >= 8);
    }
    // Each of the last four u16 holds four scales under one nibble of the f16.
    for quarter in 0..4 {
        let word = u16_at(block, 48 + 2 * quarter);
        step |= word >> 12 << (4 * quarter);
        for i in 0..4 {
            scales[4 * quarter + i] = (word >> (3 * i) & 7) as u8;
        }
    }
    shifted(&ternary, &shifts, &odd_steps(f16(step) / 8.0, scales), out);
}

/// In IQ2_XXS and IQ3_XXS, each group has a word with the signs of its four octets, then its scale.
#[inline(always)]
fn signs_and_scales(words: &[u8], stride: usize) -> (Octets, [u8; 8]) {
    let (mut signs, mut scales) = ([[0; 8]; 32], [0; 8]);
    for (group, scale) in scales.iter_mut().enumerate() {
        let word = u32_at(words, stride * group);
        *scale = (word >> 28) as u8;
        for i in 0..4 {
            signs[4 * group + i] = with_parity(word >> (7 * i));
        }
    }
    (signs, scales)
}

#[inline(always)]
pub fn iq2_xxs(block: &[u8; 66], codebook: &[i8], out: &mut [f32; 256]) {
    let (mut magnitudes, (signs, scales)) = ([[0; 8]; 32], signs_and_scales(&block[6..], 8));
    for (octet, magnitudes) in magnitudes.iter_mut().enumerate() {
        *magnitudes = entry(codebook, block[2 + octet / 4 * 8 + octet % 4].into());
    }
    signed(magnitudes.as_flattened(), &signs, &odd_steps(f16_at(block, 0) / 8.0, scales), out);
}

#[inline(always)]
pub fn iq2_xs(block: &[u8; 74], codebook: &[i8], out: &mut [f32; 256]) {
    let (mut magnitudes, mut signs) = ([[0; 8]; 32], [[0; 8]; 32]);
    for octet in 0..32 {
        let word = u16_at(block, 2 + 2 * octet);
        magnitudes[octet] = entry(codebook, usize::from(word & 511));
        signs[octet] = with_parity(u32::from(word >> 9));
    }
    let scales = odd_steps(f16_at(block, 0) / 8.0, unpack::<16, 4, 1>(&block[66..]));
    signed(magnitudes.as_flattened(), &signs, &scales, out);
}

#[inline(always)]
pub fn iq2_s(block: &[u8; 82], codebook: &[i8], out: &mut [f32; 256]) {
    let (mut magnitudes, mut signs) = ([[0; 8]; 32], [[0; 8]; 32]);
    for octet in 0..32 {
        let high = block[66 + octet / 4] >> (octet % 4 * 2) & 3;
        magnitudes[octet] = entry(codebook, usize::from(block[2 + octet]) | usize::from(high) << 8);
        signs[octet] = SIGNS[usize::from(block[34 + octet])];
    }
    let scales = odd_steps(f16_at(block, 0) / 8.0, unpack::<16, 4, 1>(&block[74..]));
    signed(magnitudes.as_flattened(), &signs, &scales, out);
}

#[inline(always)]
pub fn iq3_xxs(block: &[u8; 98], codebook: &[i8], out: &mut [f32; 256]) {
    let (mut magnitudes, (signs, scales)) = ([[0; 4]; 64], signs_and_scales(&block[66..], 4));
    for (quartet, magnitudes) in magnitudes.iter_mut().enumerate() {
        *magnitudes = entry(codebook, block[2 + quartet].into());
    }
    signed(magnitudes.as_flattened(), &signs, &odd_steps(f16_at(block, 0) / 4.0, scales), out);
}

#[inline(always)]
pub fn iq3_s(block: &[u8; 110], codebook: &[i8], out: &mut [f32; 256]) {
    let (mut magnitudes, mut signs) = ([[0; 4]; 64], [[0; 8]; 32]);
    for group in 0..8 {
        for i in 0..8 {
            let code = usize::from(block[2 + 8 * group + i]) | usize::from(block[66 + group] >> i & 1) << 8;
            magnitudes[8 * group + i] = entry(codebook, code);
        }
        for octet in 4 * group..4 * group + 4 {
            signs[octet] = SIGNS[usize::from(block[74 + octet])];
        }
    }
    let scales = odd_steps(f16_at(block, 0), unpack::<8, 4, 1>(&block[106..]));
    signed(magnitudes.as_flattened(), &signs, &scales, out);
}

/// Nibbles that each select one of 16 levels.
#[inline(always)]
fn levels(nibbles: &[u8], codebook: &[i8], scale: f32, out: &mut [f32; 32]) {
    let (levels, mut values) = (&codebook[..16], [0; 32]);
    for (i, &byte) in nibbles[..16].iter().enumerate() {
        (values[i], values[16 + i]) = (levels[usize::from(byte & 15)], levels[usize::from(byte >> 4)]);
    }
    in_groups(&values, &[scale], out, |value, scale| scale * f32::from(value));
}

#[inline(always)]
pub fn iq4_nl(block: &[u8; 18], codebook: &[i8], out: &mut [f32; 32]) {
    levels(&block[2..], codebook, f16_at(block, 0), out);
}

#[inline(always)]
pub fn iq4_xs(block: &[u8; 136], codebook: &[i8], out: &mut [f32; 256]) {
    let (step, high) = (f16_at(block, 0), u16_at(block, 2));
    for (group, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let code = u16::from(nibble(&block[4..], group)) | (high >> (2 * group) & 3) << 4;
        levels(&block[8 + 16 * group..], codebook, step * (f32::from(code) - 32.0), out);
    }
}
