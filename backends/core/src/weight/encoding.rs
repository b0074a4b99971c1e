//! The formats that a matrix may be stored in, and the bytes that each needs.

use std::fmt;

use bytes::Bytes;

use super::{Bnb4, Fp8, Ggml, Integers, Microscaled, Nvfp4};
use crate::Precision;

/// MLX's affine quantization: value = code · scale + bias.
#[derive(Clone)]
pub struct Affine {
    /// Bits in a code, one of [`Affine::BITS`].
    pub bits: usize,
    /// Consecutive values of a row that share a scale and a bias, one of [`Affine::GROUPS`].
    pub group: usize,
    /// One bit stream in little-endian 32-bit words, low bits first. Codes may straddle words.
    pub codes: Bytes,
    /// `[rows, columns / group]`. A scale may be negative or subnormal.
    pub scales: Bytes,
    /// `[rows, columns / group]`.
    pub biases: Bytes,
    /// The type of the scales and biases.
    pub precision: Precision,
}

impl Affine {
    /// The supported code widths.
    pub const BITS: [usize; 7] = [1, 2, 3, 4, 5, 6, 8];
    /// The supported group sizes.
    pub const GROUPS: [usize; 3] = [32, 64, 128];
}

/// How a matrix's values are stored. Bytes are little-endian, row-major and need not be aligned.
#[derive(Clone)]
pub enum Encoding {
    /// Plain floating-point values.
    Dense(Precision, Bytes),
    /// Packed integers with a scale and a bias for each group.
    Affine(Affine),
    /// Blocks as a GGUF file stores them, each with its own scales.
    Ggml(Ggml, Bytes),
    /// 4-bit and 8-bit floats with a scale of one byte for each group, as MLX and gpt-oss store them.
    Microscaled(Microscaled),
    /// 8-bit floats with a scale for each tile.
    Fp8(Fp8),
    /// The integers of GPTQ, AWQ and compressed-tensors, with a zero point and a scale for each group.
    Integers(Integers),
    /// 4-bit floats with a scale of one byte for each group, and one more for the matrix.
    Nvfp4(Nvfp4),
    /// bitsandbytes' NF4 and FP4.
    Bnb4(Bnb4),
}

impl Encoding {
    /// Checks that the bytes hold exactly `rows` × `columns` values, a product that is far from overflow.
    pub(super) fn check(&self, rows: usize, columns: usize) -> Result<(), String> {
        let count = rows * columns;
        let groups = |group: usize| match columns % group {
            0 => Ok(count / group),
            _ => Err(format!("rows of {columns} do not divide into groups of {group}")),
        };
        let part = |name: &str, bytes: &Bytes, needed: usize| match bytes.len() {
            held if held == needed => Ok(()),
            held => Err(format!("its {name} take {held} bytes, but {rows} by {columns} needs {needed}")),
        };
        match self {
            Self::Dense(precision, values) => part("values", values, count * precision.size()),
            Self::Affine(Affine { bits, group, codes, scales, biases, precision }) => {
                if !Affine::BITS.contains(bits) || !Affine::GROUPS.contains(group) {
                    return Err(format!(
                        "{bits} bits in groups of {group} is not supported; quantize to {:?} bits in \
                         groups of {:?}",
                        Affine::BITS,
                        Affine::GROUPS
                    ));
                }
                let factors = groups(*group)? * precision.size();
                part("codes", codes, count * bits / 8)?;
                part("scales", scales, factors)?;
                part("biases", biases, factors)
            }
            Self::Ggml(format, blocks) => {
                part("blocks", blocks, groups(format.kind().block_values)? * format.kind().block_bytes)
            }
            Self::Microscaled(Microscaled { mode, codes, scales }) => {
                part("scales", scales, groups(mode.group())?)?;
                part("codes", codes, count * mode.bits() / 8)
            }
            Self::Fp8(fp8 @ Fp8 { tile_rows, tile_columns, rows_above, .. }) => {
                let whole_chunks = tile_columns.is_multiple_of(8) || *tile_columns >= columns;
                if *tile_columns == 0
                    || !whole_chunks
                    || rows_above >= tile_rows
                    || *rows_above > usize::MAX / 2
                {
                    return Err(format!(
                        "tiles of {tile_rows} by {tile_columns} are not supported; use a multiple of 8 columns"
                    ));
                }
                part("codes", &fp8.codes, count)?;
                part("scales", &fp8.scales, fp8.scales_of(0, rows, columns).len())
            }
            Self::Integers(integers) => {
                integers.check_settings(rows, columns)?;
                let [codes, zero_points, scales] = integers.lengths();
                part("codes", &integers.codes, codes)?;
                integers
                    .zero_points
                    .iter()
                    .try_for_each(|stored| part("zero points", stored, zero_points))?;
                part("scales", &integers.scales, scales)
            }
            Self::Nvfp4(Nvfp4 { codes, scales, .. }) => {
                part("scales", scales, groups(16)?)?;
                part("codes", codes, count / 2)
            }
            Self::Bnb4(packed) => {
                packed.check_blocks()?;
                let [codes, blocks, scales] = packed.sizes(count);
                if let Some(nested) = &packed.nested {
                    part("nested levels", &nested.levels, 4 * 256)?;
                    part("nested codes", &nested.codes, blocks)?;
                }
                part("levels", &packed.levels, 4 * 16)?;
                part("codes", &packed.codes, codes)?;
                part("scales", &packed.scales, 4 * scales)
            }
        }
    }

