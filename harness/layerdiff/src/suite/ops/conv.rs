//! The cases of a causal convolution.

use layerdiff_core::{Conv, Op};

use crate::suite::fill::{Fill, LARGE, ORDINARY, OUTLIERS, SMALL};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};

/// Steps for an op with a recurrent state, each as its first position and its width: some that are shorter than a
/// convolution, a long one, and then a prompt of one token in the same buffers.
pub(super) const RECURRENT_STEPS: [(usize, usize); 7] =
    [(0, 1), (1, 1), (2, 2), (4, 66), (70, 1), (0, 1), (1, 2)];

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ConvShape {
    channels: usize,
    taps: usize,
}

impl CaseShape for ConvShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![(&mut self.channels, 1..=600), (&mut self.taps, 2..=5)]
    }

    fn fills(&self) -> Vec<&'static Fill> {
        vec![&ORDINARY, &LARGE, &SMALL, &OUTLIERS]
    }

    fn listed(&self) -> Vec<CaseSpec> {
        let shapes =
            [Self { channels: 130, taps: 4 }, Self { channels: 1, taps: 2 }, Self { channels: 33, taps: 7 }];
        shapes.map(|shape| case(shape).steps(&RECURRENT_STEPS)).into()
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { channels, taps } = *self;
        Computation::of(Op::Conv(Conv { weight: draw.vector(0, taps * channels, 1.0), taps }), &[channels])
    }

    fn model_steps(&self, _: &Op, spec: CaseSpec) -> CaseSpec {
        spec.widths(&[9, 1, 1])
    }
}
