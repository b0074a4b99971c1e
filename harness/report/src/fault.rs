//! What a report can find: a fault with its causes, or a gap in the evidence.

use std::sync::Arc;

use layerdiff_core::{Precision, Rounding};
use layerdiff_model::{canonical_path, layer_of};
use serde::{Serialize, Serializer};

use crate::wording::list;
use crate::{CaseFile, Observed, Picture, Reproducer};

/// A known mistake that reproduces what the engine gave.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cause {
    /// A stable name, such as `rope-adjacent-pairs`.
    pub id: String,
    /// The mistake in words, with its fitted value.
    pub text: String,
    /// The fitted theta, eps, scale, offset or window, if the mistake has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<f64>,
    /// What code may test for. The id and the text are only for readers.
    #[serde(skip)]
    pub kind: CauseKind,
}

/// The kinds of [`Cause`] that are treated differently. Of causes that fit equally well, the lesser is listed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CauseKind {
    /// A rounding that the engine may declare, and did not.
    Rounding(Rounding),
    /// The known mistake with this index in the judge's list.
    Mistake(usize),
    /// The engine's weights are not the checkpoint's.
    OtherWeights,
    /// Anything else.
    Other,
}

impl Cause {
    /// The cause of a fault that declaring this would accept.
    pub fn undeclared(rounding: Rounding) -> Self {
        let text = format!("{}; if that is intended, pass --allow {rounding}", rounding.description());
        Self { kind: CauseKind::Rounding(rounding), ..Self::new(format!("undeclared-{rounding}"), text) }
    }

    /// One with no fitted value.
    pub fn new(id: impl Into<String>, text: impl Into<String>) -> Self {
        Self { id: id.into(), text: text.into(), value: None, kind: CauseKind::Other }
    }
}

/// The element that shows a fault best: a NaN or an infinity, or else the largest error of those that rounding cannot
/// explain.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WorstElement {
    /// Its token's step.
    pub step: usize,
    /// Its token's position.
    pub position: usize,
    /// Its index in the token's row.
    pub column: usize,
    /// What the engine gave.
    pub got: f32,
    /// What it should have given.
    pub expected: f64,
    /// The error as a multiple of the op's rounding scale. It is infinite for NaN and infinity, and NaN
    /// where two runs are compared, which gives no such scale.
    pub ratio: f64,
}

/// What is wrong with a case of a bisection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Symptom {
    /// A NaN reaches the logits.
    Nan,
    /// An infinity does.
    Inf,
    /// Values differ by more than rounding.
    Mismatch,
    /// Greedy decoding repeats one token, and did not before.
    Collapse,
    /// Bits differ, in an exact check.
    Bits,
}

/// The part of an engine's work in which a bisection finds a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum BisectStage {
    /// Running the prompt.
    Prefill,
    /// The first decode step after it.
    FirstToken,
    /// Any later decode step.
    Decode,
    /// Capturing the layers that a drafter reads.
    Features,
    /// Guessing tokens.
    Draft,
    /// The step that checks the guesses.
    Verify,
    /// Keeping those that were right.
    Accept,
    /// Saving the cache.
    Snapshot,
    /// Dropping tokens from the cache.
    Rollback,
    /// Emptying the cache.
    Reset,
    /// The engine's own loop.
    Generate,
    /// A set-up step.
    SetUp,
    /// None in particular, as the comparison leaves a doubt.
    Compare,
    /// A step with several sequences, or what an earlier sequence left in the cache.
    Batch,
}

