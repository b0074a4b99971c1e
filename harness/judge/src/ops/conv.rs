//! The causal convolution.

use layerdiff_core::{Conv, Op};
use layerdiff_cpu::reference::conv;
use ndarray::{Zip, s};

use crate::ops::shared::{
    Mistake, OpRules, OutputKind, Piece, UNBIASED, WEIGHT_CASTS, flushed, loading_variance, square, stored,
};
use crate::stats::Expectation;

pub(super) fn rules(op: &Conv) -> OpRules<'_> {
    OpRules::new(OutputKind::Mixed, WEIGHT_CASTS, UNBIASED, |piece, _| expect(op, piece))
}

/// A sum of so few terms is often kept in the engine's own type, with each product rounded.
fn expect(op: &Conv, piece: &Piece) -> Expectation {
    let (value, precision) = (piece.replay(), piece.precision);
    let (u, taps) = (precision.unit_roundoff(), op.taps as f64);
    let squared = Conv { weight: op.weight.iter().map(|w| w * w).collect(), taps: op.taps };
    let per_term = square(u) * (taps + 1.0) / 2.0;
    let terms = piece.inputs[0].mapv(|x| per_term * x * x + flushed(precision, x));
    let mut variance = conv(&squared, terms.view(), &piece.positions());
    let loaded =
        Conv { weight: op.weight.iter().map(|&w| loading_variance(piece, w) as f32).collect(), ..*op };
    if loaded.weight.iter().any(|&variance| variance > 0.0) {
        variance += &conv(&loaded, piece.inputs[0].pow2().view(), &piece.positions());
    }
    Zip::from(&mut variance).and(&value).for_each(|variance, &y| {
        *variance +=
            stored(precision, y) + square(u * y) * (taps - 1.0) / 2.0 + taps * square(precision.tiny() / 4.0);
    });
    Expectation::unbiased(value, variance, precision)
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("conv-state-lost", "the convolution's state is not carried from step to step").gives(
        |site, _| {
            let Op::Conv(op) = site.piece.op else { return None };
            let mut y = site.right().clone();
            for (mut y, row) in y.outer_iter_mut().zip(&site.piece.rows) {
                let step = site.x().slice(s![row.step_start.., ..]);
                y.assign(&conv(op, step, &[row.position - row.step_start]).row(0));
            }
            Some(y)
        },
    ),
    Mistake::new("conv-reversed", "the convolution's taps are applied in reverse order").gives(|site, _| {
        let Op::Conv(op) = site.piece.op else { return None };
        let weight = op.weight.chunks(op.channels()).rev().flatten().copied().collect();
        site.as_op(Op::Conv(Conv { weight, taps: op.taps }))
    }),
];
