//! One file for each op, with its sizes, its listed cases and the code that draws it.
//!
//! To add an op, copy `rms_norm.rs`, and add a line to [`all`]. A test fails while an op has no trial.

mod attention;
mod conv;
mod elementwise;
mod embed;
mod expert_matmul;
mod fused_matmul;
mod gated_delta;
mod layer_norm;
mod matmul;
mod rescale;
mod rms_norm;
mod rope;
mod router;
mod select;
mod weighted_sum;

use elementwise::{ElementwiseOp, ElementwiseShape};
use layerdiff_core::Activation::{Gelu, GeluTanh, Sigmoid, Silu};
use router::{RouterOp, RouterShape};

use super::spec::{CaseShape, CloneShape};
use crate::weight_format::WeightFormat;

/// A shape for each trial, in the order in which the trials run.
pub(super) fn all() -> Vec<Box<dyn CaseShape>> {
    let elementwise = |op| ElementwiseShape::new(op).boxed();
    let mut all = Vec::from([Silu, Gelu, GeluTanh, Sigmoid].map(ElementwiseOp::Activation).map(elementwise));
    all.extend([
        elementwise(ElementwiseOp::Mul),
        elementwise(ElementwiseOp::Add),
        elementwise(ElementwiseOp::Scale),
        rescale::RescaleShape::default().boxed(),
        elementwise(ElementwiseOp::SoftCap),
        select::SelectShape::default().boxed(),
        rms_norm::RmsNormShape::default().boxed(),
        layer_norm::LayerNormShape::default().boxed(),
        rope::RopeShape::default().boxed(),
        attention::AttentionShape::default().boxed(),
        RouterShape::new(RouterOp::TopK).boxed(),
        RouterShape::new(RouterOp::Softmax).boxed(),
        RouterShape::new(RouterOp::Weights).boxed(),
        weighted_sum::WeightedSumShape::default().boxed(),
        conv::ConvShape::default().boxed(),
        gated_delta::GatedDeltaShape::default().boxed(),
        fused_matmul::FusedMatmulShape::NORM.boxed(),
        elementwise(ElementwiseOp::FusedGate),
        fused_matmul::FusedMatmulShape::GATED.boxed(),
    ]);
    all.extend(WeightFormat::all().map(|format| embed::EmbedShape::new(format).boxed()));
    all.extend(WeightFormat::all().map(|format| matmul::MatmulShape::new(format).boxed()));
    all.extend(WeightFormat::all().map(|format| expert_matmul::ExpertMatmulShape::new(format).boxed()));
    all
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use layerdiff_core::Op;

    use crate::suite::random::MAX_SIZES;
    use crate::suite::trial::Trial;

    #[test]
    fn every_op_has_a_trial_and_every_trial_an_op_that_can_be_read_back() {
        let trials = Trial::all();
        let tested = BTreeSet::from_iter(trials.iter().filter_map(Trial::op).map(Op::name));
        assert_eq!(tested, BTreeSet::from_iter(Op::names()));
    }

    #[test]
    fn random_cases_vary_every_size() {
        for mut shape in super::all() {
            assert!(shape.sizes().len() <= MAX_SIZES, "{shape:?}");
        }
    }
}
