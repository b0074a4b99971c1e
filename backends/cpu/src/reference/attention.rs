//! Attention, and an indexer's choice of keys.

use std::ops::Range;

use layerdiff_core::{Attention, ChooseKeys, GeneralAttention, expert_index};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, aview1, s};

use super::router::softmax;
use crate::parallel;

/// `softmax(scale · q · Kᵀ) · V` for each head, over the keys that the query's position sees.
pub fn attention(
    op: &Attention,
    q: ArrayView2<f64>,
    k: ArrayView2<f64>,
    v: ArrayView2<f64>,
    positions: &[usize],
) -> Array2<f64> {
    general_attention(&op.into(), &[q.view(), k.view(), v.view()], positions)
}

/// Attention with any of its options.
pub fn general_attention(
    op: &GeneralAttention,
    inputs: &[ArrayView2<f64>],
    positions: &[usize],
) -> Array2<f64> {
    attention_over(op, inputs, positions, &|row| op.visible(positions[row]))
}

/// The same, if the query in each row sees the keys that `visible` gives, in place of those of the window and the chunk.
pub fn attention_over(
    op: &GeneralAttention,
    inputs: &[ArrayView2<f64>],
    positions: &[usize],
    visible: &(dyn Fn(usize) -> Range<usize> + Sync),
) -> Array2<f64> {
    let (q, k, v) = (inputs[0], inputs[1], inputs[2]);
    let columns = |head: usize, dim: usize| head * dim..(head + 1) * dim;
    let mut y = Array2::zeros((q.nrows(), op.width()));
    assert_eq!(positions.len(), q.nrows(), "each query has a position");
    parallel::for_each(y.outer_iter_mut().zip(positions).enumerate(), |(row, (mut y, &position))| {
        let keys = match op.keys_input() {
            Some(input) => chosen_among(visible(row), inputs[input].row(row).iter().copied()),
            None => visible(row).collect(),
        };
        for head in 0..op.heads {
            let q = q.slice(s![row, columns(head, op.head_dim)]);
            let k = k.slice(s![.., columns(head / op.group(), op.head_dim)]);
            let v = v.slice(s![.., columns(head / op.group(), op.value_dim)]);
            let slope = op.slopes.as_ref().map_or(0.0, |slopes| slopes[head].into());
            let bias = op.bias_input().zip(op.distances);
            let bias = bias.map(|(input, distances)| inputs[input].slice(s![row, columns(head, distances)]));
            let score = |&key: &usize| {
                let product = k.row(key).dot(&q) * op.scale;
                let bias = bias.as_ref().and_then(|bias| bias.get(position.checked_sub(key)?));
                op.soft_cap.map_or(product, |cap| soft_cap(cap, product))
                    - slope * (position as f64 - key as f64)
                    + bias.unwrap_or(&0.0)
            };
            let sink = op.sinks.as_ref().map(|sinks| f64::from(sinks[head]));
            let scores = Array1::from_iter(keys.iter().map(score).chain(sink));
            let mut y = y.slice_mut(s![columns(head, op.value_dim)]);
            for (&weight, &key) in softmax(scores.view()).iter().zip(&keys) {
                y.scaled_add(weight, &v.row(key));
            }
        }
    });
    y
}

/// `cap · tanh(x / cap)`.
pub fn soft_cap(cap: f64, x: f64) -> f64 {
    cap * (x / cap).tanh()
}

/// The `visible` positions that are among the `listed` numbers, in ascending order.
pub fn chosen_among(visible: Range<usize>, listed: impl Iterator<Item = f64>) -> Vec<usize> {
    let positions = listed.filter_map(|number| expert_index(number, visible.end));
    let mut chosen = Vec::from_iter(positions.filter(|position| visible.contains(position)));
    chosen.sort_unstable();
    chosen.dedup();
    chosen
}

/// The positions that an indexer chooses for each query, in ascending order. Of equal groups, it takes the earlier.
pub fn choose_keys(op: &ChooseKeys, inputs: &[ArrayView2<f64>], positions: &[usize]) -> Array2<f64> {
    choose_keys_by(op, inputs, positions, |weight, product| weight * product.max(0.0))
}

/// The same, if a score is the sum of `term` over the heads, of a head's weight and its product with the key.
pub fn choose_keys_by(
    op: &ChooseKeys,
    inputs: &[ArrayView2<f64>],
    positions: &[usize],
    term: fn(f64, f64) -> f64,
) -> Array2<f64> {
    let mut ids = Array2::zeros((positions.len(), op.width()));
    parallel::for_each(ids.outer_iter_mut().zip(positions).enumerate(), |(row, (mut ids, &position))| {
        let mut groups = Vec::from_iter(0..op.candidates(position));
        if groups.len() > op.budget() {
            let q = inputs[0].row(row);
            let q = q.to_shape((op.heads, op.head_dim)).expect("whole heads");
            let score = |products: ArrayView1<f64>| {
                let terms =
                    inputs[2].row(row).into_iter().zip(products).map(|(&w, &product)| term(w, product));
                // Adding zero turns −0 into 0, which sort differently.
                terms.sum::<f64>() + 0.0
            };
            let scores = competing_keys(op, inputs[1], position).dot(&q.t()).map_axis(Axis(1), score);
            groups.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            groups.truncate(op.budget());
            groups.sort_unstable();
        }
        ids.assign(&aview1(&op.row(position, &groups)));
    });
    ids
}

/// The row of `k` that stands for each group that a query at `position` chooses from. There must be such a group.
pub fn competing_keys<'a>(op: &ChooseKeys, k: ArrayView2<'a, f64>, position: usize) -> ArrayView2<'a, f64> {
    k.slice_move(s![op.group - 1..position + 1; op.group, ..])
}
