//! How a weight matrix lies on a device: cut by rows to fit a binding, in the planes that its decoder reads.

use std::borrow::Cow;

use layerdiff_core::{BackendError, Encoding, FloatMode, Ggml, Precision, Weight};

use super::{CHUNK, LONGEST_SUM, Launcher, MAX_GROUPS, Parameters, TILE, usable_words};

/// The decoder of a weight format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Decoder {
    /// One plane of f32, f16 or bf16 values, with each row padded by zeros to a multiple of 8.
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
}

/// Consecutive rows of a matrix that fit one binding.
pub(super) struct Block<M> {
    pub decoder: Decoder,
    pub parameters: Parameters,
    pub planes: Vec<M>,
}

pub(super) fn store_blocks<L: Launcher>(
    device: &mut L,
    matrix: &Weight,
    rounding: Precision,
) -> Result<Vec<Block<L::Memory>>, BackendError> {
    if matrix.columns() > LONGEST_SUM {
        return Err(BackendError::Unsupported);
    }
    let (decoder, settings) = decoder(matrix);
    // No later plane has longer rows than the first.
    let row_bytes = planes(&matrix.block(0, 1))[0].len();
    // A block's part of an output row must fit a binding too.
    let rows = (usable_words(device) / row_bytes.div_ceil(4)).clamp(1, MAX_GROUPS * TILE.1);
    let blocks = matrix.blocks(rows).into_iter().enumerate().map(|(index, block)| {
        let planes = planes(&block).iter().map(|plane| device.store(plane)).collect::<Result<_, _>>()?;
        let parameters = Parameters { rounding, first: index * rows, count: block.rows(), ..settings };
        Ok(Block { decoder, parameters, planes })
    });
    blocks.collect()
}

/// The matrix's decoder, and the parameters that it reads.
pub(super) fn decoder(matrix: &Weight) -> (Decoder, Parameters) {
    let depth = matrix.columns();
    let p = Parameters { depth, ..Parameters::default() };
    match &matrix.format() {
        Encoding::Dense(stored, _) => (Decoder::Dense, Parameters { stored: *stored, ..p }),
        Encoding::Affine(affine) => (
            Decoder::Affine,
            Parameters { stored: affine.precision, bits: affine.bits, group: affine.group, ..p },
        ),
        Encoding::Ggml(format, _) => (Decoder::Ggml(*format), Parameters { stored: Precision::F16, ..p }),
        Encoding::Microscaled(packed) => (Decoder::Microscaled(packed.mode), p),
        Encoding::Fp8(fp8) => {
            (Decoder::Fp8, Parameters { stored: fp8.precision, group: fp8.tile_columns.min(depth), ..p })
        }
    }
}

fn planes(matrix: &Weight) -> Vec<Cow<'_, [u8]>> {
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
