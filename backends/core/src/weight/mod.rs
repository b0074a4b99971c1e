//! Weight matrices as checkpoints store them. `decode` defines each format, and each backend has decoders of its own.

mod bnb;
mod decode;
mod encoding;
mod floats;
mod ggml;
mod ggml_types;
mod integers;
mod reordered;

use std::ops::Range;
use std::sync::Arc;

pub use bnb::{Bnb4, NestedScales};
use bytes::Bytes;
pub use encoding::{Affine, Encoding};
pub use floats::{FloatMode, Fp8, Microscaled, Nvfp4};
pub use ggml::Ggml;
pub use ggml_types::GgmlType;
pub use integers::{IntegerLayout, Integers};
use reordered::Reordered;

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
        self.row_range(0, 1).encoding().clone()
    }

    /// Consecutive parts of `rows` rows, the last one shorter, sharing this matrix's bytes.
    pub fn row_chunks(&self, rows: usize) -> Vec<Self> {
        let rows = rows.max(1);
        (0..self.rows).step_by(rows).map(|first| self.row_range(first, rows.min(self.rows - first))).collect()
    }

    /// `rows` rows from `first` on, sharing this matrix's bytes.
    ///
    /// # Panics
    /// If the matrix does not have those rows.
    pub fn row_range(&self, first: usize, rows: usize) -> Self {
        if let Storage::Reordered(reordered) = &self.storage {
            assert!(first + rows <= self.rows, "the matrix has {} rows", self.rows);
            return Self { rows, storage: Storage::Reordered(reordered.skipping(first)), ..self.clone() };
        }
        assert!(first + rows <= self.rows, "the matrix has {} rows", self.rows);
        let mut encoding =
            self.encoding().with_rows(|bytes| bytes.slice(self.byte_range(bytes, first, rows)));
        match &mut encoding {
            Encoding::Fp8(fp8) => {
                fp8.scales = fp8.scales.slice(fp8.scales_of(first, rows, self.columns));
                fp8.rows_above = (fp8.rows_above + first) % fp8.tile_rows;
            }
            Encoding::Integers(integers) => integers.first_row += first,
            Encoding::Bnb4(packed) => {
                *packed = packed.slice(first * self.columns..(first + rows) * self.columns)
            }
            _ => {}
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
            rows.iter().map(|&row| &bytes[self.byte_range(bytes, row, 1)]).collect::<Vec<_>>().concat().into()
        });
        assert!(rows.iter().all(|&row| row < self.rows), "the matrix has {} rows", self.rows);
        match &mut encoding {
            Encoding::Fp8(fp8) => {
                fp8.scales = fp8.scales_by_row(rows.iter().copied(), self.columns).into();
                (fp8.tile_rows, fp8.rows_above) = (1, 0);
            }
            Encoding::Integers(integers) => *integers = integers.gather(rows),
            Encoding::Bnb4(packed) => *packed = packed.gather(rows, self.columns),
            _ => {}
        }
        Self {
            name: self.name.clone(),
            rows: rows.len(),
            columns: self.columns,
            storage: Storage::Stored(encoding),
        }
    }

    /// The same matrix, in tensors that hold no other rows. Only a part of a matrix of [`Integers`] is copied for that.
    pub fn trimmed(&self) -> Self {
        let own = self.clone();
        match own.encoding() {
            Encoding::Integers(integers) if integers.stored_rows != self.rows => {
                own.gather(&Vec::from_iter(0..self.rows))
            }
            _ => own,
        }
    }

    /// Where `rows` rows from `first` on lie in one part of the encoding.
    fn byte_range(&self, part: &Bytes, first: usize, rows: usize) -> Range<usize> {
        let row = part.len() / self.rows;
        first * row..(first + rows) * row
    }
}
