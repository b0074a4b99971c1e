//! Launches a routine on tensors, as many rows at a time as a device takes.

use std::ops::Range;
use std::sync::Arc;

use layerdiff_core::{BackendError, Layout, Precision};

use crate::launcher::{Binding, F32Buffer, Launch, Launcher};
use crate::limits::{MAX_GROUPS, TILE_TOKENS};
use crate::parameters::{MORE_WORDS, Operation, PARAMETER_WORDS, Parameters};
use crate::routine::Routine;

/// Words in WebGPU's coarsest alignment of a binding.
const ALIGNMENT: usize = 64;
/// The most multiplications in a launch. A driver resets a GPU that takes seconds over one.
const MAX_WORK: usize = 1 << 30;

/// Whether launches could be queued.
pub(crate) type Queued = Result<(), BackendError>;

/// A tensor in a buffer. With a stride of 0, every token reads the same row.
pub(crate) struct Operand<'a, M> {
    pub memory: &'a M,
    pub layout: Layout,
}

impl<M> Copy for Operand<'_, M> {}

impl<M> Clone for Operand<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, M> Operand<'a, M> {
    /// Its binding of at most `limit` bytes. Its offset in that and its stride go to `place`.
    fn bind(self, place: &mut [u32], limit: usize) -> Binding<'a, M> {
        let Self { memory, layout } = self;
        // One that starts with its buffer is the same at every step, so that a driver can keep it.
        let start = if layout.end() <= limit / 4 { 0 } else { layout.offset - layout.offset % ALIGNMENT };
        // A binding's length bounds every stride that is used, and `Call::validate` bounds positions.
        place.copy_from_slice(&[(layout.offset - start) as u32, layout.stride as u32]);
        Binding { memory, words: start..layout.end() }
    }

    pub fn rows(self, rows: &Range<usize>) -> Self {
        let offset = self.layout.offset + rows.start * self.layout.stride;
        Self { layout: Layout { offset, rows: rows.len(), ..self.layout }, ..self }
    }

    pub fn columns(self, first: usize, columns: usize) -> Self {
        Self { layout: Layout { offset: self.layout.offset + first, columns, ..self.layout }, ..self }
    }
}

impl<M> F32Buffer<M> {
    pub(crate) fn view(&self, layout: Layout) -> Operand<'_, M> {
        Operand { memory: &self.memory, layout }
    }

    /// All of the values, as the row of each of `rows` tokens.
    pub(crate) fn repeated(&self, rows: usize) -> Operand<'_, M> {
        self.view(Layout { offset: 0, rows, columns: self.length, stride: 0 })
    }
}

/// A tensor that holds what one launch hands to the next.
pub(crate) struct Scratch<M> {
    memory: Arc<M>,
    layout: Layout,
}

impl<M> Scratch<M> {
    pub fn view(&self) -> Operand<'_, M> {
        Operand { memory: &self.memory, layout: self.layout }
    }
}

/// A device, while it takes the launches of one op.
pub(crate) struct Queue<'a, M> {
    pub device: &'a mut dyn Launcher<Memory = M>,
}

