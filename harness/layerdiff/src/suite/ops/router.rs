//! The cases of the ops that turn a router's logits into experts and their weights.

use layerdiff_core::Op;
use ndarray::ArcArray2;

use crate::Case;
use crate::suite::fill::{Fill, INTEGERS, ORDINARY};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};

/// Every logit is far below zero, where a finite starting maximum wins.
static LOW_LOGITS: Fill = Fill(|at| at.within(2.0) - 150.0);
/// Logits whose exponentials overflow.
static HIGH_LOGITS: Fill = Fill(|at| at.within(20.0) + 100.0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RouterOp {
    TopK,
    Softmax,
    Weights,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct RouterShape {
    op: RouterOp,
    experts: usize,
    /// Experts that each token uses. The softmax has no such size.
    chosen: usize,
}

impl RouterShape {
    pub fn new(op: RouterOp) -> Self {
        Self { op, experts: 1, chosen: 1 }
    }
}

impl CaseShape for RouterShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        match self.op {
            RouterOp::Softmax => vec![(&mut self.experts, 1..=600)],
            RouterOp::TopK | RouterOp::Weights => {
                vec![(&mut self.experts, 1..=300), (&mut self.chosen, 1..=12)]
            }
        }
    }

    fn fit(&mut self, _: usize) {
        self.chosen = self.chosen.min(self.experts);
    }

    fn fills(&self) -> Vec<&'static Fill> {
        vec![&ORDINARY, &LOW_LOGITS, &INTEGERS, &HIGH_LOGITS]
    }

    fn listed(&self) -> Vec<CaseSpec> {
        let op = self.op;
        let mut shapes = vec![Self { op, experts: 128, chosen: 8 }, Self { op, experts: 1, chosen: 1 }];
        if op != RouterOp::Softmax {
            shapes.extend([Self { op, experts: 6, chosen: 6 }, Self { op, experts: 512, chosen: 10 }]);
        }
        shapes.push(Self { op, experts: 67, chosen: 65 });
        let variants = if op == RouterOp::Softmax { 1 } else { 2 };
        let cases = shapes.into_iter().flat_map(|shape| case(shape).widths(&[9, 1]).each_variant(variants));
        cases.flat_map(CaseSpec::each_fill).collect()
    }

    fn build(&self, draw: &Draw) -> Computation {
        let (Self { experts, chosen, .. }, renormalise) = (*self, draw.pick(&[false, true]));
        match self.op {
            RouterOp::TopK => Computation::of(Op::TopK(chosen), &[experts]),
            RouterOp::Softmax => Computation::of(Op::Softmax, &[experts]),
            RouterOp::Weights => Computation::of(Op::RouterWeights { renormalise }, &[experts, chosen]),
        }
    }

    /// The ids are those that a router would choose, as the probabilities of all others may underflow.
    fn adjust(&self, case: &mut Case, _: &CaseSpec) {
        if let [logits, ids] = &mut case.inputs[..] {
            let mut best = layerdiff_cpu::reference::top_k(ids.ncols(), logits.mapv(f64::from).view());
            best.invert_axis(ndarray::Axis(1));
            *ids = ArcArray2::from_shape_fn(best.dim(), |at| best[at] as f32);
        }
    }
}
