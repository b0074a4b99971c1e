//! The cases of picking columns.

use layerdiff_core::Op;

use crate::suite::fill::{LARGE, ORDINARY, OUTLIERS, SMALL};
use crate::suite::spec::{CaseShape, Computation, Draw, Size, case};
use crate::suite::trial::Trial;

#[derive(Clone, Copy, Debug)]
struct SelectShape {
    inputs: usize,
    outputs: usize,
}

pub(super) fn trial() -> Trial {
    let shapes = [
        SelectShape { inputs: 132, outputs: 70 },
        SelectShape { inputs: 1, outputs: 130 },
        SelectShape { inputs: 1041, outputs: 1 },
        SelectShape { inputs: 1041, outputs: 1041 },
    ];
    let cases = shapes.into_iter().flat_map(|shape| case(shape).widths(&[4, 1]).each_variant(3));
    let real = [
        case(SelectShape { inputs: 28_672, outputs: 14_336 }),
        case(SelectShape { inputs: 8, outputs: 4 }).widths(&[513]),
    ];
    Trial::new(&[&ORDINARY, &LARGE, &SMALL, &OUTLIERS], cases.chain(real))
}

impl CaseShape for SelectShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("inputs", &mut self.inputs, 1..=600), ("outputs", &mut self.outputs, 1..=200)]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { inputs, outputs } = *self;
        // The columns are random, reversed, or the first four of every eight.
        let column = |index: usize| {
            let random = draw.spec.seed.at(0).at(index).below(inputs);
            draw.pick(&[random, inputs - 1 - index % inputs, (index / 4 * 8 + index % 4) % inputs])
        };
        Computation::of(Op::Select((0..outputs).map(column).collect()), &[inputs])
    }
}
