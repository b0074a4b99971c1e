//! One head of one query as a list of keys, each with a score and a value, which a model may change before they are summed.

use std::cell::OnceCell;

use layerdiff_core::{GeneralAttention, Row};
use layerdiff_cpu::reference::{chosen_among, soft_cap};
use ndarray::{Array2, Axis, concatenate};

use crate::arrays::widen_rows;
use crate::ops::attention::scale::inner_type;
use crate::ops::shared::by_head::{FindingKind, HeadReplay, MIN_ROUNDOFF, MapWords, RowHead, Search, part};
use crate::ops::shared::square;

/// The most rows that were rolled back and are looked for among the keys.
const MAX_ROLLED_BACK: usize = 16;

/// The kind of finding with this `id`, whose map has the weights that a model gives.
pub(super) const fn with_weights(id: &'static str) -> FindingKind {
    let title = "The weight that each query gave each key";
    FindingKind {
        id,
        map: Some(MapWords { title, columns: "key", unit: "times the right weight", right: 1.0 }),
    }
}

/// One of the two caches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Keys,
    Values,
}

/// Changes the key or the value that a head reads from a slot of the cache. The slice holds the right one.
pub(super) type Read<'a> = &'a dyn Fn(Side, usize, &mut [f64]);

/// Replays single heads of a wrong attention op.
pub(super) struct Replayer<'a> {
    pub op: &'a GeneralAttention,
    pub search: &'a Search<'a>,
    /// The row that wrote each slot of the cache.
    pub history: &'a [Row],
    /// The keys and the values: those of `history`, and then those of rows that were rolled back.
    caches: [Array2<f64>; 2],
    /// The right weights of each row, in the head that maps show.
    right_weights: Vec<OnceCell<Vec<f64>>>,
}

/// All keys that one head of one query could see: the slots up to its step's end, and then rows that were rolled back.
#[derive(Clone)]
pub(super) struct Terms {
    pub at: RowHead,
    /// `scale · q·k`.
    pub products: Vec<f64>,
    /// The squared scale of each product.
    pub variances: Vec<f64>,
    /// What is added after the cap.
    pub biases: Vec<f64>,
    pub is_seen: Vec<bool>,
    /// A row for each key.
    pub values: Vec<f64>,
    pub cap: Option<f64>,
    /// A score with no value. It is −∞ if there is none.
    pub sink: f64,
}

impl<'a> Replayer<'a> {
    pub fn new(op: &'a GeneralAttention, search: &'a Search<'a>) -> Self {
        let piece = &search.wrong.piece;
        let is_kept = |index: &usize| piece.history.binary_search_by_key(index, |row| row.index).is_ok();
        // Among several sequences, the rows outside a history are those of others.
        let most = if piece.rows[0].has_neighbours { 0 } else { MAX_ROLLED_BACK };
        let dropped = (0..piece.rows[0].index).rev().filter(|index| !is_kept(index)).take(most);
        let mut dropped = Vec::from_iter(dropped.map(|index| Row { index, ..piece.rows[0] }));
        dropped.reverse();
        // The inputs are among the neighbours, which cover the whole run.
        let with_dropped = |cache: &Array2<f64>| {
            let mut all = search.wrong.neighbours.iter().map(|other| &other.values);
            let whole =
                all.rfind(|all| all.ncols() == cache.ncols() && widen_rows(all, &piece.history) == *cache)?;
            let more = Some(widen_rows(whole, &dropped)).filter(|more| more.iter().all(|x| x.is_finite()))?;
            Some(concatenate![Axis(0), cache.view(), more.view()].as_standard_layout().into_owned())
        };
        let both =
            (!dropped.is_empty()).then(|| with_dropped(&piece.inputs[1]).zip(with_dropped(&piece.inputs[2])));
        let caches =
            both.flatten().map_or_else(|| [1, 2].map(|input| piece.inputs[input].clone()), Into::into);
        Self {
            op,
            search,
            history: &piece.history,
            caches,
            right_weights: vec![OnceCell::new(); piece.rows.len()],
        }
    }

