//! The cases of multiplying by factors that differ by column, by expert or by position.

use layerdiff_core::{Factors, Op};

use super::expert_matmul::choose_experts;
use crate::Case;
use crate::suite::fill::{Fill, ORDINARY, POSITIVE, SMALL};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, FAR_STEPS, Size, case};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RescaleShape {
    /// Values in the result of one expert.
    width: usize,
    /// Results that lie side by side in a row.
    chosen: usize,
}

impl CaseShape for RescaleShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![(&mut self.width, 1..=600), (&mut self.chosen, 1..=5)]
    }

    fn fills(&self) -> Vec<&'static Fill> {
        vec![&ORDINARY, &POSITIVE, &SMALL]
    }

    fn listed(&self) -> Vec<CaseSpec> {
        let shapes =
            [Self { width: 33, chosen: 4 }, Self { width: 1, chosen: 8 }, Self { width: 1041, chosen: 1 }];
        shapes.into_iter().flat_map(|shape| case(shape).steps(&FAR_STEPS).each_variant(3)).collect()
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

    fn adjust(&self, case: &mut Case, spec: &CaseSpec) {
        if let Op::Rescale(Factors::Experts(factors)) = case.last_op() {
            choose_experts(case, spec, factors.len());
        }
    }

    fn model_steps(&self, _: &Op, spec: CaseSpec) -> CaseSpec {
        spec.steps(&FAR_STEPS)
    }
}