impl<M> Queue<'_, M> {
    /// Launches [`Routine::Elementwise`] on `y`, `a` and perhaps `b`. If `b` is narrower than `y`, its columns repeat.
    pub fn elementwise(&mut self, p: Parameters, operands: &[Operand<M>]) -> Queued {
        let depth = operands.get(2).unwrap_or(&operands[0]).layout.columns;
        self.launch_rows(Routine::Elementwise, Parameters { depth, ..p }, operands, &[])
    }

    /// A new tensor, which holds anything.
    pub fn scratch(&mut self, rows: usize, columns: usize) -> Result<Scratch<M>, BackendError> {
        Ok(Scratch {
            memory: self.device.reserve(4 * rows * columns)?,
            layout: Layout::of_rows(0..rows, columns),
        })
    }

    /// A tensor whose `rows` all hold these few `values`. They are uploaded once, and then kept.
    pub fn repeated(&mut self, rows: usize, values: &[f32]) -> Result<Scratch<M>, BackendError> {
        // No key of another kind of table starts like this.
        let key = [u64::MAX].into_iter().chain(values.iter().map(|value| value.to_bits().into()));
        let memory = self.device.table(&Vec::from_iter(key), &|| values.to_vec())?;
        Ok(Scratch { memory, layout: Layout { offset: 0, rows, columns: values.len(), stride: 0 } })
    }

    pub fn copy(&mut self, to: Operand<M>, from: Operand<M>) -> Queued {
        self.elementwise(Parameters::of(Operation::Copy), &[to, from])
    }

    /// `y = Σ a · b` over the `terms`, in their order, and rounded once.
    pub fn sum_products(&mut self, rounding: Precision, y: Operand<M>, terms: &[[Operand<M>; 2]]) -> Queued {
        terms.iter().enumerate().try_for_each(|(index, &[a, b])| {
            let operation = if index == 0 { Operation::Mul } else { Operation::MulAdd };
            let rounding = if index + 1 == terms.len() { rounding } else { Precision::F32 };
            self.elementwise(Parameters { rounding, ..Parameters::of(operation) }, &[y, a, b])
        })
    }

    /// Checks that so many `values` fit a binding, and gives the room that they leave.
    pub fn fits(&self, values: usize) -> Result<usize, BackendError> {
        let limit = self.device.binding_limit();
        let too_many =
            || format!("{values} values that one launch needs do not fit a binding of {limit} bytes");
        usable_words(limit).checked_sub(values).ok_or_else(|| BackendError::OutOfMemory(too_many()))
    }

    /// How many rows of these tensors one launch can take, if a row costs `work` multiplications.
    pub fn rows_at_once(&self, layouts: &[Layout], work: usize) -> Result<usize, BackendError> {
        let most = (MAX_WORK / work.max(1)).max(1).next_multiple_of(TILE_TOKENS).min(MAX_GROUPS);
        layouts.iter().try_fold(most, |most, &Layout { rows, columns, stride, .. }| {
            let spare = self.fits(columns)?;
            Ok(most.min(rows).min(spare.checked_div(stride).map_or(rows, |further| further + 1)))
        })
    }

    /// Launches a routine whose operands all have one row for each token, on as many tokens at once as fit.
    pub fn launch_rows(
        &mut self,
        routine: Routine,
        p: Parameters,
        operands: &[Operand<M>],
        planes: &[M],
    ) -> Queued {
        let layouts = Vec::from_iter(operands.iter().map(|operand| operand.layout));
        let Layout { rows, columns, .. } = layouts[0];
        let work = if matches!(routine, Routine::Matmul(_) | Routine::Matvec(_)) {
            columns * p.depth
        } else {
            columns
        };
        cut(0..rows, self.rows_at_once(&layouts, work)?).try_for_each(|tokens| {
            let operands = Vec::from_iter(operands.iter().map(|operand| operand.rows(&tokens)));
            self.launch(routine, p, &operands, planes)
        })
    }

    /// The `operands` are `y`, then `z` if the routine has a second output, and then its inputs.
    pub fn launch(
        &mut self,
        routine: Routine,
        p: Parameters,
        operands: &[Operand<M>],
        planes: &[M],
    ) -> Queued {
        let Layout { rows: tokens, columns, .. } = operands[0].layout;
        let (mut parameters, mut more) = ([0; PARAMETER_WORDS], [0; MORE_WORDS]);
        let ((places, settings), (more_places, more_settings)) =
            (parameters.split_at_mut(6), more.split_at_mut(10));
        settings.copy_from_slice(&p.words(tokens, columns));
        more_settings.copy_from_slice(&p.more_words());
        let (place_of_z, more_places) = more_places.split_at_mut(2);
        let (outputs, inputs) = operands.split_at(1 + usize::from(routine.has_second_output()));
        let limit = self.device.binding_limit();
        let second_output = outputs.get(1).map(|z| z.bind(place_of_z, limit));
        let places = places.chunks_mut(2).chain(more_places.chunks_mut(2));
        let operands =
            outputs[..1].iter().chain(inputs).zip(places).map(|(it, place)| it.bind(place, limit)).collect();
        let (grid, threads) =
            (routine.grid(&p, tokens, columns).map(|groups| groups as u32), routine.threads() as u32);
        self.device.launch(
            routine,
            Launch { parameters, more, tokens, threads, grid, operands, second_output, planes },
        )
    }
}

pub(crate) fn cut(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    all.clone().step_by(size).map(move |first| first..all.end.min(first + size))
}

/// Words that fit a binding of `limit` bytes wherever they start.
pub(crate) fn usable_words(limit: usize) -> usize {
    (limit / 4).saturating_sub(ALIGNMENT)
}
