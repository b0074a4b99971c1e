//! Vectors with operators, so that a decoder reads like its format's formula.

use std::ops::{Add, BitAnd, BitOr, Mul, Shl, Shr, Sub};

use layerdiff_core::Precision;
use pulp::bytemuck::pod_read_unaligned;

use crate::fast::level::SimdLevel;

/// A SIMD vector of 32-bit integers. The first field proves that the processor has the instructions.
#[derive(Clone, Copy)]
pub(crate) struct Codes<S: SimdLevel>(pub S, pub S::u32s);

/// A SIMD vector of f32.
#[derive(Clone, Copy)]
pub(crate) struct Floats<S: SimdLevel>(pub S, pub S::f32s);

/// An operator between a vector and one number.
macro_rules! operators {
    ($vector:ident, $number:ty, $splat:ident: $($trait:ident $method:ident $instruction:ident),*) => {$(
        impl<S: SimdLevel> $trait<$number> for $vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, number: $number) -> Self {
                Self(self.0, self.0.$instruction(self.1, self.0.$splat(number as _)))
            }
        }
    )*};
}

operators!(Codes, usize, splat_u32s: BitAnd bitand and_u32s, Mul mul mul_u32s);
operators!(Codes, usize, splat_u32s: Shl shl wrapping_dyn_shl_u32s, Shr shr wrapping_dyn_shr_u32s);
operators!(Floats, f32, splat_f32s: Add add add_f32s, Sub sub sub_f32s, Mul mul mul_f32s);

impl<S: SimdLevel> BitOr for Codes<S> {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0, self.0.or_u32s(self.1, other.1))
    }
}

impl<S: SimdLevel> Mul for Codes<S> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self(self.0, self.0.mul_u32s(self.1, other.1))
    }
}

impl<S: SimdLevel> Floats<S> {
    /// `self * factor + term`, where f32 must hold the product exactly. One instruction then has the bits of two.
    #[inline(always)]
    pub fn exact_mul_add(self, factor: f32, term: f32) -> Self {
        Self(self.0, self.0.mul_add_e_f32s(self.1, self.0.splat_f32s(factor), self.0.splat_f32s(term)))
    }
}

impl<S: SimdLevel> Codes<S> {
    /// Converts each lane, which is read as a signed integer.
    #[inline(always)]
    pub fn floats(self) -> Floats<S> {
        Floats(self.0, self.0.floats(self.1))
    }

    /// The one of `levels` that the lowest four bits of each lane select.
    #[inline(always)]
    pub fn among(self, levels: &[f32; 16]) -> Floats<S> {
        Floats(self.0, self.0.look_up(self.1, levels))
    }

    /// The `value` of the lowest four bits of each lane.
    #[inline(always)]
    pub fn of_nibbles(self, value: impl Fn(Floats<S>) -> Floats<S>) -> Floats<S> {
        let Self(simd, codes) = self;
        Floats(
            simd,
            simd.of_nibbles(
                codes,
                #[inline(always)]
                |code| value(Floats(simd, code)).1,
            ),
        )
    }

    /// The bits of each lane, as an f32.
    #[inline(always)]
    pub fn as_bits(self) -> Floats<S> {
        Floats(self.0, self.0.transmute_f32s_u32s(self.1))
    }
}

/// The place of a vector among the values of a block. Its methods load the vector's share of the block's codes.
#[derive(Clone, Copy)]
pub(crate) struct VectorAt<S> {
    pub simd: S,
    /// The first lane's index. No vector crosses a multiple of 16.
    pub index: usize,
}

impl<S: SimdLevel> VectorAt<S> {
    /// Loads from floats that are stored in `precision`, which should be a constant.
    #[inline(always)]
    pub fn stored(self, precision: Precision, bytes: &[u8]) -> Floats<S> {
        let Self { simd, index } = self;
        match precision {
            Precision::F32 => Floats(simd, pod_read_unaligned(&bytes[4 * index..][..4 * S::F32_LANES])),
            Precision::F16 => Floats(simd, simd.f16s(&bytes[2 * index..])),
            Precision::Bf16 => (self.stream::<16>(bytes) << 16).as_bits(),
        }
    }

    /// Loads from a stream of little-endian codes of `BITS` bits. The higher bits of each lane are garbage.
    #[inline(always)]
    pub fn stream<const BITS: usize>(self, bytes: &[u8]) -> Codes<S> {
        let Self { simd, index } = self;
        Codes(
            simd,
            match BITS {
                8 => simd.bytes(&bytes[index..]),
                16 => simd.halves(&bytes[2 * index..]),
                _ => simd.fields::<BITS>(bytes, index),
            },
        )
    }

    /// Loads from codes that are packed as [`place`] says, in runs of 16 or more. The higher bits of each lane are garbage.
    #[inline(always)]
    pub fn runs<const BITS: usize, const RUN: usize>(self, bytes: &[u8]) -> Codes<S> {
        let (byte, shift) = place::<BITS, RUN>(self.index);
        Codes(self.simd, self.simd.bytes(&bytes[byte..])) >> shift
    }

    /// Loads from signed bytes.
    #[inline(always)]
    pub fn signed(self, bytes: &[u8]) -> Codes<S> {
        Codes(self.simd, self.simd.signed_bytes(&bytes[self.index..]))
    }

    /// Loads from `octet(n)`, which holds codes 8n to 8n + 7 as signed bytes.
    #[inline(always)]
    pub fn octets(self, octet: impl Fn(usize) -> u64) -> Codes<S> {
        let first = self.index / 8;
        let words = [octet(first), if S::U32_LANES > 8 { octet(first + 1) } else { 0 }];
        Codes(
            self.simd,
            self.simd.signed_bytes(&words.map(u64::to_le_bytes).as_flattened()[self.index % 8..]),
        )
    }
}

/// The byte and the bit at which ggml keeps a code: the lowest bits of a run of `RUN` bytes hold `RUN` consecutive
/// codes, the next bits of the same bytes hold the next `RUN`, and so on.
#[inline(always)]
fn place<const BITS: usize, const RUN: usize>(index: usize) -> (usize, usize) {
    (index / RUN * BITS / 8 * RUN + index % RUN, index / RUN * BITS % 8)
}

/// One code that is packed as [`place`] says.
#[inline(always)]
pub(crate) fn code<const BITS: usize, const RUN: usize>(bytes: &[u8], index: usize) -> u8 {
    let (byte, shift) = place::<BITS, RUN>(index);
    bytes[byte] >> shift & ((1 << BITS) - 1)
}
