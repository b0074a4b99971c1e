//! A recorded run: its tokens, its taps, and what it lacks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use layerdiff_core::{Allow, Schedule};
use layerdiff_model::{StoredTensor, canonical_path};
use layerdiff_report::Gap;
use safetensors::Dtype;

use crate::non_finite::{in_tensor, in_values, worst};
use crate::steps::StepRows;
use crate::tensor::{ConvertedRun, Tensor, Values};
use crate::{ImportInfo, Metadata, Rescaling, TraceError, TraceProblem};

/// A tap's whole tensors, with the name that the file gives it.
#[derive(Clone, Debug)]
pub(crate) struct StoredTap {
    pub name: String,
    pub by_step: BTreeMap<usize, StoredTensor>,
    pub rescaling: Option<Arc<Rescaling>>,
}

/// A recorded run. Taps are looked up by their [`canonical_path`], and stay mapped until they are read.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    path: PathBuf,
    pub(crate) metadata: Metadata,
    pub(crate) schedule: Schedule,
    /// The rows of each step.
    pub(crate) spans: Vec<Range<usize>>,
    /// Which of those rows its tensors hold.
    pub(crate) step_rows: Vec<StepRows>,
    pub(crate) taps: BTreeMap<String, StoredTap>,
    /// What a text dump printed, by canonical name and step, as `[rows, width]`.
    pub(crate) printed: BTreeMap<String, BTreeMap<usize, Tensor>>,
    pub(crate) import_info: ImportInfo,
    /// The run without llama.cpp's table of names, if the taps were named from that.
    pub(crate) converted_run: Option<Arc<ConvertedRun>>,
}

impl Trace {
    /// A run that was recorded in this process. Each tensor comes with its step and its tap, and has a row for each
    /// token of the step or for the last one. `path` names the run in errors.
    pub fn from_steps(path: &Path, schedule: Schedule, tensors: Vec<(usize, String, StoredTensor)>) -> Self {
        let mut trace = Self::empty(path, schedule);
        tensors.into_iter().for_each(|(step, name, tensor)| _ = trace.insert(step, &name, tensor));
        trace
    }

    /// This trace without the tap that has the canonical `name`.
    #[must_use]
    pub fn without_tap(&self, name: &str) -> Self {
        let mut rest = self.clone();
        rest.taps.remove(name);
        rest
    }

    pub(crate) fn empty(path: &Path, schedule: Schedule) -> Self {
        let spans = Vec::from_iter(schedule.spans().map(|(_, rows)| rows));
        let step_rows = spans.iter().cloned().map(StepRows::plain).collect();
        let import_info =
            ImportInfo { known_tokens: schedule.rows(), has_positions: true, ..Default::default() };
        Self { path: path.to_owned(), schedule, spans, step_rows, import_info, ..Self::default() }
    }

    /// Gives the tap's own name if this replaces a tensor.
    pub(crate) fn insert(&mut self, step: usize, name: &str, tensor: StoredTensor) -> Option<&str> {
        let new = || StoredTap { name: name.to_owned(), by_step: BTreeMap::new(), rescaling: None };
        let tap = self.taps.entry(canonical_path(name)).or_insert_with(new);
        tap.by_step.insert(step, tensor).map(|_| tap.name.as_str())
    }

    /// The file that this came from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What the file says about itself.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// `allow`, and the roundings that the trace itself declares.
    pub fn declared_roundings(&self, allow: Allow) -> Result<Allow, TraceError> {
        let unknown = |cause| TraceProblem::Rounding(cause).at(&self.path);
        let mut names = self.metadata.allow.iter();
        names.try_fold(allow, |allow, name| Ok(allow.with(name.parse().map_err(unknown)?)))
    }

