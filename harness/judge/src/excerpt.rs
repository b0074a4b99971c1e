//! Looks in a part of a wrong result for a rounding that the engine did not declare, and for weights that are not
//! the checkpoint's.

use std::ops::Range;

use layerdiff_core::{Allow, Op, Rounding};
use layerdiff_report::Cause;
use ndarray::{Array2, Axis, s};

use crate::case::Case;
use crate::cause::Evidence;
use crate::diagnose::best;
use crate::examine::Subject;
use crate::linearity::LinearShare;
use crate::reading::Reading;
use crate::scale::{Effort, Expectation};

/// A scale is at least √3 standard deviations, so rounding leaves a mean `z²` of at most a third. This is clearly more.
const MAX_MEAN_Z2: f64 = 0.5;

/// Some rows and columns of a wrong op.
pub(crate) struct Excerpt<'a> {
    subject: &'a Subject<'a>,
    /// The whole op on those rows, with no rounding applied.
    plain: Case<'a>,
    /// The part of the op that gives those columns, under the reading that fits best.
    pub case: Case<'a>,
    pub first_column: usize,
    pub got: Array2<f64>,
    pub expectation: Expectation,
}

/// The sign that a matmul's errors come from its weights.
struct WeightErrors {
    /// How much of the squared error does.
    share: f64,
    /// Whether rounded inputs could not give that sign by chance.
    is_certain: bool,
}

impl<'a> Excerpt<'a> {
    /// `part` is the part of the op that gives `columns`.
    pub fn new(
        subject: &'a Subject,
        plain: Case<'a>,
        reading: Reading,
        part: &'a Op,
        columns: Range<usize>,
    ) -> Self {
        let (case, first_column) = (Case { op: part, ..reading.apply(plain.clone()) }, columns.start);
        let expectation = subject.expect(&case, first_column, Effort::Plain);
        let got = case.rows_of(&subject.got).slice_move(s![.., columns]);
        Self { subject, plain, case, first_column, got, expectation }
    }

    /// The known forms of `roundings` that reproduce the result, with their scores.
    pub fn replayed(&self, roundings: Allow) -> Vec<(f64, Cause)> {
        let fit = |reading: Reading| {
            let Reading::Replayed(rounding, _) = reading else { return None };
            let mut case = self.read(reading, self.plain.allow);
            // What a declared op may round inside would widen the scale enough to hide a poor fit.
            if !rounding.is_of_weights() {
                case.allow = self.plain.allow;
            }
            let replay = self.expect(&case);
            let evidence = Evidence::new(
                self.got.clone(),
                &self.expectation.value,
                &replay.variance,
                case.precision,
                None,
            );
            Some((evidence.score(&replay.value)?, Cause::undeclared(rounding)))
        };
        Reading::replays(self.plain.op, roundings).into_iter().filter_map(fit).collect()
    }

    /// The mild ones of `roundings` whose noise is as large as the errors, and not much larger.
    pub fn by_size(&self, roundings: Allow) -> Vec<Rounding> {
        // The noise of the coarser ones would match half of all bugs.
        let mild =
            roundings.iter().filter(|&each| each <= Rounding::Int8Activations && each.affects(self.plain.op));
        let is_in_weights = self.weight_errors().is_some();
        let is_plausible = |rounding: &Rounding| match self.plain.op {
            Op::Matmul(_) | Op::ExpertMatmul(_) => rounding.is_of_weights() == is_in_weights,
            // The rows of a fine-tuned table differ by about as much as 8 bits lose.
            _ => *rounding != Rounding::Int8Weights,
        };
        let mut matched =
            Vec::from_iter(mild.filter(is_plausible).filter(|&rounding| self.matches_size(rounding)));
        if matched.first().is_some_and(|rounding| rounding.is_of_weights()) {
            matched.truncate(1);
        }
        matched
    }

    /// The cause of a matmul's errors, if they certainly lie in its weights and nothing that is declared allows that.
    ///
    /// With `tries_replays`, this first looks for a known form of rounded weights that reproduces them.
    pub fn in_weights(&self, tries_replays: bool) -> Vec<Cause> {
        let Some(WeightErrors { share, is_certain: true }) = self.weight_errors() else { return Vec::new() };
        // A multiplier that takes inputs in bf16 takes weights in bf16 too.
        let declared = self.plain.allow;
        let implied = declared.has(Rounding::Bf16Activations).then_some(Rounding::Bf16Weights);
        let mut case = self.read(Reading::Allowed, declared.iter().chain(implied).collect());
        case.noise.fill(None);
        let allowed = self.expect(&case);
        let is_past_scale =
            |y: &Array2<f64>| share * typical_mean(self.errors(y).pow2() / &allowed.variance) > MAX_MEAN_Z2;
        if !(is_past_scale(&allowed.value) && is_past_scale(&self.expectation.value)) {
            return Vec::new();
        }
        let undeclared = || Rounding::ALL.into_iter().filter(|&each| !declared.has(each));
        let with_weights = undeclared().filter(|&each| each.is_of_weights() || each == Rounding::Int8Dynamic);
        let causes = if tries_replays { best(self.replayed(with_weights.collect())) } else { Vec::new() };
        if !causes.is_empty() {
            return causes;
        }
        let matched = undeclared().find(|&each| each.is_of_weights() && self.matches_size(each));
        Vec::from_iter(matched.map(Cause::undeclared).or_else(|| self.other_weights()))
    }

