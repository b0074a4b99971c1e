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

    /// Codes of under 8 bits in a little-endian stream, from code `first` on. Higher bits of the lanes hold anything.
    #[inline(always)]
    fn fields<const BITS: usize>(self, bytes: &[u8], first: usize) -> Self::u32s {
        by_lane::<Self>(|lane| {
            let bit = (first + lane) * BITS;
            (u32::from(bytes[bit / 8]) | u32::from(bytes[(bit + BITS - 1) / 8]) << 8) >> (bit % 8)
        })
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

    /// The one of `levels` that the lowest four bits of each lane select.
    #[inline(always)]
    fn look_up(self, codes: Self::u32s, levels: &[f32; 16]) -> Self::f32s {
        let codes: &[u32] = pulp::bytemuck::cast_slice(std::slice::from_ref(&codes));
        self.transmute_f32s_u32s(by_lane::<Self>(|lane| levels[codes[lane] as usize % 16].to_bits()))
    }

    /// The sum of each vector's lanes, in an order that is the same for all four.
    #[inline(always)]
    fn four_sums(self, vectors: [Self::f32s; 4]) -> [f32; 4] {
        crate::simd::each(|index| self.reduce_sum_f32s(vectors[index]))
    }

    /// Asks for the memory at `address`, which may be anywhere.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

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
    use std::arch::x86_64::{__m128i, __m256, _MM_HINT_T0};

    use pulp::bytemuck::{Pod, pod_read_unaligned};
    use pulp::x86::{V3, V4};
    use pulp::{Simd, cast};

    use super::{Widen, WithWiden};
    use crate::simd::each;

    /// pulp's AVX2 level leaves out F16C, which every processor with AVX2 has.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn with_f16c(simd: V3, work: impl WithWiden) {
        work.with(simd);
    }

    #[inline(always)]
    fn load<T: Pod>(bytes: &[u8]) -> T {
        pod_read_unaligned(&bytes[..size_of::<T>()])
    }

    #[inline(always)]
    fn padded(bytes: &[u8]) -> __m128i {
        let mut all = [0_u8; 16];
        all[..bytes.len()].copy_from_slice(bytes);
        // Equal halves are spread over a vector as they are loaded.
        let [low, high]: [u64; 2] = cast(all);
        cast([low, if bytes.len() > 8 { high } else { low }])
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

    impl Widen for V3 {
        #[inline(always)]
        fn four_sums(self, vectors: [Self::f32s; 4]) -> [f32; 4] {
            let ([a, b, c, d], avx): ([__m256; 4], _) = (cast(vectors), self.avx);
            let halves = avx._mm256_hadd_ps(avx._mm256_hadd_ps(a, b), avx._mm256_hadd_ps(c, d));
            cast(
                self.sse
                    ._mm_add_ps(avx._mm256_castps256_ps128(halves), avx._mm256_extractf128_ps::<1>(halves)),
            )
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
            let pairs =
                self.avx2._mm256_shuffle_epi8(self.avx2._mm256_broadcastsi128_si256(stream), cast(pairs));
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

    impl Widen for V4 {
        #[inline(always)]
        fn four_sums(self, vectors: [Self::f32s; 4]) -> [f32; 4] {
            let halves: [[__m256; 2]; 4] = cast(vectors);
            let fold = |[low, high]: [__m256; 2]| self.avx._mm256_add_ps(low, high);
            (*self).four_sums(cast([fold(halves[0]), fold(halves[1]), fold(halves[2]), fold(halves[3])]))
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
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use layerdiff_core::{Affine, Bytes, Encoding, FloatMode, Ggml, Microscaled, Precision, Weight};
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
        for format in Ggml::ALL {
            encodings.push(Encoding::Ggml(
                format,
                bytes(count / format.kind().block_values * format.kind().block_bytes),
            ));
        }
        for (bits, group) in Affine::BITS.into_iter().flat_map(|bits| [(bits, 32), (bits, 128)]) {
            let [codes, scales, biases] =
                [count * bits / 8, 2 * count / group, 2 * count / group].map(&mut bytes);
            encodings.push(Encoding::Affine(Affine { bits, group, codes, scales, biases, precision }));
        }
        for mode in FloatMode::ALL {
            let [codes, scales] = [count * mode.bits() / 8, count / mode.group()].map(&mut bytes);
            encodings.push(Encoding::Microscaled(Microscaled { mode, codes, scales }));
        }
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
