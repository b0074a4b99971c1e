//! Matrices as an engine holds them if it rounds or quantizes them on loading.

use layerdiff_core::{Encoding, Op, Precision, Weight};
use layerdiff_cpu::fast::dequantize;
use layerdiff_cpu::parallel;
use ndarray::Array2;

use crate::rounding::grid::{Bounds, Grid};

/// A rounding of matrices. It is done to a few rows at a time, so that no whole matrix is ever copied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundedWeights {
    grid: Grid,
    /// Whether the replay rounds the weights too. If not, the rounding is taken as noise.
    pub is_replayed: bool,
    /// The bounds of the whole matrix, if the grid needs them and they are known by now.
    bounds: Option<Bounds>,
}

impl RoundedWeights {
    pub fn new(grid: Grid, is_replayed: bool, op: &Op) -> Self {
        let rounded = Self { grid, is_replayed, bounds: None };
        if let Op::Matmul(op) = op { rounded.for_matrix(&op.weight) } else { rounded }
    }

    /// The same rounding, ready for any rows of `matrix`.
    pub fn for_matrix(self, matrix: &Weight) -> Self {
        const BLOCK_ROWS: usize = 64;
        if self.bounds.is_some() || !self.grid.spans_tensor() {
            return self;
        }
        let bounds =
            parallel::map(matrix.row_chunks(BLOCK_ROWS), |block| Bounds::of(dequantize(&block).view()));
        Self { bounds: bounds.into_iter().reduce(Bounds::join), ..self }
    }

    /// The weights to replay with, and the squared scale of each if the engine's may be other ones.
    pub fn of_rows(self, rows: Array2<f64>, precision: Precision) -> (Array2<f64>, Option<Array2<f64>>) {
        let rounded = self.grid.round(&rows, precision, |_| self.bounds.unwrap_or_default());
        match self.grid {
            _ if !self.is_replayed => (rows, Some(rounded.spread)),
            // A cast starts from the checkpoint's very values, so even its ties are certain.
            Grid::Float { .. } => (rounded.values, None),
            _ => (rounded.values, Some(rounded.ambiguity)),
        }
    }

    /// The same for a block of a matrix, whose values are `decoded`.
    pub fn of_block(
        self,
        block: &Weight,
        decoded: Array2<f64>,
        precision: Precision,
    ) -> (Weight, Option<Array2<f64>>) {
        let (values, variance) = self.of_rows(decoded, precision);
        if !self.is_replayed {
            return (block.clone(), variance);
        }
        let bytes = Precision::F32.encode(&Vec::from_iter(values.iter().map(|&w| w as f32)));
        let encoding = Encoding::Dense(Precision::F32, bytes.into());
        let rounded = Weight::new(block.name(), block.rows(), block.columns(), encoding);
        (rounded.expect("rounding keeps the shape"), variance)
    }
}
