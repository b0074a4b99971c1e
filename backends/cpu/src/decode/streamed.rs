//! The commonest formats, decoded straight into SIMD registers, so that one token runs at the speed of memory.

use layerdiff_core::{Affine, Encoding, Ggml, Precision, Weight};

use super::{f16_at, factor, k};
use crate::widen::Widen;

/// A matrix as a sequence of blocks, none of which crosses the end of a row.
pub(crate) trait Stream: Copy + Sync {
    /// Values in a block.
    const VALUES: usize;

    /// Passes the values of a block to `take` in order, a vector at a time, with the vector's index in the block.
    fn block<S: Widen>(self, simd: S, index: usize, take: impl FnMut(usize, S::f32s));
}

/// Work that is compiled once for each [`Stream`].
pub(crate) trait WithStream {
    fn with(self, stream: impl Stream);
}

/// Runs `work` on `weight`, if its format is streamed, and says whether it is.
pub(crate) fn stream(weight: &Weight, work: impl WithStream) -> bool {
    match weight.encoding() {
        _ if !weight.columns().is_multiple_of(32) => return false,
        Encoding::Dense(Precision::F32, values) => work.with(F32(values.as_chunks().0)),
        Encoding::Dense(Precision::F16, values) => work.with(F16(values.as_chunks().0)),
        Encoding::Dense(Precision::Bf16, values) => work.with(Bf16(values.as_chunks().0)),
        Encoding::Ggml(Ggml::Q4_0, blocks) => work.with(Q4(blocks.as_chunks().0)),
        Encoding::Ggml(Ggml::Q8_0, blocks) => work.with(Q8(blocks.as_chunks().0)),
        Encoding::Ggml(Ggml::Q4_K, blocks) => work.with(Q4K(blocks.as_chunks().0)),
        Encoding::Ggml(Ggml::Q6_K, blocks) => work.with(Q6K(blocks.as_chunks().0)),
        Encoding::Affine(affine @ Affine { bits: 4, group: 64, precision, .. }) => match precision {
            Precision::F16 => work.with(Affine4::<true>::of(affine)),
            Precision::Bf16 => work.with(Affine4::<false>::of(affine)),
            Precision::F32 => return false,
        },
        _ => return false,
    }
    true
}

/// Passes `$count` of a block's values, from `$first` on, to `$take`. `$at` counts those before each vector.
macro_rules! each_vector {
    ($take:ident, $first:expr, $count:expr, |$at:ident| $value:expr) => {
        for vector in 0..$count / S::F32_LANES {
            let $at = vector * S::F32_LANES;
            $take($first / S::F32_LANES + vector, $value);
        }
    };
}

#[derive(Clone, Copy)]
struct F32<'a>(&'a [[u8; 128]]);

impl Stream for F32<'_> {
    const VALUES: usize = 32;

    #[inline(always)]
    fn block<S: Widen>(self, _: S, index: usize, mut take: impl FnMut(usize, S::f32s)) {
        let block = &self.0[index];
        each_vector!(take, 0, 32, |at| pulp::bytemuck::pod_read_unaligned(
            &block[4 * at..][..4 * S::F32_LANES]
        ));
    }
}

#[derive(Clone, Copy)]
struct F16<'a>(&'a [[u8; 64]]);

impl Stream for F16<'_> {
    const VALUES: usize = 32;

    #[inline(always)]
    fn block<S: Widen>(self, simd: S, index: usize, mut take: impl FnMut(usize, S::f32s)) {
        let block = &self.0[index];
        each_vector!(take, 0, 32, |at| simd.f16s(&block[2 * at..]));
    }
}

#[derive(Clone, Copy)]
struct Bf16<'a>(&'a [[u8; 64]]);

impl Stream for Bf16<'_> {
    const VALUES: usize = 32;

    #[inline(always)]
    fn block<S: Widen>(self, simd: S, index: usize, mut take: impl FnMut(usize, S::f32s)) {
        let (block, shift) = (&self.0[index], simd.splat_u32s(16));
        each_vector!(take, 0, 32, |at| {
            simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(simd.halves(&block[2 * at..]), shift))
        });
    }
}

/// ggml's Q4_0: an f16 scale, then 16 bytes whose low nibbles come before the high ones.
#[derive(Clone, Copy)]
struct Q4<'a>(&'a [[u8; 18]]);

impl Stream for Q4<'_> {
    const VALUES: usize = 32;

    #[inline(always)]
    fn block<S: Widen>(self, simd: S, index: usize, mut take: impl FnMut(usize, S::f32s)) {
        let block = &self.0[index];
        let (scale, zero) = (simd.splat_f32s(f16_at(block, 0)), simd.splat_f32s(8.0));
        each_vector!(take, 0, 32, |at| {
            let codes = simd.shifted_right(simd.bytes(&block[2 + at % 16..]), at as u32 / 16 * 4);
            simd.of_nibbles(
                codes,
                #[inline(always)]
                |code| simd.mul_f32s(scale, simd.sub_f32s(code, zero)),
            )
        });
    }
}

/// ggml's Q8_0: an f16 scale, then 32 signed bytes.
#[derive(Clone, Copy)]
struct Q8<'a>(&'a [[u8; 34]]);

