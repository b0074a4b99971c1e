//! The tuned attention: two f32 matrix products for each KV head and block of queries.

use layerdiff_core::Attention;
use ndarray::parallel::prelude::*;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};

/// Steps up to this wide run a token at a time, so that a token's bits do not depend on the width.
const NARROW: usize = 8;
/// Queries that share a pass over the keys in a wider step.
const BLOCK: usize = 32;

/// Attention of queries at positions from `start` on, over caches with one row a position.
pub fn attend(
    op: &Attention,
    q: ArrayView2<f32>,
    k: ArrayView2<f32>,
    v: ArrayView2<f32>,
    start: usize,
) -> Array2<f32> {
    // A block gives masked values a weight of zero, which does not hide NaN or infinity.
    let by_block = q.nrows() > NARROW
        && v.slice(s![op.visible(start).start..start + q.nrows(), ..]).iter().all(|v| v.is_finite());
    let block = if by_block { BLOCK } else { 1 };
    let group = op.heads / op.kv_heads * op.head_dim;
    let mut y = Array2::zeros(q.dim());
    y.axis_chunks_iter_mut(Axis(0), block).into_par_iter().enumerate().for_each(|(index, mut y)| {
        let first = index * block;
        for (kv_head, y) in y.axis_chunks_iter_mut(Axis(1), group).enumerate() {
            let q = q.slice(s![first..first + y.nrows(), kv_head * group..(kv_head + 1) * group]);
            let head = s![.., kv_head * op.head_dim..(kv_head + 1) * op.head_dim];
            attend_group(op, q, k.slice(head), v.slice(head), start + first, y);
        }
    });
    y
}

/// The query heads that share one KV head.
fn attend_group(
    op: &Attention,
    q: ArrayView2<f32>,
    k: ArrayView2<f32>,
    v: ArrayView2<f32>,
    start: usize,
    mut y: ArrayViewMut2<f32>,
) {
    let heads = op.heads / op.kv_heads;
    let keys = op.visible(start).start..start + q.nrows();
    let q = q.to_shape((q.nrows() * heads, op.head_dim)).expect("whole heads");
    let mut weights = q.dot(&k.slice(s![keys.clone(), ..]).t());
    for (row, mut weights) in weights.outer_iter_mut().enumerate() {
        let visible = op.visible(start + row / heads);
        let visible = visible.start - keys.start..visible.end - keys.start;
        weights.slice_mut(s![..visible.start]).fill(0.0);
        weights.slice_mut(s![visible.end..]).fill(0.0);
        let mut weights = weights.slice_mut(s![visible]);
        weights *= op.scale as f32;
        if let Some(cap) = op.soft_cap {
            weights.mapv_inplace(|score| crate::reference::soft_cap(cap, score.into()) as f32);
        }
        let largest = weights.fold(f32::NEG_INFINITY, |largest, &score| largest.max(score));
        weights.mapv_inplace(|score| (score - largest).exp());
        let total = weights.sum();
        weights /= total;
    }
    let mixed = weights.dot(&v.slice(s![keys, ..]));
    let shape = y.dim();
    y.assign(&mixed.to_shape(shape).expect("whole heads"));
}
