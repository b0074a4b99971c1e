//! Seeded numbers that depend only on their place, so that a smaller case keeps the values of a larger one.

use crate::random::splitmix;

#[derive(Clone, Copy, Debug)]
pub(super) struct Noise(pub u64);

impl Noise {
    /// An independent source for each index.
    pub fn at(self, index: usize) -> Self {
        Self(splitmix(self.0, index))
    }

    /// Between −1 and 1.
    pub fn signed(self) -> f32 {
        (self.0 >> 11) as f32 / (1_u64 << 52) as f32 - 1.0
    }

    /// From 0 to `count − 1`.
    pub fn below(self, count: usize) -> usize {
        (self.0 % count as u64) as usize
    }

    /// Between `-size` and `size`.
    pub fn vector(self, length: usize, size: f32) -> Vec<f32> {
        (0..length).map(|index| self.at(index).signed() * size).collect()
    }

    pub fn bytes(self, count: usize) -> Vec<u8> {
        (0..count.div_ceil(8)).flat_map(|index| self.at(index).0.to_le_bytes()).take(count).collect()
    }
}
