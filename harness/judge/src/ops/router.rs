//! The scores that a router makes of its logits: a softmax over all experts, or the weights of the chosen ones.

use layerdiff_core::{ExpertScore, ExpertWeights, Op, Precision, expert_index};
use layerdiff_cpu::reference::{every_expert, expert_scores, expert_weights};
use ndarray::{Array1, Array2, ArrayView1, Zip};

use crate::ops::shared::{
    E, Mistake, OpRules, OutputKind, Piece, Site, UNBIASED, constant_error, forms, square, stored,
};
use crate::stats::Expectation;

/// What LFM2 adds to the sum of the chosen sigmoids. Other models add less.
const SUM_EPS: f64 = 1e-6;

pub(super) fn softmax_rules() -> OpRules<'static> {
    OpRules::new(OutputKind::Mixed, &[], UNBIASED, |piece, _| {
        // These are the weights of a router that chooses every expert.
        let inputs = vec![piece.inputs[0].clone(), every_expert(piece.inputs[0].view())];
        let op = &Op::RouterWeights { renormalise: false };
        expect_weights(ExpertWeights::plain(false), &Piece { op, inputs, ..piece.clone() })
    })
}

pub(super) fn weights_rules(op: ExpertWeights) -> OpRules<'static> {
    let constant_bias = move |precision| constant_error(op.factor, precision);
    OpRules::new(OutputKind::Mixed, &[], constant_bias, move |piece, _| expect_weights(op, piece))
}

/// The relative variance of each of one token's `scores`, before it is stored and without a softmax's sum.
///
/// A fused router sees the logits before the rounding that the trace shows.
fn score_variance(
    score: ExpertScore,
    logits: ArrayView1<f64>,
    scores: ArrayView1<f64>,
    precision: Precision,
) -> Array1<f64> {
    let largest = logits.fold(f64::NEG_INFINITY, |a, &b| a.max(b));
    Zip::from(logits).and(scores).map_collect(|&a, &p| match score {
        ExpertScore::Softmax => square(precision.half_ulp(a)) + square(E * (8.0 + 4.0 * (largest - a))),
        ExpertScore::Sigmoid => {
            let of_logit = square(precision.half_ulp(a)) + square(E * (6.0 + 4.0 * a.abs()));
            // A sigmoid that is made of a tanh has an absolute error.
            let of_tanh = square((2.0 * E / p).min(1.0));
            of_logit * square(1.0 - p) + 2.0 * square(precision.unit_roundoff()) + square(8.0 * E) + of_tanh
        }
        ExpertScore::Identity => 0.0,
    })
}

