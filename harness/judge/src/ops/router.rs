//! The softmax of a router's logits: over all experts, or as the weights of the chosen ones.

use layerdiff_core::{Activation, Op, expert_index};
use layerdiff_cpu::reference::{activation, every_expert, router_weights, softmax};
use ndarray::{Array1, Array2, ArrayView1, Zip};

use crate::ops::shared::{E, Mistake, OpRules, OutputKind, Piece, Site, UNBIASED, forms, square, stored};
use crate::stats::Expectation;

pub(super) fn softmax_rules() -> OpRules<'static> {
    OpRules::new(OutputKind::Mixed, &[], UNBIASED, |piece, _| {
        // These are the weights of a router that chooses every expert.
        let inputs = vec![piece.inputs[0].clone(), every_expert(piece.inputs[0].view())];
        let op = &Op::RouterWeights { renormalise: false };
        expect_weights(false, &Piece { op, inputs, ..piece.clone() })
    })
}

pub(super) fn weights_rules(renormalise: bool) -> OpRules<'static> {
    OpRules::new(OutputKind::Mixed, &[], UNBIASED, move |piece, _| expect_weights(renormalise, piece))
}

/// MLX rounds the probabilities, and each partial sum of the chosen ones, before it divides. A fused router
/// sees the logits before the rounding that the trace shows.
fn expect_weights(renormalise: bool, piece: &Piece) -> Expectation {
    let (value, precision) = (piece.replay(), piece.precision);
    let (experts, chosen, u) = (piece.inputs[0].ncols(), value.ncols() as f64, precision.unit_roundoff());
    let mut variance = Array2::zeros(value.dim());
    let rows = Zip::from(variance.rows_mut()).and(value.rows()).and(piece.inputs[0].rows());
    rows.and(piece.inputs[1].rows()).for_each(|variance, y, logits, ids| {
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

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new(
        "router-sigmoid",
        "experts are weighted by the sigmoid of their logits, where this model takes a softmax",
    )
    .with_forms(|_| forms(2))
    .gives(|site, guess| {
        let sigmoid = |logits: ArrayView1<f64>| logits.mapv(|logit| activation(Activation::Sigmoid, logit));
        Some(weighted(site, renormalises(site)? == (guess.form == 0), sigmoid))
    }),
    Mistake::new("router-raw-logits", "experts are weighted by their raw logits, with no softmax")
        .gives(|site, _| renormalises(site).map(|_| weighted(site, false, |logits| logits.to_owned()))),
    Mistake::new(
        "router-not-renormalised",
        "the chosen experts' weights are not divided by their sum, as norm_topk_prob asks",
    )
    .gives(|site, _| renormalises(site)?.then(|| weighted(site, false, softmax))),
    Mistake::new(
        "router-renormalised",
        "the chosen experts' weights are divided by their sum, although norm_topk_prob is off",
    )
    .gives(|site, _| (!renormalises(site)?).then(|| weighted(site, true, softmax))),
];

fn renormalises(site: &Site) -> Option<bool> {
    if let Op::RouterWeights { renormalise } = site.piece.op { Some(*renormalise) } else { None }
}

fn weighted(site: &Site, renormalise: bool, gate: fn(ArrayView1<f64>) -> Array1<f64>) -> Array2<f64> {
    router_weights(renormalise, site.x().view(), site.piece.inputs[1].view(), gate)
}
