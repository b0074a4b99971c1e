//! The cases of the ops that treat each element on its own.

use layerdiff_core::{Activation, Fused, Op};

use crate::suite::fill::{Fill, ORDINARY, SMALL, WIDE};
use crate::suite::spec::{CaseShape, Computation, Draw, STEP_WIDTHS, Size, WIDE_STEPS, case};
use crate::suite::trial::Trial;

/// Values at which exponentials and tanh overflow, with both signs.
pub(super) static EDGES: Fill = Fill(|at| {
    let (large, huge) = (at.by_range(1e3, 1e6), at.by_range(3e4, 1e15));
    let edges = [
        44.0, 45.0, 10.0, 15.0, 20.0, 88.0, 89.0, 100.0, 1320.0, 1350.0, 0.0, 1e-7, 1e-3, 65_504.0, large,
        huge,
    ];
    edges[at.column % edges.len()] * [1.0, -1.0][at.row % 2]
});
/// Every pairing of sizes in two inputs, up to products near the largest number.
static PAIRED_SIZES: Fill = Fill(|at| {
    let sizes = [1.0, 0.0, 1e-4, 30.0, at.by_range(255.0, 1e19)];
    at.within(sizes[[at.row, at.row / sizes.len()][at.input % 2] % sizes.len()])
});

/// The activation functions that gate an MLP.
pub(super) const GATES: [Activation; 3] = [Activation::Silu, Activation::GeluTanh, Activation::Gelu];

#[derive(Clone, Copy, Debug)]
pub(super) enum ElementwiseOp {
    Activation(Activation),
    Mul,
    Add,
    Scale,
    SoftCap,
    /// `activation(gate) · up` as one kernel.
    FusedGate,
}

#[derive(Clone, Copy, Debug)]
struct ElementwiseShape {
    op: ElementwiseOp,
    width: usize,
}

pub(super) fn trial(op: ElementwiseOp) -> Trial {
    let fills = match op {
        ElementwiseOp::Activation(_) | ElementwiseOp::Scale | ElementwiseOp::SoftCap => {
            vec![&ORDINARY, &EDGES, &WIDE, &SMALL]
        }
        ElementwiseOp::Mul | ElementwiseOp::Add => vec![&ORDINARY, &PAIRED_SIZES],
        ElementwiseOp::FusedGate => vec![&ORDINARY, &WIDE],
    };
    let (variants, tokens) = match op {
        ElementwiseOp::Activation(_) | ElementwiseOp::Mul | ElementwiseOp::Add => (1, 25),
        ElementwiseOp::Scale | ElementwiseOp::SoftCap | ElementwiseOp::FusedGate => (4, 9),
    };
    let ordinary = case(ElementwiseShape { op, width: 132 }).widths(&[tokens, 1]).each_variant(variants);
    let mut cases = Vec::from_iter(ordinary.flat_map(|spec| spec.each_fill(&fills)));
    cases.push(case(ElementwiseShape { op, width: 1 }).widths(&[1, 1]));
    cases.push(case(ElementwiseShape { op, width: 1041 }).widths(&[4, 1]));
    cases.push(case(ElementwiseShape { op, width: 33 }).widths(&STEP_WIDTHS));
    // The inside of a 70B model's MLP. A soft cap meets logits, of which there are more than 16 bits count.
    let width = if let ElementwiseOp::SoftCap = op { 73_448 } else { 28_672 };
    cases.push(case(ElementwiseShape { op, width }).widths(&[2]));
    cases.push(case(ElementwiseShape { op, width: 8 }).widths(&WIDE_STEPS));
    let trial = Trial::new(&fills, cases);
    if let ElementwiseOp::FusedGate = op { trial.named("fused::gate") } else { trial }
}

impl CaseShape for ElementwiseShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("width", &mut self.width, 1..=600)]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let (one, two) = ([self.width], [self.width; 2]);
        match self.op {
            ElementwiseOp::Activation(function) => Computation::of(Op::Activation(function), &one),
            ElementwiseOp::Mul => Computation::of(Op::Mul, &two),
            ElementwiseOp::Add => Computation::of(Op::Add, &two),
            ElementwiseOp::Scale => {
                // Gemma's factor would take the edges past f16.
                let large = if draw.spec.fill == &EDGES { 1.0 } else { 2560_f64.sqrt() };
                Computation::of(Op::Scale(draw.pick(&[0.71, large, -0.3, 0.0])), &one)
            }
            ElementwiseOp::SoftCap => Computation::of(Op::SoftCap(draw.pick(&[30.0, 1.0, 50.0])), &one),
            ElementwiseOp::FusedGate => {
                Computation { stages: Fused::Gate(draw.pick(&GATES)).stages(), widths: two.into() }
            }
        }
    }
}
