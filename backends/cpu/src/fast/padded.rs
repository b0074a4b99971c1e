//! The operands of the tuned matmul.

use ndarray::{ArrayView2, ShapeBuilder};

use crate::simd::fill;

/// Values in a cache line.
const LINE: usize = 16;

/// Rows that each start on a cache line and end in zeros, so that no vector is split or partial.
#[derive(Default)]
pub(super) struct Padded {
    values: Vec<f32>,
    first: usize,
    rows: usize,
    columns: usize,
    /// The distance between rows.
    pitch: usize,
}

impl Padded {
    /// `value` of each element of `x`.
    pub fn of<T: Copy>(x: ArrayView2<T>, value: impl Fn(T) -> f32 + Copy) -> Self {
        let mut padded = Self::default();
        padded.reshape(x.nrows(), x.ncols());
        for (index, row) in x.outer_iter().enumerate() {
            let row = row.as_standard_layout();
            fill(padded.values_mut(index), [row.as_slice().expect("a standard layout")], move |[x]| value(x));
        }
        padded
    }

    /// Takes a new shape. The values are garbage until they are written.
    pub fn reshape(&mut self, rows: usize, columns: usize) {
        if (rows, columns) == (self.rows, self.columns) {
            return;
        }
        // Rows that lie a multiple of 4 KiB apart would evict each other from the cache.
        (self.rows, self.columns, self.pitch) = (rows, columns, (columns.div_ceil(LINE) | 1) * LINE);
        self.values.resize(self.values.len().max(rows * self.pitch + LINE), 0.0);
        self.first = self.values.as_ptr().align_offset(LINE * size_of::<f32>()).min(LINE);
        for row in self.values[self.first..].chunks_exact_mut(self.pitch).take(rows) {
            row[columns..].fill(0.0);
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The length of a row with its zeros.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.columns.next_multiple_of(LINE)
    }

    /// A row with its zeros.
    #[inline(always)]
    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[self.first + index * self.pitch..][..self.stride()]
    }

    /// The rows without their zeros.
    pub fn view(&self) -> ArrayView2<'_, f32> {
        let shape = (self.rows, self.columns).strides((self.pitch, 1));
        ArrayView2::from_shape(shape, &self.values[self.first..]).expect("`reshape` made room")
    }

    /// The bytes of each of the first `count` rows, with their zeros.
    pub fn bytes(&self, count: usize) -> Vec<&[u8]> {
        (0..count).map(|index| pulp::bytemuck::cast_slice(self.row(index))).collect()
    }

    /// A row without its zeros.
    #[inline(always)]
    pub fn values_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.values[self.first + index * self.pitch..][..self.columns]
    }
}
