//! The KV caches and recurrent states of one op, and the calls that a step is cut into for them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use layerdiff_core::{
    Append, Backend, BackendError, Call, Layout, Op, Precision, Segment, Stage, View, ViewMut,
};
use ndarray::{ArcArray2, s};

use super::fill_in::{fill_in, offer};
use super::slots::PlannedStep;

/// The calls that a backend was offered for one op, each as its rows of the output.
#[derive(Clone, Default)]
pub(crate) struct Calls {
    pub taken: Vec<Range<usize>>,
    pub declined: Vec<Range<usize>>,
    /// The one that has not come back, as it ended in an error.
    pub current: Option<Range<usize>>,
}

/// An op with all that running it takes, apart from its tensors.
pub(super) struct Runner<'a, B: Backend> {
    pub backend: &'a mut B,
    pub op: &'a Op,
    pub kernel: &'a B::Kernel,
    /// Values in a row of the output.
    pub width: usize,
    pub precision: Precision,
    /// The rows that a cache has room for.
    pub capacity: usize,
    /// All rows of each input, if the op is recurrent and may be rolled back.
    pub host_inputs: Vec<ArcArray2<f32>>,
    /// Without this, it is an error if the backend declines a call.
    pub calls: Option<&'a mut Calls>,
}

/// The state of each slot. A paged cache serves all slots, and is kept as slot 0's.
pub(super) struct OpState<B: Backend>(BTreeMap<usize, SlotState<B>>);

impl<B: Backend> Default for OpState<B> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

struct SlotState<B: Backend> {
    buffers: Vec<B::Buffer>,
    /// The rows that a cache has room for.
    capacity: usize,
    history: History,
}

/// A recurrent state cannot be cut short as a KV cache can. So this keeps the token and each input's row at every
/// position, from which a rollback or a fork computes the state again.
#[derive(Clone, Default)]
struct History {
    tokens: Vec<u32>,
    inputs: Vec<Vec<f32>>,
}

