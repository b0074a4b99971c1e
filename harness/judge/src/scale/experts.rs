//! The scales of a mixture of experts.

use layerdiff_core::{Matmul, Weight, expert_index};
use layerdiff_cpu::reference::{assignments, softmax, weighted_sum};
use ndarray::{Array2, Zip};

use super::{E, Effort, Expectation, matmul, square, stored};
use crate::case::Case;

/// Each expert is a matmul of the tokens that chose it.
pub(super) fn expect_matmul(experts: &[Weight], case: &Case, effort: Effort) -> Expectation {
    let (x, ids) = (&case.inputs[0], &case.inputs[1]);
    let unknown = Array2::from_elem((ids.nrows(), ids.ncols() * experts[0].rows()), f64::NAN);
    let mut whole = Expectation { value: unknown.clone(), variance: unknown, bias: 0.0, shared: 0.0 };
    for work in assignments(experts, ids.view()) {
        let own = Case {
            rows: Vec::new(),
            history: Vec::new(),
            inputs: vec![work.gather(x.view())],
            noise: vec![case.noise[0].as_ref().map(|noise| work.gather(noise.view()))],
            ..*case
        };
        let part = matmul::expect(&Matmul { weight: work.weight.clone(), bias: None }, &own, effort);
        work.scatter(&part.value, &mut whole.value);
        work.scatter(&part.variance, &mut whole.variance);
        (whole.bias, whole.shared) = (whole.bias.max(part.bias), whole.shared.max(part.shared));
    }
    whole
}

/// MLX rounds the probabilities, and each partial sum of the chosen ones, before it divides. A fused router
/// sees the logits before the rounding that the trace shows.
pub(super) fn expect_weights(renormalise: bool, case: &Case) -> Expectation {
    let (value, precision) = (case.replay(), case.precision);
    let (experts, chosen, u) = (case.inputs[0].ncols(), value.ncols() as f64, precision.unit_roundoff());
    let mut variance = Array2::zeros(value.dim());
    let rows = Zip::from(variance.rows_mut()).and(value.rows()).and(case.inputs[0].rows());
    rows.and(case.inputs[1].rows()).for_each(|variance, y, logits, ids| {
        let (p, largest) = (softmax(logits), logits.fold(f64::NEG_INFINITY, |a, &b| a.max(b)));
        let moved = logits.mapv(|a| square(precision.half_ulp(a)) + square(E * (8.0 + 4.0 * (largest - a))));
        let ids = ids.mapv(|id| expert_index(id, experts).unwrap_or(0));
        let total = if renormalise { ids.iter().map(|&id| p[id]).sum() } else { 1.0 };
        let of_sum = if renormalise {
            let terms =
                ids.iter().map(|&id| (p[id] * p[id] * moved[id] + stored(precision, p[id])) / total / total);
            terms.sum::<f64>() + square(u) * chosen / 2.0
        } else {
            p.pow2().dot(&moved)
        };
        let relative = of_sum + square(E) * (experts as f64 / 2.0 + square(experts as f64 / 8.0));
        Zip::from(variance).and(y).and(&ids).for_each(|variance, &y, &id| {
            let own = stored(precision, p[id]) / total / total;
            *variance = stored(precision, y) + own + y * y * (moved[id] + relative);
        });
    });
    let bias = E * experts as f64 / 8.0;
    Expectation { value, variance, bias, shared: u }
}

/// Both factors, each product and each partial sum may be rounded, and the terms come in any order.
pub(super) fn expect_sum(case: &Case) -> Expectation {
    let (value, precision, [x, weights]) = (case.replay(), case.precision, [0, 1].map(|i| &case.inputs[i]));
    let sum = |x: &Array2<f64>, weights: &Array2<f64>| weighted_sum(x.view(), weights.view());
    let rounded = |values: &Array2<f64>| values.mapv(|value| stored(precision, value));
    let operands = sum(&rounded(x), &weights.pow2()) + sum(&x.pow2(), &rounded(weights));
    let (terms, u) = (weights.ncols() as f64, precision.unit_roundoff());
    let squares = sum(&x.pow2(), &weights.pow2());
    let variance = Zip::from(&value).and(&squares).and(&operands).map_collect(|&y, squares, operands| {
        let partial_sums = (terms - 1.0) / 2.0 * (squares + y * y);
        let underflow = terms * square(precision.tiny() / 4.0);
        stored(precision, y) + operands + square(u) * (squares + partial_sums) + underflow
    });
    Expectation::unbiased(value, variance, precision)
}
