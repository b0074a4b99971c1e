//! Reads a tap row by row without a model, which would otherwise say how wide it is.

use std::ops::Range;

use layerdiff_cpu::simd::reduce;

use crate::Trace;
use crate::steps::Run;
use crate::tensor::{PRINTED_RESOLUTION, Values};

/// Consecutive rows that one step recorded of a tap. Padding, or rows that are left out, cut a tensor into several.
#[derive(Clone, Debug)]
pub struct StepTensor {
    /// The step.
    pub step: usize,
    /// The rows of the run that it holds.
    pub rows: Range<usize>,
    /// Values in a row.
    pub width: usize,
    /// `[rows, width]`.
    pub values: Values,
}

/// The values of one token that a trace holds. A text dump holds only a few.
#[derive(Clone, Debug, Default)]
pub struct KnownRow {
    /// The column of each value, unless the row is whole.
    pub columns: Option<Vec<usize>>,
    /// In the order of their columns.
    pub values: Vec<f32>,
}

impl KnownRow {
    /// Each value with its column.
    pub fn entries(&self) -> impl Iterator<Item = (usize, f32)> {
        let column = |index| self.columns.as_ref().map_or(index, |columns| columns[index]);
        self.values.iter().enumerate().map(move |(index, &value)| (column(index), value))
    }

    /// The value in a column, if it is known.
    pub fn get(&self, column: usize) -> Option<f32> {
        let index = self.columns.as_ref().map_or(Some(column), |all| all.binary_search(&column).ok())?;
        self.values.get(index).copied()
    }

    /// Each column that both rows know, with this row's value and the other's.
    pub fn zip<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (usize, f32, f32)> {
        let fewer = if self.columns.is_some() { self } else { other };
        fewer.entries().filter_map(|(column, _)| Some((column, self.get(column)?, other.get(column)?)))
    }

    /// The mean of the squares, in which NaN and infinity count as 0.
    pub fn mean_square(&self) -> f64 {
        let square = |value: f32| if value.is_finite() { f64::from(value).powi(2) } else { 0.0 };
        reduce(&self.values, 0.0, square, |sum, square| sum + square) / self.values.len().max(1) as f64
    }
}

impl StepTensor {
    /// A row of the run, which must be one of [`StepTensor::rows`].
    pub fn row(&self, row: usize) -> KnownRow {
        let start = (row - self.rows.start) * self.width;
        match &self.values {
            Values::Whole(precision, bytes) => {
                let bytes = &bytes[start * precision.size()..][..self.width * precision.size()];
                KnownRow { columns: None, values: precision.decode(bytes) }
            }
            Values::Printed { entries, .. } => {
                let within = entries.iter().filter(|(at, _)| (start..start + self.width).contains(at));
                let (columns, values) = within.map(|&(at, value)| (at - start, value)).unzip();
                KnownRow { columns: Some(columns), values }
            }
        }
    }

    /// The sum of all its values.
    pub fn sum(&self) -> f64 {
        match self.values {
            Values::Printed { sum, .. } => sum,
            Values::Whole(..) => self.rows.clone().flat_map(|row| self.row(row).values).map(f64::from).sum(),
        }
    }

    /// How far a known value may be from the engine's.
    pub fn resolution(&self) -> f64 {
        if self.values.is_printed() { PRINTED_RESOLUTION } else { 0.0 }
    }
}

/// The latest of a tap's tensors that holds `row`. Only a cache holds a row more than once.
pub(crate) fn tensor_with_row(tensors: &[StepTensor], row: usize) -> Option<&StepTensor> {
    let started = &tensors[..tensors.partition_point(|tensor| tensor.rows.start <= row)];
    started.last().filter(|tensor| tensor.rows.contains(&row))
}

/// Whether the tap `name` holds a recurrent state, which has no row for each token. A `hidden_state` has such rows.
pub(crate) fn is_state(name: &str) -> bool {
    name.ends_with("state") && !name.ends_with("hidden_state")
}

/// Whether the tap `name` holds what an engine keeps from one step to the next.
pub fn is_cache_or_state(name: &str) -> bool {
    name.ends_with("_cache") || is_state(name)
}

impl Trace {
    /// A tap's tensors, whole or printed, in the order of their steps.
    ///
    /// A tensor without an axis for the tokens, such as a recurrent state, is the last token's row.
    /// A KV cache is left out unless it has a row for each token so far.
    pub fn tensors(&self, name: &str) -> Vec<StepTensor> {
        let whole =
            self.stored(name).filter_map(|(step, tensor)| Some((step, &tensor.shape, Values::of(tensor)?)));
        let printed = self.printed.get(name).into_iter().flatten();
        let printed = printed.map(|(&step, tensor)| (step, &tensor.shape, tensor.values.clone()));
        let tensor = |(step, shape, values): (usize, &Vec<usize>, Values)| {
            let (span, layout, count) =
                (self.spans[step].clone(), &self.step_rows[step], shape.iter().product::<usize>());
            let outermost = shape.iter().rev().skip(1).rfind(|&&length| length != 1).copied().unwrap_or(1);
            let (length, runs) = if name.ends_with(".k_cache") || name.ends_with(".v_cache") {
                let has_no_rollback = self.schedule().steps[step].end() == span.end;
                (has_no_rollback && outermost == span.end)
                    .then_some((span.end, vec![Run { first: 0, rows: 0..span.end }]))?
            } else if [layout.width(), layout.outputs()].contains(&outermost) && !is_state(name) {
                (outermost, layout.runs(outermost)?)
            } else {
                (1, vec![Run { first: 0, rows: span.end - 1..span.end }])
            };
            let width = Some(count / length).filter(|&width| width > 0)?;
            Some(runs.into_iter().map(move |Run { first, rows }| {
                let values = match &values {
                    Values::Whole(precision, bytes) => {
                        let size = width * precision.size();
                        Values::Whole(*precision, bytes.slice(first * size..(first + rows.len()) * size))
                    }
                    printed => printed.clone(),
                };
                StepTensor { step, width, rows, values }
            }))
        };
        let mut tensors: Vec<StepTensor> = whole.chain(printed).filter_map(tensor).flatten().collect();
        tensors.sort_by_key(|tensor| tensor.step);
        tensors
    }
}
