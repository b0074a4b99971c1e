//! The cases of the ops that have no input and no table: a constant row, constant ids, and a function of the position.

use layerdiff_core::Op;

use crate::suite::fill::ORDINARY;
use crate::suite::spec::{CaseShape, Computation, Draw, FAR_STEPS, Size, case};
use crate::suite::trial::Trial;

/// Llama 4's factor of the queries, a length in blocks, a wave whose angle outgrows f32, and a mask of the first position.
const FORMULAS: [&str; 4] =
    ["add 1; div 8192; floor; log1p; mul 0.1; add 1", "div 4; floor", "mul 0.7; sin", "greater 0"];

#[derive(Clone, Copy, Debug)]
enum ConstantShape {
    Values { width: usize },
    Ids { width: usize },
    Position,
}

pub(super) fn trials() -> [Trial; 3] {
    let rows = |shape: fn(usize) -> ConstantShape| {
        Trial::new(&[&ORDINARY], [132, 1, 1041].map(|width| case(shape(width)).widths(&[4, 1])))
    };
    let positions = case(ConstantShape::Position).steps(&FAR_STEPS).each_variant(FORMULAS.len());
    [
        rows(|width| ConstantShape::Values { width }),
        rows(|width| ConstantShape::Ids { width }),
        Trial::new(&[&ORDINARY], positions),
    ]
}

impl CaseShape for ConstantShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        match self {
            Self::Values { width } | Self::Ids { width } => vec![("width", width, 1..=600)],
            Self::Position => Vec::new(),
        }
    }

    fn build(&self, draw: &Draw) -> Computation {
        let random = |index: usize| draw.spec.seed.at(0).at(index);
        let op = match *self {
            // These have more bits than a 16-bit type, so they must be rounded.
            Self::Values { width } => {
                Op::Constant((0..width).map(|index| 2.0 * random(index).signed()).collect())
            }
            // Neither 16-bit type holds all of these, and they must not be rounded.
            Self::Ids { width } => Op::ExpertIds((0..width).map(|index| random(index).below(5000)).collect()),
            Self::Position => Op::Position(draw.pick(&FORMULAS).parse().expect("the formulas are valid")),
        };
        Computation::of(op, &[])
    }
}