/// MLX rounds the scores, and each partial sum of the chosen ones, before it divides.
fn expect_weights(op: ExpertWeights, piece: &Piece) -> Expectation {
    let (value, precision) = (piece.replay(), piece.precision);
    let (experts, chosen, u) = (piece.inputs[0].ncols(), value.ncols() as f64, precision.unit_roundoff());
    let scores = expert_scores(op.score, piece.inputs[0].view());
    let summed = if op.score == ExpertScore::Softmax { experts as f64 } else { 0.0 };
    let of_constant = constant_error(op.factor, precision);
    let of_factor = if op.factor == 1.0 { 0.0 } else { square(u) + 3.0 * square(of_constant + E) };
    let (mut variance, mut of_eps) = (Array2::zeros(value.dim()), Vec::new());
    let rows =
        Zip::from(variance.rows_mut()).and(value.rows()).and(piece.inputs[0].rows()).and(scores.rows());
    rows.and(piece.inputs[1].rows()).for_each(|variance, y, logits, p, ids| {
        let moved = score_variance(op.score, logits, p, precision);
        let ids = ids.mapv(|id| expert_index(id, experts).unwrap_or(0));
        let total = if op.renormalise { ids.iter().map(|&id| p[id]).sum() } else { 1.0 };
        let of_sum = if op.renormalise {
            let terms =
                ids.iter().map(|&id| (p[id] * p[id] * moved[id] + stored(precision, p[id])) / total / total);
            // Raw logits may cancel, so that the partial sums are larger than the whole.
            let size = ids.iter().map(|&id| p[id].abs()).sum::<f64>() / total;
            terms.sum::<f64>() + square(u * size) * chosen / 2.0
        } else if op.score == ExpertScore::Softmax {
            p.pow2().dot(&moved)
        } else {
            0.0
        };
        let has_eps = op.renormalise && op.score == ExpertScore::Sigmoid;
        let lost = if has_eps { SUM_EPS / (total + SUM_EPS) } else { 0.0 };
        of_eps.push(lost);
        let relative =
            of_sum + square(E) * (summed / 2.0 + square(summed / 8.0)) + of_factor + 3.0 * square(lost);
        Zip::from(variance).and(y).and(&ids).for_each(|variance, &y, &id| {
            let own = square(op.factor) * stored(precision, p[id]) / total / total;
            *variance = stored(precision, y) + own + y * y * (moved[id] + relative);
        });
    });
    // The rows that lose least weigh most in the slope.
    let least_lost = of_eps.into_iter().reduce(f64::min).unwrap_or(0.0);
    Expectation { value, variance, bias: E * summed / 8.0 + of_constant + least_lost, shared: u }
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new(
        "router-sigmoid",
        "experts are weighted by the sigmoid of their logits, where this model takes a softmax",
    )
    .with_forms(|_| forms(2))
    .gives(|site, guess| other_score(site, ExpertScore::Softmax, ExpertScore::Sigmoid, guess.form == 1)),
    Mistake::new(
        "router-softmax",
        "experts are weighted by the softmax of their logits, where this model takes a sigmoid",
    )
    .with_forms(|_| forms(2))
    .gives(|site, guess| other_score(site, ExpertScore::Sigmoid, ExpertScore::Softmax, guess.form == 1)),
    Mistake::new("router-raw-logits", "experts are weighted by their raw logits, with no softmax or sigmoid")
        .gives(|site, _| {
            let op = settings(site).filter(|op| op.score != ExpertScore::Identity)?;
            weighted(site, ExpertWeights { score: ExpertScore::Identity, renormalise: false, ..op })
        }),
    Mistake::new(
        "router-not-renormalised",
        "the chosen experts' weights are not divided by their sum, as norm_topk_prob asks",
    )
    .gives(|site, _| weighted(site, ExpertWeights { renormalise: false, ..settings(site)? })),
    Mistake::new(
        "router-renormalised",
        "the chosen experts' weights are divided by their sum, although norm_topk_prob is off",
    )
    .gives(|site, _| weighted(site, ExpertWeights { renormalise: true, ..settings(site)? })),
    Mistake::new(
        "router-bias-in-weights",
        "the experts' weights include {name}, which only serves to choose them",
    )
    .with_forms(|site| {
        let all = forms(site.neighbours.len()).into_iter();
        all.filter(|guess| bias(site, guess.form).is_some()).collect()
    })
    .gives(|site, guess| {
        let op = settings(site)?;
        let scores = expert_scores(op.score, site.x().view()) + bias(site, guess.form)?;
        let of_scores = ExpertWeights { score: ExpertScore::Identity, ..op };
        Some(expert_weights(&of_scores, scores.view(), site.piece.inputs[1].view()))
    }),
    Mistake::new("router-no-factor", "the experts' weights are not multiplied by routed_scaling_factor")
        .gives(|site, _| weighted(site, ExpertWeights { factor: 1.0, ..settings(site)? })),
    Mistake::new("router-factor-twice", "the experts' weights are multiplied by routed_scaling_factor twice")
        .gives(|site, _| {
            let op = settings(site)?;
            weighted(site, ExpertWeights { factor: square(op.factor), ..op })
        }),
];

/// The settings of an op that weighs experts.
fn settings(site: &Site) -> Option<ExpertWeights> {
    match *site.piece.op {
        Op::RouterWeights { renormalise } => Some(ExpertWeights::plain(renormalise)),
        Op::ExpertWeights(op) => Some(op),
        _ => None,
    }
}

/// The neighbour with this index, if it can be a bias: it has a value for each expert, and is the same for all tokens.
fn bias(site: &Site, index: usize) -> Option<Array2<f64>> {
    let values = &site.neighbours.get(index)?.values;
    let fits = settings(site).is_some() && values.ncols() == site.x().ncols();
    (fits && values.outer_iter().all(|row| row == values.row(0))).then(|| site.piece.rows_of(values))
}

/// The weights with these settings, unless they are the right ones.
fn weighted(site: &Site, wrong: ExpertWeights) -> Option<Array2<f64>> {
    (settings(site)? != wrong).then(|| site.piece.replay_as(&Op::ExpertWeights(wrong)))
}

/// The weights from the `wrong` score, if the op has the `right` one. With `flips`, they are also renormalised wrongly.
fn other_score(site: &Site, right: ExpertScore, wrong: ExpertScore, flips: bool) -> Option<Array2<f64>> {
    let op = settings(site).filter(|op| op.score == right)?;
    weighted(site, ExpertWeights { score: wrong, renormalise: op.renormalise != flips, ..op })
}