    pub fn row(&self, at: RowHead) -> &'a Row {
        self.search.row(at)
    }

    pub fn dim(&self, side: Side) -> usize {
        [self.op.head_dim, self.op.value_dim][side as usize]
    }

    /// What one KV head of a slot should hold.
    pub fn slot(&self, side: Side, slot: usize, kv_head: usize) -> &[f64] {
        part(&self.caches[side as usize], RowHead { row: slot, head: kv_head }, self.dim(side))
    }

    pub fn kv_head(&self, at: RowHead) -> usize {
        at.head / self.op.group()
    }

    /// The most keys that any wrong row has.
    pub fn longest(&self) -> usize {
        self.search.wrong_heads.last().map_or(0, |&at| self.row(at).step_end())
    }

    pub fn roundoff(&self) -> f64 {
        inner_type(&self.search.wrong.piece).unit_roundoff().max(MIN_ROUNDOFF)
    }

    /// The right terms.
    pub fn terms(&self, at: RowHead) -> Terms {
        self.terms_with(at, &|_, _, _| {})
    }

    /// The terms if the cache is read through `read`.
    pub fn terms_with(&self, at: RowHead, read: Read) -> Terms {
        let (op, row, inputs) = (self.op, self.row(at), &self.search.wrong.piece.inputs);
        let (q, end) = (part(&inputs[0], at, op.head_dim), row.step_end());
        let slots = (0..end).chain(self.history.len()..self.caches[0].nrows());
        // Unrecorded queries and keys have been rounded a few more times.
        let u2 = square(self.roundoff()) * if self.search.wrong.is_in_span { 4.0 } else { 1.0 };
        let (mut products, mut variances, mut values) = (Vec::new(), Vec::new(), Vec::new());
        let mut key = vec![0.0; op.head_dim];
        for slot in slots {
            key.copy_from_slice(self.slot(Side::Keys, slot, self.kv_head(at)));
            let first = values.len();
            values.extend_from_slice(self.slot(Side::Values, slot, self.kv_head(at)));
            if slot < end {
                read(Side::Keys, slot, &mut key);
                read(Side::Values, slot, &mut values[first..]);
            }
            let [sum, squares] =
                q.iter().zip(&key).fold([0.0; 2], |[a, b], (q, k)| [a + q * k, b + square(q * k)]);
            products.push(op.scale * sum);
            variances.push(u2 * square(op.scale) * (squares + 2.0 * square(sum)));
        }

        let (visible, mut is_seen) = (op.visible_to(row), vec![false; products.len()]);
        match op.keys_input() {
            Some(input) => {
                let chosen = chosen_among(visible, inputs[input].row(at.row).iter().copied());
                chosen.into_iter().for_each(|key| is_seen[key] = true);
            }
            None => is_seen[visible].fill(true),
        }
        let slope = op.slopes.as_ref().map_or(0.0, |slopes| slopes[at.head].into());
        let table =
            op.bias_input().zip(op.distances).map(|(input, distances)| part(&inputs[input], at, distances));
        let bias = |key: usize| {
            let listed = table.and_then(|table| table.get(row.position.checked_sub(key)?));
            listed.unwrap_or(&0.0) - slope * (row.position as f64 - key as f64)
        };
        let sink = op.sinks.as_ref().map_or(f64::NEG_INFINITY, |sinks| sinks[at.head].into());
        let biases = (0..products.len()).map(bias).collect();
        Terms { at, products, variances, biases, is_seen, values, cap: op.soft_cap, sink }
    }

    /// The head that `terms` give.
    pub fn attend(&self, terms: &Terms) -> HeadReplay {
        self.mix(terms, &terms.weights())
    }

    /// The head that these `weights` make of the values.
    pub fn mix(&self, terms: &Terms, weights: &[f64]) -> HeadReplay {
        let (dim, u2) = (self.op.value_dim, square(self.roundoff()));
        let used = || (0..weights.len()).filter(|&key| weights[key] != 0.0);
        let (mut values, mut variance) = (vec![0.0; dim], vec![0.0; dim]);
        for key in used() {
            values.iter_mut().zip(terms.value(key)).for_each(|(y, v)| *y += weights[key] * v);
        }
        // Where the weights add up to 1, a score's error only moves weight between keys.
        let unbalanced = square(weights.iter().sum::<f64>() - 1.0).min(1.0);
        for key in used() {
            let (of_score, w2) =
                (terms.variances[key] + u2 * square(terms.biases[key]), square(weights[key]));
            for ((variance, &y), &v) in variance.iter_mut().zip(&values).zip(terms.value(key)) {
                *variance += w2 * (of_score * (square(v - y) + unbalanced * v * v) + 2.0 * u2 * v * v);
            }
        }
        HeadReplay { values, variance, drawn: self.against_right(terms.at, weights) }
    }

    /// Each weight over the right one, for the head that maps show.
    fn against_right(&self, at: RowHead, weights: &[f64]) -> Vec<f64> {
        if at.head != self.search.wrong_heads[0].head {
            return Vec::new();
        }
        let right = self.right_weights[at.row].get_or_init(|| self.terms(at).weights());
        weights
            .iter()
            .zip(right)
            .take(self.row(at).step_end())
            .map(|(weight, right)| weight / right)
            .collect()
    }
}

