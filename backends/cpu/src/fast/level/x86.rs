//! The SIMD levels of x86: AVX2, which pulp calls V3, and AVX-512, which it calls V4.

use std::arch::x86_64::{__m128i, __m256, _MM_HINT_T0};

use pulp::bytemuck::{Pod, pod_read_unaligned};
use pulp::x86::{V3, V4};
use pulp::{Simd, cast};

use super::{SimdLevel, WithLevel};
use crate::simd::each;

/// pulp's AVX2 level leaves out F16C, which every processor with AVX2 has.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn with_f16c(simd: V3, work: impl WithLevel) {
    work.with(simd);
}

#[inline(always)]
fn load<T: Pod>(bytes: &[u8]) -> T {
    pod_read_unaligned(&bytes[..size_of::<T>()])
}

/// Up to 16 bytes in one register.
#[inline(always)]
fn padded(bytes: &[u8]) -> __m128i {
    let mut all = [0_u8; 16];
    all[..bytes.len()].copy_from_slice(bytes);
    // Equal halves are spread over a vector as they are loaded.
    let [low, high]: [u64; 2] = cast(all);
    cast([low, if bytes.len().is_power_of_two() { low } else { high }])
}

/// For each lane's code in a stream: the places of the two bytes that hold it, and its first bit in them.
const fn spread<const BITS: usize, const LANES: usize>() -> [[u32; LANES]; 2] {
    let (mut pairs, mut shifts, mut lane) = ([0; LANES], [0; LANES], 0);
    while lane < LANES {
        let bit = (lane * BITS) as u32;
        // The top bit of a place clears that byte.
        (pairs[lane], shifts[lane]) = (0x8080_0100 + bit / 8 * 0x101, bit % 8);
        lane += 1;
    }
    [pairs, shifts]
}

impl SimdLevel for V3 {
    #[inline(always)]
    fn four_sums(self, vectors: [Self::f32s; 4]) -> [f32; 4] {
        let ([a, b, c, d], avx): ([__m256; 4], _) = (cast(vectors), self.avx);
        let halves = avx._mm256_hadd_ps(avx._mm256_hadd_ps(a, b), avx._mm256_hadd_ps(c, d));
        cast(self.sse._mm_add_ps(avx._mm256_castps256_ps128(halves), avx._mm256_extractf128_ps::<1>(halves)))
    }

    #[inline(always)]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        let ([a, b], avx): ([__m256; 2], _) = (cast([a, b]), self.avx);
        let (low, high) = (avx._mm256_unpacklo_ps(a, b), avx._mm256_unpackhi_ps(a, b));
        cast([avx._mm256_permute2f128_ps::<0x20>(low, high), avx._mm256_permute2f128_ps::<0x31>(low, high)])
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.sse._mm_prefetch::<_MM_HINT_T0>(address.cast());
    }

    #[inline(always)]
    fn bytes(self, bytes: &[u8]) -> Self::u32s {
        cast(self.avx2._mm256_cvtepu8_epi32(self.sse2._mm_set_epi64x(0, load(bytes))))
    }

    #[inline(always)]
    fn signed_bytes(self, bytes: &[u8]) -> Self::u32s {
        cast(self.avx2._mm256_cvtepi8_epi32(self.sse2._mm_set_epi64x(0, load(bytes))))
    }

    #[inline(always)]
    fn fields<const BITS: usize>(self, bytes: &[u8], first: usize) -> Self::u32s {
        let (stream, [pairs, shifts]) =
            (padded(&bytes[first * BITS / 8..][..BITS]), const { spread::<BITS, 8>() });
        if BITS <= 4 {
            let shifts: [u32; 8] = each(|lane| (lane * BITS) as u32);
            return self.wrapping_dyn_shr_u32s(cast(self.avx2._mm256_broadcastd_epi32(stream)), cast(shifts));
        }
        let pairs = self.avx2._mm256_shuffle_epi8(self.avx2._mm256_broadcastsi128_si256(stream), cast(pairs));
        self.wrapping_dyn_shr_u32s(cast(pairs), cast(shifts))
    }

    #[inline(always)]
    fn look_up(self, codes: Self::u32s, levels: &[f32; 16]) -> Self::f32s {
        let [low, high]: [__m256; 2] = cast(*levels);
        let low = self.avx2._mm256_permutevar8x32_ps(low, cast(codes));
        let high = self.avx2._mm256_permutevar8x32_ps(high, cast(codes));
        cast(self.avx._mm256_blendv_ps(low, high, cast(self.avx2._mm256_slli_epi32::<28>(cast(codes)))))
    }

    #[inline(always)]
    fn halves(self, bytes: &[u8]) -> Self::u32s {
        cast(self.avx2._mm256_cvtepu16_epi32(load(bytes)))
    }

    #[inline(always)]
    fn f16s(self, bytes: &[u8]) -> Self::f32s {
        // SAFETY: only `with_f16c` gives work this level.
        cast(unsafe { std::arch::x86_64::_mm256_cvtph_ps(load(bytes)) })
    }

    #[inline(always)]
    fn floats(self, integers: Self::u32s) -> Self::f32s {
        cast(self.avx._mm256_cvtepi32_ps(cast(integers)))
    }
}

