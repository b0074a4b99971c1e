//! ggml's IQ formats, whose codes select entries of a codebook. An octet is eight consecutive values.

use crate::fast::level::SimdLevel;
use crate::fast::scalars::{EACH_BYTE, f16, f16_at, u16_at, u32_at, u64_at};
use crate::fast::vector::{Floats, VectorAt, code};
use crate::simd::each;

/// A block's codebook, and the scale of each 16 values.
#[derive(Clone, Copy, Default)]
pub struct ScaledCodebook<'a> {
    codebook: &'a [u8],
    scales: [f32; 16],
}

impl<'a> ScaledCodebook<'a> {
    /// A group whose code is n has a scale of 2n + 1 steps.
    #[inline(always)]
    fn new(codebook: &'a [u8], step: f32, code: impl Fn(usize) -> u32) -> Self {
        let codes: [u32; 16] = each(code);
        Self { codebook, scales: each(|group| step * (2 * codes[group] + 1).cast_signed() as f32) }
    }

    #[inline(always)]
    fn octet(&self, code: usize) -> u64 {
        u64_at(self.codebook, 8 * code)
    }

    #[inline(always)]
    fn quartets(&self, codes: [usize; 2]) -> u64 {
        u64::from(u32_at(self.codebook, 4 * codes[0])) | u64::from(u32_at(self.codebook, 4 * codes[1])) << 32
    }

    /// `octet` gives magnitudes, of which none is zero, and a byte whose set bits negate them.
    #[inline(always)]
    fn signed<S: SimdLevel>(&self, at: VectorAt<S>, octet: impl Fn(usize) -> (u64, u8)) -> Floats<S> {
        const MASKS: [u64; 256] = {
            let (mut masks, mut bit) = ([0; 256], 0);
            while bit < 256 * 8 {
                masks[bit / 8] |= (((bit / 8) >> (bit % 8) & 1) as u64 * 0xFF) << (bit % 8 * 8);
                bit += 1;
            }
            masks
        };
        let codes = at.octets(
            #[inline(always)]
            |index| {
                let (magnitudes, signs) = octet(index);
                let mask = MASKS[usize::from(signs)];
                (magnitudes ^ mask) + (mask & EACH_BYTE)
            },
        );
        codes.floats() * self.scales[at.index / 16]
    }

    /// `octet` gives ternary values, and whether they move down by an eighth, or else up. The scales are an eighth's.
    #[inline(always)]
    fn shifted<S: SimdLevel>(&self, at: VectorAt<S>, octet: impl Fn(usize) -> (u64, bool)) -> Floats<S> {
        let codes = at.octets(
            #[inline(always)]
            |index| {
                let (ternary, is_down) = octet(index);
                let from_zero = ((ternary & (3 * EACH_BYTE)) + EACH_BYTE) & (3 * EACH_BYTE);
                8 * from_zero + u64::from(!is_down) * 2 * EACH_BYTE
            },
        );
        (codes.floats() - 9.0) * self.scales[at.index / 16]
    }
}

/// Seven signs are stored, and the eighth makes the number of negative values even.
#[inline(always)]
fn with_parity(signs: u32) -> u8 {
    const ALL: [u8; 128] = {
        let (mut all, mut signs) = ([0; 128], 0);
        while signs < all.len() {
            all[signs] = (signs | (signs.count_ones() as usize) << 7) as u8;
            signs += 1;
        }
        all
    };
    ALL[signs as usize % 128]
}

#[inline(always)]
pub fn iq1_s_factors<'a>(block: &[u8; 50], codebook: &'a [u8]) -> ScaledCodebook<'a> {
    ScaledCodebook::new(codebook, f16_at(block, 0) / 8.0, |group| {
        u32::from(block[35 + group / 2 * 2] >> 4 & 7)
    })
}

#[inline(always)]
pub fn iq1_s<S: SimdLevel>(block: &[u8; 50], at: VectorAt<S>, factors: &ScaledCodebook) -> Floats<S> {
    let word = usize::from(u16_at(block, 34 + at.index / 32 * 2));
    factors.shifted(at, |octet| {
        (factors.octet(usize::from(block[2 + octet]) | (word >> (octet % 4 * 3) & 7) << 8), word >> 15 == 1)
    })
}

/// Each of the last four u16 holds four scales under one nibble of the f16.
#[inline(always)]
pub fn iq1_m_factors<'a>(block: &[u8; 56], codebook: &'a [u8]) -> ScaledCodebook<'a> {
    let word = |quarter: usize| u16_at(block, 48 + 2 * quarter);
    let step = f16(word(0) >> 12 | word(1) >> 12 << 4 | word(2) >> 12 << 8 | word(3) >> 12 << 12);
    ScaledCodebook::new(codebook, step / 8.0, |group| u32::from(word(group / 4)) >> (group % 4 * 3) & 7)
}

