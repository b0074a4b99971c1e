//! Looks in a part of a wrong result for a rounding that the engine did not declare, and for weights that are not
//! the checkpoint's.

use layerdiff_core::{Allow, Rounding};
use layerdiff_report::{Cause, CauseKind};
use layerdiff_trace::{Distance, Level};
use ndarray::{Array2, Axis, s};

use crate::diagnose::fitter::{Fit, Fitter, best_causes};
use crate::diagnose::linearity::LinearShare;
use crate::ops::{self, Effort, Piece, Tile};
use crate::replay::{Assumption, ObservedOp};
use crate::stats::{Expectation, typical_mean, without_factor};

/// A scale is at least √3 standard deviations, so rounding leaves a mean `z²` of at most a third. This is clearly more.
const MAX_MEAN_Z2: f64 = 0.5;

/// Some rows and columns of a wrong op's output with their plain replay. They are few, so that many causes can be tried.
pub(crate) struct Region<'a> {
    observed: &'a ObservedOp<'a>,
    /// The whole op on those rows, with no rounding applied.
    unrounded: &'a Piece<'a>,
    /// The part of the op that gives those columns, under the assumption that fits best.
    pub piece: Piece<'a>,
    first_column: usize,
    got: Array2<f64>,
    expectation: Expectation,
}

impl<'a> Region<'a> {
    /// The columns of `tile`, on the rows of a `piece` of the whole op that has no rounding applied.
    pub fn new(observed: &'a ObservedOp, piece: &'a Piece, assumption: Assumption, tile: &'a Tile) -> Self {
        let (unrounded, (op, columns)) = (piece, tile);
        let piece = Piece { op, ..assumption.apply(unrounded.clone()) };
        let expectation = observed.expect(&piece, columns.start, Effort::Plain);
        let got = piece.rows_of(&observed.got).slice_move(s![.., columns.clone()]);
        Self { observed, unrounded, piece, first_column: columns.start, got, expectation }
    }