    /// The errors against the replay `y`, but for a wrong factor, which is linear too and has its own name.
    fn errors(&self, y: &Array2<f64>) -> Array2<f64> {
        &self.got - y * ((&self.got * y).sum() / y.pow2().sum())
    }

    fn read(&self, reading: Reading, allow: Allow) -> Case<'a> {
        Case { op: self.case.op, ..reading.apply(Case { allow, ..self.plain.clone() }) }
    }

    fn expect(&self, case: &Case) -> Expectation {
        self.subject.expect(case, self.first_column, Effort::Plain)
    }

    fn matches_size(&self, rounding: Rounding) -> bool {
        let mut case = self.read(Reading::Allowed, self.plain.allow.with(rounding));
        if rounding.is_of_weights() {
            // Declared noise in the inputs would hide how large the errors of the weights are.
            case.noise.fill(None);
        }
        let replay = self.expect(&case);
        let z2 = (&self.got - &replay.value).pow2() / &replay.variance;
        let usual = match rounding {
            // This is a bound that a language promises, and a device may do any amount better.
            Rounding::ApproximateSinCos => 0.0..1.0,
            _ if rounding.is_of_weights() => 0.01..MAX_MEAN_Z2,
            _ => 0.01..1.0,
        };
        z2.iter().all(|&z2| z2 < 25.0) && z2.mean().is_some_and(|mean| usual.contains(&mean))
    }

    /// `None` unless the errors are more like those of wrong weights than like those of rounded inputs.
    fn weight_errors(&self) -> Option<WeightErrors> {
        const STANDARD_ERRORS: f64 = 6.0;
        let of = |errors: Array2<f64>| LinearShare::of(&self.plain, &errors);
        // Errors that all tokens have in common, such as a wrong bias leaves, can give far more than 1.
        let LinearShare { share, standard_error } =
            of(self.errors(&self.expectation.value)).filter(|linear| (0.5..1.5).contains(&linear.share))?;
        // Rounding is linear too where it makes zeros of the inputs beside an outlier, so this measures how far.
        let exact = self.read(Reading::Exact, Allow::default()).replay_fast();
        let in_8_bits = Reading::replays(self.plain.op, Allow::from_iter([Rounding::Int8Activations]));
        let shares = in_8_bits
            .into_iter()
            .filter_map(|each| of(self.read(each, Allow::default()).replay_fast() - &exact));
        let of_inputs = shares.fold(0.0, |most, linear| linear.share.max(most));
        let is_certain = share - of_inputs > STANDARD_ERRORS * standard_error;
        (share > (1.0 + of_inputs) / 2.0).then_some(WeightErrors { share, is_certain })
    }

    /// Every mistake in indexing is linear too. Those are large, or keep to some columns, and get no such name.
    fn other_weights(&self) -> Option<Cause> {
        const MAX_ERROR: f64 = 0.25;
        let by_column = self.errors(&self.expectation.value).pow2().sum_axis(Axis(0));
        let (error, mean) =
            ((by_column.sum() / self.expectation.value.pow2().sum()).sqrt(), by_column.mean()?);
        let is_spread = 4 * by_column.iter().filter(|&&sum| sum < mean / 100.0).count() < by_column.len();
        let text = format!(
            "the weights differ from the checkpoint's by about {:.2}%, or are decoded wrongly: each token's error is \
             the same linear function of its input, which rounding the inputs does not give",
            100.0 * error
        );
        (error < MAX_ERROR && is_spread).then(|| Cause::new("weights-differ", text))
    }
}

/// The mean of squared normal `errors`, taken from their median so that a few far ones do not count.
fn typical_mean(errors: Array2<f64>) -> f64 {
    /// The median of the square of a standard normal variable.
    const MEDIAN: f64 = 0.455;
    let mut errors = errors.into_raw_vec_and_offset().0;
    let middle = errors.len() / 2;
    *errors.select_nth_unstable_by(middle, f64::total_cmp).1 / MEDIAN
}
