//! Measures an op whose output is made one head at a time, as that of attention and of RoPE is.
//!
//! A measurement offers models of what the op did to a [`Search`]. A model replays one head of one row, so one that is
//! false is dropped after a single head, and thousands can be tried. Of those that reproduce every wrong head, the search
//! keeps the one that fits best for the fewest free values, and works out in which rows and heads it holds.

mod fit;
mod positions;
mod scope;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use layerdiff_core::Row;
use layerdiff_report::{MapAxis, Observed, ValueMap};
use ndarray::Array2;

use crate::arrays::flat;
use crate::ops::shared::measurement::{Replay, WrongOp, z2};
use crate::ops::shared::scale::square;
use crate::stats::Z_LIMIT;

pub(crate) use fit::first_few;
pub(crate) use positions::position_rules;

/// A head is wrong past this mean `z²`, which is 12 times what rounding leaves.
const WRONG_Z2: f64 = 4.0;
/// A model that leaves this much more `z²` in a head than the right op does not hold there.
const CONTRADICTION: f64 = 25.0;
/// A model must remove all but this share of the `z²` of the wrong heads.
const SHARE_LEFT: f64 = 1.0 / 16.0;
/// What a free value adds to a model's score, which is about the logarithm of the values that it could have had.
const COST_OF_FREE: f64 = 4.0;
/// No model is held to a finer relative error than this, so that a fitted value need not have all digits of an f32.
pub(crate) const MIN_ROUNDOFF: f64 = 2e-6;

/// One head of one row of a [`WrongOp`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RowHead {
    pub row: usize,
    pub head: usize,
}

/// What a model gives for one head of one row.
pub(crate) struct HeadReplay {
    pub values: Vec<f64>,
    /// The squared scale of each value.
    pub variance: Vec<f64>,
    /// This row of the finding's map.
    pub drawn: Vec<f64>,
}

/// What an op may have done.
pub(crate) type Model<'a> = &'a dyn Fn(RowHead) -> HeadReplay;

/// A kind of finding: its id, and what its map shows, if it has one.
#[derive(Clone, Copy)]
pub(crate) struct FindingKind {
    pub id: &'static str,
    pub map: Option<MapWords>,
}

/// The words of a map whose rows are tokens.
#[derive(Clone, Copy)]
pub(crate) struct MapWords {
    pub title: &'static str,
    pub columns: &'static str,
    pub unit: &'static str,
    pub right: f64,
}

/// Holds models against a wrong op, and keeps the best.
pub(crate) struct Search<'a> {
    pub wrong: &'a WrongOp<'a>,
    /// The columns of a head of the output.
    pub dim: usize,
    /// In the order of the run.
    pub wrong_heads: Vec<RowHead>,
    /// One over the squared scale of each element. It depends on no model, so that models can be compared by it.
    weights: Array2<f64>,
    /// How many more heads may be replayed.
    replays_left: Cell<usize>,
    best: RefCell<Option<(f64, Observed)>>,
}

impl<'a> Search<'a> {
    /// `None` if no single head is plainly wrong, or if a result is not finite, which leaves nothing to solve from.
    pub fn new(wrong: &'a WrongOp<'a>, dim: usize) -> Option<Self> {
        wrong.got.iter().all(|got| got.is_finite()).then_some(())?;
        let precision = wrong.piece.precision;
        let mut search = Self {
            wrong,
            dim,
            wrong_heads: Vec::new(),
            weights: Array2::zeros(wrong.got.dim()),
            replays_left: Cell::new(0),
            best: RefCell::new(None),
        };
        for at in Vec::from_iter(search.all_heads()) {
            let [got, right, variance] =
                [&wrong.got, &wrong.right, &wrong.variance].map(|x| part(x, at, dim));
            let mean = |term: &dyn Fn(usize) -> f64| (0..dim).map(term).sum::<f64>() / dim as f64;
            if wrong.is_wrong[at.row] && mean(&|i| z2(got[i], right[i], variance[i])) > WRONG_Z2 {
                search.wrong_heads.push(at);
            }
            // The wrong computation has roundings of its own, in proportion to how far it went.
            let own = square(2.0 * precision.unit_roundoff()) * mean(&|i| square(got[i] - right[i]))
                + square(MIN_ROUNDOFF) * mean(&|i| square(got[i]) + square(right[i]));
            for i in 0..dim {
                let all = variance[i] + square(precision.half_ulp(got[i])) + own;
                search.weights[[at.row, at.head * dim + i]] = all.max(f64::MIN_POSITIVE).recip();
            }
        }
        (!search.wrong_heads.is_empty()).then_some(search)
    }

