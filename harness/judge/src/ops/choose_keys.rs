//! An indexer's choice of keys. It has no scale: near a tie several choices are right, and any order is.

use layerdiff_core::{ChooseKeys, Op, Rounding, expert_index};
use layerdiff_cpu::parallel;
use layerdiff_cpu::reference::{choose_keys_by, competing_keys};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, aview1};

use crate::ops::shared::{
    E, Mistake, OpRules, OutputKind, Piece, Site, UNBIASED, accumulator, expect_copy, flushed, intermediate,
    square, stored,
};
use crate::stats::{Expectation, TIE_LIMIT};

const ROUNDINGS: &[Rounding] = &[
    Rounding::F16Cache,
    Rounding::Bf16Cache,
    Rounding::Int8Cache,
    Rounding::Fp8Cache,
    Rounding::F16Activations,
    Rounding::Bf16Activations,
    Rounding::Tf32,
    Rounding::Fp8Activations,
    Rounding::F16Accumulation,
    Rounding::Bf16Accumulation,
];

pub(super) fn rules() -> OpRules<'static> {
    let rules = OpRules::new(OutputKind::Choice { expect, infer }, ROUNDINGS, UNBIASED, expect_copy);
    OpRules { sorts_rows: true, ..rules }
}

/// What the engine should have chosen: `got`, whose rows are sorted, where that is right, and else the best keys.
fn expect(piece: &Piece, got: &Array2<f64>, noise: Option<&Array2<f32>>) -> Expectation {
    let (indexer, mut value) = (Indexer::new(piece, noise), piece.replay());
    parallel::for_each(value.outer_iter_mut().zip(got.outer_iter()).enumerate(), |(row, (mut best, got))| {
        if best != got
            && let Some(chosen) = indexer.groups(row, got)
            && let [least, most] = indexer.score_bounds(row)
            && lead(&chosen, &most, &least) >= 0.0
        {
            best.assign(&got);
        }
    });
    // A position is exact, so any other number is past the limit.
    let variance = Array2::from_elem(value.dim(), square(E));
    Expectation { value, variance, bias: 0.0, shared: 0.0 }
}

/// The choice of an engine that did not record it. A row with a tie, or one that rounding could have tipped, is NaN.
fn infer(piece: &Piece, noise: Option<&Array2<f32>>) -> Array2<f64> {
    let (indexer, mut ids) = (Indexer::new(piece, noise), piece.replay());
    parallel::for_each(ids.outer_iter_mut().enumerate(), |(row, mut ids)| {
        if indexer.op.candidates(piece.rows[row].position) > indexer.op.budget() {
            let [least, most] = indexer.score_bounds(row);
            if !indexer.groups(row, ids.view()).is_some_and(|chosen| lead(&chosen, &least, &most) > 0.0) {
                ids.fill(f64::NAN);
            }
        }
    });
    ids
}

/// How far the lowest of `own` among the sorted `chosen` groups lies above the highest of `others` among the rest.
fn lead(chosen: &[usize], own: &Array1<f64>, others: &Array1<f64>) -> f64 {
    let rest = others.indexed_iter().filter(|(group, _)| chosen.binary_search(group).is_err());
    chosen.iter().map(|&group| own[group]).fold(f64::INFINITY, f64::min)
        - rest.map(|(_, &score)| score).fold(f64::NEG_INFINITY, f64::max)
}

/// A piece with what all of its rows have in common.
struct Indexer<'a> {
    op: &'a ChooseKeys,
    piece: &'a Piece<'a>,
    /// The variance of each element of each input.
    variances: [Array2<f64>; 3],
    squared_keys: Array2<f64>,
}

impl<'a> Indexer<'a> {
    /// `noise` is as [`OutputKind::Choice`] says.
    fn new(piece: &'a Piece, noise: Option<&Array2<f32>>) -> Self {
        let Op::ChooseKeys(op) = piece.op else { unreachable!("these rules are those of one op") };
        let variances = [0, 1, 2].map(|input| {
            let x = &piece.inputs[input];
            let mut variance = x.mapv(|x| flushed(piece.precision, x));
            piece.noise[input].iter().for_each(|declared| variance += declared);
            let rows = if piece.op.looks_back_at(input) { &piece.history } else { &piece.rows };
            for ((mut variance, x), row) in variance.outer_iter_mut().zip(x.outer_iter()).zip(rows) {
                let Some(&mean) = noise.and_then(|noise| noise.get((row.index, input))) else { continue };
                // Only a row's mean is known, and an element that is larger than the others is rounded more coarsely.
                let mean_square = x.dot(&x) / x.len() as f64;
                variance.zip_mut_with(&x, |variance, x| {
                    *variance += f64::from(mean) * (x * x / mean_square).max(1.0)
                });
            }
            variance
        });
        Self { op, piece, variances, squared_keys: piece.inputs[1].pow2() }
    }

