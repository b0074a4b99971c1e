//! Audits, compares and dequantizes checkpoints.

mod audit;
mod compare;
mod contents;
mod difference;
mod export;
mod text;

use std::collections::BTreeMap;
use std::path::PathBuf;

use layerdiff_core::Weight;
use layerdiff_report::{Cause, Evidence, Fault, Ignore};
use serde::Serialize;

pub use self::export::export_weights;
use crate::{Error, Progress, Report};

/// Values that are decoded at once, which bounds memory.
const BLOCK_VALUES: usize = 1 << 18;
const UNDECODABLE: &str =
    "it holds integers, or is in a format that cannot be decoded; check it with its own tools";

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
pub type WeightsReport = Report<WeightsRun>;

/// The checkpoints that were read.
#[derive(Clone, Debug, Serialize)]
pub struct WeightsInput {
    /// The checkpoint, and the other one if two were compared.
    pub models: Vec<String>,
}

/// The figures of the tensors that were checked.
#[derive(Clone, Debug, Default, Serialize)]
pub struct WeightsRun {
    /// In an audit, the tensors and the values in each format.
    pub formats: BTreeMap<String, (usize, usize)>,
    /// In a comparison, the largest relative difference that is only quantization, and its tensor.
    pub largest_noise: Option<(f64, String)>,
}

/// Audits and compares checkpoints, with options.
#[derive(Clone, Debug, Default)]
pub struct Weights {
    ignore: Ignore,
    graph: Option<PathBuf>,
}

impl Weights {
    /// Leaves out the tensors that match `pattern`, if they cannot be checked: see [`Verify::ignore`](crate::Verify::ignore).
    #[must_use]
    pub fn ignore(self, pattern: &str) -> Self {
        Self { ignore: self.ignore.with(pattern), ..self }
    }

    /// Reads each checkpoint through the graph in this file, which must fit it.
    #[must_use]
    pub fn graph(self, path: impl Into<PathBuf>) -> Self {
        Self { graph: Some(path.into()), ..self }
    }

    fn report(&self, models: &[&str], mut evidence: Evidence, figures: WeightsRun) -> WeightsReport {
        evidence.engine = models.join(" and ");
        let input = WeightsInput { models: models.iter().map(|&model| model.to_owned()).collect() };
        Report::new(input, vec![evidence.conclude(&self.ignore, figures)], Vec::new())
    }
}

impl WeightsReport {
    /// [`Weights::audit`], with no options.
    pub fn audit(model: &str, progress: Progress) -> Result<Self, Error> {
        Weights::default().audit(model, progress)
    }

    /// [`Weights::compare`], with no options.
    pub fn compare(model: &str, other: &str, progress: Progress) -> Result<Self, Error> {
        Weights::default().compare(model, other, progress)
    }
}

/// A tensor's name without the numbers of its layer and its expert.
fn kind_of(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

/// What is wrong with one tensor or setting of `model`.
fn fault(model: &str, tensor: &str, pattern: String, causes: Vec<Cause>) -> Fault {
    Fault { found_in: Some(format!("in {model}")), pattern, causes, ..Fault::at(tensor) }
}

fn blocks(weight: &Weight) -> Vec<Weight> {
    weight.row_chunks(BLOCK_VALUES / weight.columns())
}
