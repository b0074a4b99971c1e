//! Weight matrices as checkpoints store them. Decoding is each backend's own job.

mod floats;
mod ggml;
mod reordered;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
pub use floats::{FloatMode, Fp8, Microscaled};
pub use ggml::Ggml;
use reordered::Reordered;

use crate::Precision;
use crate::gguf::GgufTensor;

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
    /// MLX's 4-bit and 8-bit floats, with a scale of one byte for each group.
    Microscaled(Microscaled),
    /// 8-bit floats with a scale for each tile.
    Fp8(Fp8),
}

impl Encoding {
    /// Checks that the bytes hold exactly `rows` × `columns` values, a product that is far from overflow.
    fn check(&self, rows: usize, columns: usize) -> Result<(), String> {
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
        }
    }

    /// The same format, with `change` applied to each part that has the same number of bytes for every row.
    fn with_rows(&self, change: impl Fn(&Bytes) -> Bytes) -> Self {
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
        }
    }
}

/// A matrix whose bytes do not fit its shape or format.
#[derive(Debug, thiserror::Error)]
#[error("weight {name}: {problem}")]
pub struct WeightError {
    /// The weight's name.
    pub name: String,
    /// What does not fit.
    pub problem: String,
}

/// A `[rows, columns]` matrix whose bytes are known to fit its shape. Clones share the bytes.
#[derive(Clone, Debug)]
pub struct Weight {
    name: Arc<str>,
    rows: usize,
    columns: usize,
    storage: Storage,
}

#[derive(Clone, Debug)]
enum Storage {
    Stored(Encoding),
    Reordered(Reordered),
}

impl Weight {
    /// Checks that `encoding` holds exactly `rows` × `columns` values.
    pub fn new(name: &str, rows: usize, columns: usize, encoding: Encoding) -> Result<Self, WeightError> {
        let refuse = |problem: String| WeightError { name: name.to_owned(), problem };
        if !rows.checked_mul(columns).is_some_and(|count| (1..usize::MAX / 32).contains(&count)) {
            return Err(refuse(format!("a matrix cannot be {rows} by {columns}")));
        }
        encoding.check(rows, columns).map_err(refuse)?;
        Ok(Self { name: name.into(), rows, columns, storage: Storage::Stored(encoding) })
    }

    /// A GGUF tensor, still mapped. Its last axis gives the columns, and all others together the rows.
    pub fn from_gguf(name: &str, tensor: &GgufTensor) -> Result<Self, WeightError> {
        let GgufTensor { kind, shape, bytes } = tensor;
        let dense = Precision::ALL.into_iter().find(|each| each.name().eq_ignore_ascii_case(kind.name));
        let encoding = match (dense, Ggml::of(*kind)) {
            (Some(precision), _) => Encoding::Dense(precision, bytes.clone()),
            (_, Some(format)) => Encoding::Ggml(format, bytes.clone()),
            _ => {
                let problem = format!("ggml type {} is not supported; convert it to another type", kind.name);
                return Err(WeightError { name: name.to_owned(), problem });
            }
        };
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        Self::new(name, outer.iter().fold(1, |rows, &axis| axis.saturating_mul(rows)), columns, encoding)
    }

    /// The name in the checkpoint.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Outputs of a projection, or tokens of an embedding table.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Values in a row.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The stored bytes. Those of a [`reordered`](Self::reordered) matrix are copied into their order, for as long as
    /// this handle lives, so ask a block or a clone of a model's weight.
    #[inline]
    pub fn encoding(&self) -> &Encoding {
        match &self.storage {
            Storage::Stored(encoding) => encoding,
            Storage::Reordered(reordered) => reordered.encoding(self.rows),
        }
    }

    /// The encoding of the first row, which tells the format at no cost.
    pub fn format(&self) -> Encoding {
        self.block(0, 1).encoding().clone()
    }

    /// Consecutive blocks of `rows` rows, the last one shorter, sharing this matrix's bytes.
    pub fn blocks(&self, rows: usize) -> Vec<Self> {
        let rows = rows.max(1);
        (0..self.rows).step_by(rows).map(|first| self.block(first, rows.min(self.rows - first))).collect()
    }

    /// `rows` rows from `first` on, sharing this matrix's bytes.
    ///
    /// # Panics
    /// If the matrix does not have those rows.
    pub fn block(&self, first: usize, rows: usize) -> Self {
        if let Storage::Reordered(reordered) = &self.storage {
            assert!(first + rows <= self.rows, "the matrix has {} rows", self.rows);
            return Self { rows, storage: Storage::Reordered(reordered.skipping(first)), ..self.clone() };
        }
        let mut encoding = self.encoding().with_rows(|bytes| bytes.slice(self.span(bytes, first, rows)));
        if let Encoding::Fp8(fp8) = &mut encoding {
            fp8.scales = fp8.scales.slice(fp8.scales_of(first, rows, self.columns));
            fp8.rows_above = (fp8.rows_above + first) % fp8.tile_rows;
        }
        Self { name: self.name.clone(), rows, columns: self.columns, storage: Storage::Stored(encoding) }
    }

    /// A copy, still packed, whose row `i` is this matrix's row `rows[i]`.
    ///
    /// # Panics
    /// If `rows` is empty, or the matrix does not have one of them.
    pub fn gather(&self, rows: &[usize]) -> Self {
        assert!(!rows.is_empty(), "a matrix has at least one row");
        let mut encoding = self.clone().encoding().with_rows(|bytes| {
            rows.iter().map(|&row| &bytes[self.span(bytes, row, 1)]).collect::<Vec<_>>().concat().into()
        });
        if let Encoding::Fp8(fp8) = &mut encoding {
            fp8.scales = fp8.scales_by_row(rows.iter().copied(), self.columns).into();
            (fp8.tile_rows, fp8.rows_above) = (1, 0);
        }
        Self {
            name: self.name.clone(),
            rows: rows.len(),
            columns: self.columns,
            storage: Storage::Stored(encoding),
        }
    }

    /// Where `rows` rows from `first` on lie in one part of the encoding.
    fn span(&self, part: &Bytes, first: usize, rows: usize) -> Range<usize> {
        let row = part.len() / self.rows;
        first * row..(first + rows) * row
    }
}
