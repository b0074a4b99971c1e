//! Routers with any score, a bias, groups and a factor.

use layerdiff_core::{ChooseExperts, ExpertScore, ExpertWeights, Unary};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, s};

use super::experts::{router_weights, top_k};

/// `exp(x) / Σ exp(x)`.
pub fn softmax(x: ArrayView1<f64>) -> Array1<f64> {
    let largest = x.fold(f64::NEG_INFINITY, |largest, &x| largest.max(x));
    let powers = x.mapv(|x| (x - largest).exp());
    &powers / powers.sum()
}

/// The score of every expert, for each row of `logits`.
pub fn expert_scores(score: ExpertScore, logits: ArrayView2<f64>) -> Array2<f64> {
    let mut scores = logits.to_owned();
    for (mut scores, logits) in scores.outer_iter_mut().zip(logits.outer_iter()) {
        scores.assign(&scores_of_token(score, logits));
    }
    scores
}

fn scores_of_token(score: ExpertScore, logits: ArrayView1<f64>) -> Array1<f64> {
    match score {
        ExpertScore::Softmax => softmax(logits),
        ExpertScore::Sigmoid => logits.mapv(|logit| Unary::Sigmoid.apply(logit)),
        ExpertScore::Identity => logits.to_owned(),
    }
}

/// For each group, the sum of its `group_top` largest `scores`.
pub fn group_scores(op: &ChooseExperts, scores: ArrayView1<f64>) -> Array1<f64> {
    let sum_of_best = |group: ArrayView1<f64>| {
        let mut sorted = group.to_vec();
        sorted.sort_by(|a, b| b.total_cmp(a));
        sorted[..op.group_top].iter().sum()
    };
    scores.axis_chunks_iter(Axis(0), scores.len() / op.groups).map(sum_of_best).collect()
}

/// The ids of the largest `scores` in the best groups of each row. The scores have their bias already.
pub fn choose_by_scores(op: &ChooseExperts, mut scores: Array2<f64>) -> Array2<f64> {
    let size = scores.ncols() / op.groups;
    for mut row in scores.outer_iter_mut() {
        let ranked = top_k(op.groups, group_scores(op, row.view()).insert_axis(Axis(0)).view());
        for &dropped in ranked.iter().skip(op.kept_groups) {
            row.slice_mut(s![dropped as usize * size..(dropped as usize + 1) * size]).fill(f64::NEG_INFINITY);
        }
    }
    top_k(op.count, scores.view())
}

/// `score(logits)[ids]`, perhaps over its sum, times the factor.
pub fn expert_weights(op: &ExpertWeights, logits: ArrayView2<f64>, ids: ArrayView2<f64>) -> Array2<f64> {
    router_weights(op.renormalise, logits, ids, |logits| scores_of_token(op.score, logits)) * op.factor
}