    /// Lets the models that follow replay this many heads in all. Once those are used up, offers are ignored.
    pub fn allow_replays(&self, heads: usize) {
        self.replays_left.set(heads);
    }

    /// Counts work that is worth this many replays of a head. It is `false` if none was left.
    pub fn spend(&self, heads: usize) -> bool {
        self.replays_left.replace(self.replays_left.get().saturating_sub(heads)) > 0
    }

    pub fn can_spend(&self) -> bool {
        self.spend(0)
    }

    pub fn row(&self, at: RowHead) -> &'a Row {
        &self.wrong.piece.rows[at.row]
    }

    pub fn got(&self, at: RowHead) -> &[f64] {
        part(&self.wrong.got, at, self.dim)
    }

    pub fn weights(&self, at: RowHead) -> &[f64] {
        part(&self.weights, at, self.dim)
    }

    /// The rows that have a wrong head.
    pub fn rows_at_fault(&self) -> Vec<usize> {
        BTreeSet::from_iter(self.wrong_heads.iter().map(|at| at.row)).into_iter().collect()
    }

    /// The heads that are wrong in any row.
    pub fn heads_at_fault(&self) -> Vec<usize> {
        BTreeSet::from_iter(self.wrong_heads.iter().map(|at| at.head)).into_iter().collect()
    }

    pub fn has_finding(&self) -> bool {
        self.best.borrow().is_some()
    }

    pub fn finish(self) -> Option<Observed> {
        self.best.into_inner().map(|(_, finding)| finding)
    }

    fn all_heads(&self) -> impl Iterator<Item = RowHead> + use<> {
        let (rows, heads) = (self.wrong.got.nrows(), self.wrong.got.ncols() / self.dim);
        (0..rows).flat_map(move |row| (0..heads).map(move |head| RowHead { row, head }))
    }

    /// The `z²` that `values` leave in a head, by the weights that all models share. NaN counts as infinite.
    pub fn misfit(&self, at: RowHead, values: &[f64]) -> f64 {
        let terms = self.got(at).iter().zip(values).zip(self.weights(at));
        terms.map(|((got, y), weight)| square(got - y) * weight).sum::<f64>().min(f64::INFINITY)
    }

    /// The `z²` that `replay` leaves in a head and that which the right op leaves, both by the scale of `replay`.
    fn z2_after_and_before(&self, at: RowHead, replay: &HeadReplay) -> [f64; 2] {
        let [got, right, variance] =
            [&self.wrong.got, &self.wrong.right, &self.wrong.variance].map(|x| part(x, at, self.dim));
        let mut sums = [0.0; 2];
        for (i, &y) in replay.values.iter().enumerate() {
            let allowed = self.wrong.allowed(variance[i].max(replay.variance[i]), right[i], y);
            sums = [sums[0] + z2(got[i], y, allowed), sums[1] + z2(got[i], right[i], allowed)];
        }
        sums
    }

    /// Whether `replay` leaves no more than rounding in its head.
    pub fn fits(&self, at: RowHead, replay: &HeadReplay) -> bool {
        self.z2_after_and_before(at, replay)[0] <= self.most_in_a_head()
    }

    fn most_in_a_head(&self) -> f64 {
        (WRONG_Z2 * self.dim as f64).max(square(Z_LIMIT))
    }

    /// The score of `model`, of which less is better, if it reproduces every wrong head.
    fn score(&self, model: Model) -> Option<f64> {
        // The errors of a head stem from a few roundings, so they count for fewer values than it has.
        let evidence = self.dim.min(16) as f64 / 8.0;
        let (mut score, mut after, mut before) = (0.0, 0.0, 0.0);
        for &at in &self.wrong_heads {
            let replay = self.spend(1).then(|| model(at))?;
            let [own, right] = self.z2_after_and_before(at, &replay);
            (own <= self.most_in_a_head()).then_some(())?;
            (after, before) = (after + own, before + right);
            score += evidence * (self.misfit(at, &replay.values) / self.dim as f64 + 0.01).ln();
        }
        // Rounding leaves a mean of at most 1/3, which a few heads may exceed by chance.
        let most = self.dim as f64 * (0.5 * self.wrong_heads.len() as f64 + 1.5);
        (after <= most && after <= SHARE_LEFT * before).then_some(score)
    }

    /// Keeps `model` if it reproduces the output, and does so better than all before it. It has `free` values that
    /// were chosen to fit, and `text` says what it does.
    pub fn offer(&self, kind: FindingKind, free: usize, model: Model, text: impl FnOnce() -> String) {
        let is_best = |score: f64| self.best.borrow().as_ref().is_none_or(|(best, _)| score < best - 1.0);
        let score = self.score(model).map(|score| score + COST_OF_FREE * free as f64);
        let Some(score) = score.filter(|&score| is_best(score)) else { return };

        let replays = Vec::from_iter(self.all_heads().map(|at| (at, model(at))));
        self.spend(replays.len());
        let is_contradicted = |(at, replay): &&(RowHead, HeadReplay)| {
            let [own, right] = self.z2_after_and_before(*at, replay);
            own > right + CONTRADICTION.max(self.dim as f64)
        };
        let contradicted = Vec::from_iter(replays.iter().filter(is_contradicted).map(|(at, _)| *at));
        let Some(scope) = scope::between(&self.wrong.piece.rows, &self.wrong_heads, &contradicted) else {
            return;
        };
        let score = score + COST_OF_FREE * scope.free as f64;
        if !is_best(score) {
            return;
        }
        let (mut values, mut variance) = (self.wrong.right.clone(), self.wrong.variance.clone());
        let mut drawn = Vec::new();
        for (at, replay) in replays.into_iter().filter(|(at, _)| scope.holds(*at)) {
            for (i, column) in (at.head * self.dim..(at.head + 1) * self.dim).enumerate() {
                (values[[at.row, column]], variance[[at.row, column]]) =
                    (replay.values[i], replay.variance[i]);
            }
            drawn
                .extend((at.head == self.wrong_heads[0].head).then(|| (self.row(at).position, replay.drawn)));
        }
        let mut observed = Observed::new(kind.id, format!("{}{}", scope.prefix, text()));
        observed.map = kind.map.map(|words| Box::new(words.draw(self.wrong_heads[0].head, &drawn)));
        let replay = Replay { values, free, variance: Some(variance) };
        if let Some(finding) = self.wrong.confirm(&replay, observed) {
            self.best.replace(Some((score, finding)));
        }
    }
}

