//! The cases of multiplying by factors that differ by column, by expert or by position.

use layerdiff_core::{Factors, Op};

use super::expert_matmul::choose_experts;
use crate::Case;
use crate::suite::fill::{ORDINARY, POSITIVE, SMALL};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, FAR_STEPS, Size, case};
use crate::suite::trial::Trial;

#[derive(Clone, Copy, Debug)]
struct RescaleShape {
    /// Values in the result of one expert.
    width: usize,
    /// Results that lie side by side in a row.
    chosen: usize,
}

pub(super) fn trial() -> Trial {
    let sized = |width, chosen| case(RescaleShape { width, chosen }).steps(&FAR_STEPS).each_variant(3);
    let cases = sized(33, 4).chain(sized(1, 8)).chain(sized(1041, 1));
    let real = [
        case(RescaleShape { width: 7168, chosen: 2 }),
        case(RescaleShape { width: 4, chosen: 2 }).widths(&[513]),
    ];
    let real = real.into_iter().flat_map(|spec| spec.each_variant(3));
    let trial = Trial::new(&[&ORDINARY, &POSITIVE, &SMALL], cases.chain(real));
    Trial { adjust, model_steps: |_, spec| spec.steps(&FAR_STEPS), ..trial }
}

impl CaseShape for RescaleShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("width", &mut self.width, 1..=600), ("chosen", &mut self.chosen, 1..=5)]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let row = self.width * self.chosen;
        let (factors, widths) = draw.pick(&[
            (Factors::Columns(draw.vector(0, row, 2.0)), vec![row]),
            (Factors::Experts(draw.vector(0, 300, 2.0)), vec![row, self.chosen]),
            (Factors::Positions { beta: 0.1, period: 8 }, vec![row]),
        ]);
        Computation::of(Op::Rescale(factors), &widths)
    }
}

fn adjust(case: &mut Case, spec: &CaseSpec) {
    if let Op::Rescale(Factors::Experts(factors)) = case.last_op() {
        choose_experts(case, spec, factors.len());
    }
}