impl SimdLevel for V4 {
    #[inline(always)]
    fn four_sums(self, vectors: [Self::f32s; 4]) -> [f32; 4] {
        let halves: [[__m256; 2]; 4] = cast(vectors);
        let fold = |[low, high]: [__m256; 2]| self.avx._mm256_add_ps(low, high);
        (*self).four_sums(cast([fold(halves[0]), fold(halves[1]), fold(halves[2]), fold(halves[3])]))
    }

    #[inline(always)]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        const LOW: [u32; 16] = [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23];
        let high = self.add_u32s(cast(LOW), self.splat_u32s(8));
        cast([
            self.avx512f._mm512_permutex2var_ps(cast(a), cast(LOW), cast(b)),
            self.avx512f._mm512_permutex2var_ps(cast(a), cast(high), cast(b)),
        ])
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        (*self).prefetch(address);
    }

    #[inline(always)]
    fn bytes(self, bytes: &[u8]) -> Self::u32s {
        cast(self.avx512f._mm512_cvtepu8_epi32(load(bytes)))
    }

    #[inline(always)]
    fn signed_bytes(self, bytes: &[u8]) -> Self::u32s {
        cast(self.avx512f._mm512_cvtepi8_epi32(load(bytes)))
    }

    #[inline(always)]
    fn fields<const BITS: usize>(self, bytes: &[u8], first: usize) -> Self::u32s {
        let (stream, [pairs, shifts]) =
            (padded(&bytes[first * BITS / 8..][..2 * BITS]), const { spread::<BITS, 16>() });
        if BITS <= 2 {
            let shifts: [u32; 16] = each(|lane| (lane * BITS) as u32);
            return self
                .wrapping_dyn_shr_u32s(cast(self.avx512f._mm512_broadcastd_epi32(stream)), cast(shifts));
        }
        let pairs =
            self.avx512bw._mm512_shuffle_epi8(self.avx512f._mm512_broadcast_i32x4(stream), cast(pairs));
        self.wrapping_dyn_shr_u32s(cast(pairs), cast(shifts))
    }

    #[inline(always)]
    fn look_up(self, codes: Self::u32s, levels: &[f32; 16]) -> Self::f32s {
        cast(self.avx512f._mm512_permutexvar_ps(cast(codes), cast(*levels)))
    }

    #[inline(always)]
    fn halves(self, bytes: &[u8]) -> Self::u32s {
        cast(self.avx512f._mm512_cvtepu16_epi32(load(bytes)))
    }

    #[inline(always)]
    fn f16s(self, bytes: &[u8]) -> Self::f32s {
        cast(self.avx512f._mm512_cvtph_ps(load(bytes)))
    }

    #[inline(always)]
    fn floats(self, integers: Self::u32s) -> Self::f32s {
        cast(self.avx512f._mm512_cvtepi32_ps(cast(integers)))
    }

    /// One vector holds the values of all 16 codes, and the compiler computes it once for a block.
    #[inline(always)]
    fn of_nibbles(self, codes: Self::u32s, value: impl Fn(Self::f32s) -> Self::f32s) -> Self::f32s {
        let table = value(self.floats(cast([0_u32, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15])));
        self.look_up(codes, &cast(table))
    }
}
