//! The tuned attention: two f32 matrix products for each KV head and block of queries.

use std::ops::Range;

use layerdiff_core::GeneralAttention;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, Axis, s};

use crate::parallel;
use crate::reference::chosen_among;
use crate::simd::{dot, exp_f32, fill, reduce, tanh, vectorised};

/// Steps up to this wide run a token at a time, so that a token's bits do not depend on the width.
pub(super) const NARROW: usize = 8;
/// Queries, counting each head's, that share a pass over the keys in a wider step.
const BLOCK: usize = 96;

/// Attention of queries at positions from `start` on, over caches with one row a position.
pub(super) fn attend(op: &GeneralAttention, inputs: &[ArrayView2<f32>], start: usize) -> Array2<f32> {
    let (q, v) = (inputs[0], inputs[2]);
    // A block gives masked values a weight of zero, which does not hide NaN or infinity.
    let seen = v.slice(s![op.visible(start).start..start + q.nrows(), ..]);
    let by_block = q.nrows() > NARROW && seen.fold(true, |finite, v| finite & v.is_finite());
    let [y] = QueryBlock::map(op, inputs, start, by_block, |block| {
        let mut weights = block.scores();
        for (row, weights) in weights.outer_iter_mut().enumerate() {
            block.softmax(row, block.mask(row, weights.into_slice().expect("contiguous")));
        }
        [block.mix(&weights, block.v)]
    });
    y
}

/// The variance of each score `s = scale · Σ q·k` of an attention, which is
/// `per_product · Σ (scale·q·k)² + per_score · s² + constant`.
#[derive(Clone, Copy, Debug)]
pub struct ScoreVariance {
    /// If this is zero, one matrix product is saved.
    pub per_product: f32,
    /// It meets the score after any soft cap, and before any position bias.
    pub per_score: f32,
    /// What every score has.
    pub constant: f32,
}

/// Attention's result `o` for queries at positions from `start` on, and a lower bound of the variance that independent
/// errors give it: `Σ p² · (variance of the score · (v − o)² + v²)` over the keys, whose probabilities are `p`.
///
/// The last term is for a relative error of each `p · v`, whose variance is the unit of all the others. The bound leaves
/// out what f32 may have lost to cancellation, so it can be negative. A value that is not finite spoils nearby rows too.
pub fn attention_with_variance(
    op: &GeneralAttention,
    inputs: &[ArrayView2<f32>],
    start: usize,
    ScoreVariance { per_product, per_score, constant }: ScoreVariance,
) -> [Array2<f32>; 2] {
    QueryBlock::map(op, inputs, start, true, |block| {
        let mut p = block.scores();
        // These end as p² times the variance of the score, without and with p² itself.
        let [mut of_scores, mut of_all] = [(); 2].map(|()| Array2::zeros(p.dim()));
        if per_product != 0.0 {
            // Not `dot`, which lays its result out by columns if a head has one value.
            let factor = per_product * (op.scale * op.scale) as f32;
            general_mat_mul(factor, &block.q.pow2(), &block.k.pow2().t(), 0.0, &mut of_scores);
        }
        for row in 0..p.nrows() {
            let [p, of_scores, of_all] = [&mut p, &mut of_scores, &mut of_all]
                .map(|x| block.mask(row, x.row_mut(row).into_slice().expect("contiguous")));
            fill(of_all, [p, of_scores], move |[s, of_products]| of_products + per_score * s * s + constant);
            block.softmax(row, p);
            fill(of_scores, [p, of_all], |[p, variance]| p * p * variance);
            fill(of_all, [p, of_scores], |[p, of_score]| of_score + p * p);
        }
        // (v − o)² is expanded, so that each of its terms is a matrix product.
        let (o, linear) = (block.mix(&p, block.v), block.mix(&of_scores, block.v));
        let mut variance = block.mix(&of_all, block.v.pow2().view());
        for (row, of_scores) in of_scores.outer_iter().enumerate() {
            let total = of_scores.sum();
            for ((variance, o), linear) in
                variance.row_mut(row).iter_mut().zip(o.row(row)).zip(linear.row(row))
            {
                *variance = 0.9999 * (*variance + o * o * total) - 2.0 * o * linear;
            }
        }
        [o, variance]
    })
}

