//! ggml's first formats: 32 codes after an f16 scale and, where the name ends in 1, an f16 minimum.

use crate::fast::level::SimdLevel;
use crate::fast::scalars::f16_at;
use crate::fast::vector::{Codes, Floats, VectorAt};

#[inline(always)]
pub fn q4_0<S: SimdLevel>(block: &[u8; 18], at: VectorAt<S>) -> Floats<S> {
    let scale = f16_at(block, 0);
    at.runs::<4, 16>(&block[2..]).of_nibbles(
        #[inline(always)]
        |code| (code - 8.0) * scale,
    )
}

#[inline(always)]
pub fn q4_1<S: SimdLevel>(block: &[u8; 20], at: VectorAt<S>) -> Floats<S> {
    (at.runs::<4, 16>(&block[4..]) & 15).floats() * f16_at(block, 0) + f16_at(block, 2)
}

/// A word with the fifth bit of each code, then the nibbles.
#[inline(always)]
fn five_bits<S: SimdLevel>(bytes: &[u8], at: VectorAt<S>) -> Codes<S> {
    at.stream::<1>(bytes) << 4 & 16 | at.runs::<4, 16>(&bytes[4..]) & 15
}

#[inline(always)]
pub fn q5_0<S: SimdLevel>(block: &[u8; 22], at: VectorAt<S>) -> Floats<S> {
    (five_bits(&block[2..], at).floats() - 16.0) * f16_at(block, 0)
}

#[inline(always)]
pub fn q5_1<S: SimdLevel>(block: &[u8; 24], at: VectorAt<S>) -> Floats<S> {
    five_bits(&block[4..], at).floats() * f16_at(block, 0) + f16_at(block, 2)
}

#[inline(always)]
pub fn q8_0<S: SimdLevel>(block: &[u8; 34], at: VectorAt<S>) -> Floats<S> {
    at.signed(&block[2..]).floats() * f16_at(block, 0)
}