impl Terms {
    pub fn len(&self) -> usize {
        self.products.len()
    }

    pub fn value(&self, key: usize) -> &[f64] {
        let dim = self.values.len() / self.len();
        &self.values[key * dim..][..dim]
    }

    /// The score of `key`, were its product this one.
    pub fn score_of(&self, key: usize, product: f64) -> f64 {
        self.cap.map_or(product, |cap| soft_cap(cap, product)) + self.biases[key]
    }

    pub fn score(&self, key: usize) -> f64 {
        self.score_of(key, self.products[key])
    }

    /// The score of each key, or −∞ if it is not seen.
    pub fn masked_scores(&self) -> Vec<f64> {
        (0..self.len())
            .map(|key| if self.is_seen[key] { self.score(key) } else { f64::NEG_INFINITY })
            .collect()
    }

    /// The softmax of the scores.
    pub fn weights(&self) -> Vec<f64> {
        softmax(self.masked_scores(), self.sink)
    }
}

/// The weight of each of `scores`, beside one more that is a `sink`. All are 0 if none is finite.
pub(super) fn softmax(mut scores: Vec<f64>, sink: f64) -> Vec<f64> {
    let largest = scores.iter().copied().fold(sink, f64::max).max(f64::MIN);
    scores.iter_mut().for_each(|score| *score = (*score - largest).exp());
    let total = (scores.iter().sum::<f64>() + (sink - largest).exp()).max(f64::MIN_POSITIVE);
    scores.iter_mut().for_each(|power| *power /= total);
    scores
}

/// `ln(eᵃ + eᵇ)`.
pub(super) fn log_add(a: f64, b: f64) -> f64 {
    if a.min(b) == f64::NEG_INFINITY { a.max(b) } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

/// Some slots of the cache, as a query sees them.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    /// The words that follow `the keys` or `the values`. There are none for all slots.
    pub words: &'static str,
    /// Is given the query's row, and the row that wrote the slot.
    pub has: fn(&Row, &Row) -> bool,
}

impl Slots {
    pub const ALL: Self = Self { words: "", has: |_, _| true };
    pub const EARLIER: Self = Self { words: " of earlier steps", has: |query, key| key.step < query.step };
    /// The groups that an engine may treat apart.
    pub const GROUPS: [Self; 6] = [
        Self::ALL,
        Self::EARLIER,
        Self { words: " of the query's own step", has: |query, key| key.step == query.step },
        Self { words: " that steps of one token wrote", has: |_, key| key.step_width == 1 },
        Self { words: " that the first step wrote", has: |_, key| key.step_start == 0 },
        Self { words: " that any step but the first wrote", has: |_, key| key.step_start > 0 },
    ];

    /// What it costs to single these out.
    pub fn free(self) -> usize {
        usize::from(!self.words.is_empty())
    }
}

/// The caches that a fault may affect, with their names.
pub(super) const SIDES: [(&[Side], &str); 3] =
    [(&[Side::Keys, Side::Values], "keys and values"), (&[Side::Keys], "keys"), (&[Side::Values], "values")];
