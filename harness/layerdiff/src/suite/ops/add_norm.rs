//! The cases of the fused kernel that adds the residual and normalises the sum.

use layerdiff_core::Fused;

use super::rms_norm::rms_norm;
use crate::suite::fill::{Fill, ORDINARY, OUTLIERS, POSITIVE, SMALL};
use crate::suite::spec::{CaseShape, Computation, Draw, STEP_WIDTHS, Size, case};
use crate::suite::trial::Trial;

/// Neighbouring rows differ widely in size. No sum leaves the range of its type.
static MIXED_SIZES: Fill = Fill(|at| {
    let sizes = [1.0, 300.0, 1e-4, at.by_range(3e-3, 1e10), 0.0, 3e4];
    at.within(sizes[at.row % sizes.len()])
});
/// The residual is far larger than `x`, as in a late layer, so that rounding the sum loses most bits of `x`.
static LARGE_RESIDUAL: Fill = Fill(|at| at.within(if at.input == 1 { 40.0 } else { 1.0 }));
static FILLS: [&Fill; 6] = [&ORDINARY, &MIXED_SIZES, &SMALL, &OUTLIERS, &POSITIVE, &LARGE_RESIDUAL];

/// The hidden sizes of published models, from SmolLM2-135M to Llama 3.1 405B.
const REAL_WIDTHS: [usize; 8] = [576, 896, 2048, 2880, 4096, 5120, 8192, 16_384];

#[derive(Clone, Copy, Debug)]
struct AddNormShape {
    /// Values in a row of each input.
    width: usize,
}

pub(super) fn trial() -> Trial {
    let sized = |width| case(AddNormShape { width });
    let mixed = |(variant, width)| sized(width).widths(&[7, 1]).fill(&MIXED_SIZES).variant(variant);
    let mut cases = Vec::from_iter(sized(132).widths(&[24, 1]).each_fill(&FILLS));
    cases.extend([1, 33, 1040, 4100].into_iter().enumerate().map(mixed));
    cases.push(sized(64).widths(&STEP_WIDTHS));
    cases.extend(REAL_WIDTHS.map(|width| sized(width).widths(&[2, 1])));
    Trial::new(&FILLS, cases).named("fused::add_norm")
}

impl CaseShape for AddNormShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("width", &mut self.width, 1..=600)]
    }

    fn build(&self, draw: &Draw) -> Computation {
        Computation {
            stages: Fused::AddNorm(rms_norm(draw, self.width)).stages(),
            widths: vec![self.width; 2],
        }
    }
}
