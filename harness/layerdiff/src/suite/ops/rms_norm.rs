//! The cases of RMSNorm.

use layerdiff_core::{Op, RmsNorm};

use crate::suite::fill::{Fill, MIXED_SIZES, ORDINARY, OUTLIERS, POSITIVE, SMALL};
use crate::suite::spec::{CaseShape, Computation, Draw, LONG_ROWS, STEP_WIDTHS, Size, WIDE_STEPS, case};
use crate::suite::trial::Trial;

/// The fills that suit a norm.
pub(super) static FILLS: [&Fill; 5] = [&ORDINARY, &MIXED_SIZES, &SMALL, &OUTLIERS, &POSITIVE];

#[derive(Clone, Copy, Debug)]
struct RmsNormShape {
    /// Values that are normalised together.
    head_dim: usize,
    heads: usize,
}

pub(super) fn trial() -> Trial {
    let shapes = [
        RmsNormShape { head_dim: 1, heads: 1 },
        RmsNormShape { head_dim: 33, heads: 1 },
        RmsNormShape { head_dim: 1040, heads: 1 },
        RmsNormShape { head_dim: 33, heads: 3 },
        RmsNormShape { head_dim: 64, heads: 6 },
        RmsNormShape { head_dim: 512, heads: 2 },
        RmsNormShape { head_dim: 4100, heads: 1 },
    ];
    let mixed = |(variant, shape)| case(shape).widths(&[7, 1]).fill(&MIXED_SIZES).variant(variant);
    let mut cases =
        Vec::from_iter(case(RmsNormShape { head_dim: 132, heads: 1 }).widths(&[24, 1]).each_fill(&FILLS));
    cases.extend(shapes.into_iter().enumerate().map(mixed));
    cases.push(case(RmsNormShape { head_dim: 33, heads: 2 }).widths(&STEP_WIDTHS));
    cases.extend(LONG_ROWS.map(|head_dim| case(RmsNormShape { head_dim, heads: 1 }).widths(&[2, 1])));
    cases.push(case(RmsNormShape { head_dim: 128, heads: 65 }).widths(&[2, 1]));
    cases.push(case(RmsNormShape { head_dim: 8, heads: 1 }).widths(&WIDE_STEPS));
    Trial::new(&FILLS, cases)
}

impl CaseShape for RmsNormShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("head_dim", &mut self.head_dim, 1..=600), ("heads", &mut self.heads, 1..=5)]
    }

    fn build(&self, draw: &Draw) -> Computation {
        Computation::of(Op::RmsNorm(rms_norm(draw, self.head_dim)), &[self.heads * self.head_dim])
    }

    fn head_dim(&self) -> usize {
        self.head_dim
    }
}

pub(super) fn rms_norm(draw: &Draw, length: usize) -> RmsNorm {
    RmsNorm { weight: draw.vector(4, length, 2.0), eps: draw.pick(&[1e-5, 1e-6]) }
}
