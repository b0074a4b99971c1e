//! The cases of the ops that pick, place or join the columns of one token.

use layerdiff_core::{Op, Reduction};

use super::expert_matmul::choose_experts;
use crate::Case;
use crate::suite::fill::{Fill, INTEGERS, LARGE, ORDINARY, OUTLIERS, POSITIVE, SMALL};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use crate::suite::trial::Trial;

/// Every value of a row has one sign, so that a search that starts from 0 finds no extreme.
static ONE_SIGN: Fill = Fill(|at| (3.0 + at.within(2.0)) * [1.0, -1.0][at.row % 2]);

#[derive(Clone, Copy, Debug)]
enum ColumnOp {
    Concat,
    Where,
    Reduce,
    Gather,
    Scatter,
}

#[derive(Clone, Copy, Debug)]
struct ColumnShape {
    op: ColumnOp,
    /// Values in the first input, or in a run.
    width: usize,
    /// Further inputs, runs or ids. `where` has no such size.
    count: usize,
}

/// With more ids than columns, some are equal. bf16 cannot hold every index of 300 columns.
pub(super) fn trials() -> [Trial; 5] {
    let copied = [&ORDINARY, &LARGE, &SMALL];
    let indexed = [(132, 8), (1, 1), (300, 70), (3, 5)];
    [
        trial(ColumnOp::Concat, &[(33, 2), (1, 1), (1041, 1), (5, 40)], &copied),
        trial(ColumnOp::Where, &[(132, 1), (1, 1), (1041, 1)], &copied),
        trial(
            ColumnOp::Reduce,
            &[(33, 5), (1, 70), (2, 130), (4097, 1)],
            &[&ORDINARY, &ONE_SIGN, &POSITIVE, &OUTLIERS, &INTEGERS],
        ),
        trial(ColumnOp::Gather, &indexed, &copied),
        trial(ColumnOp::Scatter, &indexed, &copied),
    ]
}

/// `sizes` has the `width` and the `count` of each listed shape.
fn trial(op: ColumnOp, sizes: &[(usize, usize)], fills: &[&'static Fill]) -> Trial {
    let variants = if let ColumnOp::Reduce = op { Reduction::all().count() } else { 1 };
    let shapes = sizes.iter().map(|&(width, count)| case(ColumnShape { op, width, count }).widths(&[4, 1]));
    let cases =
        shapes.flat_map(|spec| spec.each_variant(variants)).flat_map(|spec| spec.each_fill(&fills[..2]));
    let real = [
        case(ColumnShape { op, width: 14_336, count: 2 }),
        case(ColumnShape { op, width: 4, count: 2 }).widths(&[513]),
    ];
    Trial { adjust, ..Trial::new(fills, cases.chain(real)) }
}

impl CaseShape for ColumnShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        match self.op {
            ColumnOp::Where => vec![("width", &mut self.width, 1..=600)],
            _ => vec![("width", &mut self.width, 1..=600), ("count", &mut self.count, 1..=12)],
        }
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { op, width, count } = *self;
        match op {
            ColumnOp::Concat => {
                Computation::of(Op::Concat, &Vec::from_iter((0..=count).map(|part| width + part % 3)))
            }
            ColumnOp::Where => Computation::of(Op::Where, &[width; 3]),
            ColumnOp::Reduce => {
                let function = draw.pick(&Vec::from_iter(Reduction::all()));
                Computation::of(Op::Reduce { function, run: width }, &[width * count])
            }
            ColumnOp::Gather => Computation::of(Op::Gather, &[width, count]),
            ColumnOp::Scatter => Computation::of(Op::Scatter, &[width, count, count]),
        }
    }
}

fn adjust(case: &mut Case, spec: &CaseSpec) {
    match case.last_op() {
        // A condition is 0, −0, 1 or negative.
        Op::Where => case.inputs[0].indexed_iter_mut().for_each(|((row, column), condition)| {
            *condition = [0.0, -0.0, 1.0, -0.25][spec.input_seed(0).at(row).at(column).below(4)];
        }),
        Op::Gather | Op::Scatter => choose_experts(case, spec, case.inputs[0].ncols()),
        _ => {}
    }
}