/// Something that is wrong: an op's result, a kernel's use of memory, a tensor of a run or of a checkpoint.
///
/// Every command reports this one type, and fills in the fields that it has evidence for.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Fault {
    /// The engine's own name for the wrong tensor. In the op suite it is the trial.
    pub tap: String,
    /// Our name for that tensor, if the engine calls it something else.
    pub known_as: Option<String>,
    /// The layer that the name gives.
    pub layer: Option<usize>,
    /// The kind of op, or nothing if that is not known. Those of a fused kernel are joined by `+`.
    #[serde(serialize_with = "null_if_empty")]
    pub op: String,
    /// The first step that is wrong.
    pub step: usize,
    /// The sequence of the first wrong row, if the run has several at once. They count from 0, as they first appear.
    pub sequence: Option<usize>,
    /// The first wrong position in that step.
    pub position: usize,
    /// How many steps are wrong.
    pub steps: usize,
    /// The precision that it was held to.
    pub precision: Precision,
    /// The largest error, unless the fault is not in a value.
    pub worst: Option<WorstElement>,
    /// The relative error of the worst token, or of a whole weight. A NaN makes it infinite. Ids have none.
    pub error: Option<f64>,
    /// Where two runs are compared, the relative error that rounding explains there.
    pub limit: Option<f64>,
    /// Which positions, steps, heads and columns are wrong, and how.
    pub pattern: String,
    /// The known mistakes that fit, best first. May be empty.
    pub causes: Vec<Cause>,
    /// What the op was measured to have done. May be empty.
    pub observed: Vec<Observed>,
    /// Where no cause was found behind many unrecorded ops, what was tried and what is still open.
    pub search: Option<String>,
    /// Why a healthy engine may do this too, and how to tell. With one, this is no proof of a fault.
    pub doubt: Option<String>,
    /// Taps that the trace lacks, so that the fault may lie in any of their ops. Recording them narrows it.
    pub missing_taps: Vec<String>,
    /// The case of the op suite in words, or the checkpoint that has a wrong tensor.
    pub found_in: Option<String>,
    /// The smallest case that still fails, in words.
    pub shrunk_to: Option<String>,
    /// In a bisection, the part of generation that is wrong.
    pub stage: Option<BisectStage>,
    /// In a bisection, what is wrong.
    pub symptom: Option<Symptom>,
    /// In a bisection, the fewest set-up steps that break the engine.
    pub set_up: Vec<String>,
    /// The file that reproduces it, once one has been saved. In a bisection it is the name of the case.
    pub case: Option<String>,
    /// The command that replays that file.
    pub reproduce: Option<String>,
    /// That file, if it is small enough for a page to hold.
    #[serde(skip)]
    pub case_file: Option<Arc<CaseFile>>,
    /// What a case is saved from. Of the faults with one kind of op and one cause, only the first has it.
    #[serde(skip)]
    pub reproducer: Option<Arc<Reproducer>>,
    /// Where in the tensor it is wrong. Only the first few faults of a run have one.
    #[serde(skip)]
    pub picture: Option<Box<Picture>>,
}

impl Fault {
    /// A fault in the tensor `tap`, of which nothing else is known yet.
    pub fn at(tap: &str) -> Self {
        let layer = layer_of(tap);
        Self { tap: tap.to_owned(), layer, steps: 1, ..Self::default() }
    }

    /// Whether it has a cause, or an observation that rounding cannot give.
    pub fn is_explained(&self) -> bool {
        !self.causes.is_empty() || self.rules_out_rounding()
    }

    /// Whether something was observed that no rounding and no other checkpoint can give.
    pub fn rules_out_rounding(&self) -> bool {
        self.observed.iter().any(|observed| observed.rules_out_rounding)
    }

    /// Its best cause, or else what was first observed, or else its pattern.
    pub fn summary(&self) -> &str {
        let cause = self.causes.first().map(|cause| &cause.text);
        cause.or(self.observed.first().map(|observed| &observed.text)).unwrap_or(&self.pattern)
    }

    /// The name that the model's graph has for the wrong tensor.
    pub fn canonical_tap(&self) -> String {
        canonical_path(self.known_as.as_ref().unwrap_or(&self.tap))
    }

    /// The engine's name for the wrong tensor, with ours beside it if that is another.
    pub fn name(&self) -> String {
        self.known_as.iter().fold(self.tap.clone(), |tap, ours| format!("{tap} (our {ours})"))
    }
}

fn null_if_empty<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
    (!text.is_empty()).then_some(text).serialize(serializer)
}

/// Something that was recorded or asked for, and that the evidence does not cover. A run with one cannot pass.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Gap {
    /// The tensors or trials that it is about. There are none if it is about the whole run.
    pub taps: Vec<String>,
    /// What is missing, and the remedy.
    pub reason: String,
    /// Whether a user may leave its taps out knowingly.
    pub can_be_ignored: bool,
}

impl Gap {
    /// A gap in the whole run.
    pub fn new(reason: impl Into<String>) -> Self {
        Self { taps: Vec::new(), reason: reason.into(), can_be_ignored: false }
    }

    /// A tensor or a trial that was not judged.
    pub fn at(tap: &str, reason: impl Into<String>) -> Self {
        Self { taps: vec![tap.to_owned()], reason: reason.into(), can_be_ignored: true }
    }

    /// The gap in a tensor that was not judged, if its `values` are not all finite. Masks hold −∞ on purpose, so
    /// only that can be ignored.
    pub fn non_finite(tap: &str, values: impl IntoIterator<Item = f32>) -> Option<Self> {
        let can_be_ignored =
            values.into_iter().filter(|value| !value.is_finite()).map(|value| value < 0.0).min()?;
        let reason = "NaN or infinity that no judged op made; check the op that gives it, and the weights";
        Some(Self { can_be_ignored, ..Self::at(tap, reason) })
    }

    /// The gap in words.
    pub(crate) fn sentence(&self) -> String {
        match (list(&self.taps), &self.reason) {
            (taps, reason) if taps.is_empty() => reason.clone(),
            (taps, reason) if self.can_be_ignored => format!("{taps}: {reason} (--ignore leaves it out)"),
            (taps, reason) => format!("{taps}: {reason}"),
        }
    }
}
