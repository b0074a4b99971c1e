//! ggml's first formats: 32 codes after an f16 scale and, where the name ends in 1, an f16 minimum.

use super::f16_at;
use crate::fast::lanes::{At, Codes, Values};
use crate::fast::widen::Widen;

#[inline(always)]
pub fn q4_0<S: Widen>(block: &[u8; 18], at: At<S>) -> Values<S> {
    let scale = f16_at(block, 0);
    at.runs::<4, 16>(&block[2..]).of_nibbles(
        #[inline(always)]
        |code| (code - 8.0) * scale,
    )
}

#[inline(always)]
pub fn q4_1<S: Widen>(block: &[u8; 20], at: At<S>) -> Values<S> {
    (at.runs::<4, 16>(&block[4..]) & 15).values() * f16_at(block, 0) + f16_at(block, 2)
}

/// A word with the fifth bit of each code, then the nibbles.
#[inline(always)]
fn five_bits<S: Widen>(bytes: &[u8], at: At<S>) -> Codes<S> {
    at.stream::<1>(bytes) << 4 & 16 | at.runs::<4, 16>(&bytes[4..]) & 15
}

#[inline(always)]
pub fn q5_0<S: Widen>(block: &[u8; 22], at: At<S>) -> Values<S> {
    (five_bits(&block[2..], at).values() - 16.0) * f16_at(block, 0)
}

#[inline(always)]
pub fn q5_1<S: Widen>(block: &[u8; 24], at: At<S>) -> Values<S> {
    five_bits(&block[4..], at).values() * f16_at(block, 0) + f16_at(block, 2)
}

#[inline(always)]
pub fn q8_0<S: Widen>(block: &[u8; 34], at: At<S>) -> Values<S> {
    at.signed(&block[2..]).values() * f16_at(block, 0)
}
