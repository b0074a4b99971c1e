//! The scale of attention. The result falls out of the same matrix products.

use std::ops::Range;

use layerdiff_core::{Attention, Precision};
use layerdiff_cpu::reference::soft_cap;
use ndarray::parallel::prelude::*;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, Zip, s};

use super::elementwise::soft_cap_variance;
use super::{E, Expectation, accumulator, intermediate, square, stored, with_running_sums};
use crate::case::Case;
use crate::rounding::Rounding;
use crate::timeline::Row;

/// Queries that share a pass over the keys.
const BLOCK: usize = 48;

pub(super) fn expect(op: &Attention, case: &Case) -> Expectation {
    let [q, k, v] = [0, 1, 2].map(|input| &case.inputs[input]);
    // The variance of a score from rounding its products: Σ (q² · key_terms + query noise · k²).
    let key_terms = case.noise[1].iter().fold(k.pow2() * per_product(op, case), |sum, noise| sum + noise);
    let inner = intermediate(case);
    let shared = Shared { op, case, inner, key_terms, squared_values: v.pow2() };

    let (mut value, mut variance) = (Array2::zeros(q.dim()), Array2::zeros(q.dim()));
    let mut tasks = Vec::new();
    let by_head = value
        .axis_chunks_iter_mut(Axis(1), op.head_dim)
        .zip(variance.axis_chunks_iter_mut(Axis(1), op.head_dim));
    for (head, (mut value, mut variance)) in by_head.enumerate() {
        for first in (0..q.nrows()).step_by(BLOCK) {
            let rows = first..q.nrows().min(first + BLOCK);
            let (value_block, variance_block);
            (value_block, value) = value.split_at(Axis(0), rows.len());
            (variance_block, variance) = variance.split_at(Axis(0), rows.len());
            tasks.push((head, rows, value_block, variance_block));
        }
    }
    let sums: Vec<_> = tasks
        .into_par_iter()
        .map(|(head, rows, value, variance)| shared.block(head, rows, value, variance))
        .collect();
    let mean = |part: fn(&Normalisation) -> f64| {
        sums.iter().flatten().map(part).sum::<f64>() / (q.nrows() * op.heads) as f64
    };
    let bias = mean(|sum| sum.after).abs()
        + mean(|sum| sum.before).abs()
        + value_accumulator(case) * k.nrows() as f64 / 8.0;
    Expectation { bias, ..Expectation::unbiased(value, variance, inner) }
}

/// The variance of a score for each squared product in it.
pub(super) fn per_product(op: &Attention, case: &Case) -> f64 {
    square(intermediate(case).unit_roundoff()) + square(accumulator(case)) * op.head_dim as f64 / 2.0
}

/// The variance of a score for its own square.
pub(super) fn per_score(op: &Attention, case: &Case) -> f64 {
    square(intermediate(case).unit_roundoff()) + per_product(op, case)
}

/// The unit roundoff of the sum over keys, which may be coarser than that of a score's sum.
fn value_accumulator(case: &Case) -> f64 {
    let is_narrow = case.allow.has(Rounding::F16AttentionSums);
    accumulator(case).max(if is_narrow { Precision::F16.unit_roundoff() } else { E })
}

struct Shared<'a> {
    op: &'a Attention,
    case: &'a Case<'a>,
    inner: Precision,
    key_terms: Array2<f64>,
    squared_values: Array2<f64>,
}

/// How far a query's rounded probabilities sum from 1, if rounded `after` or `before` the division.
#[derive(Clone, Copy)]
struct Normalisation {
    after: f64,
    before: f64,
}

