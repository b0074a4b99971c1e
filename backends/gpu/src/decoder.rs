//! The weight formats as the kernels see them: a decoder for each, and the planes of bytes that it reads.

use std::borrow::Cow;

use layerdiff_core::{Encoding, FloatMode, Ggml, Precision, Weight};

use crate::limits::CHUNK;
use crate::parameters::Parameters;

/// The decoder of a weight format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Decoder {
    /// One plane of f32, f16 or bf16 values, with each row padded by zeros to a multiple of 8.
    #[default]
    Dense,
    /// Planes of codes, scales and biases.
    Affine,
    /// A plane of blocks, and for an IQ format a plane with its codebook in signed bytes.
    Ggml(Ggml),
    /// Planes of codes and scales.
    Microscaled(FloatMode),
    /// A plane of codes, with each row padded by zeros to a multiple of 8, and one with each row's scales.
    Fp8,
}

impl Decoder {
    /// Every decoder.
    pub fn all() -> impl Iterator<Item = Self> {
        let packed = Ggml::ALL.map(Self::Ggml).into_iter().chain(FloatMode::ALL.map(Self::Microscaled));
        [Self::Dense, Self::Affine, Self::Fp8].into_iter().chain(packed)
    }

    /// The matrix's decoder, and the parameters that it reads.
    pub(crate) fn of(matrix: &Weight) -> (Self, Parameters) {
        let depth = matrix.columns();
        let p = Parameters { depth, ..Parameters::default() };
        match &matrix.format() {
            Encoding::Dense(stored, _) => (Self::Dense, Parameters { stored: *stored, ..p }),
            Encoding::Affine(affine) => (
                Self::Affine,
                Parameters { stored: affine.precision, bits: affine.bits, group: affine.group, ..p },
            ),
            Encoding::Ggml(format, _) => (Self::Ggml(*format), Parameters { stored: Precision::F16, ..p }),
            Encoding::Microscaled(packed) => (Self::Microscaled(packed.mode), p),
            Encoding::Fp8(fp8) => {
                (Self::Fp8, Parameters { stored: fp8.precision, group: fp8.tile_columns.min(depth), ..p })
            }
        }
    }

    /// Its source files, which come after `decoders/common`.
    pub(crate) fn files(self) -> &'static [&'static str] {
        use Ggml::*;
        match self {
            Self::Dense => &["decoders/dense"],
            Self::Affine => &["decoders/affine"],
            Self::Fp8 => &["decoders/minifloats", "decoders/fp8"],
            Self::Microscaled(_) => &["decoders/minifloats", "decoders/microscaled"],
            Self::Ggml(Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0) => &["decoders/ggml/common", "decoders/ggml/legacy"],
            Self::Ggml(Q2_K | Q3_K | Q4_K | Q5_K | Q6_K) => &["decoders/ggml/common", "decoders/ggml/k"],
            Self::Ggml(IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_NL | IQ4_XS) => {
                &["decoders/ggml/common", "decoders/ggml/iq"]
            }
            Self::Ggml(TQ1_0 | TQ2_0 | Q1_0 | Q2_0) => &["decoders/ggml/common", "decoders/ggml/ternary"],
            Self::Ggml(MXFP4 | NVFP4) => {
                &["decoders/ggml/common", "decoders/minifloats", "decoders/ggml/fp4"]
            }
        }
    }
}

/// The bytes of `matrix`, in the planes that its decoder reads. No later plane has longer rows than the first.
pub(crate) fn planes(matrix: &Weight) -> Vec<Cow<'_, [u8]>> {
    let columns = matrix.columns();
    match matrix.encoding() {
        Encoding::Dense(stored, values) => vec![pad_rows(values, columns, stored.size())],
        Encoding::Affine(affine) => {
            [&affine.codes, &affine.scales, &affine.biases].map(|plane| plane[..].into()).into()
        }
        Encoding::Ggml(format, blocks) => match format.codebook() {
            [] => vec![blocks[..].into()],
            codebook => vec![blocks[..].into(), codebook.iter().map(|value| value.cast_unsigned()).collect()],
        },
        Encoding::Microscaled(packed) => vec![packed.codes[..].into(), packed.scales[..].into()],
        Encoding::Fp8(fp8) => {
            vec![pad_rows(&fp8.codes, columns, 1), fp8.scales_by_row(0..matrix.rows(), columns).into()]
        }
    }
}

/// Ends each row of `columns` values, of `size` bytes each, with zeros up to a whole chunk.
fn pad_rows(bytes: &[u8], columns: usize, size: usize) -> Cow<'_, [u8]> {
    let (row, padded) = (columns * size, columns.next_multiple_of(CHUNK) * size);
    if row == padded {
        return bytes.into();
    }
    bytes.chunks(row).flat_map(|row| row.iter().copied().chain(std::iter::repeat(0)).take(padded)).collect()
}
