//! The figures that sum a tap up.

use std::fmt;

use layerdiff_core::Precision;
use layerdiff_report::wording::{count, grouped, number};
use layerdiff_trace::StepTensor;
use serde::Serialize;

/// A tap's values over some steps. Minimum, maximum, mean and RMS are those of the known, finite ones.
#[derive(Clone, Debug, Default, Serialize)]
#[allow(missing_docs, reason = "the names say what the figures are")]
pub struct Statistics {
    pub tap: String,
    /// Tokens, and values in each.
    pub shape: [usize; 2],
    /// How it is stored. Text has no type.
    pub precision: Option<Precision>,
    /// The values that the trace holds. Text holds few.
    pub known: usize,
    pub min: f32,
    pub max: f32,
    pub mean: f64,
    pub rms: f64,
    /// Of all values, known or not.
    pub sum: f64,
    pub nan: usize,
    pub inf: usize,
    /// The step, position and column of the first NaN or Inf that is known.
    pub first_non_finite: Option<[usize; 3]>,
}

impl Statistics {
    pub(super) fn new(tap: &str, tensors: &[StepTensor], positions: &[usize]) -> Self {
        let rows = tensors.iter().flat_map(|tensor| tensor.rows.clone().map(move |row| (tensor, row)));
        let width = tensors.first().map_or(0, |tensor| tensor.width);
        let mut all = Self {
            tap: tap.to_owned(),
            shape: [tensors.iter().map(|tensor| tensor.rows.len()).sum(), width],
            precision: tensors.iter().filter_map(|tensor| tensor.values.precision()).max(),
            min: f32::NAN,
            max: f32::NAN,
            sum: tensors.iter().map(StepTensor::sum).sum(),
            ..Self::default()
        };
        for (tensor, row) in rows {
            for (column, value) in tensor.row(row).entries() {
                all.known += 1;
                if value.is_finite() {
                    (all.min, all.max) = (all.min.min(value), all.max.max(value));
                    (all.mean, all.rms) = (all.mean + f64::from(value), all.rms + f64::from(value).powi(2));
                } else {
                    *(if value.is_nan() { &mut all.nan } else { &mut all.inf }) += 1;
                    all.first_non_finite.get_or_insert([tensor.step, positions[row], column]);
                }
            }
        }
        let finite = (all.known - all.nan - all.inf) as f64;
        Self { mean: all.mean / finite, rms: (all.rms / finite).sqrt(), ..all }
    }

    /// How many values the tap has, known or not.
    pub(super) fn values(&self) -> usize {
        self.shape[0].saturating_mul(self.shape[1])
    }

    pub(super) fn kind(&self) -> &'static str {
        self.precision.map_or("text", Precision::name)
    }

    pub(super) fn figures(&self) -> [String; 4] {
        [self.min.into(), self.max.into(), self.mean, self.rms].map(number)
    }

    /// Where the tap is not finite, if anywhere.
    pub(super) fn non_finite(&self) -> Option<String> {
        let Some([step, position, column]) = self.first_non_finite else {
            return (!self.sum.is_finite()).then(|| format!("its sum is {}", self.sum));
        };
        let [nan, inf] = [self.nan, self.inf].map(grouped);
        Some(format!("{nan} NaN and {inf} Inf, first in step {step} at [{position}, {column}]"))
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [min, max, mean, rms] = self.figures();
        write!(f, "min {min}, max {max}, mean {mean}, rms {rms}")?;
        if self.known < self.values() {
            write!(f, " of the {}", count(self.known, "printed value"))?;
        }
        write!(f, "; sum {}", number(self.sum))
    }
}
