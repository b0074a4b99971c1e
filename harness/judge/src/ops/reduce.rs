//! The sum, the mean or an extreme of each run of columns.

use layerdiff_core::{Op, Reduction};
use layerdiff_cpu::reference::reduce;
use ndarray::{Array2, s};

use crate::ops::shared::{E, Mistake, OpRules, OutputKind, Piece, constant_error, square, stored, tails};
use crate::stats::Expectation;

/// The most partial sums on a term's way that an engine rounds to its own type. It may add a short run up term by term,
/// and it takes a long one in f32 or as a tree.
const ROUNDED_SUMS: usize = 7;

pub(super) fn rules(function: Reduction, run: usize) -> OpRules<'static> {
    let factor = match function {
        Reduction::Sum => 1.0,
        Reduction::Mean => 1.0 / run as f64,
        Reduction::Max | Reduction::Min => return OpRules::exact(OutputKind::Scaled),
    };
    let bias = move |precision| constant_error(factor, precision);
    OpRules::new(OutputKind::Mixed, &[], bias, move |piece, _| expect(factor, run, piece))
}

/// For `factor` times the sum of each run. A fused kernel sees the terms before the rounding that the trace shows.
fn expect(factor: f64, run: usize, piece: &Piece) -> Expectation {
    let (value, precision, n) = (piece.replay(), piece.precision, run as f64);
    let of_partial_sums = square(precision.unit_roundoff()) * ROUNDED_SUMS.min(run - 1) as f64 / 2.0;
    let bias = constant_error(factor, precision) + E * n / 8.0;
    let variance = Array2::from_shape_fn(value.dim(), |(row, index)| {
        let (mut sum, mut squares, mut running, mut of_terms) = (0.0, 0.0, 0.0, 0.0);
        for &x in piece.inputs[0].slice(s![row, index * run..(index + 1) * run]) {
            sum += x;
            (squares, running, of_terms) =
                (squares + x * x, running + sum * sum, of_terms + stored(precision, x));
        }
        let in_f32 = square(E) * running.max(n / 2.0 * (squares + sum * sum));
        let (y, of_sum) = (value[[row, index]], of_terms + of_partial_sums * (squares + sum * sum) + in_f32);
        stored(precision, y) + square(factor) * of_sum + 3.0 * square(bias * y)
    });
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("reduce-tail-dropped", "the last {} value(s) of each run are left out")
        .with_values(|site| if let Op::Reduce { run, .. } = site.piece.op { tails(*run) } else { Vec::new() })
        .gives(|site, tail| {
            let &Op::Reduce { function, run } = site.piece.op else { return None };
            let (kept, x) = (run.checked_sub(tail.value as usize).filter(|&kept| kept > 0)?, site.x());
            let shape = (x.nrows(), x.ncols() / run * kept);
            let rest = Array2::from_shape_fn(shape, |(row, at)| x[[row, at / kept * run + at % kept]]);
            // A mean still divides by the whole length.
            let share = if function == Reduction::Mean { kept as f64 / run as f64 } else { 1.0 };
            Some(reduce(function, kept, rest.view()) * share)
        }),
    Mistake::new("reduce-from-zero", "the search for the largest or smallest value starts from 0").gives(
        |site, _| match site.piece.op {
            Op::Reduce { function: Reduction::Max, .. } => Some(site.right().mapv(|y| y.max(0.0))),
            Op::Reduce { function: Reduction::Min, .. } => Some(site.right().mapv(|y| y.min(0.0))),
            _ => None,
        },
    ),
];
