//! The cases of a product with the matrices of each token's chosen experts.

use layerdiff_core::Op;
use ndarray::ArcArray2;

use super::matmul;
use crate::Case;
use crate::suite::fill::LARGE;
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use crate::suite::trial::Trial;
use crate::weight_format::WeightFormat;

#[derive(Clone, Copy, Debug)]
struct ExpertMatmulShape {
    format: WeightFormat,
    inputs: usize,
    outputs: usize,
    experts: usize,
    /// Experts that each token uses.
    chosen: usize,
}

pub(super) fn trial(format: WeightFormat) -> Trial {
    let ordinary = ExpertMatmulShape { format, inputs: 96, outputs: 33, experts: 6, chosen: 3 };
    let uneven = ExpertMatmulShape { format, inputs: 33, outputs: 7, experts: 4, chosen: 2 };
    // bf16 cannot hold every index of this many experts.
    let many = ExpertMatmulShape { format, inputs: 1, outputs: 1, experts: 300, chosen: 2 };
    let mut cases = vec![
        case(ordinary).widths(&[9, 1]),
        case(uneven).widths(&[33]).variant(1).fill(&LARGE),
        case(many).widths(&[5]).variant(5),
        case(ExpertMatmulShape { inputs: 14_336, outputs: 1, experts: 2, chosen: 1, ..many })
            .variant(format.usual_variant()),
    ];
    if matmul::is_common(format) {
        cases.push(
            case(ExpertMatmulShape { inputs: 32, outputs: 2, experts: 3, chosen: 1, ..many }).widths(&[513]),
        );
        cases.push(case(ExpertMatmulShape { inputs: 32, outputs: 4104, experts: 2, ..many }));
    }
    Trial { adjust, ..Trial::new(&matmul::FILLS, cases) }
}

impl CaseShape for ExpertMatmulShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        let Self { inputs, outputs, experts, chosen, .. } = self;
        vec![
            ("inputs", inputs, 1..=300),
            ("outputs", outputs, 1..=12),
            ("experts", experts, 1..=6),
            ("chosen", chosen, 1..=3),
        ]
    }

    fn fit(&mut self, variant: usize) {
        self.inputs = self.inputs.next_multiple_of(self.format.block_values(variant));
        self.chosen = self.chosen.min(self.experts);
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { format, inputs, outputs, experts, chosen } = *self;
        let matrices = draw.matrix(0, format, (experts * outputs, inputs)).row_chunks(outputs);
        // A token's experts share one input, or each has its own.
        Computation::of(Op::ExpertMatmul(matrices.into()), &[draw.pick(&[inputs, chosen * inputs]), chosen])
    }
}

/// Fills the second input, or the only one, with the indices of different experts in each row, in no order of rank.
pub(super) fn choose_experts(case: &mut Case, spec: &CaseSpec, experts: usize) {
    let input = usize::from(case.inputs.len() > 1);
    case.inputs[input] = ArcArray2::from_shape_fn(case.inputs[input].dim(), |(row, column)| {
        ((spec.input_seed(1).at(row).below(experts) + experts - column % experts) % experts) as f32
    });
}

fn adjust(case: &mut Case, spec: &CaseSpec) {
    choose_experts(case, spec, case.last_op().matrices().len());
}