    /// Whether a tap is empty, or holds positions, a mask or RoPE's complex table. The ids of chosen experts are
    /// integers too, but they are a result.
    pub fn holds_no_activations(&self, name: &str) -> bool {
        const TYPES: [Dtype; 6] = [Dtype::BOOL, Dtype::I32, Dtype::I64, Dtype::U32, Dtype::U64, Dtype::C64];
        let mut tensors = self.stored(name).peekable();
        tensors.peek().is_some()
            && tensors.all(|(_, tensor)| TYPES.contains(&tensor.dtype) || tensor.bytes.is_empty())
            && !name.ends_with("topk_ids")
    }

    /// The tokens and their steps. Ids past [`ImportInfo::known_tokens`] are 0.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// Each whole tap's canonical name, with the file's own name for it.
    pub fn taps(&self) -> impl Iterator<Item = (&str, &str)> {
        self.taps.iter().map(|(canonical, tap)| (canonical.as_str(), tap.name.as_str()))
    }

    /// The canonical name of every tap, whole or printed, with the trace's own name for it.
    pub fn all_taps(&self) -> impl Iterator<Item = (&str, &str)> {
        let only_printed = self.printed_taps().filter(|name| self.stored(name).next().is_none());
        self.taps().chain(only_printed.map(|name| (name, name)))
    }

    /// The taps of which some step is known only from a text dump.
    pub(crate) fn printed_taps(&self) -> impl Iterator<Item = &str> {
        self.printed.keys().map(String::as_str)
    }

    /// A tap's tensors as they are stored, by step.
    pub fn stored(&self, name: &str) -> impl Iterator<Item = (usize, &StoredTensor)> {
        let by_step = self.taps.get(name).into_iter().flat_map(|tap| &tap.by_step);
        by_step.map(|(&step, tensor)| (step, tensor))
    }

    /// A value of the tap that is not finite, if it has any. It is −∞ only if all of those are.
    pub fn non_finite(&self, name: &str) -> Option<f32> {
        let printed =
            self.printed.get(name).into_iter().flatten().filter_map(|(_, tensor)| in_values(&tensor.values));
        worst(self.stored(name).filter_map(|(_, tensor)| in_tensor(tensor)).chain(printed))
    }

    /// What the trace lacks.
    pub fn import_info(&self) -> &ImportInfo {
        &self.import_info
    }

    /// A gap for each tensor that the importer could not read.
    pub fn unread(&self) -> impl Iterator<Item = Gap> {
        let ImportInfo { left_out, non_finite, .. } = &self.import_info;
        let gap = |reason: &str, name: &String| {
            Gap::non_finite(name, non_finite.get(name).copied()).unwrap_or_else(|| Gap::at(name, reason))
        };
        left_out.iter().flat_map(move |(reason, names)| names.iter().map(move |name| gap(reason, name)))
    }

    /// Fails unless ops can be replayed from the trace, which takes whole tensors and every token's id.
    pub fn check_replayable(&self) -> Result<(), TraceError> {
        match self.schedule().rows() - self.import_info.known_tokens {
            _ if self.taps().next().is_none() && !self.printed.is_empty() => {
                Err(TraceProblem::OnlyPrinted.at(self.path()))
            }
            0 => Ok(()),
            unknown => Err(TraceProblem::UnknownTokens(unknown).at(self.path())),
        }
    }

    /// The trace with [`ImportInfo::reordered`] undone.
    #[must_use]
    pub fn in_stored_order(&self) -> Self {
        let mut stored = self.clone();
        for (name, head) in std::mem::take(&mut stored.import_info.reordered) {
            for (step, tensor) in self.stored(&name) {
                if let Some(values) = Values::of(tensor)
                    && let Some(tensor) = values.swapped(2, head / 2, 1).stored(&tensor.shape)
                {
                    stored.insert(step, &name, tensor);
                }
            }
            for tensor in stored.printed.get_mut(&name).into_iter().flat_map(BTreeMap::values_mut) {
                tensor.values = tensor.values.swapped(2, head / 2, 1);
            }
        }
        stored
    }
}
