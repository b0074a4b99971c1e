//! The loads and conversions that weights need, and that pulp's portable vectors lack.

use pulp::{Arch, Simd};

/// The most lanes in a vector.
const LANES: usize = 16;

/// A vector whose lane `i` is `value(i)`.
#[inline(always)]
fn by_lane<S: Simd>(value: impl Fn(usize) -> u32) -> S::u32s {
    let mut lanes = [0; LANES];
    for (index, lane) in lanes[..S::U32_LANES].iter_mut().enumerate() {
        *lane = value(index);
    }
    S::as_simd_u32s(&lanes).0[0]
}

/// Each load fills one vector from the start of its bytes.
pub(crate) trait Widen: Simd {
    #[inline(always)]
    fn bytes(self, bytes: &[u8]) -> Self::u32s {
        by_lane::<Self>(|lane| bytes[lane].into())
    }

    #[inline(always)]
    fn signed_bytes(self, bytes: &[u8]) -> Self::u32s {
        by_lane::<Self>(|lane| i32::from(bytes[lane].cast_signed()).cast_unsigned())
    }

    /// A byte holds two neighbours, the first in its low bits. Higher bits of the lanes hold anything.
    #[inline(always)]
    fn nibbles(self, bytes: &[u8], first: usize) -> Self::u32s {
        by_lane::<Self>(|lane| u32::from(bytes[(first + lane) / 2]) >> ((first + lane) % 2 * 4))
    }

    #[inline(always)]
    fn halves(self, bytes: &[u8]) -> Self::u32s {
        by_lane::<Self>(|lane| crate::decode::u16_at(bytes, 2 * lane).into())
    }

    #[inline(always)]
    fn f16s(self, bytes: &[u8]) -> Self::f32s {
        self.transmute_f32s_u32s(by_lane::<Self>(|lane| crate::decode::f16_at(bytes, 2 * lane).to_bits()))
    }

    /// The lanes, taken as signed, as floats.
    #[inline(always)]
    fn floats(self, integers: Self::u32s) -> Self::f32s {
        let integers: &[i32] = pulp::bytemuck::cast_slice(std::slice::from_ref(&integers));
        self.transmute_f32s_u32s(by_lane::<Self>(|lane| (integers[lane] as f32).to_bits()))
    }

    #[inline(always)]
    fn shifted_right(self, words: Self::u32s, bits: u32) -> Self::u32s {
        self.wrapping_dyn_shr_u32s(words, self.splat_u32s(bits))
    }

    /// The `value` of the lowest four bits of each lane.
    #[inline(always)]
    fn of_nibbles(self, codes: Self::u32s, value: impl Fn(Self::f32s) -> Self::f32s) -> Self::f32s {
        value(self.floats(self.and_u32s(codes, self.splat_u32s(15))))
    }
}

/// Work that is compiled once for each SIMD level.
pub(crate) trait WithWiden {
    fn with<S: Widen>(self, simd: S);
}

/// Runs `work` with the widest instructions that the processor has.
pub(crate) fn dispatch(work: impl WithWiden) {
    #[cfg(test)]
    let arch = tests::LEVEL.get();
    #[cfg(not(test))]
    let arch = Arch::new();
    match arch {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(simd) => simd.vectorize(
            #[inline(always)]
            || work.with(simd),
        ),
        #[cfg(target_arch = "x86_64")]
        Arch::V3(simd) if is_x86_feature_detected!("f16c") => {
            // SAFETY: `simd` proves AVX2 and FMA, and F16C was just detected.
            unsafe { x86::with_f16c(simd, work) }
        }
        #[cfg(target_arch = "aarch64")]
        Arch::Neon(simd) => work.with(simd),
        _ => work.with(pulp::Scalar128b),
    }
}

impl Widen for pulp::Scalar128b {}

