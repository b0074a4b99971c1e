//! Decides whether a mistake reproduces what an engine gave, and fits its free value.

use layerdiff_core::Precision;
use ndarray::{Array2, Axis, Zip};

use crate::mistakes::Setting;
use crate::norm_bits::NormBits;
use crate::tally::{Z_LIMIT, rms_limit};

/// Some wrong rows of an op's output.
pub(crate) struct Evidence<'a> {
    got: Array2<f64>,
    /// One over the variance that a correct replay of the mistake may leave.
    weights: Array2<f64>,
    precision: Precision,
    right: Misfit,
    /// The `z²` that the right op leaves, before or after its result is rounded, whichever is less.
    least_right_z2: f64,
    bits: Option<(NormBits<'a>, usize)>,
    /// Whether only matching bits make a fit.
    pub needs_bits: bool,
}

#[derive(Clone, Copy, Default)]
struct Misfit {
    z2: f64,
    /// With each element's share capped at the limit.
    capped_z2: f64,
    outliers: usize,
}

/// A mistake's setting that fits. A lower score is a closer fit.
#[derive(Clone, Copy)]
pub(crate) struct Fit {
    pub setting: Setting,
    pub score: f64,
}

impl<'a> Evidence<'a> {
    /// `right` and `variance` are the right op's. `bits` is for a norm whose input is known exactly.
    pub fn new(
        got: Array2<f64>,
        right: &Array2<f64>,
        variance: &Array2<f64>,
        precision: Precision,
        bits: Option<NormBits<'a>>,
    ) -> Self {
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
        let bits = bits.map(|bits| (bits, bits.mismatches(&got, right)));
        let mut evidence = Self {
            got,
            weights,
            precision,
            right: Misfit::default(),
            least_right_z2: 0.0,
            bits,
            needs_bits: false,
        };
        evidence.right = evidence.misfit(right);
        // Where an op moves its input by less than half an ulp, rounding undoes it, which looks like skipping it.
        let rounded =
            right.mapv(|y| Some(f64::from(precision.round(y as f32))).filter(|y| y.is_finite()).unwrap_or(y));
        evidence.least_right_z2 = evidence.right.z2.min(evidence.misfit(&rounded).z2);
        evidence
    }

    /// Whether a free value could be fitted to these errors whatever their cause.
    pub fn is_thin(&self) -> bool {
        (1..8).contains(&self.right.outliers) && self.right.z2 > 2.0 * self.right.capped_z2
    }

    fn misfit(&self, replay: &Array2<f64>) -> Misfit {
        /// Stands for the `z²` of a NaN or an infinity that is not reproduced.
        const HUGE: f64 = 1e12;
        Zip::from(&self.got).and(replay).and(&self.weights).fold(
            Misfit::default(),
            |sum, &got, &y, weight| {
                let z2 = if (got - y).is_finite() {
                    (got - y).powi(2) * weight
                } else if got.is_nan() && y.is_nan()
                    || got == f64::from(self.precision.round(y as f32)) && !y.is_finite()
                {
                    0.0
                } else {
                    HUGE
                };
                let (limit, outliers) =
                    (Z_LIMIT * Z_LIMIT, sum.outliers + usize::from(z2 > Z_LIMIT * Z_LIMIT));
                Misfit { z2: sum.z2 + z2, capped_z2: sum.capped_z2 + z2.min(limit), outliers }
            },
        )
    }

    /// The score of `replay`, if it leaves only rounding and does clearly better than the right op.
    pub fn score(&self, replay: &Array2<f64>) -> Option<f64> {
        let (misfit, count) = (self.misfit(replay), self.got.len());
        // A replayed rounding falls the other way now and then, so a few outliers may stay.
        let leaves_rounding = misfit.outliers * 20 <= self.right.outliers
            && misfit.capped_z2 <= rms_limit(count).powi(2) * count as f64;
        let bits_agree = self.bits.is_some_and(|(bits, right)| bits.explains(&self.got, replay, right));
        let clearly_better = !self.needs_bits && misfit.z2 < 0.75 * self.least_right_z2;
        let score = if bits_agree { 0.0 } else { misfit.capped_z2 / count as f64 };
        (leaves_rounding && (clearly_better || bits_agree)).then_some(score)
    }

    /// The best of `guesses`. With `refine`, its value may move if that fits clearly better.
    pub fn fit(
        &self,
        guesses: &[Setting],
        refine: bool,
        run: impl Fn(Setting) -> Option<Array2<f64>>,
    ) -> Option<Fit> {
        let scored =
            |setting: Setting, replay: &Array2<f64>| self.score(replay).map(|score| Fit { setting, score });
        let (mut best_fit, mut nearest) = (None::<Fit>, None::<(f64, Setting)>);
        for (setting, replay) in guesses.iter().filter_map(|&setting| Some((setting, run(setting)?))) {
            let z2 = self.misfit(&replay).z2;
            if nearest.is_none_or(|(least, _)| z2 < least) && (setting.value != 0.0 || !refine) {
                nearest = Some((z2, setting));
            }
            if let Some(fit) =
                scored(setting, &replay).filter(|fit| best_fit.is_none_or(|best| fit.score < best.score))
            {
                best_fit = Some(fit);
            }
        }
        let refined = nearest.filter(|_| refine).and_then(|(_, start)| {
            let (setting, replay) = self.refine(start, &run)?;
            scored(setting, &replay)
        });
        // A guess is a round number, so it is the better answer unless it fits worse.
        refined.filter(|refined| best_fit.is_none_or(|guess| refined.score < 0.95 * guess.score)).or(best_fit)
    }

    /// Gauss-Newton steps on the value.
    fn refine(
        &self,
        mut at: Setting,
        run: &impl Fn(Setting) -> Option<Array2<f64>>,
    ) -> Option<(Setting, Array2<f64>)> {
        let mut replay = run(at)?;
        for _ in 0..8 {
            let nudge = at.value * 1e-3;
            let slope = (run(Setting { value: at.value + nudge, ..at })? - &replay) / nudge;
            let weighted = &slope * &self.weights;
            let step = (&weighted * (&self.got - &replay)).sum() / (weighted * slope).sum();
            if !step.is_finite() || step.abs() < at.value.abs() * 1e-8 {
                break;
            }
            at.value += step;
            replay = run(at)?;
        }
        Some((at, replay))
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
