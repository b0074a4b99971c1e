//! The cases of a product with one matrix.

use layerdiff_core::{Ggml, Matmul, Op, Precision};

use crate::suite::fill::{Fill, INTEGERS, LARGE, ORDINARY, OUTLIERS, POSITIVE, SMALL};
use crate::suite::spec::{CaseShape, Computation, Draw, STEP_WIDTHS, Size, WIDE_STEPS, case};
use crate::suite::trial::Trial;
use crate::weight_format::WeightFormat;

/// A single 1 in each row, counted from the row's end, so that each result is a single weight.
static ONE_HOT: Fill = Fill(|at| f32::from(at.width - 1 - at.row * 5 % at.width == at.column));

/// The fills that suit any product with a matrix.
pub(super) static FILLS: [&Fill; 7] = [&ORDINARY, &ONE_HOT, &LARGE, &SMALL, &OUTLIERS, &POSITIVE, &INTEGERS];

#[derive(Clone, Copy, Debug)]
pub(super) struct MatmulShape {
    pub format: WeightFormat,
    pub inputs: usize,
    pub outputs: usize,
}

impl MatmulShape {
    /// It takes two slots from `slot` on. Every second variant has a bias.
    pub fn draw(self, draw: &Draw, slot: usize) -> Matmul {
        let weight = draw.matrix(slot, self.format, (self.outputs, self.inputs));
        Matmul { weight, bias: draw.pick(&[false, true]).then(|| draw.vector(slot + 1, self.outputs, 1.0)) }
    }
}

/// Whether `format` is one of the few that get the slowest cases.
pub(super) fn is_common(format: WeightFormat) -> bool {
    use WeightFormat::{Affine, Dense};
    matches!(
        format,
        Dense(Precision::F16 | Precision::Bf16) | Affine { bits: 4 } | WeightFormat::Ggml(Ggml::Q4_0)
    )
}

pub(super) fn trial(format: WeightFormat) -> Trial {
    let mut cases = vec![
        case(MatmulShape { format, inputs: 544, outputs: 35 }).widths(&[9, 1]),
        // Half a tile of 32 is left over, in a step that is wide enough for a matrix kernel.
        case(MatmulShape { format, inputs: 1040, outputs: 33 }).widths(&[50]).variant(3),
        case(MatmulShape { format, inputs: 64, outputs: 1 }).widths(&[1, 2]).variant(1),
        case(MatmulShape { format, inputs: 128, outputs: 7 }).widths(&[1, 17]).fill(&ONE_HOT).variant(2),
        case(MatmulShape { format, inputs: 33, outputs: 96 }).widths(&[4, 5]).fill(&SMALL).variant(4),
        case(MatmulShape { format, inputs: 64, outputs: 32 }).widths(&[33, 1]).fill(&LARGE).variant(8),
        case(MatmulShape { format, inputs: 71, outputs: 9 }).widths(&STEP_WIDTHS).variant(7),
    ];
    if let WeightFormat::Dense(_) = format {
        cases.push(case(MatmulShape { format, inputs: 1, outputs: 1 }));
        cases.push(case(MatmulShape { format, inputs: 1041, outputs: 7 }).widths(&[3]).fill(&INTEGERS));
        cases.push(case(MatmulShape { format, inputs: 4096, outputs: 5 }).widths(&[2]).fill(&POSITIVE));
    }
    // More outputs than 16 bits count, and no multiple of a tile. It is slow, so only common formats have it.
    if is_common(format) {
        cases.push(case(MatmulShape { format, inputs: 32, outputs: 73_448 }).widths(&[10]));
    } else {
        cases.push(case(MatmulShape { format, inputs: 32, outputs: 4104 }).variant(4));
    }
    // The sums of real models, for a matvec and for a matrix kernel, and then the steps of a prompt.
    cases.extend([
        case(MatmulShape { format, inputs: 4096, outputs: 9 })
            .widths(&[1, 9])
            .variant(format.usual_variant()),
        case(MatmulShape { format, inputs: 14_336, outputs: 2 }).widths(&[1, 2]).variant(6),
        case(MatmulShape { format, inputs: 32, outputs: 2 }).widths(&WIDE_STEPS).variant(3),
    ]);
    Trial::new(&FILLS, cases)
}

impl CaseShape for MatmulShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("inputs", &mut self.inputs, 1..=600), ("outputs", &mut self.outputs, 1..=40)]
    }

    fn fit(&mut self, variant: usize) {
        self.inputs = self.inputs.next_multiple_of(self.format.block_values(variant));
    }

    fn build(&self, draw: &Draw) -> Computation {
        Computation::of(Op::Matmul(self.draw(draw, 0)), &[self.inputs])
    }
}