/// The columns of one head in one row.
pub(crate) fn part(values: &Array2<f64>, at: RowHead, dim: usize) -> &[f64] {
    &flat(values.row(at.row))[at.head * dim..][..dim]
}

impl MapWords {
    /// The map of `rows`, which are those of one `head` after their positions. Columns that share a cell show the one
    /// that is farthest from right.
    fn draw(self, head: usize, rows: &[(usize, Vec<f64>)]) -> ValueMap {
        let rows = Vec::from_iter(rows.iter().step_by(rows.len().div_ceil(ValueMap::MAX_ROWS).max(1)));
        let width = rows.iter().map(|(_, values)| values.len()).max().unwrap_or(0);
        let run = width.div_ceil(ValueMap::MAX_COLUMNS).max(1);
        let label = |first: usize| match width.min(first + run) - 1 {
            last if last == first => first.to_string(),
            last => format!("{first}-{last}"),
        };
        let farthest = |values: &[f64]| {
            let known = values.iter().copied().filter(|value| !value.is_nan());
            known.max_by(|a, b| (a - self.right).abs().total_cmp(&(b - self.right).abs())).unwrap_or(f64::NAN)
                as f32
        };
        ValueMap {
            title: format!("{}, in head {head}", self.title),
            rows: MapAxis::new("position", rows.iter().map(|(position, _)| position)),
            columns: MapAxis::new(self.columns, (0..width).step_by(run).map(label)),
            unit: self.unit.to_owned(),
            values: rows.iter().map(|(_, values)| values.chunks(run).map(farthest).collect()).collect(),
            right: self.right as f32,
        }
    }
}
