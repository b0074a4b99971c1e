//! What a measurement of a wrong op is given, and the test that each of its findings must pass.
//!
//! A measurement solves for what the op did, and replays the op with that. [`WrongOp::explains`] then holds that
//! replay against the engine's output.

use layerdiff_core::GeneralRope;
use layerdiff_report::Observed;
use ndarray::{Array2, Axis, Zip};

use crate::ops::shared::mistake::Neighbour;
use crate::ops::shared::piece::Piece;
use crate::ops::shared::scale::square;
use crate::stats::{Z_LIMIT, rms_limit};

/// Some rows of an op that is proven wrong. They are its wrong rows, and right ones as far as there is room.
#[derive(Clone)]
pub(crate) struct WrongOp<'a> {
    /// The whole op and its inputs on those rows, with the roundings that the engine declares.
    pub piece: Piece<'a>,
    /// The engine's output, which may hold NaN.
    pub got: Array2<f64>,
    pub right: Array2<f64>,
    /// The square of each right element's scale, with any noise of unrecorded inputs.
    pub variance: Array2<f64>,
    /// Whether each row is wrong.
    pub is_wrong: Vec<bool>,
    pub neighbours: &'a [Neighbour],
    /// Whether a known mistake reproduces the output. A finding should then only add to that.
    pub has_cause: bool,
    /// Whether some inputs were not recorded, so that the fault may lie in an earlier op.
    pub is_in_span: bool,
    /// For attention, the RoPE that made its keys or else the nearest one, and whether it made them.
    pub rope: Option<(GeneralRope, bool)>,
}

/// What an op gives if it did what a measurement has found.
pub(crate) struct Replay {
    /// It covers every row and column of the [`WrongOp`].
    pub values: Array2<f64>,
    /// How many numbers were fitted to the engine's output, or chosen because they fit it.
    pub free: usize,
    /// The squared scale of the wrong computation, where that is wider than the right one's.
    pub variance: Option<Array2<f64>>,
}

impl Replay {
    pub fn new(values: Array2<f64>, free: usize) -> Self {
        Self { values, free, variance: None }
    }
}

impl WrongOp<'_> {
    /// The same op on only some of its `rows`.
    pub fn on_rows(&self, rows: &[usize]) -> Self {
        let (select, mut piece) = (|all: &Array2<f64>| all.select(Axis(0), rows), self.piece.clone());
        piece.rows = rows.iter().map(|&row| piece.rows[row]).collect();
        for input in (0..piece.inputs.len()).filter(|&input| !piece.op.looks_back_at(input)) {
            piece.inputs[input] = select(&piece.inputs[input]);
            piece.noise[input] = piece.noise[input].as_ref().map(select);
        }
        Self {
            piece,
            got: select(&self.got),
            right: select(&self.right),
            variance: select(&self.variance),
            is_wrong: rows.iter().map(|&row| self.is_wrong[row]).collect(),
            rope: self.rope.clone(),
            ..*self
        }
    }

    /// The same product, with room for weights that the engine changed and then rounded to its type as it loaded them.
    pub fn with_weights_rounded_again(&self) -> Option<Self> {
        let roundoff = self.piece.op.is_matmul().then(|| self.piece.precision.unit_roundoff())?;
        let squares = self.got.mapv(|y| if y.is_finite() { square(roundoff * y) } else { 0.0 });
        let variance = &self.variance + &squares.mean_axis(Axis(1))?.insert_axis(Axis(1));
        Some(Self { variance, ..self.clone() })
    }

    /// The finding, if `replay` [explains](Self::explains) the output.
    pub fn confirm(&self, replay: &Replay, observed: Observed) -> Option<Observed> {
        self.explains(replay).map(|_| observed)
    }

    /// The mean `z²` that `replay` leaves, if that is mere rounding in every row and the fit is evidence.
    ///
    /// It is evidence if the replay changes at least two elements for each free value, removes most of their error,
    /// and meets them more closely than chance would.
    pub fn explains(&self, replay: &Replay) -> Option<f64> {
        /// The elements that each free value must account for.
        const VALUES_PER_FREE: usize = 2;
        /// The logarithm of the odds against a fit by chance, which must outweigh the many candidates that are tried.
        const MIN_LOG_ODDS: f64 = 16.0;
        /// A replayed rounding falls the other way now and then, so one in this many outliers may stay.
        const OUTLIERS_PER_LEFT: usize = 500;
        (replay.values.dim() == self.got.dim()).then_some(())?;
        let (width, limit) = (self.got.ncols(), square(Z_LIMIT));
        let (mut total, mut changed, mut left, mut outliers) = (0.0, 0, 0, 0);
        let (mut before, mut after, mut log_odds) = (0.0, 0.0, 0.0);
        for row in 0..self.got.nrows() {
            let (got, right, values) = (self.got.row(row), self.right.row(row), replay.values.row(row));
            let own = replay.variance.as_ref().unwrap_or(&self.variance).row(row);
            let mut in_row = 0.0;
            Zip::from(got).and(right).and(values).and(self.variance.row(row)).and(own).for_each(
                |&got, &right, &y, &variance, &own| {
                    let allowed = self.allowed(variance.max(own), right, y);
                    let (z2, right_z2) = (z2(got, y, allowed), z2(got, right, allowed));
                    in_row += z2.min(limit);
                    (left, outliers) =
                        (left + usize::from(z2 > limit), outliers + usize::from(right_z2 > limit));
                    if y != right {
                        changed += 1;
                        log_odds += (right_z2.clamp(1.0, 1e12) / z2.clamp(1.0, limit)).ln() / 2.0;
                        (before, after) = (before + right_z2.min(1e6), after + z2.min(limit));
                    }
                },
            );
            // After unrecorded ops, the errors of a row have few sources.
            let sources = if self.is_in_span { width.min(16) } else { width };
            (in_row <= square(rms_limit(sources)) * width as f64).then_some(())?;
            total += in_row;
        }
        let leaves_rounding = left * OUTLIERS_PER_LEFT <= outliers
            && after <= square(rms_limit(changed.max(1))) * changed.saturating_sub(replay.free) as f64;
        let unfitted = 1.0 - replay.free as f64 / changed as f64;
        let is_evidence = changed >= VALUES_PER_FREE * replay.free.max(1)
            && 4.0 * after < before
            && unfitted * log_odds > MIN_LOG_ODDS;
        (leaves_rounding && is_evidence).then(|| total / self.got.len() as f64)
    }

    /// The squared scale of an element that is `y` in place of `right`. The wrong computation has roundings of its own.
    pub fn allowed(&self, variance: f64, right: f64, y: f64) -> f64 {
        if y == right || !y.is_finite() {
            return variance;
        }
        let precision = self.piece.precision;
        let slack = precision.unit_roundoff().max(1e-5);
        variance + square(precision.half_ulp(y)) + square(slack * (y - right))
    }
}

/// The squared error of `got` against `y`, over a squared scale. It is infinite where only one of them is not finite.
pub(crate) fn z2(got: f64, y: f64, variance: f64) -> f64 {
    match got - y {
        _ if got == y || got.is_nan() && y.is_nan() => 0.0,
        error if error.is_finite() => error * error / variance,
        _ => f64::INFINITY,
    }
}
