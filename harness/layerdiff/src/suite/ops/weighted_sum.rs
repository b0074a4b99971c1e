//! The cases of summing the experts' results by their weights.

use layerdiff_core::Op;

use crate::suite::fill::{Fill, ORDINARY, POSITIVE, SMALL};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WeightedSumShape {
    /// Values in one term.
    width: usize,
    terms: usize,
}

impl CaseShape for WeightedSumShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![(&mut self.width, 1..=600), (&mut self.terms, 1..=5)]
    }

    fn fills(&self) -> Vec<&'static Fill> {
        vec![&ORDINARY, &POSITIVE, &SMALL]
    }

    fn listed(&self) -> Vec<CaseSpec> {
        let shapes = [
            Self { width: 130, terms: 10 },
            Self { width: 1, terms: 1 },
            Self { width: 1041, terms: 1 },
            Self { width: 33, terms: 2 },
        ];
        shapes.map(|shape| case(shape).widths(&[9, 1])).into()
    }

    fn build(&self, _: &Draw) -> Computation {
        Computation::of(Op::WeightedSum, &[self.width * self.terms, self.terms])
    }
}
