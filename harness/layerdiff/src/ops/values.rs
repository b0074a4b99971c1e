//! The values that inputs are filled with: ordinary ones, and those at which kernels are known to break.

use super::noise::Noise;

/// One element of one input.
pub(super) struct At {
    pub input: usize,
    pub row: usize,
    pub column: usize,
    /// The input's width.
    pub width: usize,
    /// The values in a head, where the op has heads.
    pub head_dim: usize,
    /// Whether results must stay within the range of f16.
    pub is_narrow: bool,
    pub noise: Noise,
}

impl At {
    fn within(&self, size: f32) -> f32 {
        self.noise.signed() * size
    }

    fn by_range(&self, narrow: f32, wide: f32) -> f32 {
        if self.is_narrow { narrow } else { wide }
    }
}

/// A family of inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Values {
    /// Between −2 and 2.
    Ordinary,
    /// Near 1e-4, which is subnormal in f16 and where an eps matters.
    Small,
    /// Past 65,504, where the type holds that.
    Large,
    /// A few are a hundred times the rest, as in real activations.
    Outliers,
    /// All near 1, so that sums do not cancel.
    Positive,
    /// Whole numbers from −2 to 2: exact sums, and ties.
    Integers,
    /// A single 1 in each row, counted from its end, so that a matmul gives single weights.
    OneHot,
    /// Neighbouring heads and rows of a norm at 1, 0, 1e-4, 300, 6e4 and 1e10.
    NormSizes,
    /// Where exponentials and tanh overflow, with both signs.
    Edges,
    /// Between −20 and 20.
    Wide,
    /// Every pairing of sizes in two inputs, up to products near the largest number.
    PairedSizes,
    /// Every score or logit is far below zero, where a finite mask or seed wins.
    Sunken,
    /// Scores or logits whose exponentials overflow, and that pass any soft cap.
    Steep,
    /// Values of attention whose plain sum overflows f16.
    Heavy,
    /// Queries of zero, so that every key weighs the same.
    EqualScores,
    /// Queries and keys so short that eps matters, and of length zero.
    ShortKeys,
    /// Gates that are all but shut or open.
    Saturated,
    /// One token, repeated.
    Repeated,
}

impl Values {
    pub fn value(self, at: &At) -> f32 {
        match self {
            Self::Ordinary => at.within(2.0),
            Self::Small => at.within(1e-4),
            Self::Large => at.within(at.by_range(200.0, 1e6)),
            Self::Outliers => at.within(if at.noise.below(61) == 0 { 100.0 } else { 1.0 }),
            Self::Positive => 1.0 + at.within(0.2),
            Self::Integers => at.within(2.0).round(),
            Self::OneHot => f32::from(at.width - 1 - at.row * 5 % at.width == at.column),
            Self::NormSizes => {
                let sizes = [1.0, 300.0, 1e-4, at.by_range(3e-3, 1e10), 0.0, 6e4];
                at.within(sizes[(at.row + at.column / at.head_dim) % sizes.len()])
            }
            Self::Edges => {
                let (large, huge) = (at.by_range(1e3, 1e6), at.by_range(3e4, 1e15));
                let edges = [
                    44.0, 45.0, 10.0, 15.0, 20.0, 88.0, 89.0, 100.0, 1320.0, 1350.0, 0.0, 1e-7, 1e-3,
                    65_504.0, large, huge,
                ];
                edges[at.column % edges.len()] * [1.0, -1.0][at.row % 2]
            }
            Self::Wide => at.within(20.0),
            Self::PairedSizes => {
                let sizes = [1.0, 0.0, 1e-4, 30.0, at.by_range(255.0, 1e19)];
                at.within(sizes[[at.row, at.row / sizes.len()][at.input % 2] % sizes.len()])
            }
            // Attention's products are near −10,000 each, which passes f16 in any head.
            Self::Sunken if at.head_dim > 1 => {
                [at.by_range(8.0, 100.0), at.by_range(-8.0, -100.0), 0.0][at.input] + at.within(1.0)
            }
            Self::Sunken => at.within(2.0) - 150.0,
            Self::Steep if at.head_dim > 1 => at.within([20.0, 20.0, 1.0][at.input]),
            Self::Steep => at.within(20.0) + 100.0,
            Self::Heavy if at.input == 2 => 5e4 + at.within(1e4),
            Self::Heavy => at.within(0.5),
            Self::EqualScores => at.within(if at.input == 0 { 0.0 } else { 1.0 }),
            Self::ShortKeys => at.within(if at.input == 0 { [1e-4, 1e-3, 0.0][at.row % 3] } else { 2.0 }),
            Self::Saturated => at.within(if at.input == 0 { 2.0 } else { 100.0 }),
            Self::Repeated => (at.column as f32 + 1.0).sin(),
        }
    }
}
