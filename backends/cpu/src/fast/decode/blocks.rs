//! Chooses the decoder of a matrix's blocks.
//!
//! A decoder hands its values over in SIMD registers, so a matmul of one token need not store them, and runs at the
//! speed of memory.

use layerdiff_core::{Affine, Encoding, FloatMode, Ggml, Nvfp4, Precision, Weight};
use pulp::bytemuck::cast_slice;

use super::walk::{Place, STRETCH, each_vector};
use super::{floats, iq, k, legacy, ternary};
use crate::fast::level::SimdLevel;
use crate::fast::scalars::{computed_f16, float_at, u16_at};
use crate::fast::vector::{Floats, VectorAt};

/// Decodes the blocks of one matrix. A block is a fixed number of consecutive values, and never crosses the end of a row.
pub(crate) trait BlockDecoder: Copy + Sync {
    /// Values in a block.
    const VALUES: usize;

    /// Passes the values of up to four rows to `take`, a vector at a time and each row's in order. `blocks` has the first
    /// block of each row, and the number of blocks in a row.
    fn rows<S: SimdLevel, const ROWS: usize>(
        self,
        simd: S,
        blocks: ([usize; ROWS], usize),
        take: impl FnMut(Place, S::f32s),
    );
}

/// Work that is compiled once for each [`BlockDecoder`].
pub(crate) trait WithDecoder {
    fn with(self, decoder: impl BlockDecoder);
}