impl Stream for Q8<'_> {
    const VALUES: usize = 32;

    #[inline(always)]
    fn block<S: Widen>(self, simd: S, index: usize, mut take: impl FnMut(usize, S::f32s)) {
        let block = &self.0[index];
        let scale = simd.splat_f32s(f16_at(block, 0));
        each_vector!(take, 0, 32, |at| simd
            .mul_f32s(scale, simd.floats(simd.signed_bytes(&block[2 + at..]))));
    }
}

/// The products of 16 signed bytes and their `units`.
#[inline(always)]
fn times<S: Widen>(simd: S, steps: &[u8], mut units: [f32; 16]) -> [f32; 16] {
    for (vector, units) in S::as_mut_simd_f32s(&mut units).0.iter_mut().enumerate() {
        *units = simd.mul_f32s(*units, simd.floats(simd.signed_bytes(&steps[vector * S::F32_LANES..])));
    }
    // A value is spread over a vector for free as it is loaded from memory, and not from a register.
    std::hint::black_box(units)
}

/// ggml's Q4_K: each run of 32 bytes holds one group in its low nibbles, and the next in its high ones.
#[derive(Clone, Copy)]
struct Q4K<'a>(&'a [[u8; 144]]);

impl Stream for Q4K<'_> {
    const VALUES: usize = 256;

    #[inline(always)]
    fn block<S: Widen>(self, simd: S, index: usize, mut take: impl FnMut(usize, S::f32s)) {
        let block = &self.0[index];
        let mut units = [f16_at(block, 0); 16];
        units[8..].fill(f16_at(block, 2));
        let factors = times(simd, &k::q4_k_steps(block), units);
        for (pair, bytes) in block[16..].as_chunks::<32>().0.iter().enumerate() {
            each_vector!(take, 64 * pair, 64, |at| {
                let (scale, minimum) = (factors[2 * pair + at / 32], factors[8 + 2 * pair + at / 32]);
                let (scale, minimum) = (simd.splat_f32s(scale), simd.splat_f32s(minimum));
                let codes = simd.shifted_right(simd.bytes(&bytes[at % 32..]), at as u32 / 32 * 4);
                simd.of_nibbles(
                    codes,
                    #[inline(always)]
                    |code| simd.sub_f32s(simd.mul_f32s(scale, code), minimum),
                )
            });
        }
    }
}

/// ggml's Q6_K: each half has 64 bytes of nibbles, and 32 bytes with the two bits above them.
#[derive(Clone, Copy)]
struct Q6K<'a>(&'a [[u8; 210]]);

impl Stream for Q6K<'_> {
    const VALUES: usize = 256;

    #[inline(always)]
    fn block<S: Widen>(self, simd: S, index: usize, mut take: impl FnMut(usize, S::f32s)) {
        let block = &self.0[index];
        let scales = times(simd, &block[192..], [f16_at(block, 208); 16]);
        for half in 0..2 {
            let (nibbles, pairs) = (&block[64 * half..][..64], &block[128 + 32 * half..][..32]);
            each_vector!(take, 128 * half, 128, |at| {
                let low = simd.shifted_right(simd.bytes(&nibbles[at % 64..]), at as u32 / 64 * 4);
                let high = simd.wrapping_dyn_shl_u32s(simd.bytes(&pairs[at % 32..]), simd.splat_u32s(4));
                let high = simd.and_u32s(simd.shifted_right(high, at as u32 / 32 * 2), simd.splat_u32s(48));
                let codes = simd.or_u32s(simd.and_u32s(low, simd.splat_u32s(15)), high);
                let codes = simd.floats(simd.sub_u32s(codes, simd.splat_u32s(32)));
                simd.mul_f32s(simd.splat_f32s(scales[8 * half + at / 16]), codes)
            });
        }
    }
}

/// MLX's default: four bits in groups of 64, with scales and biases in f16 or else in bf16.
#[derive(Clone, Copy)]
struct Affine4<'a, const IN_F16: bool> {
    codes: &'a [[u8; 32]],
    scales: &'a [[u8; 2]],
    biases: &'a [[u8; 2]],
}

impl<'a, const IN_F16: bool> Affine4<'a, IN_F16> {
    fn of(Affine { codes, scales, biases, .. }: &'a Affine) -> Self {
        Self { codes: codes.as_chunks().0, scales: scales.as_chunks().0, biases: biases.as_chunks().0 }
    }
}

impl<const IN_F16: bool> Stream for Affine4<'_, IN_F16> {
    const VALUES: usize = 64;

    #[inline(always)]
    fn block<S: Widen>(self, simd: S, index: usize, mut take: impl FnMut(usize, S::f32s)) {
        let (codes, precision) = (&self.codes[index], if IN_F16 { Precision::F16 } else { Precision::Bf16 });
        let scale = simd.splat_f32s(factor(precision, &self.scales[index], 0));
        let bias = simd.splat_f32s(factor(precision, &self.biases[index], 0));
        each_vector!(take, 0, 64, |at| {
            simd.of_nibbles(
                simd.nibbles(codes, at),
                #[inline(always)]
                |code| simd.add_f32s(simd.mul_f32s(code, scale), bias),
            )
        });
    }
}