#[inline(always)]
pub fn iq1_m<S: SimdLevel>(block: &[u8; 56], at: VectorAt<S>, factors: &ScaledCodebook) -> Floats<S> {
    factors.shifted(at, |octet| {
        let high = code::<4, 1>(&block[32..], octet);
        (factors.octet(usize::from(block[octet]) | usize::from(high & 7) << 8), high >= 8)
    })
}

/// In IQ2_XXS and IQ3_XXS, each 32 values have a word with the signs of their four octets, then their scale.
#[inline(always)]
pub fn iq2_xxs_factors<'a>(block: &[u8; 66], codebook: &'a [u8]) -> ScaledCodebook<'a> {
    ScaledCodebook::new(codebook, f16_at(block, 0) / 8.0, |group| u32::from(block[9 + group / 2 * 8] >> 4))
}

#[inline(always)]
pub fn iq2_xxs<S: SimdLevel>(block: &[u8; 66], at: VectorAt<S>, factors: &ScaledCodebook) -> Floats<S> {
    let (first, signs) = (2 + at.index / 32 * 8, u32_at(block, 6 + at.index / 32 * 8));
    factors.signed(at, |octet| {
        (factors.octet(block[first + octet % 4].into()), with_parity(signs >> (octet % 4 * 7)))
    })
}

#[inline(always)]
pub fn iq3_xxs_factors<'a>(block: &[u8; 98], codebook: &'a [u8]) -> ScaledCodebook<'a> {
    ScaledCodebook::new(codebook, f16_at(block, 0) / 4.0, |group| u32::from(block[69 + group / 2 * 4] >> 4))
}

#[inline(always)]
pub fn iq3_xxs<S: SimdLevel>(block: &[u8; 98], at: VectorAt<S>, factors: &ScaledCodebook) -> Floats<S> {
    let signs = u32_at(block, 66 + at.index / 32 * 4);
    factors.signed(at, |octet| {
        let codes = [block[2 + 2 * octet].into(), block[3 + 2 * octet].into()];
        (factors.quartets(codes), with_parity(signs >> (octet % 4 * 7)))
    })
}

/// IQ2_XS and IQ2_S end in a nibble for each 16 values.
#[inline(always)]
pub fn iq2_factors<'a, const BYTES: usize>(block: &[u8; BYTES], codebook: &'a [u8]) -> ScaledCodebook<'a> {
    ScaledCodebook::new(codebook, f16_at(block, 0) / 8.0, |group| {
        code::<4, 1>(&block[BYTES - 8..], group).into()
    })
}

#[inline(always)]
pub fn iq2_xs<S: SimdLevel>(block: &[u8; 74], at: VectorAt<S>, factors: &ScaledCodebook) -> Floats<S> {
    factors.signed(at, |octet| {
        let word = u16_at(block, 2 + 2 * octet);
        (factors.octet(usize::from(word & 511)), with_parity(u32::from(word >> 9)))
    })
}

#[inline(always)]
pub fn iq2_s<S: SimdLevel>(block: &[u8; 82], at: VectorAt<S>, factors: &ScaledCodebook) -> Floats<S> {
    factors.signed(at, |octet| {
        let high = usize::from(code::<2, 1>(&block[66..], octet));
        (factors.octet(usize::from(block[2 + octet]) | high << 8), block[34 + octet])
    })
}

#[inline(always)]
pub fn iq3_s_factors<'a>(block: &[u8; 110], codebook: &'a [u8]) -> ScaledCodebook<'a> {
    ScaledCodebook::new(codebook, f16_at(block, 0), |group| code::<4, 1>(&block[106..], group / 2).into())
}

#[inline(always)]
pub fn iq3_s<S: SimdLevel>(block: &[u8; 110], at: VectorAt<S>, factors: &ScaledCodebook) -> Floats<S> {
    let high = usize::from(block[66 + at.index / 32]);
    let code = |quartet: usize| usize::from(block[2 + quartet]) | (high >> (quartet % 8) & 1) << 8;
    factors.signed(at, |octet| (factors.quartets([code(2 * octet), code(2 * octet + 1)]), block[74 + octet]))
}

/// The 16 levels of IQ4.
#[inline(always)]
pub fn levels(codebook: &[u8]) -> [f32; 16] {
    let codebook = &codebook[..16];
    each(|code| codebook[code].cast_signed().into())
}

#[inline(always)]
pub fn iq4_nl<S: SimdLevel>(block: &[u8; 18], at: VectorAt<S>, levels: &[f32; 16]) -> Floats<S> {
    at.runs::<4, 16>(&block[2..]).among(levels) * f16_at(block, 0)
}

#[inline(always)]
pub fn iq4_xs<S: SimdLevel>(block: &[u8; 136], at: VectorAt<S>, levels: &[f32; 16]) -> Floats<S> {
    let steps = code::<4, 1>(&block[4..], at.index / 32) | code::<2, 1>(&block[2..], at.index / 32) << 4;
    at.runs::<4, 16>(&block[8..]).among(levels) * (f16_at(block, 0) * (f32::from(steps) - 32.0))
}
