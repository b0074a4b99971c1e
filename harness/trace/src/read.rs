//! Reads a trace. Tensors stay mapped until they are asked for.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use layerdiff_core::{Allow, Precision, Schedule};
use layerdiff_model::{StoredTensor, TensorFile, canonical_path};
use ndarray::ArcArray2;
use safetensors::Dtype;

use crate::heads::{UnknownOrder, put_tokens_first};
use crate::integers::{INTEGERS, widened_integers};
use crate::non_finite::in_tensor;
use crate::steps::take_schedule;
use crate::tensor::{Tensor, Values};
use crate::{
    ALLOW_KEY, ENGINE_KEY, FORMAT_VERSION, IDS_SUFFIX, Import, ImportInfo, Metadata, TraceError,
    TraceProblem, UNMODELLED_KEY, VERSION_KEY,
};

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

#[derive(Clone, Debug)]
struct Tap {
    name: String,
    by_step: BTreeMap<usize, StoredTensor>,
}

/// A recorded run. Taps are looked up by their [`canonical_path`].
#[derive(Clone, Debug)]
pub struct Trace {
    path: PathBuf,
    metadata: Metadata,
    schedule: Schedule,
    pub(crate) spans: Vec<Range<usize>>,
    taps: BTreeMap<String, Tap>,
    /// By canonical name and step, as `[rows, width]`.
    pub(crate) printed: BTreeMap<String, BTreeMap<usize, Tensor>>,
    pub(crate) import_info: ImportInfo,
}

impl Trace {
    /// Maps a trace, or a dump in any form that [`Trace::import`] reads, and reads its tokens.
    pub fn open(path: &Path) -> Result<Self, TraceError> {
        Self::import(path, &Import::default())
    }

    /// Reads tensors that have the keys of the trace format. `path` names them in errors.
    pub fn from_tensors(path: &Path, file: TensorFile) -> Result<Self, TraceError> {
        Self::parse(path, file).map_err(|problem| TraceError::Invalid { path: path.to_owned(), problem })
    }

    /// A run that was recorded in this process. Each tensor comes with its step and its tap, and has a row for each
    /// token of the step or for the last one. `path` names the run in errors.
    pub fn from_steps(path: &Path, schedule: Schedule, tensors: Vec<(usize, String, StoredTensor)>) -> Self {
        let mut trace = Self::empty(path, Metadata::default(), schedule);
        tensors.into_iter().for_each(|(step, name, tensor)| _ = trace.insert(step, &name, tensor));
        trace
    }

    fn parse(path: &Path, mut file: TensorFile) -> Result<Self, TraceProblem> {
        let metadata = read_metadata(&file.metadata)?;
        let schedule = take_schedule(&mut file.tensors)?;
        let mut trace = Self::empty(path, metadata, schedule);
        trace.import_info.unmodelled = file.metadata.remove(UNMODELLED_KEY);
        for (key, tensor) in file.tensors {
            let Some((step, name)) =
                key.split_once('/').and_then(|(step, name)| Some((step.parse().ok()?, name)))
            else {
                let non_finite = in_tensor(&tensor);
                if tensor.precision().is_some() || tensor.dtype == Dtype::F64 || non_finite.is_some() {
                    trace.import_info.set_aside("its key has no step; name it STEP/TAP", &key, non_finite);
                }
                continue;
            };
            if step >= trace.spans.len() {
                return Err(TraceProblem::NoTokens(trace.spans.len()));
            }
            let narrowed = (tensor.dtype == Dtype::F64).then(|| Values::of(&tensor)?.stored(&tensor.shape));
            if let Some(first) = trace.insert(step, name, narrowed.flatten().unwrap_or(tensor)) {
                return Err(TraceProblem::Duplicate { first: format!("{step}/{first}"), second: key });
            }
        }
        trace.order_heads();
        Ok(trace)
    }

    /// A wrong guess at the order would blame a healthy op, so such a tap is set aside.
    fn order_heads(&mut self) {
        let unordered = self.taps.extract_if(.., |name, tap| {
            put_tokens_first(name, &mut tap.by_step, &self.schedule) == Err(UnknownOrder)
        });
        for (_, tap) in unordered {
            self.import_info.set_aside(
                UnknownOrder::REASON,
                &tap.name,
                tap.by_step.values().find_map(in_tensor),
            );
        }
    }

    /// This trace with the tap `from` in place of any tap `to`. Both are canonical names.
    #[must_use]
    pub fn renamed(&self, from: &str, to: &str) -> Self {
        let mut renamed = self.clone();
        let moved = renamed.taps.remove(from);
        renamed.taps.extend(moved.map(|tap| (to.to_owned(), tap)));
        renamed
    }

    pub(crate) fn empty(path: &Path, metadata: Metadata, schedule: Schedule) -> Self {
        Self {
            path: path.to_owned(),
            metadata,
            spans: schedule.spans().map(|(_, rows)| rows).collect(),
            import_info: ImportInfo::complete(schedule.rows()),
            schedule,
            taps: BTreeMap::new(),
            printed: BTreeMap::new(),
        }
    }

