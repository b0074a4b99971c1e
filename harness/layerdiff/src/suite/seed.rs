//! Random numbers that depend only on their place, so that a smaller case keeps the values of a larger one.

use crate::random::splitmix;

/// One random number, and the source of further ones: `seed.at(row).at(column)` belongs to one element.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seed(pub u64);

impl Seed {
    /// An independent seed for each index.
    pub fn at(self, index: usize) -> Self {
        Self(splitmix(self.0, index))
    }

    /// A number between −1 and 1.
    pub fn signed(self) -> f32 {
        (self.0 >> 11) as f32 / (1_u64 << 52) as f32 - 1.0
    }

    /// A number from 0 to `count − 1`.
    pub fn below(self, count: usize) -> usize {
        (self.0 % count as u64) as usize
    }

    pub fn bytes(self, count: usize) -> Vec<u8> {
        (0..count.div_ceil(8)).flat_map(|index| self.at(index).0.to_le_bytes()).take(count).collect()
    }
}
