//! The loads and conversions that weights need, and that pulp's portable vectors lack.

#[cfg(target_arch = "x86_64")]
mod x86;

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
        by_lane::<Self>(|lane| crate::fast::decode::u16_at(bytes, 2 * lane).into())
    }

    #[inline(always)]
    fn f16s(self, bytes: &[u8]) -> Self::f32s {
        self.transmute_f32s_u32s(by_lane::<Self>(|lane| {
            crate::fast::decode::f16_at(bytes, 2 * lane).to_bits()
        }))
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use layerdiff_core::{Affine, Bytes, Encoding, FloatMode, Ggml, Microscaled, Precision, Weight};
    use ndarray::{Array2, s};
    use pulp::Arch;

    use crate::fast::{dequantize, project};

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

        let levels = [
            Some(Arch::Scalar),
            Some(Arch::new()),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().map(Arch::V3),
        ];
        for encoding in encodings {
            let weight = Weight::new("w", rows, columns, encoding).unwrap();
            LEVEL.set(Arch::new());
            let values = dequantize(&weight);
            for level in levels.into_iter().flatten() {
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
