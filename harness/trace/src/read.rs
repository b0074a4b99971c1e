//! Reads a tap of a width that the model gives, as one array over the rows of a run.

use std::ops::Range;

use layerdiff_core::Precision;
use ndarray::ArcArray2;

use crate::format::IDS_SUFFIX;
use crate::integers::{INTEGERS, widened_integers};
use crate::steps::Run;
use crate::trace::StoredTap;
use crate::{Trace, TraceError, TraceProblem};

/// One tap over a whole run.
#[derive(Clone, Debug)]
pub struct Recorded {
    /// The engine's own name for it.
    pub name: String,
    /// The coarsest type that it was stored in.
    pub precision: Precision,
    /// One row for each token of each step. Rows that were not recorded hold NaN.
    pub values: ArcArray2<f32>,
    /// Which rows were recorded.
    pub present: Vec<bool>,
}

impl Recorded {
    /// Takes the rows that this lacks from another record of the same tensor.
    pub fn supplement(&mut self, other: &Self) {
        for row in 0..self.present.len() {
            if other.present[row] && !std::mem::replace(&mut self.present[row], true) {
                self.values.row_mut(row).assign(&other.values.row(row));
            }
        }
        self.precision = self.precision.max(other.precision);
    }
}

impl Trace {
    /// Whether two taps are stored alike, byte for byte, as far as they hold `rows` of the run.
    pub fn are_identical(&self, first: &str, second: &str, rows: &Range<usize>) -> bool {
        let contents = |name| {
            self.stored(name).map(|(step, tensor)| {
                let (span, size) = (&self.spans[step], tensor.bytes.len());
                let at = |row: usize| (row.clamp(span.start, span.end) - span.start) * size / span.len();
                let mut axes = tensor.shape.iter().filter(|&&length| length != 1);
                let is_last_row = axes.next() != Some(&span.len()) || axes.next().is_none();
                let bytes = if is_last_row || self.step_rows[step].width() != span.len() {
                    0..size
                } else {
                    at(rows.start)..at(rows.end)
                };
                (step, tensor.dtype, size, &tensor.bytes[bytes])
            })
        };
        contents(first).eq(contents(second))
    }

    /// Which rows of a tap were recorded, if the trace has it. Checks its shapes, and reads no values.
    pub fn present(&self, name: &str, width: usize) -> Result<Option<Vec<bool>>, TraceError> {
        let Some(tap) = self.taps.get(name) else { return Ok(None) };
        let mut present = vec![false; self.schedule.rows()];
        for &step in tap.by_step.keys() {
            self.locate(tap, step, width)?.0.into_iter().for_each(|run| present[run.rows].fill(true));
        }
        Ok(Some(present))
    }

    /// A tap over all steps, if the trace has it.
    pub fn read(&self, name: &str, width: usize) -> Result<Option<Recorded>, TraceError> {
        self.read_rows(name, width, &(0..self.schedule.rows()))
    }

    /// A tap over some rows of the run, if the trace has it.
    pub fn read_rows(
        &self,
        name: &str,
        width: usize,
        rows: &Range<usize>,
    ) -> Result<Option<Recorded>, TraceError> {
        let Some(tap) = self.taps.get(name) else { return Ok(None) };
        let (mut values, mut present) = (vec![f32::NAN; rows.len() * width], vec![false; rows.len()]);
        let mut coarsest = Precision::F32;
        for (&step, tensor) in &tap.by_step {
            let (runs, precision) = self.locate(tap, step, width)?;
            coarsest = coarsest.max(precision);
            let ids = widened_integers(tensor);
            for run in runs {
                let (first, end) = (run.rows.start.max(rows.start), run.rows.end.min(rows.end));
                if first >= end {
                    continue;
                }
                let (skipped, into) =
                    ((run.first + first - run.rows.start) * width, first - rows.start..end - rows.start);
                let values = &mut values[into.start * width..into.end * width];
                if tensor.precision().is_some() {
                    precision.decode_into(&tensor.bytes[skipped * precision.size()..], values);
                } else {
                    values.iter_mut().zip(&ids[skipped..]).for_each(|(value, &id)| *value = id as f32);
                }
                present[into].fill(true);
            }
        }
        let values = ArcArray2::from_shape_vec((present.len(), width), values).expect("one row a token");
        Ok(Some(Recorded { name: tap.name.clone(), precision: coarsest, values, present }))
    }

    /// The padding rows of a tap, if it has them all. Each comes with the row of the run that it lies beside.
    pub fn padding(&self, name: &str, width: usize) -> Option<Vec<(usize, Vec<f32>)>> {
        let mut rows = Vec::new();
        for (step, layout) in self.step_rows.iter().enumerate() {
            for (at, beside) in layout.padding() {
                let tensor = self.taps.get(name)?.by_step.get(&step)?;
                let (precision, size) = (tensor.precision()?, width * tensor.precision()?.size());
                (tensor.bytes.len() == layout.width() * size).then_some(())?;
                rows.push((beside, precision.decode(&tensor.bytes[at * size..][..size])));
            }
        }
        Some(rows)
    }

    /// The rows of the run that a tap's tensor holds in `step`, and its type.
    fn locate(
        &self,
        tap: &StoredTap,
        step: usize,
        width: usize,
    ) -> Result<(Vec<Run>, Precision), TraceError> {
        let tensor = &tap.by_step[&step];
        let key = || format!("{step}/{}", tap.name);
        let dtype = || TraceProblem::Dtype { key: key(), dtype: tensor.dtype.to_string() }.at(self.path());
        let holds_ids = tap.name.ends_with(IDS_SUFFIX) && INTEGERS.contains(&tensor.dtype);
        let precision = tensor.precision().or(holds_ids.then_some(Precision::F32)).ok_or_else(dtype)?;
        let (layout, count) = (&self.step_rows[step], tensor.bytes.len() * 8 / tensor.dtype.bitsize());
        // A batch axis may come first, and the heads may be split after the tokens.
        let outermost = tensor.shape.iter().find(|&&length| length != 1);
        // transformers gives this norm a row for each head of each token.
        let is_by_token =
            count == width || outermost == Some(&(count / width)) || tap.name.contains(".linear_attn.norm");
        let runs = layout.runs(count / width).filter(|_| is_by_token && count.is_multiple_of(width));
        let wrong =
            || TraceProblem::Shape { key: key(), shape: tensor.shape.clone(), tokens: layout.width(), width };
        Ok((runs.ok_or_else(|| wrong().at(self.path()))?, precision))
    }
}
