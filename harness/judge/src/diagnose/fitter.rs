//! Decides whether a mistake reproduces what an engine gave, and fits its free value.

use std::borrow::Cow;
use std::collections::BTreeSet;

use layerdiff_core::Precision;
use layerdiff_report::Cause;
use ndarray::{Array2, Axis, Zip};

use crate::arrays::in_order_of;
use crate::ops::{Guess, Mistake, MistakeKind, Site};
use crate::stats::{Z_LIMIT, rms_limit, with_digits};

type ReplayTest<'a> = Box<dyn Fn(&Array2<f64>) -> bool + Sync + 'a>;

/// A cause that reproduces the engine's output, after its score. A lower score is a closer fit.
pub(crate) type Fit = (f64, Cause);

/// Replays a mistake with one guess.
type Replay<'a> = &'a dyn Fn(Guess) -> Option<Array2<f64>>;

/// Some wrong rows of an op's output, against which the replays of mistakes are scored.
#[derive(Default)]
pub(crate) struct Fitter<'a> {
    got: Array2<f64>,
    /// One over the variance that a correct replay of the mistake may leave.
    weights: Array2<f64>,
    right: Misfit,
    /// The `z²` that the right op leaves, before or after its result is rounded, whichever is less.
    least_right_z2: f64,
    /// For an op that is compared bit for bit, whether a replay has the engine's bits where the right result does not.
    pub explains_bits: Option<ReplayTest<'a>>,
    /// Whether only matching bits make a fit.
    pub needs_bits: bool,
    /// Whether each row holds ids, which a replay may give in another order.
    pub is_choice: bool,
}

/// How far a replay is from the engine's output, as sums over all elements.
#[derive(Clone, Copy, Default)]
struct Misfit {
    z2: f64,
    /// With each element's share capped at the limit.
    capped_z2: f64,
    outliers: usize,
}