/// Some tokens' queries of the heads that share one KV head, and the keys and values that they see.
struct QueryBlock<'a> {
    op: &'a GeneralAttention,
    /// One row for each head of each token.
    q: Array2<f32>,
    /// One row for each position that any of the queries sees.
    k: ArrayView2<'a, f32>,
    /// The values of the same positions.
    v: ArrayView2<'a, f32>,
    /// The tokens' rows of the op's input `bias`, if it has one.
    bias: Option<ArrayView2<'a, f32>>,
    /// For each token, the positions that it sees. It is empty unless the op's keys are chosen.
    chosen: &'a [Vec<usize>],
    /// The first of the query heads.
    first_head: usize,
    /// The first token's position.
    start: usize,
}

impl QueryBlock<'_> {
    /// Gathers `results` of each block, which are laid out as its queries, into arrays that are laid out as the op's result.
    fn map<const N: usize>(
        op: &GeneralAttention,
        inputs: &[ArrayView2<f32>],
        start: usize,
        by_block: bool,
        results: impl Fn(QueryBlock) -> [Array2<f32>; N] + Sync,
    ) -> [Array2<f32>; N] {
        let (q, heads) = (inputs[0], op.group());
        let size = (if by_block { BLOCK.div_ceil(heads) } else { 1 }, heads * op.value_dim);
        let listed = op.keys_input().into_iter().flat_map(|input| inputs[input].outer_iter()).zip(start..);
        let chosen =
            Vec::from_iter(listed.map(|(keys, position)| {
                chosen_among(op.visible(position), keys.iter().map(|&key| key.into()))
            }));
        let mut outputs = [(); N].map(|()| Array2::zeros((q.nrows(), op.width())));
        let mut tasks = Vec::new();
        let mut by_head = outputs.each_mut().map(|y| y.axis_chunks_iter_mut(Axis(1), size.1));
        for kv_head in 0..op.kv_heads {
            let mut rest = by_head.each_mut().map(Iterator::next);
            for first in (0..q.nrows()).step_by(size.0) {
                let tokens = size.0.min(q.nrows() - first);
                let blocks = rest.each_mut().map(|rest| {
                    let (block, later) = rest.take().expect("one for each head").split_at(Axis(0), tokens);
                    *rest = Some(later);
                    block
                });
                tasks.push((kv_head, first..first + tokens, blocks));
            }
        }
        parallel::for_each(tasks, |(kv_head, tokens, outputs)| {
            let keys = op.visible(start + tokens.start).start..start + tokens.end;
            let columns = |width: usize| kv_head * width..(kv_head + 1) * width;
            let q = q.slice(s![tokens.clone(), columns(heads * op.head_dim)]);
            let q = q
                .as_standard_layout()
                .into_owned()
                .into_shape_with_order((tokens.len() * heads, op.head_dim));
            let block = QueryBlock {
                op,
                q: q.expect("whole heads"),
                k: inputs[1].slice(s![keys.clone(), columns(op.head_dim)]),
                v: inputs[2].slice(s![keys, columns(op.value_dim)]),
                bias: op.bias_input().map(|input| inputs[input].slice(s![tokens.clone(), ..])),
                chosen: chosen.get(tokens.clone()).unwrap_or_default(),
                first_head: kv_head * heads,
                start: start + tokens.start,
            };
            for (mut output, result) in outputs.into_iter().zip(results(block)) {
                output.assign(&result.to_shape((tokens.len(), size.1)).expect("whole heads"));
            }
        });
        outputs
    }

    fn has_one_token(&self) -> bool {
        self.q.nrows() * self.op.kv_heads == self.op.heads
    }

    /// Each query's score for each key, scaled and capped, and not yet masked.
    fn scores(&self) -> Array2<f32> {
        let mut scores = Array2::zeros((self.q.nrows(), self.k.nrows()));
        let scale = self.op.scale as f32;
        if self.has_one_token() {
            // Packing the keys for a matrix product would cost more than the product.
            for (mut scores, k) in scores.columns_mut().into_iter().zip(self.k.rows()) {
                for (score, q) in scores.iter_mut().zip(self.q.rows()) {
                    *score =
                        scale * dot(q.as_slice().expect("contiguous"), k.as_slice().expect("contiguous"));
                }
            }
        } else {
            general_mat_mul(scale, &self.q, &self.k.t(), 0.0, &mut scores);
        }
        match self.op.soft_cap {
            Some(cap) => {
                crate::simd::map([&scores], move |[score]| (cap * tanh(f64::from(score) / cap)) as f32)
            }
            None => scores,
        }
    }

    /// The keys that the query in `row` sees.
    fn visible(&self, row: usize) -> Range<usize> {
        let first = self.op.visible(self.start).start;
        let visible = self.op.visible(self.start + row / self.op.group());
        visible.start - first..visible.end - first
    }

    /// Zeroes the values for keys that the query in `row` does not see, and gives the others.
    fn mask<'v>(&self, row: usize, values: &'v mut [f32]) -> &'v mut [f32] {
        let visible = self.visible(row);
        values[..visible.start].fill(0.0);
        values[visible.end..].fill(0.0);
        &mut values[visible]
    }

    /// Turns the capped `scores` of the query in `row`, whose last is that of its own position, into probabilities.
    fn softmax(&self, row: usize, scores: &mut [f32]) {
        let (op, token, head) = (self.op, row / self.op.group(), self.first_head + row % self.op.group());
        if let Some(slopes) = &op.slopes {
            scores
                .iter_mut()
                .rev()
                .zip(0..)
                .for_each(|(score, distance)| *score -= slopes[head] * distance as f32);
        }
        if let Some((bias, distances)) = self.bias.zip(op.distances) {
            let bias = bias.slice(s![token, head * distances..(head + 1) * distances]);
            scores.iter_mut().rev().zip(bias).for_each(|(score, bias)| *score += bias);
        }
        if let Some(chosen) = self.chosen.get(token) {
            if chosen.is_empty() {
                return scores.fill(0.0);
            }
            let mut chosen = chosen.iter().peekable();
            for (score, position) in scores.iter_mut().zip(op.visible(self.start + token)) {
                *score = chosen.next_if_eq(&&position).map_or(f32::NEG_INFINITY, |_| *score);
            }
        }
        softmax(scores, op.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head]));
    }

    /// `weights · values`.
    fn mix(&self, weights: &Array2<f32>, values: ArrayView2<f32>) -> Array2<f32> {
        /// Keys in one running sum, which stays accurate if it is short.
        const RUN: usize = 64;
        if !self.has_one_token() {
            return weights.dot(&values);
        }
        let (mut y, mut sum) = (Array2::zeros((self.q.nrows(), values.ncols())), vec![0.0; values.ncols()]);
        for (mut y, weights) in y.outer_iter_mut().zip(weights.outer_iter()) {
            for (weights, values) in
                weights.axis_chunks_iter(Axis(0), RUN).zip(values.axis_chunks_iter(Axis(0), RUN))
            {
                sum.fill(0.0);
                vectorised(
                    #[inline(always)]
                    || {
                        for (&weight, values) in weights.iter().zip(values.outer_iter()) {
                            for (sum, value) in sum.iter_mut().zip(values.to_slice().expect("contiguous")) {
                                *sum += weight * value;
                            }
                        }
                    },
                );
                y += &ndarray::aview1(&sum);
            }
        }
        y
    }
}

/// Turns scores into probabilities. The `sink` is one more score, whose share is dropped.
fn softmax(scores: &mut [f32], sink: f32) {
    let largest = reduce(scores, sink, |score| score, |a, b| if b > a { b } else { a });
    vectorised(
        #[inline(always)]
        || {
            for score in &mut *scores {
                *score = exp_f32(*score - largest);
            }
        },
    );
    let factor =
        (reduce(scores, 0.0, |power| power, |sum, power| sum + power) + exp_f32(sink - largest)).recip();
    vectorised(
        #[inline(always)]
        || {
            for power in scores {
                *power *= factor;
            }
        },
    );
}
