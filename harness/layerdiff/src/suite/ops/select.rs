//! The cases of picking columns.

use layerdiff_core::Op;

use crate::suite::fill::{Fill, LARGE, ORDINARY, OUTLIERS, SMALL};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SelectShape {
    inputs: usize,
    outputs: usize,
}

impl CaseShape for SelectShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![(&mut self.inputs, 1..=600), (&mut self.outputs, 1..=200)]
    }

    fn fills(&self) -> Vec<&'static Fill> {
        vec![&ORDINARY, &LARGE, &SMALL, &OUTLIERS]
    }

    fn listed(&self) -> Vec<CaseSpec> {
        let shapes = [
            Self { inputs: 132, outputs: 70 },
            Self { inputs: 1, outputs: 130 },
            Self { inputs: 1041, outputs: 1 },
            Self { inputs: 1041, outputs: 1041 },
        ];
        shapes.into_iter().flat_map(|shape| case(shape).widths(&[4, 1]).each_variant(3)).collect()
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