impl Fitter<'_> {
    /// `right` and `variance` are the right op's.
    pub fn new(got: Array2<f64>, right: &Array2<f64>, variance: &Array2<f64>, precision: Precision) -> Self {
        // The wrong computation has rounding errors of its own, in proportion to how far it went.
        let slack = (3.0 * precision.unit_roundoff()).max(1e-4).powi(2);
        let moved = (&got - right).mapv(|error| if error.is_finite() { slack * error * error } else { 0.0 });
        let moved_in_row = moved.sum_axis(Axis(1)).insert_axis(Axis(1)) / got.ncols() as f64;
        let weights = Zip::from(variance).and(&got).and(&moved).and_broadcast(&moved_in_row).map_collect(
            |&variance, &got, moved, in_row| {
                let stored = if got.is_finite() { precision.half_ulp(got).powi(2) } else { 0.0 };
                1.0 / (variance.max(stored) + moved + in_row)
            },
        );
        let mut fitter = Self { got, weights, ..Self::default() };
        fitter.right = fitter.misfit(right);
        // Where an op moves its input by less than half an ulp, rounding undoes it, which looks like skipping it.
        let rounded =
            right.mapv(|y| Some(f64::from(precision.round(y as f32))).filter(|y| y.is_finite()).unwrap_or(y));
        fitter.least_right_z2 = fitter.right.z2.min(fitter.misfit(&rounded).z2);
        fitter
    }

    /// Takes in what the code that replays mistakes gives if nothing is changed.
    ///
    /// That code is tuned. If it has the engine's very bug, its `unchanged` result fits, and so would every mistake that
    /// changes nothing. A mistake must then do clearly better than that result.
    pub fn beyond(mut self, unchanged: &Array2<f64>) -> Self {
        if self.score(unchanged).is_some() {
            self.least_right_z2 = self.misfit(unchanged).z2;
        }
        self
    }

    /// Whether the error lies in so few elements that a free value could be fitted to them whatever their cause.
    pub fn has_few_outliers(&self) -> bool {
        (1..8).contains(&self.right.outliers) && self.right.z2 > 2.0 * self.right.capped_z2
    }

    fn misfit(&self, replay: &Array2<f64>) -> Misfit {
        /// Stands for the `z²` of a NaN or an infinity that is not reproduced.
        const HUGE: f64 = 1e12;
        let (mut sums, mut replay) = (Misfit::default(), Cow::Borrowed(replay));
        if self.is_choice {
            in_order_of(&self.got, replay.to_mut());
        }
        Zip::from(&self.got).and(&*replay).and(&self.weights).for_each(|&got, &y, weight| {
            let z2 = match got - y {
                error if error.is_finite() => error.powi(2) * weight,
                _ if got.is_nan() && y.is_nan() || got == y => 0.0,
                _ => HUGE,
            };
            sums.z2 += z2;
            sums.capped_z2 += z2.min(Z_LIMIT * Z_LIMIT);
            sums.outliers += usize::from(z2 > Z_LIMIT * Z_LIMIT);
        });
        sums
    }

    /// The score of `replay`, if it leaves only rounding and does clearly better than the right op.
    pub fn score(&self, replay: &Array2<f64>) -> Option<f64> {
        let (misfit, count) = (self.misfit(replay), self.got.len());
        // A replayed rounding falls the other way now and then, so a few outliers may stay.
        let leaves_rounding = misfit.outliers * 20 <= self.right.outliers
            && misfit.capped_z2 <= rms_limit(count).powi(2) * count as f64;
        let bits_agree =
            leaves_rounding && self.explains_bits.as_ref().is_some_and(|explains| explains(replay));
        let clearly_better = !self.needs_bits && misfit.z2 < 0.75 * self.least_right_z2;
        let score = if bits_agree { 0.0 } else { misfit.capped_z2 / count as f64 };
        (leaves_rounding && (clearly_better || bits_agree)).then_some(score)
    }

    /// The score and the cause, if `mistake` fits when it is made at `site`. `run` replays it with one guess.
    ///
    /// A real value may move away from the best guess, if that fits clearly better.
    pub fn fit(&self, mistake: &Mistake, site: &Site, run: Replay) -> Option<Fit> {
        if mistake.can_overfit() && self.has_few_outliers() {
            return None;
        }
        let (mut best, mut nearest) = (None::<(f64, Guess)>, None::<(f64, Guess)>);
        let mut fitting = Vec::new();
        for (guess, replay) in
            (mistake.guesses)(site).into_iter().filter_map(|guess| Some((guess, run(guess)?)))
        {
            let z2 = self.misfit(&replay).z2;
            if guess.value != 0.0 && nearest.is_none_or(|(least, _)| z2 < least) {
                nearest = Some((z2, guess));
            }
            if let Some(score) = self.score(&replay) {
                best = best.filter(|&(least, _)| least <= score).or(Some((score, guess)));
                fitting.push((score, guess.value));
            }
        }
        let refined =
            nearest.filter(|_| mistake.has_real_value()).and_then(|(_, start)| self.refine(start, run));
        // A guess is a round number, so it is the better answer unless it fits worse.
        let is_better = |&(score, _): &(f64, Guess)| best.is_none_or(|(least, _)| score < 0.95 * least);
        let (score, guess) =
            refined.filter(is_better).filter(|(_, guess)| guess.value >= mistake.min_value).or(best)?;
        let cause = cause(mistake, site, guess);
        // The data may not tell several values apart, as they cannot tell any tiny eps from 0.
        let alike =
            fitting.iter().filter(|(other, _)| mistake.kind == MistakeKind::Real && *other <= 1.02 * score);
        let [least, most] =
            [f64::min, f64::max].map(|pick| alike.clone().map(|it| it.1).fold(guess.value, pick));
        if most - least > 0.5 * most.abs() {
            let text = mistake.text.replace("{}", &format!("between {} and {}", shown(least), shown(most)));
            return Some((score, Cause { text, ..cause }));
        }
        Some((score, cause))
    }

    /// Improves the value of a guess by Gauss-Newton steps, and gives it after its score if it then fits.
    fn refine(&self, mut at: Guess, run: Replay) -> Option<(f64, Guess)> {
        let mut replay = run(at)?;
        for _ in 0..8 {
            let nudge = at.value * 1e-3;
            let slope = (run(Guess { value: at.value + nudge, ..at })? - &replay) / nudge;
            let weighted = &slope * &self.weights;
            let step = (&weighted * (&self.got - &replay)).sum() / (weighted * slope).sum();
            if !step.is_finite() || step.abs() < at.value.abs() * 1e-8 {
                break;
            }
            at.value += step;
            replay = run(at)?;
        }
        Some((self.score(&replay)?, at))
    }

    /// Whether the errors are spread like rounding: alike in every row.
    pub fn looks_like_noise(&self, right: &Array2<f64>) -> bool {
        let errors = &self.got - right;
        let by_row = errors.pow2().sum_axis(Axis(1)) / right.pow2().sum_axis(Axis(1));
        let (least, most) =
            by_row.fold((f64::INFINITY, 0.0_f64), |(least, most), &e| (least.min(e), most.max(e)));
        self.got.nrows() >= 4 && most < 30.0 * least && self.right.capped_z2 > self.got.len() as f64
    }
}