    /// The same format, with `change` applied to each part that has the same number of bytes for every row.
    pub(super) fn with_rows(&self, change: impl Fn(&Bytes) -> Bytes) -> Self {
        match self {
            Self::Dense(precision, values) => Self::Dense(*precision, change(values)),
            Self::Affine(affine) => {
                let [codes, scales, biases] = [&affine.codes, &affine.scales, &affine.biases].map(change);
                Self::Affine(Affine { codes, scales, biases, ..*affine })
            }
            Self::Ggml(format, blocks) => Self::Ggml(*format, change(blocks)),
            Self::Microscaled(Microscaled { mode, codes, scales }) => {
                Self::Microscaled(Microscaled { mode: *mode, codes: change(codes), scales: change(scales) })
            }
            Self::Fp8(fp8) => Self::Fp8(Fp8 { codes: change(&fp8.codes), ..fp8.clone() }),
            Self::Nvfp4(packed) => {
                Self::Nvfp4(Nvfp4 { codes: change(&packed.codes), scales: change(&packed.scales), ..*packed })
            }
            // No tensor of these has a run of bytes for each row, so the caller has to cut them itself.
            Self::Integers(_) | Self::Bnb4(_) => self.clone(),
        }
    }
}

impl fmt::Debug for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(precision, _) => write!(f, "{precision}"),
            Self::Affine(Affine { bits, group, precision, .. }) => {
                write!(f, "{bits}-bit affine, groups of {group}, {precision} scales")
            }
            Self::Ggml(format, _) => f.write_str(format.kind().name),
            Self::Microscaled(packed) => f.write_str(packed.mode.name()),
            Self::Fp8(Fp8 { tile_rows, tile_columns, precision, .. }) => {
                write!(f, "FP8, tiles of {tile_rows} by {tile_columns}, {precision} scales")
            }
            Self::Integers(Integers { layout, bits, group, precision, group_indices, .. }) => {
                let order = if group_indices.is_some() { " by g_idx" } else { "" };
                write!(
                    f,
                    "{bits}-bit integers ({}), groups of {group}{order}, {precision} scales",
                    layout.name()
                )
            }
            Self::Nvfp4(_) => f.write_str("NVFP4 with a global scale"),
            Self::Bnb4(Bnb4 { levels, block, nested, .. }) => {
                let name = if Precision::F32.decode(levels) == Bnb4::NF4 { "NF4" } else { "4 bits" };
                let scales = if nested.is_some() { "8-bit" } else { "f32" };
                write!(f, "bitsandbytes' {name}, blocks of {block}, {scales} scales")
            }
        }
    }
}
