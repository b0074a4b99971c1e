//! The cases of LayerNorm.

use layerdiff_core::{LayerNorm, Op};

use super::rms_norm::FILLS;
use crate::suite::fill::{Fill, MIXED_SIZES, POSITIVE};
use crate::suite::spec::{CaseShape, Computation, Draw, LONG_ROWS, STEP_WIDTHS, Size, WIDE_STEPS, case};
use crate::suite::trial::Trial;

/// The last value outweighs the rest of its row, which shows a sum that stops short of it.
static LARGE_END: Fill = Fill(|at| if at.column + 1 == at.width { 200.0 } else { at.within(1.0) });

#[derive(Clone, Copy, Debug)]
struct LayerNormShape {
    /// Values that are normalised together.
    head_dim: usize,
    heads: usize,
}

pub(super) fn trial() -> Trial {
    let row = |head_dim| case(LayerNormShape { head_dim, heads: 1 });
    let mut cases = Vec::from_iter(row(132).widths(&[24, 1]).each_fill(&FILLS));
    // A padded lane that enters the mean or the variance shows only where the values do not average to 0.
    cases.extend([2, 33, 1040, 4100].map(|head_dim| row(head_dim).widths(&[7, 1]).fill(&POSITIVE)));
    let mixed = case(LayerNormShape { head_dim: 64, heads: 6 }).widths(&[7, 1]).fill(&MIXED_SIZES);
    cases.extend(mixed.each_variant(3));
    cases.push(case(LayerNormShape { head_dim: 33, heads: 2 }).widths(&STEP_WIDTHS));
    cases.extend([33, 1040, 4100].map(|head_dim| row(head_dim).widths(&[7, 1]).fill(&LARGE_END)));
    cases.extend(LONG_ROWS.map(|head_dim| row(head_dim).widths(&[2, 1])));
    cases.push(case(LayerNormShape { head_dim: 128, heads: 65 }).widths(&[2, 1]));
    cases.push(row(8).widths(&WIDE_STEPS));
    Trial::new(&FILLS, cases)
}

impl CaseShape for LayerNormShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("head_dim", &mut self.head_dim, 1..=600), ("heads", &mut self.heads, 1..=5)]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let (eps, has_bias) = draw.pick(&[(1e-5, true), (1e-6, false), (1e-6, true)]);
        let bias = has_bias.then(|| draw.vector(5, self.head_dim, 1.0));
        let op = LayerNorm { weight: draw.vector(4, self.head_dim, 2.0), bias, eps };
        Computation::of(Op::LayerNorm(op), &[self.heads * self.head_dim])
    }

    fn head_dim(&self) -> usize {
        self.head_dim
    }
}