#[cfg(target_arch = "aarch64")]
impl Widen for pulp::aarch64::Neon {}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use pulp::bytemuck::{Pod, pod_read_unaligned};
    use pulp::x86::{V3, V4};
    use pulp::{Simd, cast};

    use super::{Widen, WithWiden};

    /// pulp's AVX2 level leaves out F16C, which every processor with AVX2 has.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn with_f16c(simd: V3, work: impl WithWiden) {
        work.with(simd);
    }

    #[inline(always)]
    fn load<T: Pod>(bytes: &[u8]) -> T {
        pod_read_unaligned(&bytes[..size_of::<T>()])
    }

    impl Widen for V3 {
        #[inline(always)]
        fn bytes(self, bytes: &[u8]) -> Self::u32s {
            cast(self.avx2._mm256_cvtepu8_epi32(self.sse2._mm_set_epi64x(0, load(bytes))))
        }

        #[inline(always)]
        fn signed_bytes(self, bytes: &[u8]) -> Self::u32s {
            cast(self.avx2._mm256_cvtepi8_epi32(self.sse2._mm_set_epi64x(0, load(bytes))))
        }

        #[inline(always)]
        fn nibbles(self, bytes: &[u8], first: usize) -> Self::u32s {
            let word = self.splat_u32s(load(&bytes[first / 2..]));
            self.wrapping_dyn_shr_u32s(word, cast([0_u32, 4, 8, 12, 16, 20, 24, 28]))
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

    impl Widen for V4 {
        #[inline(always)]
        fn bytes(self, bytes: &[u8]) -> Self::u32s {
            cast(self.avx512f._mm512_cvtepu8_epi32(load(bytes)))
        }

        #[inline(always)]
        fn signed_bytes(self, bytes: &[u8]) -> Self::u32s {
            cast(self.avx512f._mm512_cvtepi8_epi32(load(bytes)))
        }

        #[inline(always)]
        fn nibbles(self, bytes: &[u8], first: usize) -> Self::u32s {
            let pairs =
                self.avx512f._mm512_cvtepu8_epi64(self.sse2._mm_set_epi64x(0, load(&bytes[first / 2..])));
            self.or_u32s(cast(pairs), cast(self.avx512f._mm512_slli_epi64::<28>(pairs)))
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
            cast(self.avx512f._mm512_permutexvar_ps(cast(codes), cast(table)))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use layerdiff_core::{Affine, Bytes, Encoding, Ggml, Precision, Weight};
    use ndarray::{Array2, s};
    use pulp::Arch;

    use crate::{dequantize, project};

    thread_local! {
        pub static LEVEL: Cell<Arch> = Cell::new(Arch::new());
    }

    /// The publishers' vectors are decoded only at this processor's widest level.
    #[test]
    fn every_level_decodes_alike_and_gives_a_token_the_same_bits_at_any_width() {
        let (rows, columns, mut rng) = (7, 1024, fastrand::Rng::with_seed(1));
        // No float that is made of these bytes is infinite.
        let mut bytes = |count: usize| Bytes::from_iter((0..count).map(|_| rng.u8(..) & 0xBF));
        let (count, precision) = (rows * columns, Precision::F16);
        let mut encodings =
            Precision::ALL.map(|each| Encoding::Dense(each, bytes(count * each.size()))).to_vec();
        for format in [Ggml::Q4_0, Ggml::Q8_0, Ggml::Q4_K, Ggml::Q6_K] {
            encodings.push(Encoding::Ggml(
                format,
                bytes(count / format.kind().block_values * format.kind().block_bytes),
            ));
        }
        let [codes, scales, biases] = [2, 32, 32].map(|share| bytes(count / share));
        encodings.push(Encoding::Affine(Affine { bits: 4, group: 64, codes, scales, biases, precision }));
        let x = Array2::from_shape_simple_fn((11, columns), || rng.f32() - 0.5);

        let mut levels = vec![Arch::Scalar, Arch::new()];
        #[cfg(target_arch = "x86_64")]
        levels.extend(pulp::x86::V3::try_new().map(Arch::V3));
        for encoding in encodings {
            let weight = Weight::new("w", rows, columns, encoding).unwrap();
            LEVEL.set(Arch::new());
            let values = dequantize(&weight);
            for &level in &levels {
                // So few rows make one task, which stays on this thread.
                LEVEL.set(level);
                assert_eq!(dequantize(&weight), values, "{level:?} {weight:?}");
                let wide = project(&weight, x.view());
                for token in 0..x.nrows() {
                    let alone = project(&weight, x.slice(s![token..=token, ..]));
                    assert_eq!(alone.row(0), wide.row(token), "{level:?} {weight:?}");
                }
            }
        }
    }
}
