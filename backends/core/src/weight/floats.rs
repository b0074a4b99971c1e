//! Formats whose codes are small floating-point numbers: value = code · scale.

use bytes::Bytes;
use strum::IntoStaticStr;

use crate::Precision;

/// One of MLX's modes other than affine. It fixes the codes, the scales and the size of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum FloatMode {
    /// E2M1 codes, and an E8M0 scale for each 32.
    Mxfp4,
    /// E4M3 codes, and an E8M0 scale for each 32.
    Mxfp8,
    /// E2M1 codes, and an E4M3 scale for each 16.
    Nvfp4,
}

impl FloatMode {
    /// Every mode.
    pub const ALL: [Self; 3] = [Self::Mxfp4, Self::Mxfp8, Self::Nvfp4];

    /// As MLX's config spells it.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Bits in a code.
    pub fn bits(self) -> usize {
        if self == Self::Mxfp8 { 8 } else { 4 }
    }

    /// Consecutive values of a row that share a scale.
    pub fn group(self) -> usize {
        if self == Self::Nvfp4 { 16 } else { 32 }
    }
}

/// A matrix in one of MLX's floating-point modes.
#[derive(Clone)]
pub struct Microscaled {
    /// The types of the codes and the scales.
    pub mode: FloatMode,
    /// In the order of the values, the low nibble first.
    pub codes: Bytes,
    /// One byte for each group, `[rows, columns / group]`.
    pub scales: Bytes,
}

/// E4M3 codes with a scale for each tile of the matrix. Tiles at its edges may be cut short.
#[derive(Clone)]
pub struct Fp8 {
    /// One byte for each value.
    pub codes: Bytes,
    /// Rows in a tile.
    pub tile_rows: usize,
    /// Columns in a tile: a multiple of 8, or at least a whole row.
    pub tile_columns: usize,
    /// Rows of the first tile that lie above this matrix. It is 0 unless the matrix is part of another.
    pub rows_above: usize,
    /// One for each tile, row-major.
    pub scales: Bytes,
    /// The type of the scales.
    pub precision: Precision,
}

impl Fp8 {
    /// The scales of the tiles that `rows` rows from `first` on cross, in a matrix of `columns` columns.
    pub fn scales_of(&self, first: usize, rows: usize, columns: usize) -> std::ops::Range<usize> {
        let (first, band) =
            (first + self.rows_above, columns.div_ceil(self.tile_columns) * self.precision.size());
        first / self.tile_rows * band..(first + rows).div_ceil(self.tile_rows) * band
    }

    /// The scales of each of `rows` in turn, as if every tile were one row high.
    pub fn scales_by_row(&self, rows: impl Iterator<Item = usize>, columns: usize) -> Vec<u8> {
        rows.map(|row| &self.scales[self.scales_of(row, 1, columns)]).collect::<Vec<_>>().concat()
    }
}

/// NVFP4 as ModelOpt and compressed-tensors store it: value = E2M1 code · (E4M3 scale · global scale).
#[derive(Clone)]
pub struct Nvfp4 {
    /// In the order of the values, the low nibble first.
    pub codes: Bytes,
    /// One byte for each 16 values, `[rows, columns / 16]`.
    pub scales: Bytes,
    /// The scale of the whole matrix.
    pub global: f32,
    /// Whether `global` divides the scales, as in compressed-tensors, and does not multiply them, as in ModelOpt.
    pub divides: bool,
}
