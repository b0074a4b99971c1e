//! The cases of RMSNorm.

use layerdiff_core::{Op, RmsNorm};

use crate::suite::fill::{Fill, MIXED_SIZES, ORDINARY, OUTLIERS, POSITIVE, SMALL};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, STEP_WIDTHS, Size, case};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RmsNormShape {
    /// Values that are normalised together.
    head_dim: usize,
    heads: usize,
}

impl CaseShape for RmsNormShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![(&mut self.head_dim, 1..=600), (&mut self.heads, 1..=5)]
    }

    fn fills(&self) -> Vec<&'static Fill> {
        vec![&ORDINARY, &MIXED_SIZES, &SMALL, &OUTLIERS, &POSITIVE]
    }

    fn listed(&self) -> Vec<CaseSpec> {
        let shapes = [
            Self { head_dim: 1, heads: 1 },
            Self { head_dim: 33, heads: 1 },
            Self { head_dim: 1040, heads: 1 },
            Self { head_dim: 33, heads: 3 },
            Self { head_dim: 64, heads: 6 },
            Self { head_dim: 512, heads: 2 },
            Self { head_dim: 4100, heads: 1 },
        ];
        let mixed = |(variant, shape)| case(shape).widths(&[7, 1]).fill(&MIXED_SIZES).variant(variant);
        let mut cases = Vec::from_iter(case(Self { head_dim: 132, heads: 1 }).widths(&[24, 1]).each_fill());
        cases.extend(shapes.into_iter().enumerate().map(mixed));
        cases.push(case(Self { head_dim: 33, heads: 2 }).widths(&STEP_WIDTHS));
        cases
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
