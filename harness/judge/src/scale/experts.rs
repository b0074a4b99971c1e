//! The scales of a mixture of experts.

use std::sync::Mutex;

use layerdiff_core::{Matmul, Op, Weight, expert_index};
use layerdiff_cpu::reference::{assignments, every_expert, softmax};
use layerdiff_cpu::simd::{add_scaled, map};
use ndarray::{Array2, Zip};
use rayon::prelude::*;

use super::{E, Effort, Expectation, matmul, square, stored};
use crate::case::Case;

/// Each expert is a matmul of the tokens that chose it.
pub(super) fn expect_matmul(experts: &[Weight], case: &Case, effort: Effort) -> Expectation {
    const SOUND: &str = "scattering does not panic";
    let (x, ids) = (&case.inputs[0], &case.inputs[1]);
    let unknown = Array2::from_elem((ids.nrows(), ids.ncols() * experts[0].rows()), f64::NAN);
    let whole = Mutex::new(Expectation { value: unknown.clone(), variance: unknown, bias: 0.0, shared: 0.0 });
    assignments(experts, ids.view()).par_iter().for_each(|work| {
        let own = Case {
            rows: Vec::new(),
            history: Vec::new(),
            inputs: vec![work.gather(x.view())],
            noise: vec![case.noise[0].as_ref().map(|noise| work.gather(noise.view()))],
            whole_input: None,
            ..*case
        };
        let part = matmul::expect(&Matmul { weight: work.weight.clone(), bias: None }, &own, effort);
        let whole = &mut *whole.lock().expect(SOUND);
        work.scatter(&part.value, &mut whole.value);
        work.scatter(&part.variance, &mut whole.variance);
        (whole.bias, whole.shared) = (whole.bias.max(part.bias), whole.shared.max(part.shared));
    });
    whole.into_inner().expect(SOUND)
}

/// These are the weights of a router that chooses every expert.
pub(super) fn expect_softmax(case: &Case) -> Expectation {
    let inputs = vec![case.inputs[0].clone(), every_expert(case.inputs[0].view())];
    expect_weights(false, &Case { op: &Op::RouterWeights { renormalise: false }, inputs, ..case.clone() })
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
    let (value, precision) = (case.replay_fast(), case.precision);
    let [x, weights] = [0, 1].map(|input| case.inputs[input].as_standard_layout());
    let (terms, u) = (weights.ncols() as f64, precision.unit_roundoff());
    let (partial_sums, underflow) = (square(u) * (terms - 1.0) / 2.0, terms * square(precision.tiny() / 4.0));
    let mut variance = map([&value], move |[y]| stored(precision, y) + partial_sums * y * y + underflow);
    for ((variance, x), weights) in variance.outer_iter_mut().zip(x.outer_iter()).zip(weights.outer_iter()) {
        let variance = variance.into_slice().unwrap_or_default();
        for (x, &w) in x.to_slice().unwrap_or_default().chunks(variance.len()).zip(weights) {
            let per_square = stored(precision, w) + (square(u) + partial_sums) * w * w;
            add_scaled(variance, 1.0, [x], move |[x]| stored(precision, x) * w * w + per_square * x * x);
        }
    }
    Expectation::unbiased(value, variance, precision)
}