/// The cause that says that `mistake` was made at `site` with this `guess`.
pub(crate) fn cause(mistake: &Mistake, site: &Site, guess: Guess) -> Cause {
    let value = with_digits(guess.value, 5);
    let mut text = mistake.text.replace("{}", &shown(value));
    if let Some(neighbour) = site.neighbours.get(guess.form) {
        text = text.replace("{name}", &neighbour.name);
    }
    let value = mistake.has_value.then_some(value);
    Cause { kind: mistake.cause_kind(), value, ..Cause::new(mistake.id, text) }
}

fn shown(value: f64) -> String {
    let value = with_digits(value, 5);
    if value != 0.0 && !(1e-3..1e9).contains(&value.abs()) { format!("{value:e}") } else { value.to_string() }
}

/// The causes whose scores are about as low as the lowest.
pub(crate) fn best_causes(mut fits: Vec<Fit>) -> Vec<Cause> {
    /// The most causes that a fault lists.
    const MAX_CAUSES: usize = 3;
    let limit = 1.1 * fits.iter().map(|(score, _)| *score).fold(f64::INFINITY, f64::min) + 1e-3;
    fits.retain(|(score, _)| *score <= limit);
    // A mistake says more if it fits with nothing to adjust, and if it is particular to its op.
    fits.sort_by_key(|(_, cause)| (cause.value.is_some(), cause.kind));
    let mut listed = BTreeSet::new();
    let causes = fits.into_iter().map(|(_, cause)| cause);
    causes.filter(|cause| listed.insert(cause.kind)).take(MAX_CAUSES).collect()
}

#[cfg(test)]
mod tests {
    use layerdiff_core::Precision;
    use ndarray::Array2;

    use super::Fitter;

    /// The tuned code has a bug, which leaves out a tenth of each result, and the engine runs that code.
    #[test]
    fn a_replay_that_changes_nothing_does_not_fit() {
        let right = Array2::from_shape_fn((4, 32), |(row, column)| (1 + row + column) as f64);
        let (tuned, variance) = (&right * 0.9, (&right * 1e-7).pow2());
        let fitter = |got: &Array2<f64>| {
            Fitter::new(got.mapv(|y| (y as f32).into()), &right, &variance, Precision::F32)
        };
        assert!(fitter(&tuned).score(&tuned).is_some());
        for factor in [1.0, 1.0 + 1e-9] {
            assert_eq!(fitter(&tuned).beyond(&tuned).score(&(&tuned * factor)), None);
        }
        // A real mistake still fits, whether or not the tuned code has a bug as well.
        assert!(fitter(&tuned).beyond(&right).score(&tuned).is_some());
        assert!(fitter(&(&tuned * 2.0)).beyond(&tuned).score(&(&tuned * 2.0)).is_some());
    }
}