impl<B: Backend> Runner<'_, B> {
    /// Runs `step`, whose rows start at `first` in the `output` and at the layout's offset in each of the `inputs`.
    pub fn run(
        &mut self,
        state: &mut OpState<B>,
        (step, first): (&PlannedStep, usize),
        inputs: &[View<B::Buffer>],
        output: &mut B::Buffer,
    ) -> Result<(), BackendError> {
        let is_together = self.backend.takes_segments();
        let is_paged = is_together && self.op.cache_width().is_some();
        let holder = |append: &Append| if is_paged || !self.op.has_history() { 0 } else { append.slot };
        let holders = Vec::from_iter(step.segments.iter().map(|(append, _)| holder(append)));
        let at_once = if is_together { holders.len() } else { 1 };
        for (part, holders) in step.segments.chunks(at_once).zip(holders.chunks(at_once)) {
            let rows = part[0].1.rows.start..part[part.len() - 1].1.rows.end;
            self.calls
                .iter_mut()
                .for_each(|calls| calls.current = Some(first + rows.start..first + rows.end));
            for ((append, segment), &holder) in part.iter().zip(holders) {
                let from = append.from.filter(|_| !is_paged && self.op.has_history());
                self.make_ready(state, Append { slot: holder, from, ..*append })?;
                let rows = first + segment.rows.start..first + segment.rows.end;
                let own = state.0.get_mut(&holder).expect("it was made ready");
                own.history.replace_from(
                    append.start,
                    &step.tokens[segment.rows.clone()],
                    &self.host_inputs,
                    rows,
                );
            }
            let used = BTreeSet::from_iter(holders);
            let own = |((_, segment), holder): (&(Append, Segment), &usize)| {
                let bare = Segment { rows: segment.rows.clone(), start: segment.start, ..Segment::default() };
                if is_paged {
                    segment.clone()
                } else {
                    Segment { state: used.range::<&usize, _>(..holder).count(), ..bare }
                }
            };
            let segments = Vec::from_iter(part.iter().zip(holders).map(own));
            let is_plain = matches!(&segments[..], [only] if only.pages.is_empty());
            let at = |whole: Layout| {
                let own = Layout::of_rows(first + rows.start..first + rows.end, whole.columns);
                Layout { offset: whole.offset + own.offset, ..own }
            };
            let held = state.0.iter_mut().filter(|(slot, _)| used.contains(slot));
            let call = Call {
                tokens: &step.tokens[rows.clone()],
                start: segments[0].start,
                segments: if is_plain { &[] } else { &segments },
                inputs: inputs
                    .iter()
                    .map(|view| View { buffer: view.buffer, layout: at(view.layout) })
                    .collect(),
                state: held.flat_map(|(_, own)| &mut own.buffers).collect(),
                output: ViewMut { buffer: output, layout: at(Layout::of_rows(0..0, self.width)) },
            };
            let is_taken = self.call(call)?;
            if let Some(Calls { taken, declined, current }) = self.calls {
                if is_taken { taken } else { declined }.extend(current.take());
            }
        }
        Ok(())
    }

    /// Says whether the backend took `call`. If not, the reference brings the state up to date for the next one.
    fn call(&mut self, mut call: Call<B::Buffer>) -> Result<bool, BackendError> {
        if self.calls.is_none() {
            return self.backend.run(self.kernel, call).map(|()| true);
        }
        let is_taken = offer(self.backend, self.kernel, &mut call)?;
        if !is_taken && self.op.has_history() {
            let stage = Stage { op: self.op.clone(), inputs: (0..call.inputs.len()).collect() };
            fill_in(self.backend, &[stage], self.precision, call)?;
        }
        Ok(is_taken)
    }

    /// Gives a slot enough room, and the state from which `append` goes on. A cache that grows keeps what it holds.
    fn make_ready(&mut self, OpState(slots): &mut OpState<B>, append: Append) -> Result<(), BackendError> {
        let (lengths, precision) =
            (self.op.state_lengths(self.capacity), self.op.state_precision(self.precision));
        let (is_cache, source) =
            (self.op.cache_width().is_some(), slots.get(&append.from.unwrap_or(append.slot)));
        let is_copied =
            |source: &&SlotState<B>| is_cache && (append.from.is_some() || source.capacity < self.capacity);
        let history = source.filter(|_| append.from.is_some()).map(|source| source.history.clone());
        let mut buffers = Vec::new();
        if let Some(source) = source.filter(is_copied) {
            for (buffer, length) in source.buffers.iter().zip(lengths) {
                let mut values = self.backend.download(buffer)?;
                values.resize(length, f32::NAN);
                buffers.push(self.backend.upload(&values, precision)?);
            }
            slots.remove(&append.slot);
        } else if !slots.contains_key(&append.slot) {
            buffers = lengths
                .into_iter()
                .map(|length| self.backend.allocate(length, precision))
                .collect::<Result<_, _>>()?;
        }
        let new = SlotState { buffers, capacity: self.capacity, history: History::default() };
        let own = slots.entry(append.slot).or_insert(new);
        let is_stale = history.is_some() || append.start < own.history.tokens.len();
        history.into_iter().for_each(|history| own.history = history);
        if is_stale && (1..=own.history.tokens.len()).contains(&append.start) {
            self.compute_again(own, append.start)?;
        }
        Ok(())
    }

    /// Takes a recurrent state to just before `position`, by running its history again.
    fn compute_again(&mut self, state: &mut SlotState<B>, position: usize) -> Result<(), BackendError> {
        let History { tokens, inputs: kept } = &state.history;
        let mut inputs = Vec::new();
        for rows in kept {
            let layout = Layout::of_rows(0..position, rows.len() / tokens.len());
            inputs.push((self.backend.upload(&rows[..layout.end()], self.precision)?, layout));
        }
        let mut ignored = self.backend.allocate(position * self.width, self.precision)?;
        let call = Call {
            tokens: &tokens[..position],
            start: 0,
            segments: &[],
            inputs: inputs.iter().map(|(buffer, layout)| View { buffer, layout: *layout }).collect(),
            state: state.buffers.iter_mut().collect(),
            output: ViewMut { buffer: &mut ignored, layout: Layout::of_rows(0..position, self.width) },
        };
        self.call(call).map(drop)
    }
}

impl History {
    /// Notes `tokens`, which have these `rows` of `inputs`, in place of whatever was at `start` and after it.
    fn replace_from(&mut self, start: usize, tokens: &[u32], inputs: &[ArcArray2<f32>], rows: Range<usize>) {
        self.tokens.truncate(start);
        self.tokens.extend(tokens.iter().filter(|_| !inputs.is_empty()));
        self.inputs.resize(inputs.len(), Vec::new());
        for (kept, values) in self.inputs.iter_mut().zip(inputs) {
            kept.truncate(start * values.ncols());
            kept.extend(values.slice(s![rows.clone(), ..]));
        }
    }
}
