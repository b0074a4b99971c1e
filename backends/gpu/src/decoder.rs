//! The weight formats as the kernels see them: a decoder for each, and the planes of bytes that it reads.

use std::borrow::Cow;
use std::ops::Range;

use layerdiff_core::{Affine, Bnb4, Encoding, FloatMode, Ggml, IntegerLayout, Integers, Precision, Weight};
use rayon::prelude::*;

use crate::limits::{CHUNK, MAX_ITERATIONS, MAX_TERMS};
use crate::parameters::Parameters;

/// The decoder of a weight format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Decoder {
    /// One plane of f32, f16 or bf16 values, with each row padded by zeros to a multiple of 8.
    Dense(Precision),
    /// Planes of codes, scales and biases.
    #[default]
    Affine,
    /// The same for codes of 4 bits, under scales and biases of this 16-bit type.
    Affine4(Precision),
    /// A plane of blocks, and for an IQ format a plane with its codebook in signed bytes. In the legacy formats and in
    /// Q6_K, the bytes that would keep a block from being aligned to 16 are in the second plane.
    Ggml(Ggml),
    /// Planes of codes and scales.
    Microscaled(FloatMode),
    /// A plane of codes, with each row padded by zeros to a multiple of 8, and one with each row's scales.
    Fp8,
    /// Planes of codes and scales. A third has the number of groups, the words at which the zero points and the group
    /// indices start in it (or 0 if there are none), and then those.
    Integers(IntegerLayout),
    /// Planes of codes and scales. A third has the global scale, and 1 if that divides.
    Nvfp4,
    /// Planes of codes and scales. A third has the 16 levels, the values that are skipped and the nested block (or 0).
    /// With nested scales, it goes on with the blocks that are skipped, the offset, the 256 levels and the codes.
    Bnb4,
}

impl Decoder {
    /// Every decoder.
    pub fn all() -> impl Iterator<Item = Self> {
        let packed = Ggml::ALL.map(Self::Ggml).into_iter().chain(FloatMode::ALL.map(Self::Microscaled));
        let packed = packed.chain(IntegerLayout::ALL.map(Self::Integers));
        let packed = packed.chain([Precision::F16, Precision::Bf16].map(Self::Affine4));
        let packed = packed.chain([Self::Affine, Self::Fp8, Self::Nvfp4, Self::Bnb4]);
        Precision::ALL.map(Self::Dense).into_iter().chain(packed)
    }

    /// The matrix's decoder, and the parameters that it reads.
    pub(crate) fn of(matrix: &Weight) -> (Self, Parameters) {
        let depth = matrix.columns();
        let p = Parameters { depth, ..Parameters::default() };
        match &matrix.format() {
            Encoding::Dense(stored, _) => (Self::Dense(*stored), p),
            Encoding::Affine(Affine { bits: 4, group, precision, .. }) if *precision != Precision::F32 => {
                (Self::Affine4(*precision), Parameters { group: *group, ..p })
            }
            Encoding::Affine(affine) => (
                Self::Affine,
                Parameters { stored: affine.precision, bits: affine.bits, group: affine.group, ..p },
            ),
            Encoding::Ggml(format, _) => (Self::Ggml(*format), Parameters { stored: Precision::F16, ..p }),
            Encoding::Microscaled(packed) => (Self::Microscaled(packed.mode), p),
            Encoding::Fp8(fp8) => {
                (Self::Fp8, Parameters { stored: fp8.precision, group: fp8.tile_columns.min(depth), ..p })
            }
            Encoding::Integers(packed) => {
                let (stored, bits, group) = (packed.precision, packed.stored_bits(), packed.group.min(depth));
                (Self::Integers(packed.layout), Parameters { stored, bits, group, ..p })
            }
            Encoding::Nvfp4(_) => (Self::Nvfp4, p),
            Encoding::Bnb4(packed) => (Self::Bnb4, Parameters { group: packed.block, ..p }),
        }
    }

    /// The most values in a row. A decoder that loops over a chunk's values spends a thread's iterations sooner.
    pub(crate) fn max_columns(self) -> usize {
        if matches!(self, Self::Integers(_) | Self::Bnb4) { 4 * MAX_ITERATIONS } else { MAX_TERMS }
    }

    /// Its source files, which come between `decoders/common` and `decoders/spans`.
    pub(crate) fn files(self) -> &'static [&'static str] {
        use Ggml::*;
        const CHUNKS: &str = "decoders/chunks";
        const BLOCKS: &str = "decoders/ggml/common";
        match self {
            Self::Dense(_) => &["decoders/dense"],
            Self::Affine => &["decoders/affine", CHUNKS],
            Self::Affine4(_) => &["decoders/affine4"],
            Self::Fp8 => &["decoders/minifloats", "decoders/fp8", CHUNKS],
            Self::Integers(_) => &["decoders/integers", CHUNKS],
            Self::Nvfp4 => &["decoders/minifloats", "decoders/nvfp4", CHUNKS],
            Self::Bnb4 => &["decoders/bnb4", CHUNKS],
            Self::Microscaled(_) => &["decoders/minifloats", "decoders/microscaled", CHUNKS],
            Self::Ggml(Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0) => &["decoders/ggml/legacy"],
            Self::Ggml(Q2_K | Q3_K) => &[BLOCKS, "decoders/ggml/k", CHUNKS],
            Self::Ggml(Q4_K | Q5_K) => &["decoders/ggml/q4_k"],
            Self::Ggml(Q6_K) => &["decoders/ggml/q6_k"],
            Self::Ggml(IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_NL | IQ4_XS) => {
                &[BLOCKS, "decoders/ggml/iq", CHUNKS]
            }
            Self::Ggml(TQ1_0 | TQ2_0 | Q1_0 | Q2_0) => &[BLOCKS, "decoders/ggml/ternary", CHUNKS],
            Self::Ggml(MXFP4 | NVFP4) => &[BLOCKS, "decoders/minifloats", "decoders/ggml/fp4", CHUNKS],
        }
    }

    /// Whether it gives one chunk at a time, and does not load the spans of a row itself.
    pub fn gives_chunks(self) -> bool {
        self.files().contains(&"decoders/chunks")
    }
}