/// Runs `work` with the decoder of `weight`, and says whether there is one. 8-bit floats have none, nor have formats whose
/// rows need not be whole blocks, or plain values in rows that are no multiple of 32.
pub(crate) fn with_decoder(weight: &Weight, work: impl WithDecoder) -> bool {
    /// Defines a decoder of `$bytes`, whose blocks have `$size` bytes and `$values` values, and runs `work` with it.
    /// `$decode` gives one vector of a block. `$shared` is computed once for each block, or else `$fill` does that for
    /// several. `$extra` is computed once for all.
    macro_rules! blocks {
        ($bytes:expr, $size:expr, $values:expr, |$block:ident, $at:ident| $decode:expr) => {
            blocks!($bytes, $size, $values, () => (): (), |$block, _index| let _shared = (), |$at| $decode)
        };
        (
            $bytes:expr, $size:expr, $values:expr, $given:expr => $extra:tt: $type:ty,
            |$block:ident, $index:ident| let $name:ident = $shared:expr, |$at:ident| $decode:expr
        ) => {
            blocks!($bytes, $size, $values, $given => $extra: $type,
                |blocks, first, out| for (offset, (out, $block)) in out.iter_mut().zip(blocks).enumerate() {
                    let (_, $index) = ($block, first + offset);
                    *out = $shared;
                },
                |$block, $name, $at| $decode)
        };
        (
            $bytes:expr, $size:expr, $values:expr, $given:expr => $extra:tt: $type:ty,
            |$blocks:ident, $first:ident, $out:ident| $fill:expr, |$block:ident, $name:ident, $at:ident| $decode:expr
        ) => {{
            #[derive(Clone, Copy)]
            struct Blocks<'a>(&'a [[u8; $size]], $type);

            impl BlockDecoder for Blocks<'_> {
                const VALUES: usize = $values;

                #[inline(always)]
                fn rows<S: SimdLevel, const ROWS: usize>(
                    self,
                    simd: S,
                    (firsts, count): ([usize; ROWS], usize),
                    take: impl FnMut(Place, S::f32s),
                ) {
                    let $extra = self.1;
                    each_vector::<S, _, { $size }, { $values }, { STRETCH / $values }, ROWS>(
                        simd,
                        (self.0, firsts, count),
                        #[inline(always)]
                        |$blocks, $first, $out| $fill,
                        #[inline(always)]
                        |$block, $name, $at| $decode,
                        take,
                    );
                }
            }
            work.with(Blocks($bytes.as_chunks().0, $given))
        }};
    }
    macro_rules! with_factors {
        ($bytes:expr, $size:expr, $decode:path, $factors:path $(, $codebook:ident)?) => {
            blocks!($bytes, $size, 256, ($($codebook,)?) => ($($codebook,)?): ($(with_factors!(@ $codebook),)?),
                |block, _index| let factors = $factors(block $(, $codebook)?),
                |at| $decode(block, at, factors))
        };
        (@ $codebook:ident) => { &'a [u8] };
    }
    macro_rules! affine {
        ($affine:expr, $bits:expr, $values:expr) => {
            blocks!($affine.codes, $values * $bits / 8, $values, Groups::of($affine, $values) => groups: Groups<'a>,
                |_blocks, first, out| groups.fill(first, out),
                |codes, factors, at| affine::<S, $bits>(codes, at, *factors))
        };
    }

    match weight.encoding() {
        Encoding::Dense(..) if !weight.columns().is_multiple_of(32) => return false,
        Encoding::Dense(Precision::F32, bytes) => {
            blocks!(bytes, 128, 32, |block, at| at.stored(Precision::F32, block))
        }
        Encoding::Dense(Precision::F16, bytes) => {
            blocks!(bytes, 64, 32, |block, at| at.stored(Precision::F16, block))
        }
        Encoding::Dense(Precision::Bf16, bytes) => {
            blocks!(bytes, 64, 32, |block, at| at.stored(Precision::Bf16, block))
        }
        Encoding::Affine(packed) => match packed.bits {
            1 => affine!(packed, 1, 32),
            2 => affine!(packed, 2, 32),
            3 => affine!(packed, 3, 32),
            4 if packed.group >= 64 => affine!(packed, 4, 64),
            4 => affine!(packed, 4, 32),
            5 => affine!(packed, 5, 32),
            6 => affine!(packed, 6, 32),
            _ => affine!(packed, 8, 32),
        },
        Encoding::Microscaled(packed) => match packed.mode {
            FloatMode::Mxfp4 => blocks!(packed.codes, 16, 32, &packed.scales => scales: &'a [u8],
                |codes, index| let scale = scales[index], |at| floats::mlx_mxfp4(codes, at, *scale)),
            FloatMode::Nvfp4 => blocks!(packed.codes, 8, 16, &packed.scales => scales: &'a [u8],
                |codes, index| let scale = floats::e4m3_scale(scales[index]), |at| floats::fp4(codes, at, *scale)),
            FloatMode::Mxfp8 => return false,
        },
        Encoding::Nvfp4(packed) => blocks!(packed.codes, 8, 16, packed => packed: &'a Nvfp4,
            |codes, index| let scale = floats::nvfp4_scale(packed, index), |at| floats::fp4(codes, at, *scale)),
        Encoding::Fp8(_) | Encoding::Integers(_) | Encoding::Bnb4(_) => return false,
        Encoding::Ggml(format, bytes) => {
            let codebook: &[u8] = cast_slice(format.codebook());
            match format {
                Ggml::Q4_0 => blocks!(bytes, 18, 32, |block, at| legacy::q4_0(block, at)),
                Ggml::Q4_1 => blocks!(bytes, 20, 32, |block, at| legacy::q4_1(block, at)),
                Ggml::Q5_0 => blocks!(bytes, 22, 32, |block, at| legacy::q5_0(block, at)),
                Ggml::Q5_1 => blocks!(bytes, 24, 32, |block, at| legacy::q5_1(block, at)),
                Ggml::Q8_0 => blocks!(bytes, 34, 32, |block, at| legacy::q8_0(block, at)),
                Ggml::Q2_K => with_factors!(bytes, 84, k::q2_k, k::q2_k_factors),
                Ggml::Q3_K => with_factors!(bytes, 110, k::q3_k, k::q3_k_scales),
                Ggml::Q4_K => with_factors!(bytes, 144, k::q4_k, k::q4_k_factors),
                Ggml::Q5_K => with_factors!(bytes, 176, k::q5_k, k::q4_k_factors),
                Ggml::Q6_K => with_factors!(bytes, 210, k::q6_k, k::q6_k_scales),
                Ggml::IQ1_S => with_factors!(bytes, 50, iq::iq1_s, iq::iq1_s_factors, codebook),
                Ggml::IQ1_M => with_factors!(bytes, 56, iq::iq1_m, iq::iq1_m_factors, codebook),
                Ggml::IQ2_XXS => with_factors!(bytes, 66, iq::iq2_xxs, iq::iq2_xxs_factors, codebook),
                Ggml::IQ2_XS => with_factors!(bytes, 74, iq::iq2_xs, iq::iq2_factors, codebook),
                Ggml::IQ2_S => with_factors!(bytes, 82, iq::iq2_s, iq::iq2_factors, codebook),
                Ggml::IQ3_XXS => with_factors!(bytes, 98, iq::iq3_xxs, iq::iq3_xxs_factors, codebook),
                Ggml::IQ3_S => with_factors!(bytes, 110, iq::iq3_s, iq::iq3_s_factors, codebook),
                Ggml::IQ4_NL => blocks!(bytes, 18, 32, &iq::levels(codebook) => levels: &'a [f32; 16],
                    |block, _index| let _shared = (), |at| iq::iq4_nl(block, at, levels)),
                Ggml::IQ4_XS => blocks!(bytes, 136, 256, &iq::levels(codebook) => levels: &'a [f32; 16],
                    |block, _index| let _shared = (), |at| iq::iq4_xs(block, at, levels)),
                Ggml::TQ1_0 => blocks!(bytes, 54, 256, |block, at| ternary::tq1_0(block, at)),
                Ggml::TQ2_0 => blocks!(bytes, 66, 256, |block, at| ternary::tq2_0(block, at)),
                Ggml::Q1_0 => blocks!(bytes, 18, 128, |block, at| ternary::q1_0(block, at)),
                Ggml::Q2_0 => blocks!(bytes, 18, 64, |block, at| ternary::q2_0(block, at)),
                Ggml::MXFP4 => blocks!(bytes, 17, 32, |block, at| floats::mxfp4(block, at)),
                Ggml::NVFP4 => blocks!(bytes, 36, 64, |block, at| floats::nvfp4(block, at)),
            }
        }
    }
    true
}

