//! Audits, compares and dequantizes checkpoints.

mod compare;
mod contents;
mod export;
mod text;

use std::collections::BTreeMap;

use layerdiff_core::Weight;
use layerdiff_cpu::dequantize;
use layerdiff_judge::Cause;
use layerdiff_model::{Stored, StoredWeight};
use rayon::prelude::*;
use serde::Serialize;

pub use self::export::export_weights;
use crate::{Error, Progress, Verdict};

/// Values that are decoded at once, which bounds memory.
const BLOCK_VALUES: usize = 1 << 18;
/// The run of values that shares a scale in most formats.
const GROUP: usize = 32;

/// What was found in one checkpoint's weights, or between those of two.
#[derive(Clone, Debug, Serialize)]
#[must_use = "a report holds the verdict"]
pub struct WeightsReport {
    /// Fails on NaN, infinity, or a difference that quantization does not explain.
    pub verdict: Verdict,
    /// The checkpoint, and the other one if two were compared.
    pub models: Vec<String>,
    /// Tensors checked.
    pub checked: usize,
    /// In an audit, the tensors and the values in each format.
    pub formats: BTreeMap<String, (usize, usize)>,
    /// In a comparison, the largest relative difference that is only quantization, and its tensor.
    pub largest_noise: Option<(f64, String)>,
    /// What is wrong.
    pub faults: Vec<WeightFinding>,
    /// Blocks that are all zero, which padding explains as well as damage does.
    pub warnings: Vec<WeightFinding>,
    /// Tensors that hold no floating-point values, or that only one checkpoint has.
    pub unchecked: Vec<String>,
}

/// Something about one tensor or setting.
#[derive(Clone, Debug, Serialize)]
pub struct WeightFinding {
    /// The tensor's stored name, or the tap of the op that has it.
    pub tensor: String,
    /// What was found.
    pub text: String,
    /// The conversion mistakes that fit.
    pub causes: Vec<Cause>,
}

impl WeightFinding {
    fn new(tensor: &str, text: String) -> Self {
        Self { tensor: tensor.to_owned(), text, causes: Vec::new() }
    }
}

fn blocks(weight: &Weight) -> Vec<Weight> {
    weight.blocks(BLOCK_VALUES / weight.columns())
}

impl WeightsReport {
    fn new(models: &[&str]) -> Self {
        Self {
            verdict: Verdict::Pass,
            models: models.iter().map(|&model| model.to_owned()).collect(),
            checked: 0,
            formats: BTreeMap::new(),
            largest_noise: None,
            faults: Vec::new(),
            warnings: Vec::new(),
            unchecked: Vec::new(),
        }
    }

    fn concluded(self) -> Self {
        let is_thin = self.checked == 0 || self.checked < self.unchecked.len();
        let otherwise = if is_thin { Verdict::Inconclusive } else { Verdict::Pass };
        Self { verdict: if self.faults.is_empty() { otherwise } else { Verdict::Fail }, ..self }
    }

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
