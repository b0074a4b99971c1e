//! One file for each op, with its sizes, its listed cases and the code that draws it.
//!
//! To add an op, copy `rms_norm.rs`, and add its trial to [`all`]. A test fails while an op has no trial.

mod add_norm;
mod attention;
mod choose_experts;
mod choose_keys;
mod columns;
mod constant;
mod conv;
mod delta_rule;
mod elementwise;
mod embed;
mod expert_matmul;
mod expert_weights;
mod function;
mod fused_matmul;
mod gated_delta;
mod general_attention;
mod general_rope;
mod layer_norm;
mod lookup;
mod matmul;
mod rescale;
mod rms_norm;
mod rope;
mod router;
mod select;
mod selective_scan;
mod weighted_sum;

use elementwise::ElementwiseOp;
use layerdiff_core::Activation::{Gelu, GeluTanh, Sigmoid, Silu};
use router::RouterOp;

use super::trial::Trial;
use crate::weight_format::WeightFormat;

/// The usual trials, in the order in which they run.
pub(super) fn all() -> Vec<Trial> {
    let activations = [Silu, Gelu, GeluTanh, Sigmoid].map(ElementwiseOp::Activation);
    let mut all = Vec::from(activations.map(elementwise::trial));
    all.extend([ElementwiseOp::Mul, ElementwiseOp::Add, ElementwiseOp::Scale].map(elementwise::trial));
    all.extend([rescale::trial(), elementwise::trial(ElementwiseOp::SoftCap), select::trial()]);
    all.extend([rms_norm::trial(), layer_norm::trial(), rope::trial(), attention::trial()]);
    all.extend(general_rope::trials().chain(general_attention::trials()).chain(choose_keys::trials()));
    all.extend([RouterOp::TopK, RouterOp::Softmax, RouterOp::Weights].map(router::trial));
    all.extend([weighted_sum::trial(), conv::trial(), gated_delta::trial()]);
    all.extend([
        choose_experts::trial(),
        expert_weights::trial(),
        delta_rule::trial(),
        selective_scan::trial(),
    ]);
    all.extend(function::trials().into_iter().chain(columns::trials()).chain(constant::trials()));
    all.extend(lookup::trials());
    all.extend(Vec::from_iter(all.iter().filter_map(super::sequences::trial_of)));
    let [norm_matmul, gated_matmul] = [false, true].map(fused_matmul::trial);
    all.extend([norm_matmul, elementwise::trial(ElementwiseOp::FusedGate), gated_matmul, add_norm::trial()]);
    for in_format in [embed::trial, matmul::trial, expert_matmul::trial] {
        all.extend(WeightFormat::all().map(in_format));
    }
    all
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use layerdiff_core::Op;

    use crate::suite::random::MAX_SIZES;

    #[test]
    fn every_op_has_a_trial_and_every_trial_an_op_that_can_be_read_back() {
        let trials = super::all();
        let tested = BTreeSet::from_iter(trials.iter().filter_map(|trial| trial.op.as_ref()).map(Op::name));
        assert_eq!(tested, BTreeSet::from_iter(Op::names()));
    }

    #[test]
    fn random_cases_vary_every_size() {
        for mut shape in super::all().iter().map(|trial| trial.shape()) {
            assert!(shape.sizes().len() <= MAX_SIZES, "{shape:?}");
        }
    }
}
