//! The factors of an op that multiplies by known numbers, which differ by column, by expert or by position.

use std::sync::Arc;

use crate::{Field, FieldSource};

/// What [`Op::Rescale`](crate::Op::Rescale) multiplies by.
#[derive(Clone, Debug, PartialEq)]
pub enum Factors {
    /// One factor for each column.
    Columns(Arc<[f32]>),
    /// One factor for each expert. A second input holds the chosen ids, and `x` one result for each, side by side.
    Experts(Arc<[f32]>),
    /// `1 + beta · ln(1 + ⌊position / period⌋)`, with which Ministral 3 sharpens attention in long contexts.
    Positions {
        /// How fast the factor grows.
        beta: f64,
        /// The factor is 1 before this position, and rises at each multiple of it. At least 1.
        period: usize,
    },
}

impl Factors {
    /// The factor of each of the `width` values of a token that chose the experts `ids`.
    ///
    /// An id that is no expert's gives NaN.
    pub fn of_row(&self, width: usize, position: usize, ids: impl Iterator<Item = f64>) -> Vec<f64> {
        let distinct: Vec<f64> = match self {
            Self::Columns(factors) => factors.iter().map(|&factor| factor.into()).collect(),
            Self::Experts(factors) => ids
                .map(|id| expert_index(id, factors.len()).map_or(f64::NAN, |expert| factors[expert].into()))
                .collect(),
            Self::Positions { beta, period } => vec![1.0 + beta * ((position / period) as f64).ln_1p()],
        };
        (0..width).map(|column| distinct[column * distinct.len() / width]).collect()
    }

    /// Whether it can take inputs of these widths.
    pub(crate) fn takes(&self, inputs: &[usize]) -> bool {
        match (self, inputs) {
            (Self::Columns(factors), &[x]) => factors.len() == x,
            (Self::Experts(factors), &[x, ids]) => !factors.is_empty() && x.is_multiple_of(ids),
            (Self::Positions { period, .. }, [_]) => *period > 0,
            _ => false,
        }
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        match self {
            Self::Columns(factors) => vec![("column_factors", Field::vector(factors))],
            Self::Experts(factors) => vec![("expert_factors", Field::vector(factors))],
            &Self::Positions { beta, period } => {
                vec![("beta", Field::Number(beta)), ("period", Field::Count(period))]
            }
        }
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        Ok(match (from.optional_floats("column_factors")?, from.optional_floats("expert_factors")?) {
            (Some(factors), _) => Self::Columns(factors),
            (None, Some(factors)) => Self::Experts(factors),
            (None, None) => Self::Positions { beta: from.get("beta")?, period: from.get("period")? },
        })
    }
}

/// The expert that a value of [`Op::TopK`](crate::Op::TopK) stands for, if it is one of `experts`.
pub fn expert_index(id: f64, experts: usize) -> Option<usize> {
    (id.fract() == 0.0 && (0.0..experts as f64).contains(&id)).then_some(id as usize)
}
