//! The cases of summing the experts' results by their weights.

use layerdiff_core::Op;

use crate::suite::fill::{ORDINARY, POSITIVE, SMALL};
use crate::suite::spec::{CaseShape, Computation, Draw, Size, case};
use crate::suite::trial::Trial;

#[derive(Clone, Copy, Debug)]
struct WeightedSumShape {
    /// Values in one term.
    width: usize,
    terms: usize,
}

pub(super) fn trial() -> Trial {
    let shapes = [
        WeightedSumShape { width: 130, terms: 10 },
        WeightedSumShape { width: 1, terms: 1 },
        WeightedSumShape { width: 1041, terms: 1 },
        WeightedSumShape { width: 33, terms: 2 },
    ];
    let real = [
        case(WeightedSumShape { width: 8192, terms: 8 }),
        case(WeightedSumShape { width: 8, terms: 2 }).widths(&[513]),
    ];
    let cases = shapes.map(|shape| case(shape).widths(&[9, 1]));
    Trial::new(&[&ORDINARY, &POSITIVE, &SMALL], cases.into_iter().chain(real))
}

impl CaseShape for WeightedSumShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("width", &mut self.width, 1..=600), ("terms", &mut self.terms, 1..=5)]
    }

    fn build(&self, _: &Draw) -> Computation {
        Computation::of(Op::WeightedSum, &[self.width * self.terms, self.terms])
    }
}
