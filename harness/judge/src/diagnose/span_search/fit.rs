//! Finds the guess, or the real value, with which one attempt comes closest to the engine's output, in few replays.

use layerdiff_cpu::parallel;
use layerdiff_report::Cause;
use ndarray::aview1;

use super::attempts::Attempt;
use super::replay::{SpanReplay, work};
use crate::diagnose::fitter::{Fit, cause};
use crate::ops::{self, Guess};

/// The noise of many layers is wide enough to hide much. So a mistake in them must leave at most this share of the
/// squared error, besides leaving only rounding.
const MAX_LEFT: f64 = 0.1;

/// One replay of an attempt.
struct Trial {
    guess: Guess,
    /// What [`SpanReplay::errors`] gives. There are none if the replay was given up.
    errors: Vec<f64>,
    /// The sum of their squares, or infinity.
    z2: f64,
    /// Its score, if it fits.
    score: Option<f64>,
}

/// The replays of one attempt so far.
pub(super) struct Replays<'a> {
    pub attempt: &'a Attempt,
    replay: &'a SpanReplay<'a>,
    /// The replay with no mistake.
    healthy: Option<Trial>,
    made: Vec<Trial>,
    promise: f64,
}

impl<'a> Replays<'a> {
    pub fn new(attempt: &'a Attempt, replay: &'a SpanReplay<'a>) -> Self {
        Self { attempt, replay, healthy: None, made: Vec::new(), promise: 0.0 }
    }

    /// These, after the first guess whose replay is not given up.
    pub fn begun(mut self) -> Self {
        for &guess in &self.attempt.guesses {
            self.add(&[guess]);
            let (Some(healthy), Some(first)) = (&self.healthy, self.made.last()) else { continue };
            if let Some((_, share)) = secant(healthy, first) {
                // A mistake with a value to fit gains more from further replays than one with a list does.
                self.promise = if self.attempt.mistake.has_real_value() { share } else { share / 2.0 };
            }
            if !first.errors.is_empty() {
                break;
            }
        }
        self
    }

    /// The share of the squared error that some multiple of the first guess's change would remove.
    pub fn promise(&self) -> f64 {
        self.promise
    }

    /// Whether no replay is left to make.
    pub fn is_complete(&self) -> bool {
        let can_be_refined = self.attempt.mistake.has_real_value() && self.best().is_some();
        self.untried().is_empty() && !can_be_refined
    }

    /// These with all guesses that could fit, and with a real value refined.
    pub fn completed(mut self) -> Self {
        /// Guesses that take less than this share of the budget are all replayed.
        const CHEAP: f64 = 0.005;
        let (untried, mistake) = (self.untried(), self.attempt.mistake);
        let work =
            work(self.replay.span, &self.replay.sample[self.replay.sample.len() - 1]) * untried.len() as f64;
        if mistake.has_real_value() && self.replay.budget.is_some_and(|budget| work > CHEAP * budget.total())
        {
            self.climb();
        } else {
            for guesses in untried.chunks(4) {
                if self.has_time() {
                    self.add(guesses);
                }
            }
        }
        self.refine();
        self
    }