/// The scales and the biases of MLX's affine quantization.
#[derive(Clone, Copy)]
struct Groups<'a> {
    precision: Precision,
    scales: &'a [u8],
    biases: &'a [u8],
    /// A group has 2 to the power of this many blocks.
    shift: u32,
}

impl<'a> Groups<'a> {
    fn of(Affine { precision, scales, biases, group, .. }: &'a Affine, block_values: usize) -> Self {
        Self { precision: *precision, scales, biases, shift: (group / block_values).ilog2() }
    }

    /// Gives each block from `first` on its scale and its bias. Prefetching those here makes a matvec slower.
    #[inline(always)]
    fn fill(self, first: usize, out: &mut [(f32, f32)]) {
        match self.precision {
            Precision::F32 => self.fill_from::<4>(first, out, |bytes| float_at(Precision::F32, bytes, 0)),
            // In a vectorised loop, the table of f16 values would take a slow gather.
            Precision::F16 => self.fill_from::<2>(first, out, |bytes| computed_f16(u16_at(bytes, 0))),
            Precision::Bf16 => self.fill_from::<2>(first, out, |bytes| float_at(Precision::Bf16, bytes, 0)),
        }
    }

    /// The same for floats of `SIZE` bytes, which `float` reads.
    #[inline(always)]
    fn fill_from<const SIZE: usize>(
        self,
        first: usize,
        out: &mut [(f32, f32)],
        float: impl Fn(&[u8; SIZE]) -> f32,
    ) {
        let (scales, biases) = (self.scales.as_chunks::<SIZE>().0, self.biases.as_chunks::<SIZE>().0);
        if self.shift == 0 {
            for (out, (scale, bias)) in out.iter_mut().zip(scales[first..].iter().zip(&biases[first..])) {
                *out = (float(scale), float(bias));
            }
            return;
        }
        for (offset, out) in out.iter_mut().enumerate() {
            let group = (first + offset) >> self.shift;
            *out = (float(&scales[group]), float(&biases[group]));
        }
    }
}

#[inline(always)]
fn affine<S: SimdLevel, const BITS: usize>(
    bytes: &[u8],
    at: VectorAt<S>,
    (scale, bias): (f32, f32),
) -> Floats<S> {
    let codes = at.stream::<BITS>(bytes);
    if BITS != 4 {
        return (codes & ((1 << BITS) - 1)).floats() * scale + bias;
    }
    codes.of_nibbles(
        #[inline(always)]
        |code| code * scale + bias,
    )
}