/// How many rows of `matrix` fit planes of this many words.
pub(crate) fn rows_within(matrix: &Weight, words: usize) -> usize {
    let columns = matrix.columns();
    match matrix.format() {
        Encoding::Integers(packed) => {
            let rows = words / (columns * packed.stored_bits()).div_ceil(32).max(packed.groups());
            // AWQ pads its rows to a multiple of 8.
            rows - rows % 8
        }
        // A part may start within a block, and then holds all of it.
        Encoding::Bnb4(packed) => {
            words.saturating_sub(packed.block) / columns.div_ceil(packed.block.min(CHUNK))
        }
        // No later plane of these has longer rows than the first.
        _ => words / planes(&matrix.row_range(0, 1))[0].len().div_ceil(4),
    }
}

/// The bytes of a [trimmed](Weight::trimmed) `matrix`, in the planes that its decoder reads.
pub(crate) fn planes(matrix: &Weight) -> Vec<Cow<'_, [u8]>> {
    use Ggml::*;
    let columns = matrix.columns();
    match matrix.encoding() {
        Encoding::Dense(stored, values) => vec![pad_rows(values, columns, stored.size())],
        Encoding::Affine(affine) => {
            [&affine.codes, &affine.scales, &affine.biases].map(|plane| plane[..].into()).into()
        }
        Encoding::Ggml(format @ (Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | Q6_K), blocks) => {
            let size = format.kind().block_bytes;
            let (aligned, rest) = (size / 16 * 16, size % 16);
            // Q6_K's scale comes last, and the others' first.
            let parts = if *format == Q6_K { [0..aligned, aligned..size] } else { [rest..size, 0..rest] };
            parts.map(|part| part_of_each(blocks, size, part).into()).into()
        }
        Encoding::Ggml(format, blocks) => match format.codebook() {
            [] => vec![blocks[..].into()],
            codebook => vec![blocks[..].into(), codebook.iter().map(|value| value.cast_unsigned()).collect()],
        },
        Encoding::Microscaled(packed) => vec![packed.codes[..].into(), packed.scales[..].into()],
        Encoding::Fp8(fp8) => {
            vec![pad_rows(&fp8.codes, columns, 1), fp8.scales_by_row(0..matrix.rows(), columns).into()]
        }
        Encoding::Integers(packed) => {
            vec![packed.codes[..].into(), packed.scales[..].into(), integers_extras(packed).into()]
        }
        Encoding::Nvfp4(packed) => {
            let global = words(&[packed.global.to_bits() as usize, packed.divides.into()]);
            vec![packed.codes[..].into(), packed.scales[..].into(), global.into()]
        }
        Encoding::Bnb4(packed) => {
            vec![packed.codes[..].into(), packed.scales[..].into(), bnb4_extras(packed).into()]
        }
    }
}

/// That `part` of every block of `size` bytes.
fn part_of_each(blocks: &[u8], size: usize, part: Range<usize>) -> Vec<u8> {
    /// Fewer blocks are not worth another thread.
    const BATCH: usize = 1 << 14;
    let mut plane = vec![0; blocks.len() / size * part.len()];
    let pairs = plane.par_chunks_exact_mut(part.len()).zip(blocks.par_chunks_exact(size));
    pairs.with_min_len(BATCH).for_each(|(to, block)| to.copy_from_slice(&block[part.clone()]));
    plane
}

fn integers_extras(packed: &Integers) -> Vec<u8> {
    const HEADER_WORDS: usize = 3;
    let [indices, zero_points] = [&packed.group_indices, &packed.zero_points].map(|part| part.as_deref());
    let zero_points_start =
        zero_points.map_or(0, |_| HEADER_WORDS + indices.map_or(0, |bytes| bytes.len() / 4));
    let header = words(&[packed.groups(), zero_points_start, indices.map_or(0, |_| HEADER_WORDS)]);
    [&header, indices.unwrap_or_default(), zero_points.unwrap_or_default()].concat()
}

fn bnb4_extras(packed: &Bnb4) -> Vec<u8> {
    let Some(nested) = &packed.nested else {
        return [&packed.levels[..], &words(&[packed.skipped, 0])].concat();
    };
    let settings = words(&[packed.skipped, nested.block, nested.skipped, nested.offset.to_bits() as usize]);
    [&packed.levels[..], &settings, &nested.levels, &nested.codes].concat()
}

fn words(numbers: &[usize]) -> Vec<u8> {
    numbers.iter().flat_map(|&number| (number as u32).to_le_bytes()).collect()
}

/// Ends each row of `columns` values, of `size` bytes each, with zeros up to a whole chunk.
fn pad_rows(bytes: &[u8], columns: usize, size: usize) -> Cow<'_, [u8]> {
    let (row, padded) = (columns * size, columns.next_multiple_of(CHUNK) * size);
    if row == padded {
        return bytes.into();
    }
    bytes.chunks(row).flat_map(|row| row.iter().copied().chain(std::iter::repeat(0)).take(padded)).collect()
}