    /// The trials of the closest guess on the rows of `other`, where a real value is fitted again.
    pub fn repeated_on<'b>(&'b self, other: &'b SpanReplay<'b>) -> Replays<'b> {
        let mut again = Replays::new(self.attempt, other);
        let mut guesses = Vec::from_iter(
            [self.best_fit(true), self.best_fit(false)].into_iter().flatten().map(|it| it.guess),
        );
        guesses.dedup();
        again.add(&guesses);
        again.refine();
        again
    }

    /// The score and the cause, if any trial fits.
    pub fn fit(&self) -> Option<Fit> {
        if self.attempt.mistake.can_overfit() && self.replay.fitter.has_few_outliers() {
            return None;
        }
        let listed = self.best_fit(true);
        // A guess is a round number, so it is the better answer unless it fits worse.
        // The noise of many layers has so few sources that a free value takes out a good part of it.
        let share = if self.replay.crosses_layers { 0.5 } else { 0.95 };
        let is_better =
            |any: &&Trial| listed.is_none_or(|listed| any.score < listed.score.map(|it| share * it));
        let best = self.best_fit(false).filter(is_better).or(listed)?;
        Some((best.score?, self.cause(best.guess)))
    }

    /// The share of the squared error that the closest trial leaves, and its cause, whether or not it fits.
    pub fn closest(&self) -> Option<(f64, Cause)> {
        let closest = self.best().or(self.best_fit(false))?;
        Some((self.share_left(), self.fit().map_or_else(|| self.cause(closest.guess), |(_, cause)| cause)))
    }

    pub fn share_left(&self) -> f64 {
        let shares = self.best().zip(self.healthy.as_ref()).filter(|(_, healthy)| healthy.z2.is_finite());
        shares.map_or(1.0, |(best, healthy)| best.z2 / healthy.z2)
    }

    fn cause(&self, guess: Guess) -> Cause {
        let Attempt { mistake, example, place, .. } = self.attempt;
        let neighbours = self.replay.neighbours(*example);
        let cause =
            cause(mistake, &ops::site(self.replay.piece(*example, &self.replay.sample), &neighbours), guess);
        Cause { text: format!("in {place}, {}", cause.text), ..cause }
    }

    fn best(&self) -> Option<&Trial> {
        self.made.iter().filter(|trial| trial.z2.is_finite()).min_by(|a, b| a.z2.total_cmp(&b.z2))
    }

    fn best_fit(&self, only_listed: bool) -> Option<&Trial> {
        let counts = |trial: &&Trial| !only_listed || self.attempt.guesses.contains(&trial.guess);
        let scored = self.made.iter().filter(counts).filter_map(|trial| Some((trial.score?, trial)));
        scored.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, trial)| trial)
    }

    fn is_tried(&self, guess: Guess) -> bool {
        self.made.iter().any(|trial| trial.guess == guess)
    }

    fn untried(&self) -> Vec<Guess> {
        self.attempt.guesses.iter().copied().filter(|&guess| !self.is_tried(guess)).collect()
    }

    fn has_time(&self) -> bool {
        self.replay.budget.is_none_or(|budget| budget.left() > 0.0)
    }

    /// Replays each of `guesses`.
    fn add(&mut self, guesses: &[Guess]) {
        let (Attempt { mistake, nodes, .. }, replay) = (self.attempt, self.replay);
        let measured = |guess, errors: Vec<f64>| {
            let z2 = if errors.is_empty() { f64::INFINITY } else { errors.iter().map(|z| z * z).sum() };
            Trial { guess, errors, z2, score: None }
        };
        let healthy = &*self
            .healthy
            .get_or_insert_with(|| measured(Guess::default(), replay.errors(&replay.unchanged)));
        self.made.extend(parallel::map(guesses, |&guess| {
            let output = replay.run(nodes, &|piece, around| (mistake.run)(&ops::site(piece, around), guess));
            let trial =
                measured(guess, output.as_ref().map(|output| replay.errors(output)).unwrap_or_default());
            let is_close = !replay.crosses_layers || trial.z2 <= MAX_LEFT * healthy.z2;
            Trial {
                score: output.filter(|_| is_close).and_then(|output| replay.fitter.score(&output)),
                ..trial
            }
        }));
    }

    /// Walks through the sorted guesses towards a lower error, in steps that halve.
    fn climb(&mut self) {
        let mut guesses = self.attempt.guesses.clone();
        guesses.sort_by(|a, b| a.form.cmp(&b.form).then(a.value.total_cmp(&b.value)));
        guesses.dedup();
        let mut step = guesses.len().div_ceil(4);
        while step > 0 && self.has_time() {
            let Some(at) = self.best().and_then(|best| guesses.iter().position(|&guess| guess == best.guess))
            else {
                return;
            };
            let around = [at.saturating_sub(step), (at + step).min(guesses.len() - 1)].map(|at| guesses[at]);
            match around.into_iter().find(|&guess| !self.is_tried(guess)) {
                Some(guess) => self.add(&[guess]),
                None => step /= 2,
            }
        }
    }

    /// Improves a real value by secant steps. Their two points lie far apart, as a nudge would drown in f32's rounding.
    fn refine(&mut self) {
        const STEPS: usize = 10;
        /// A step is worth a replay if it should remove this share of the squared error that is left.
        const MIN_GAIN: f64 = 0.02;
        for _ in 0..STEPS {
            let Some(best) = self.best().filter(|_| self.attempt.mistake.has_real_value()) else { return };
            let is_apart = |other: &&Trial| {
                let pairs = other.errors.iter().zip(&best.errors);
                let apart: f64 = pairs.map(|(a, b)| (a - b).powi(2)).sum();
                other.guess.form == best.guess.form && other.z2.is_finite() && apart > 0.01 * best.z2
            };
            let value = match self.made.iter().filter(is_apart).min_by(|a, b| a.z2.total_cmp(&b.z2)) {
                None if self.made.iter().all(|other| other.guess == best.guess) => 1.25 * best.guess.value,
                None => return,
                Some(other) => match secant(best, other).filter(|&(_, gain)| gain > MIN_GAIN) {
                    Some((step, _)) => best.guess.value + step * (other.guess.value - best.guess.value),
                    None => return,
                },
            };
            let guess = Guess { value, ..best.guess };
            if self.is_tried(guess) || value < self.attempt.mistake.min_value || !self.has_time() {
                return;
            }
            self.add(&[guess]);
        }
    }
}

/// How far along the line from `from` to `to` the errors are least, and the share of their squares that is gone there.
fn secant(from: &Trial, to: &Trial) -> Option<(f64, f64)> {
    (from.z2 + to.z2).is_finite().then_some(())?;
    let (errors, change) = (aview1(&from.errors), &aview1(&from.errors) - &aview1(&to.errors));
    let step = errors.dot(&change) / change.dot(&change);
    Some((step, step * errors.dot(&change) / from.z2)).filter(|(_, share)| share.is_finite())
}