impl Shared<'_> {
    fn block(
        &self,
        head: usize,
        rows: Range<usize>,
        mut value: ArrayViewMut2<f64>,
        mut variance: ArrayViewMut2<f64>,
    ) -> Vec<Normalisation> {
        let (op, case, queries) = (self.op, self.case, &self.case.rows[rows.clone()]);
        let keys = op.visible(queries[0].position).start..queries[queries.len() - 1].position + 1;
        let columns = |head: usize| head * op.head_dim..(head + 1) * op.head_dim;
        let (own, cached) =
            (s![rows, columns(head)], s![keys.clone(), columns(head / (op.heads / op.kv_heads))]);
        let [q, k, v]: [ArrayView2<f64>; 3] =
            [case.inputs[0].slice(own), case.inputs[1].slice(cached), case.inputs[2].slice(cached)];

        // These two start as scores and their variances, and end as probabilities and theirs.
        let mut p = (&q * op.scale).dot(&k.t());
        let mut moved = (&q * op.scale).pow2().dot(&self.key_terms.slice(cached).t());
        if let Some(noise) = &case.noise[0] {
            moved += &(&noise.slice(own) * square(op.scale)).dot(&k.pow2().t());
        }
        // The variance that each key adds in proportion to its value's square.
        let mut own_value = Array2::zeros(p.dim());
        let mut sums = Vec::new();
        for (index, query) in queries.iter().enumerate() {
            let rows = [&mut p, &mut moved, &mut own_value]
                .map(|x| x.row_mut(index).into_slice().expect("contiguous"));
            sums.push(self.softmax(query, keys.start, rows));
        }

        let visible = |row: usize| op.visible(queries[row].position);
        let [mixed, running] = with_running_sums(p.view(), v, |row| {
            visible(row).start - keys.start..visible(row).end - keys.start
        });
        value.assign(&mixed);
        // Σ moved·(v − o)², expanded so that it takes matrix products.
        let (moved_total, moved_values) = (moved.sum_axis(Axis(1)), moved.dot(&v));
        variance.assign(&(moved + own_value).dot(&self.squared_values.slice(cached)));
        if let Some(noise) = &case.noise[2] {
            // Equal values round alike, so their errors add up instead of averaging out.
            variance += &p.dot(&noise.slice(cached).sqrt()).pow2();
        }
        for (index, (query, sum)) in queries.iter().zip(&sums).enumerate() {
            let (n, e) = (op.visible(query.position).len() as f64, value_accumulator(case));
            let relative = square(e) * n / 2.0 + square(e * n / 4.0) + square(sum.after) + square(sum.before);
            Zip::from(variance.row_mut(index))
                .and(value.row(index))
                .and(moved_values.row(index))
                .and(running.row(index))
                .for_each(|variance, &o, &moved_value, &running| {
                    let spread = *variance - 2.0 * o * moved_value + o * o * moved_total[index];
                    *variance =
                        (spread.max(0.0) + relative * o * o).max(square(e) * running) + stored(self.inner, o);
                });
        }
        sums
    }

    /// Turns one query's scores into probabilities, and the scores' variances into theirs.
    fn softmax(&self, query: &Row, first_key: usize, rows: [&mut [f64]; 3]) -> Normalisation {
        let visible = self.op.visible(query.position);
        let [scores, moved, own_value] = rows.map(|row| {
            let (before, rest) = row.split_at_mut(visible.start - first_key);
            let (seen, after) = rest.split_at_mut(visible.len());
            before.fill(0.0);
            after.fill(0.0);
            seen
        });
        let (u, tiny, per_score) =
            (self.inner.unit_roundoff(), self.inner.tiny(), per_score(self.op, self.case));
        for (moved, score) in moved.iter_mut().zip(&mut *scores) {
            *moved += per_score * square(*score) + 4.0 * square(E);
            if let Some(cap) = self.op.soft_cap {
                let capped = soft_cap(cap, *score);
                (*moved, *score) = (soft_cap_variance(cap, [*score, capped], *moved, self.inner), capped);
                *moved += square(u * *score);
            }
        }
        let largest = scores.iter().fold(f64::NEG_INFINITY, |largest, &score| largest.max(score));
        // A score that may move by more than a quarter is past where the softmax is linear.
        const LINEAR: f64 = 1.0 / 16.0;
        let lowest_total = moved.iter().any(|&moved| moved > LINEAR).then(|| {
            scores
                .iter()
                .zip(&*moved)
                .map(|(score, moved)| (score - largest - 2.0 * moved.sqrt()).exp())
                .sum::<f64>()
        });
        for (power, score) in own_value.iter_mut().zip(&*scores) {
            *power = (score - largest).exp();
        }
        let total: f64 = own_value.iter().sum();
        let per_value = square(value_accumulator(self.case)) * visible.len() as f64 / 2.0;
        let mut sums = Normalisation { after: 0.0, before: 0.0 };
        for ((score, moved), power) in scores.iter_mut().zip(moved).zip(own_value) {
            let p = *power / total;
            sums.after += self.rounding_error(p);
            sums.before += self.rounding_error(*power) / total;
            let leap = lowest_total.filter(|_| *moved > LINEAR).map_or(0.0, |lowest_total| {
                ((*score - largest + 2.0 * moved.sqrt()).exp() / lowest_total).min(1.0) - p
            });
            (*score, *moved, *power) =
                (p, p * p * *moved + square(leap / 4.0), square(u * p.max(tiny)) + per_value * p * p);
        }
        sums
    }

    /// `round(x) − x` for a non-negative `x`: adding 2⁵² ulps pushes the rest out of an f64.
    #[inline]
    fn rounding_error(&self, x: f64) -> f64 {
        let shift = self.inner.half_ulp(x) * 9_007_199_254_740_992.0;
        (x + shift) - shift - x
    }
}
