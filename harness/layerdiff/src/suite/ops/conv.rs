//! The cases of a causal convolution.

use layerdiff_core::{Conv, Op};

use crate::suite::fill::{LARGE, ORDINARY, OUTLIERS, SMALL};
use crate::suite::spec::{CaseShape, Computation, Draw, Size, case};
use crate::suite::trial::Trial;

/// Steps for an op with a recurrent state, each as its first position and its width: some that are shorter than a
/// convolution, a long one, and then a prompt of one token in the same buffers.
pub(super) const RECURRENT_STEPS: [(usize, usize); 7] =
    [(0, 1), (1, 1), (2, 2), (4, 66), (70, 1), (0, 1), (1, 2)];

#[derive(Clone, Copy, Debug)]
struct ConvShape {
    channels: usize,
    taps: usize,
}

pub(super) fn trial() -> Trial {
    let sized = |channels, taps| case(ConvShape { channels, taps }).steps(&RECURRENT_STEPS);
    let cases = [
        sized(130, 4),
        sized(1, 2),
        sized(33, 7),
        sized(8192, 4).widths(&[4, 1]),
        sized(4, 4).widths(&[513, 1]),
    ];
    let trial = Trial::new(&[&ORDINARY, &LARGE, &SMALL, &OUTLIERS], cases);
    Trial { model_steps: |_, spec| spec.widths(&[9, 1, 1]), ..trial }
}

impl CaseShape for ConvShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("channels", &mut self.channels, 1..=600), ("taps", &mut self.taps, 2..=5)]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { channels, taps } = *self;
        Computation::of(Op::Conv(Conv { weight: draw.vector(0, taps * channels, 1.0), taps }), &[channels])
    }
}
