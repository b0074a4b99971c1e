//! The cases of the functions of one value and of two. A case's variant picks the function.

use layerdiff_core::{Binary, Op, Precision, Unary};
use ndarray::Zip;

use super::elementwise::EDGES;
use crate::Case;
use crate::suite::fill::{Fill, INTEGERS, ORDINARY, SMALL, WIDE};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, STEP_WIDTHS, Size, WIDE_STEPS, case};
use crate::suite::trial::Trial;

#[derive(Clone, Copy, Debug)]
struct FunctionShape {
    is_binary: bool,
    width: usize,
}

/// Whole numbers give ties, exact zeros, and negative bases that have a power.
pub(super) fn trials() -> [Trial; 2] {
    [
        trial(false, Unary::all().count(), &[&ORDINARY, &EDGES, &WIDE, &SMALL, &INTEGERS]),
        trial(true, Binary::all().count(), &[&ORDINARY, &INTEGERS, &WIDE]),
    ]
}

fn trial(is_binary: bool, functions: usize, fills: &[&'static Fill]) -> Trial {
    let sized = |width| case(FunctionShape { is_binary, width });
    let ordinary = sized(67).widths(&[4]).each_variant(functions);
    let mut cases = Vec::from_iter(ordinary.flat_map(|spec| spec.each_fill(fills)));
    cases.extend([sized(1).widths(&[1, 1]), sized(1041).widths(&[4, 1]), sized(33).widths(&STEP_WIDTHS)]);
    cases.extend([sized(14_336).widths(&[2]), sized(8).widths(&WIDE_STEPS)]);
    Trial { adjust, ..Trial::new(fills, cases) }
}

impl CaseShape for FunctionShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("width", &mut self.width, 1..=600)]
    }

    fn build(&self, draw: &Draw) -> Computation {
        if self.is_binary {
            Computation::of(Op::Binary(draw.pick(&Vec::from_iter(Binary::all()))), &[self.width; 2])
        } else {
            Computation::of(Op::Unary(draw.pick(&Vec::from_iter(Unary::all()))), &[self.width])
        }
    }
}

/// Moves the inputs to where the function is defined, and its result fits the type.
fn adjust(case: &mut Case, &CaseSpec { precision, .. }: &CaseSpec) {
    match (case.last_op().clone(), &mut case.inputs[..]) {
        (Op::Unary(function), [x]) => x.mapv_inplace(|x| precision.round(operand(function, x, precision))),
        (Op::Binary(function), [a, b]) => Zip::from(a).and(b).for_each(|a, b| {
            [*a, *b] = operands(function, *a, *b).map(|x| precision.round(x));
        }),
        _ => {}
    }
}

fn at_least(x: f32, size: f32) -> f32 {
    x.abs().max(size).copysign(x)
}

fn operand(function: Unary, x: f32, precision: Precision) -> f32 {
    match function {
        Unary::Square => x.clamp(-250.0, 250.0),
        Unary::Sqrt => x.abs(),
        Unary::Rsqrt | Unary::Log => at_least(x, 1e-4).abs(),
        Unary::Reciprocal => at_least(x, 1e-4),
        Unary::Exp | Unary::Expm1 => x.min(if precision == Precision::F16 { 11.0 } else { 80.0 }),
        Unary::Log1p if x < -0.99 => -x,
        // Further out, the rounding of the angle would hide any error.
        Unary::Sin | Unary::Cos => x.clamp(-1350.0, 1350.0),
        _ => x,
    }
}

fn operands(function: Binary, a: f32, b: f32) -> [f32; 2] {
    match function {
        Binary::Div => [a, at_least(b, 0.01)],
        Binary::Pow => {
            let (a, b) = (if b < 0.0 { at_least(a, 0.05) } else { a }, b.clamp(-3.0, 3.0));
            [if b.fract() == 0.0 { a } else { a.abs() }, b]
        }
        _ => [a, b],
    }
}
