//! Looks for damage in one checkpoint's weights.

use layerdiff_core::Weight;
use layerdiff_cpu::dequantize;
use layerdiff_model::{Stored, StoredWeight};
use rayon::prelude::*;

use super::{WeightFinding, WeightsReport, blocks};
use crate::{Error, Progress};

/// The run of values that shares a scale in most formats.
const GROUP: usize = 32;

impl WeightsReport {
    /// Lists the formats of a checkpoint of any family, and finds NaN, infinity and blocks of zeros.
    pub fn audit(model: &str, progress: Progress) -> Result<Self, Error> {
        let Stored { weights, others } = Stored::open(model)?;
        let mut report = Self { checked: weights.len(), unchecked: others, ..Self::new(&[model]) };
        for (index, StoredWeight { weight, .. }) in weights.iter().enumerate() {
            let (tensors, values) = report.formats.entry(format!("{:?}", weight.encoding())).or_default();
            (*tensors, *values) = (*tensors + 1, *values + weight.rows() * weight.columns());
            let rows: Vec<(usize, usize)> = blocks(weight).par_iter().flat_map_iter(count_by_row).collect();
            let describe = |what: &str, count: fn(&(usize, usize)) -> usize| {
                let first = rows.iter().position(|row| count(row) > 0)?;
                let total: usize = rows.iter().map(count).sum();
                Some(WeightFinding::new(weight.name(), format!("{what}: {total}, from row {first}")))
            };
            report.faults.extend(describe("values that are NaN or infinite", |row| row.0));
            // A bias or a 1 + w norm may well be zero.
            report.warnings.extend(describe("blocks of 32 zeros", |row| row.1).filter(|_| weight.rows() > 1));
            progress(index + 1, weights.len());
        }
        Ok(report.concluded())
    }
}

/// For each row, the values that are not finite and the groups that are all zero.
fn count_by_row(block: &Weight) -> Vec<(usize, usize)> {
    let count = |row: ndarray::ArrayView1<f32>| {
        let dead = row.exact_chunks(GROUP).into_iter().filter(|group| group.iter().all(|&w| w == 0.0));
        (row.iter().filter(|w| !w.is_finite()).count(), dead.count())
    };
    dequantize(block).outer_iter().map(count).collect()
}
