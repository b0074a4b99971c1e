//! The sum of the chosen experts' results, each times its weight.

use layerdiff_core::Op;
use layerdiff_cpu::simd::{add_scaled, map};
use ndarray::{Array2, ArrayView1};

use crate::arrays::{flat, flat_mut};
use crate::ops::shared::{Effort, Mistake, OpRules, OutputKind, Piece, Site, UNBIASED, square, stored};
use crate::stats::Expectation;

pub(super) fn rules() -> OpRules<'static> {
    OpRules::new(OutputKind::Mixed, &[], UNBIASED, expect)
}

/// Both factors, each product and each partial sum may be rounded, and the terms come in any order.
fn expect(piece: &Piece, effort: Effort) -> Expectation {
    let (value, precision) = (effort.replay(piece), piece.precision);
    let [x, weights] = [0, 1].map(|input| piece.inputs[input].as_standard_layout());
    let (terms, u) = (weights.ncols() as f64, precision.unit_roundoff());
    let (partial_sums, underflow) = (square(u) * (terms - 1.0) / 2.0, terms * square(precision.tiny() / 4.0));
    let mut variance = map([&value], move |[y]| stored(precision, y) + partial_sums * y * y + underflow);
    for ((variance, x), weights) in variance.outer_iter_mut().zip(x.outer_iter()).zip(weights.outer_iter()) {
        let variance = flat_mut(variance);
        for (x, &w) in flat(x).chunks(variance.len()).zip(weights) {
            let per_square = stored(precision, w) + (square(u) + partial_sums) * w * w;
            add_scaled(variance, 1.0, [x], move |[x]| stored(precision, x) * w * w + per_square * x * x);
        }
    }
    Expectation::unbiased(value, variance, precision)
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("experts-unweighted", "the experts' results are added without their weights")
        .gives(|site, _| with_weights(site, |_, _| 1.0)),
    Mistake::new("experts-weights-reversed", "the weights meet the experts in reverse order")
        .gives(|site, _| with_weights(site, |weights, slot| weights[weights.len() - 1 - slot])),
];

fn with_weights(site: &Site, weight: fn(ArrayView1<f64>, usize) -> f64) -> Option<Array2<f64>> {
    matches!(site.piece.op, Op::WeightedSum).then(|| site.with_slots(weight))
}