    /// Scores mistakes, whose replays give `unchanged` if they change nothing. An op that `is_odd` by its own check
    /// may need its very bits reproduced.
    pub fn fitter(&self, unchanged: &Array2<f64>, is_odd: bool) -> Fitter<'_> {
        let (Self { piece, got, .. }, right) = (self, &self.expectation.value);
        let mut fitter = Fitter::new(got.clone(), right, &self.expectation.variance, piece.precision);
        fitter.is_choice = ops::rules(piece.op).is_choice();
        if let Some(explains) =
            ops::rules(piece.op).explains_bits.filter(|_| self.observed.inherited.is_none())
        {
            fitter.explains_bits = Some(Box::new(move |replay| explains(piece, [got, right, replay])));
            fitter.needs_bits = is_odd;
        }
        fitter.beyond(unchanged)
    }

    /// Whether the errors are spread like rounding: alike in every row.
    pub fn looks_like_noise(&self) -> bool {
        let Expectation { value, variance, .. } = &self.expectation;
        Fitter::new(self.got.clone(), value, variance, self.piece.precision).looks_like_noise(value)
    }

    /// The known schemes of `roundings` that reproduce the result, with their scores.
    pub fn replayed(&self, roundings: Allow) -> Vec<Fit> {
        let fit = |assumption: Assumption| {
            let Assumption::Replayed(rounding, _) = assumption else { return None };
            let mut piece = self.assuming(assumption, self.unrounded.allow);
            // What a declared op may round inside would widen the scale enough to hide a poor fit.
            if !rounding.is_of_weights() {
                piece.allow = self.unrounded.allow;
            }
            let replay = self.expect(&piece);
            let fitter =
                Fitter::new(self.got.clone(), &self.expectation.value, &replay.variance, piece.precision);
            Some((fitter.score(&replay.value)?, Cause::undeclared(rounding)))
        };
        Assumption::candidates(self.unrounded.op, roundings).into_iter().filter_map(fit).collect()
    }

    /// The mild ones of `roundings` whose noise is as large as the errors, and not much larger.
    pub fn by_size(&self, roundings: Allow) -> Vec<Rounding> {
        // The noise of the coarser ones would match half of all bugs.
        let rules = ops::rules(self.unrounded.op);
        let is_mild = |each: &Rounding| *each <= Rounding::Int8Activations && rules.roundings.contains(each);
        let is_in_weights = self.weight_errors().is_some();
        let is_plausible = |rounding: &Rounding| match self.unrounded.op.is_matmul() {
            true => rounding.is_of_weights() == is_in_weights,
            // The rows of a fine-tuned table differ by about as much as 8 bits lose.
            false => *rounding != Rounding::Int8Weights,
        };
        let candidates = roundings.iter().filter(is_mild).filter(is_plausible);
        let mut matched = Vec::from_iter(candidates.filter(|&rounding| self.matches_size(rounding)));
        if matched.first().is_some_and(|rounding| rounding.is_of_weights()) {
            matched.truncate(1);
        }
        matched
    }

    /// The cause of a matmul's errors, if they certainly lie in its weights and nothing that is declared allows that.
    ///
    /// With `tries_replays`, this first looks for a known scheme of rounded weights that reproduces them.
    pub fn in_weights(&self, tries_replays: bool) -> Vec<Cause> {
        let Some((share, true)) = self.weight_errors() else { return Vec::new() };
        // A multiplier that takes inputs in bf16 takes weights in bf16 too.
        let declared = self.unrounded.allow;
        let implied = declared.has(Rounding::Bf16Activations).then_some(Rounding::Bf16Weights);
        let mut piece = self.assuming(Assumption::Noise, declared.iter().chain(implied).collect());
        piece.noise.fill(None);
        let allowed = self.expect(&piece);
        let is_past_scale = |y: &Array2<f64>| {
            share * typical_mean(without_factor(&self.got, y).pow2() / &allowed.variance) > MAX_MEAN_Z2
        };
        if !(is_past_scale(&allowed.value) && is_past_scale(&self.expectation.value)) {
            return Vec::new();
        }
        let undeclared = || Rounding::ALL.into_iter().filter(|&each| !declared.has(each));
        let with_weights = undeclared().filter(|&each| each.is_of_weights() || each == Rounding::Int8Dynamic);
        let causes =
            if tries_replays { best_causes(self.replayed(with_weights.collect())) } else { Vec::new() };
        if !causes.is_empty() {
            return causes;
        }
        let matched = undeclared().find(|&each| each.is_of_weights() && self.matches_size(each));
        Vec::from_iter(matched.map(Cause::undeclared).or_else(|| self.other_weights()))
    }

    /// The region's part of the op under another assumption, if the engine declared `allow`.
    fn assuming(&self, assumption: Assumption, allow: Allow) -> Piece<'a> {
        Piece { op: self.piece.op, ..assumption.apply(Piece { allow, ..self.unrounded.clone() }) }
    }

    fn expect(&self, piece: &Piece) -> Expectation {
        self.observed.expect(piece, self.first_column, Effort::Plain)
    }

    /// Whether the errors are about as large as the noise of `rounding`.
    fn matches_size(&self, rounding: Rounding) -> bool {
        let mut piece = self.assuming(Assumption::Noise, self.unrounded.allow.with(rounding));
        if rounding.is_of_weights() {
            // Declared noise in the inputs would hide how large the errors of the weights are.
            piece.noise.fill(None);
        }
        let replay = self.expect(&piece);
        let z2 = (&self.got - &replay.value).pow2() / &replay.variance;
        let usual = match rounding {
            // This is a bound that a language promises, and a device may do any amount better.
            Rounding::ApproximateSinCos => 0.0..1.0,
            _ if rounding.is_of_weights() => 0.01..MAX_MEAN_Z2,
            _ => 0.01..1.0,
        };
        z2.iter().all(|&z2| z2 < 25.0) && z2.mean().is_some_and(|mean| usual.contains(&mean))
    }

    /// The share of the squared error that is linear in the input, and whether rounded inputs certainly cannot give it.
    ///
    /// `None` unless the errors are more like those of wrong weights than like those of rounded inputs.
    fn weight_errors(&self) -> Option<(f64, bool)> {
        const STANDARD_ERRORS: f64 = 6.0;
        let of = |errors: Array2<f64>| LinearShare::of(self.unrounded, &errors);
        // Wrong weights reach every token. Taking out a factor would spread the error of a few over all.
        let by_row = (&self.got - &self.expectation.value).pow2().sum_axis(Axis(1));
        let by_row = Level::of((by_row / self.expectation.value.pow2().sum_axis(Axis(1))).sqrt());
        (10.0 * by_row.median > by_row.worst).then_some(())?;
        // A wrong factor is linear too, and is left out because it has its own name.
        // Errors that all tokens have in common, such as a wrong bias leaves, can give far more than 1.
        let LinearShare { share, standard_error } = of(without_factor(&self.got, &self.expectation.value))
            .filter(|linear| (0.5..1.5).contains(&linear.share))?;
        // Rounding is linear too where it makes zeros of the inputs beside an outlier, so this measures how far.
        let exact = self.assuming(Assumption::Unrounded, Allow::default()).replay_fast();
        let in_8_bits =
            Assumption::candidates(self.unrounded.op, Allow::from_iter([Rounding::Int8Activations]));
        let shares = in_8_bits
            .into_iter()
            .filter_map(|each| of(self.assuming(each, Allow::default()).replay_fast() - &exact));
        let of_inputs = shares.fold(0.0, |most, linear| linear.share.max(most));
        let is_certain = share - of_inputs > STANDARD_ERRORS * standard_error;
        (share > (1.0 + of_inputs) / 2.0).then_some((share, is_certain))
    }

    /// The cause for weights that differ in no known way. A mistake in indexing is linear too, but its errors are large
    /// or keep to some columns, so it does not get this cause.
    fn other_weights(&self) -> Option<Cause> {
        const MAX_ERROR: f64 = 0.25;
        let by_column = without_factor(&self.got, &self.expectation.value).pow2().sum_axis(Axis(0));
        let distance =
            Distance { squared_error: by_column.sum(), squared_size: self.expectation.value.pow2().sum() };
        let (error, mean) = (distance.relative(), by_column.mean()?);
        let is_spread = 4 * by_column.iter().filter(|&&sum| sum < mean / 100.0).count() < by_column.len();
        let text = format!(
            "the weights differ from the checkpoint's by about {:.2}%, or are decoded wrongly: each token's error is \
             the same linear function of its input, which rounding the inputs does not give",
            100.0 * error
        );
        (error < MAX_ERROR && is_spread)
            .then(|| Cause { kind: CauseKind::OtherWeights, ..Cause::new("weights-differ", text) })
    }
}
