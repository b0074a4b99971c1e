//! Weight matrices as checkpoints store them. Decoding is each backend's own job.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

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
    pub const BITS: [usize; 6] = [2, 3, 4, 5, 6, 8];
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
}

impl fmt::Debug for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(precision, _) => write!(f, "{precision}"),
            Self::Affine(Affine { bits, group, precision, .. }) => {
                write!(f, "{bits}-bit affine, groups of {group}, {precision} scales")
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
    encoding: Encoding,
}

impl Weight {
    /// Checks that `encoding` holds exactly `rows` × `columns` values.
    pub fn new(name: &str, rows: usize, columns: usize, encoding: Encoding) -> Result<Self, WeightError> {
        let refuse = |problem: String| Err(WeightError { name: name.to_owned(), problem });
        let Some(count) = rows.checked_mul(columns).filter(|count| (1..usize::MAX / 32).contains(count))
        else {
            return refuse(format!("a matrix cannot be {rows} by {columns}"));
        };
        let parts = match &encoding {
            Encoding::Dense(precision, values) => vec![("values", values, count * precision.size())],
            Encoding::Affine(Affine { bits, group, codes, scales, biases, precision }) => {
                if !Affine::BITS.contains(bits) || !Affine::GROUPS.contains(group) {
                    return refuse(format!(
                        "{bits} bits in groups of {group} is not supported; quantize to {:?} bits in \
                         groups of {:?}",
                        Affine::BITS,
                        Affine::GROUPS
                    ));
                }
                if !columns.is_multiple_of(*group) {
                    return refuse(format!("rows of {columns} do not divide into groups of {group}"));
                }
                let factors = count / group * precision.size();
                vec![
                    ("codes", codes, count * bits / 8),
                    ("scales", scales, factors),
                    ("biases", biases, factors),
                ]
            }
        };
        if let Some((part, bytes, needed)) =
            parts.into_iter().find(|(_, bytes, needed)| bytes.len() != *needed)
        {
            let held = bytes.len();
            return refuse(format!("its {part} take {held} bytes, but {rows} by {columns} needs {needed}"));
        }
        Ok(Self { name: name.into(), rows, columns, encoding })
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

    /// The stored bytes.
    pub fn encoding(&self) -> &Encoding {
        &self.encoding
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
        let cut = |bytes: &Bytes| {
            let row = bytes.len() / self.rows;
            bytes.slice(first * row..(first + rows) * row)
        };
        let encoding = match &self.encoding {
            Encoding::Dense(precision, values) => Encoding::Dense(*precision, cut(values)),
            Encoding::Affine(affine) => Encoding::Affine(Affine {
                codes: cut(&affine.codes),
                scales: cut(&affine.scales),
                biases: cut(&affine.biases),
                ..*affine
            }),
        };
        Self { name: self.name.clone(), rows, columns: self.columns, encoding }
    }
}