    /// The groups that the sorted `ids` of a `row` stand for, if they are some choice that the op can make.
    fn groups(&self, row: usize, ids: ArrayView1<f64>) -> Option<Vec<usize>> {
        let (op, position) = (self.op, self.piece.rows[row].position);
        let whole = ids.iter().filter_map(|&id| expert_index(id, op.candidates(position) * op.group));
        let mut groups = Vec::from_iter(whole.map(|key| key / op.group));
        groups.dedup();
        let is_full = groups.len() == op.budget().min(op.candidates(position));
        (is_full && aview1(&op.row(position, &groups)) == ids).then_some(groups)
    }

    /// The least and the most that an engine may have taken each group's score in a `row` to be. There must be a group.
    fn score_bounds(&self, row: usize) -> [Array1<f64>; 2] {
        let Self { op, piece, variances, .. } = self;
        let inner = intermediate(piece);
        let (u2, e2) = (square(inner.unit_roundoff()), square(accumulator(piece)));
        let by_head = |x: &Array2<f64>| {
            Array2::from_shape_fn((op.head_dim, op.heads), |(column, head)| {
                x[[row, head * op.head_dim + column]]
            })
        };
        let [k, squared_k, k_variance]: [ArrayView2<f64>; 3] =
            [&piece.inputs[1], &self.squared_keys, &variances[1]]
                .map(|x| competing_keys(op, x.view(), piece.rows[row].position));
        let (q, weights) = (by_head(&piece.inputs[0]), piece.inputs[2].row(row));
        // A product of a query and a key has the errors that it has in attention.
        let per_term = u2 + e2 * op.head_dim as f64 / 2.0;
        let products = k.dot(&q);
        let moved = squared_k.dot(&(q.pow2() * per_term + by_head(&variances[0])))
            + k_variance.dot(&q.pow2())
            + products.pow2() * (u2 + per_term);

        let [mut least, mut most] = [(); 2].map(|()| Array1::zeros(k.nrows()));
        for (group, (products, moved)) in products.outer_iter().zip(moved.outer_iter()).enumerate() {
            let (mut score, mut variance, per_sum) = (0.0, 0.0, e2 * op.heads as f64 / 2.0);
            for (head, (&product, &moved)) in products.iter().zip(moved).enumerate() {
                // A product that is certainly negative adds exactly zero, which is why ties at zero are common.
                let (weight, term) = (weights[head], weights[head] * product.max(0.0));
                let reach = (product + TIE_LIMIT * moved.sqrt()).max(0.0);
                score += term;
                variance += square(weight) * (moved + flushed(inner, product)).min(square(reach / TIE_LIMIT))
                    + variances[2][[row, head]] * square(reach)
                    + (2.0 * u2 + per_sum) * square(term)
                    + flushed(inner, term);
            }
            let rounded = if score == 0.0 { 0.0 } else { stored(inner, score) + per_sum * square(score) };
            let margin = TIE_LIMIT * (variance + rounded).sqrt();
            (least[group], most[group]) = (score - margin, score + margin);
        }
        [least, most]
    }
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("indexer-no-relu", "the indexer sums its heads' products without the ReLU")
        .gives(|site, _| scored_by(site, |weight, product| weight * product)),
    Mistake::new("indexer-no-weights", "the indexer sums its heads without their weights")
        .gives(|site, _| scored_by(site, |_, product| product.max(0.0))),
    Mistake::new(
        "indexer-relu-after-weights",
        "the indexer applies the ReLU after each head's weight, not before",
    )
    .gives(|site, _| scored_by(site, |weight, product| (weight * product).max(0.0))),
    Mistake::new("indexer-lowest", "the keys with the lowest scores are chosen")
        .gives(|site, _| scored_by(site, |weight, product| -weight * product.max(0.0))),
    Mistake::new("indexer-first-keys", "the earliest keys are chosen, whatever their scores")
        .gives(|site, _| scored_by(site, |_, _| 0.0)),
];

fn scored_by(site: &Site, term: fn(f64, f64) -> f64) -> Option<Array2<f64>> {
    let Op::ChooseKeys(op) = site.piece.op else { return None };
    Some(choose_keys_by(op, &site.piece.views(), &site.piece.positions(), term))
}
