//! ggml's formats for ternary and binary models. A TQ block has 256 values of −1, 0 or 1, then one f16 scale.

use crate::fast::level::SimdLevel;
use crate::fast::scalars::{EACH_BYTE, f16_at, u32_at, u64_at};
use crate::fast::vector::{Floats, VectorAt};

/// Runs of 32, 16 and 4 bytes. A byte is a fraction of 256, and its first digits in base 3 are the codes.
#[inline(always)]
pub fn tq1_0<S: SimdLevel>(block: &[u8; 54], at: VectorAt<S>) -> Floats<S> {
    const POWERS: [usize; 5] = [1, 3, 9, 27, 81];
    let shifted = match at.index {
        ..160 => at.octets(|octet| u64_at(block, octet % 4 * 8)) * POWERS[at.index / 32],
        160..240 => at.octets(|octet| u64_at(block, 32 + octet % 2 * 8)) * POWERS[at.index / 16 - 10],
        _ => {
            let powers = |octet: usize| (EACH_BYTE >> 32) * (3 << 32 | 1) * POWERS[octet % 2 * 2] as u64;
            at.octets(|_| u64::from(u32_at(block, 48)) * (1 << 32 | 1)) * at.octets(powers)
        }
    };
    ((((shifted & 255) * 3) >> 8).floats() - 1.0) * f16_at(block, 52)
}

#[inline(always)]
pub fn tq2_0<S: SimdLevel>(block: &[u8; 66], at: VectorAt<S>) -> Floats<S> {
    ((at.runs::<2, 32>(block) & 3).floats() - 1.0) * f16_at(block, 64)
}

/// An f16 scale, then a bit for each of 128 values, which are −1 or 1.
#[inline(always)]
pub fn q1_0<S: SimdLevel>(block: &[u8; 18], at: VectorAt<S>) -> Floats<S> {
    ((at.stream::<1>(&block[2..]) << 1 & 2).floats() - 1.0) * f16_at(block, 0)
}

/// An f16 scale, then two bits for each of 64 values, which are −1, 0, 1 or 2.
#[inline(always)]
pub fn q2_0<S: SimdLevel>(block: &[u8; 18], at: VectorAt<S>) -> Floats<S> {
    ((at.stream::<2>(&block[2..]) & 3).floats() - 1.0) * f16_at(block, 0)
}
