//! SIMD levels: the sets of vector instructions that tuned code is compiled for, and the choice of one at run time.

#[cfg(target_arch = "x86_64")]
mod x86;

use pulp::{Arch, Simd};

use super::scalars::{f16_at, u16_at};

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

/// One of pulp's sets of instructions, with the loads and conversions that weights need and that pulp lacks.
///
/// The default methods work lane by lane, on any processor. Each load fills one vector from the start of its bytes.
pub(crate) trait SimdLevel: Simd {
    /// Whether this level is for processors that have none of the others, and so is not worth much code.
    const IS_FALLBACK: bool = false;

    #[inline(always)]
    fn bytes(self, bytes: &[u8]) -> Self::u32s {
        by_lane::<Self>(|lane| bytes[lane].into())
    }

    #[inline(always)]
    fn signed_bytes(self, bytes: &[u8]) -> Self::u32s {
        by_lane::<Self>(|lane| i32::from(bytes[lane].cast_signed()).cast_unsigned())
    }

    /// Codes of under 8 bits in a little-endian stream, from code `first` on. The higher bits of each lane are garbage.
    #[inline(always)]
    fn fields<const BITS: usize>(self, bytes: &[u8], first: usize) -> Self::u32s {
        by_lane::<Self>(|lane| {
            let bit = (first + lane) * BITS;
            (u32::from(bytes[bit / 8]) | u32::from(bytes[(bit + BITS - 1) / 8]) << 8) >> (bit % 8)
        })
    }

    #[inline(always)]
    fn halves(self, bytes: &[u8]) -> Self::u32s {
        by_lane::<Self>(|lane| u16_at(bytes, 2 * lane).into())
    }

    #[inline(always)]
    fn f16s(self, bytes: &[u8]) -> Self::f32s {
        self.transmute_f32s_u32s(by_lane::<Self>(|lane| f16_at(bytes, 2 * lane).to_bits()))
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

    /// The lanes of `a` and of `b` by turns.
    #[inline(always)]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        let both = [a, b];
        let both: &[u32] = pulp::bytemuck::cast_slice(&both);
        let half = |first: usize| by_lane::<Self>(|lane| both[lane % 2 * Self::F32_LANES + first + lane / 2]);
        [self.transmute_f32s_u32s(half(0)), self.transmute_f32s_u32s(half(Self::F32_LANES / 2))]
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
pub(crate) trait WithLevel {
    fn with<S: SimdLevel>(self, simd: S);
}

/// Runs `work` with the widest instructions that the processor has.
pub(crate) fn dispatch(work: impl WithLevel) {
    #[cfg(test)]
    let arch = LEVEL.get();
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

/// Whether [`dispatch`] takes a level that [`IS_FALLBACK`](SimdLevel::IS_FALLBACK).
pub(crate) fn is_fallback() -> bool {
    struct Ask<'a>(&'a mut bool);
    impl WithLevel for Ask<'_> {
        fn with<S: SimdLevel>(self, _: S) {
            *self.0 = S::IS_FALLBACK;
        }
    }
    let mut is_fallback = false;
    dispatch(Ask(&mut is_fallback));
    is_fallback
}

impl SimdLevel for pulp::Scalar128b {
    // The tests run this level in full, as it shares its methods with Arm's.
    const IS_FALLBACK: bool = !cfg!(test);
}

#[cfg(target_arch = "aarch64")]
impl SimdLevel for pulp::aarch64::Neon {}

#[cfg(test)]
thread_local! {
    /// The level that [`dispatch`] takes on this thread.
    pub static LEVEL: std::cell::Cell<Arch> = std::cell::Cell::new(Arch::new());
}