    /// Gives the tap's own name if this replaces a tensor.
    pub(crate) fn insert(&mut self, step: usize, name: &str, tensor: StoredTensor) -> Option<&str> {
        let new = || Tap { name: name.to_owned(), by_step: BTreeMap::new() };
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
        let unknown =
            |cause| TraceError::Invalid { path: self.path.clone(), problem: TraceProblem::Rounding(cause) };
        self.metadata
            .allow
            .iter()
            .try_fold(allow, |allow, name| Ok(allow.with(name.parse().map_err(unknown)?)))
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

    /// A tap's tensors as they are stored, by step.
    pub fn stored(&self, name: &str) -> impl Iterator<Item = (usize, &StoredTensor)> {
        self.taps
            .get(name)
            .into_iter()
            .flat_map(|tap| tap.by_step.iter().map(|(&step, tensor)| (step, tensor)))
    }

    /// Whether two taps are stored alike, byte for byte, as far as they hold `rows` of the run.
    pub fn are_identical(&self, first: &str, second: &str, rows: &Range<usize>) -> bool {
        let contents = |name| {
            self.stored(name).map(|(step, tensor)| {
                let (span, size) = (&self.spans[step], tensor.bytes.len());
                let at = |row: usize| (row.clamp(span.start, span.end) - span.start) * size / span.len();
                let mut axes = tensor.shape.iter().filter(|&&length| length != 1);
                let is_last_row = axes.next() != Some(&span.len()) || axes.next().is_none();
                let bytes = if is_last_row { 0..size } else { at(rows.start)..at(rows.end) };
                (step, tensor.dtype, size, &tensor.bytes[bytes])
            })
        };
        contents(first).eq(contents(second))
    }

    /// Which rows of a tap were recorded, if the trace has it. Checks its shapes, and reads no values.
    pub fn present(&self, name: &str, width: usize) -> Result<Option<Vec<bool>>, TraceError> {
        let Some(tap) = self.taps.get(name) else { return Ok(None) };
        let mut present = vec![false; self.schedule.rows()];
        for (&step, tensor) in &tap.by_step {
            present[self.locate(tap, step, tensor, width)?.0].fill(true);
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
            let (held, precision) = self.locate(tap, step, tensor, width)?;
            coarsest = coarsest.max(precision);
            let (first, end) = (held.start.max(rows.start), held.end.min(rows.end));
            if first >= end {
                continue;
            }
            let (skipped, into) = ((first - held.start) * width, first - rows.start..end - rows.start);
            let values = &mut values[into.start * width..into.end * width];
            if tensor.precision().is_some() {
                precision.decode_into(&tensor.bytes[skipped * precision.size()..], values);
            } else {
                let ids = widened_integers(tensor).into_iter().skip(skipped);
                values.iter_mut().zip(ids).for_each(|(value, id)| *value = id as f32);
            }
            present[into].fill(true);
        }
        let values = ArcArray2::from_shape_vec((present.len(), width), values).expect("one row a token");
        Ok(Some(Recorded { name: tap.name.clone(), precision: coarsest, values, present }))
    }

    /// The rows of the run that a step's tensor holds, and its type.
    fn locate(
        &self,
        tap: &Tap,
        step: usize,
        tensor: &StoredTensor,
        width: usize,
    ) -> Result<(Range<usize>, Precision), TraceError> {
        let invalid = |problem| TraceError::Invalid { path: self.path.clone(), problem };
        let key = || format!("{step}/{}", tap.name);
        let dtype = || invalid(TraceProblem::Dtype { key: key(), dtype: tensor.dtype.to_string() });
        let holds_ids = tap.name.ends_with(IDS_SUFFIX) && INTEGERS.contains(&tensor.dtype);
        let precision = tensor.precision().or(holds_ids.then_some(Precision::F32)).ok_or_else(dtype)?;
        let (span, count) = (self.spans[step].clone(), tensor.bytes.len() * 8 / tensor.dtype.bitsize());
        // A batch axis may come first, and the heads may be split after the tokens.
        let outermost = tensor.shape.iter().find(|&&length| length != 1);
        // transformers gives this norm a row for each head of each token.
        let is_by_token = outermost == Some(&span.len()) || tap.name.contains(".linear_attn.norm");
        if count == width {
            Ok((span.end - 1..span.end, precision))
        } else if count == span.len() * width && is_by_token {
            Ok((span, precision))
        } else {
            Err(invalid(TraceProblem::Shape {
                key: key(),
                shape: tensor.shape.clone(),
                tokens: span.len(),
                width,
            }))
        }
    }
}

fn read_metadata(header: &BTreeMap<String, String>) -> Result<Metadata, TraceProblem> {
    if let Some(version) = header.get(VERSION_KEY)
        && !version.parse().is_ok_and(|version: u32| (1..=FORMAT_VERSION).contains(&version))
    {
        return Err(TraceProblem::Version(version.clone()));
    }
    let allow = header.get(ALLOW_KEY).into_iter().flat_map(|list| list.split(',')).map(str::trim);
    let allow = allow.filter(|name| !name.is_empty()).map(str::to_owned).collect();
    Ok(Metadata { engine: header.get(ENGINE_KEY).cloned(), allow })
}
