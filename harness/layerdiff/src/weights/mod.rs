//! Audits, compares and dequantizes checkpoints.

mod audit;
mod compare;
mod contents;
mod export;
mod text;

use std::collections::BTreeMap;

use layerdiff_core::Weight;
use layerdiff_judge::Cause;
use serde::Serialize;

pub use self::export::export_weights;
use crate::Verdict;

/// Values that are decoded at once, which bounds memory.
const BLOCK_VALUES: usize = 1 << 18;

/// What was found in one checkpoint's weights, or between those of two.
///
/// ```
/// use layerdiff::{Verdict, WeightsReport};
///
/// # let checkpoint = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/models/qwen3");
/// let report = WeightsReport::audit(checkpoint, &|_done, _all| {})?;
/// assert_eq!(report.verdict, Verdict::Pass, "{report}");
/// # Ok::<(), layerdiff::Error>(())
/// ```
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
    /// Blocks that are all zero, which padding explains as well as damage does, and padding that only one has.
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
}
