//! Ways to fill a case's inputs with values. Those here suit many ops, and an op's file may define its own.

use super::seed::Seed;

/// Gives each element of a case's inputs its value.
///
/// Define one as a `static`, because fills are told apart by their address.
#[derive(Debug)]
pub(super) struct Fill(pub fn(&InputElement) -> f32);

impl PartialEq for Fill {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// The element that a [`Fill`] is asked for.
pub(super) struct InputElement {
    /// The index of its input.
    pub input: usize,
    pub row: usize,
    pub column: usize,
    /// The index of its head within the row, or 0 if the op has no heads.
    pub head: usize,
    /// Values in a row of its input.
    pub width: usize,
    /// Whether the op's results must stay within the range of f16.
    pub must_fit_f16: bool,
    pub seed: Seed,
}

impl InputElement {
    /// A random value between `-size` and `size`.
    pub fn within(&self, size: f32) -> f32 {
        self.seed.signed() * size
    }

    /// `narrow` if results must fit f16, and otherwise `wide`.
    pub fn by_range(&self, narrow: f32, wide: f32) -> f32 {
        if self.must_fit_f16 { narrow } else { wide }
    }
}

/// Between −2 and 2.
pub(super) static ORDINARY: Fill = Fill(|at| at.within(2.0));
/// Near 1e-4, which is subnormal in f16 and where an eps matters.
pub(super) static SMALL: Fill = Fill(|at| at.within(1e-4));
/// Between −20 and 20, which takes an activation function well into both of its tails.
pub(super) static WIDE: Fill = Fill(|at| at.within(20.0));
/// Past 65,504, where the type holds that.
pub(super) static LARGE: Fill = Fill(|at| at.within(at.by_range(200.0, 1e6)));
/// A few values are a hundred times the rest, as in real activations.
pub(super) static OUTLIERS: Fill = Fill(|at| at.within(if at.seed.below(61) == 0 { 100.0 } else { 1.0 }));
/// All near 1, so that sums do not cancel.
pub(super) static POSITIVE: Fill = Fill(|at| 1.0 + at.within(0.2));
/// Whole numbers from −2 to 2, which give exact sums, and ties.
pub(super) static INTEGERS: Fill = Fill(|at| at.within(2.0).round());
/// Neighbouring heads and rows differ widely in size, from 0 to 1e10, which a norm must even out.
pub(super) static MIXED_SIZES: Fill = Fill(|at| {
    let sizes = [1.0, 300.0, 1e-4, at.by_range(3e-3, 1e10), 0.0, 6e4];
    at.within(sizes[(at.row + at.head) % sizes.len()])
});
