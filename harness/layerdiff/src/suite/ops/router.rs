//! The cases of the ops that turn a router's logits into experts and their weights.

use layerdiff_core::Op;
use ndarray::ArcArray2;

use crate::Case;
use crate::suite::fill::{Fill, INTEGERS, ORDINARY};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use crate::suite::trial::Trial;

/// Every logit is far below zero, where a finite starting maximum wins.
pub(super) static LOW_LOGITS: Fill = Fill(|at| at.within(2.0) - 150.0);
/// Logits whose exponentials overflow.
pub(super) static HIGH_LOGITS: Fill = Fill(|at| at.within(20.0) + 100.0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RouterOp {
    TopK,
    Softmax,
    Weights,
}

#[derive(Clone, Copy, Debug)]
struct RouterShape {
    op: RouterOp,
    experts: usize,
    /// Experts that each token uses. The softmax has no such size.
    chosen: usize,
}

pub(super) fn trial(op: RouterOp) -> Trial {
    let fills = [&ORDINARY, &LOW_LOGITS, &INTEGERS, &HIGH_LOGITS];
    let choosing = |chosen, experts| RouterShape { op, experts, chosen };
    let mut shapes = vec![choosing(8, 128), choosing(1, 1)];
    if op != RouterOp::Softmax {
        shapes.extend([choosing(6, 6), choosing(10, 512)]);
    }
    shapes.push(choosing(65, 67));
    let variants = if op == RouterOp::Softmax { 1 } else { 2 };
    let cases = shapes.into_iter().flat_map(|shape| case(shape).widths(&[9, 1]).each_variant(variants));
    let mut cases = Vec::from_iter(cases.flat_map(|spec| spec.each_fill(&fills)));
    cases.push(case(choosing(2, 8)).widths(&[513]));
    // A row that is longer than the largest group of threads.
    cases.extend((op == RouterOp::Softmax).then(|| case(choosing(1, 1041))));
    Trial { adjust, ..Trial::new(&fills, cases) }
}

impl CaseShape for RouterShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        match self.op {
            RouterOp::Softmax => vec![("experts", &mut self.experts, 1..=600)],
            RouterOp::TopK | RouterOp::Weights => {
                vec![("experts", &mut self.experts, 1..=300), ("chosen", &mut self.chosen, 1..=12)]
            }
        }
    }

    fn fit(&mut self, _: usize) {
        self.chosen = self.chosen.min(self.experts);
    }

    fn build(&self, draw: &Draw) -> Computation {
        let (Self { experts, chosen, .. }, renormalise) = (*self, draw.pick(&[false, true]));
        match self.op {
            RouterOp::TopK => Computation::of(Op::TopK(chosen), &[experts]),
            RouterOp::Softmax => Computation::of(Op::Softmax, &[experts]),
            RouterOp::Weights => Computation::of(Op::RouterWeights { renormalise }, &[experts, chosen]),
        }
    }
}

/// The ids are those that a router would choose, as the probabilities of all others may underflow.
pub(super) fn adjust(case: &mut Case, _: &CaseSpec) {
    if let [logits, ids] = &mut case.inputs[..] {
        let mut best = layerdiff_cpu::reference::top_k(ids.ncols(), logits.mapv(f64::from).view());
        best.invert_axis(ndarray::Axis(1));
        *ids = ArcArray2::from_shape_fn(best.dim(), |at| best[at] as f32);
    }
}
