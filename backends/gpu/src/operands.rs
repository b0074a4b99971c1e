//! Launches a routine on tensors, as many rows at a time as a device takes.

use std::ops::Range;

use layerdiff_core::{BackendError, Layout, Precision};

use super::{Function, Launch, Launcher, MAX_GROUPS, PARAMETER_WORDS, Parameters, Routine, Span, TILE};

/// Words in WebGPU's coarsest alignment of a binding.
const ALIGNMENT: usize = 64;
/// Multiplications that keep a launch far from a watchdog's patience on a slow GPU.
const MAX_WORK: usize = 1 << 30;

/// A tensor in a buffer. With a stride of 0, every token reads the same row.
pub(super) struct Operand<'a, M> {
    pub memory: &'a M,
    pub layout: Layout,
}

impl<M> Operand<'_, M> {
    pub fn rows(&self, rows: &Range<usize>) -> Self {
        let offset = self.layout.offset + rows.start * self.layout.stride;
        Self { memory: self.memory, layout: Layout { offset, rows: rows.len(), ..self.layout } }
    }

    pub fn columns(&self, first: usize, columns: usize) -> Self {
        Self {
            memory: self.memory,
            layout: Layout { offset: self.layout.offset + first, columns, ..self.layout },
        }
    }
}

/// Launches [`Routine::Elementwise`]. If `b` is narrower than `y`, its columns repeat.
pub(super) fn elementwise<L: Launcher>(
    device: &mut L,
    p: Parameters,
    y: &Operand<'_, L::Memory>,
    a: &Operand<'_, L::Memory>,
    b: Option<&Operand<'_, L::Memory>>,
) -> Result<(), BackendError> {
    let p = Parameters { depth: b.unwrap_or(y).layout.columns, ..p };
    launch_rows(device, Routine::Elementwise, p, &Vec::from_iter([y, a].into_iter().chain(b)), &[])
}

pub(super) fn copy<L: Launcher>(
    device: &mut L,
    to: &Operand<'_, L::Memory>,
    from: &Operand<'_, L::Memory>,
) -> Result<(), BackendError> {
    elementwise(device, Parameters::default(), to, from, None)
}

/// `y = Σ a · b` over `count` terms, in their order, and rounded once.
pub(super) fn sum_products<'a, L: Launcher<Memory: 'a>>(
    device: &mut L,
    rounding: Precision,
    y: &Operand<'_, L::Memory>,
    count: usize,
    term: impl Fn(usize) -> [Operand<'a, L::Memory>; 2],
) -> Result<(), BackendError> {
    (0..count).try_for_each(|index| {
        let [a, b] = term(index);
        let function = if index == 0 { Function::Mul } else { Function::MulAdd };
        let rounding = if index + 1 == count { rounding } else { Precision::F32 };
        elementwise(device, Parameters { function, rounding, ..Parameters::default() }, y, &a, Some(&b))
    })
}

pub(super) fn cut(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    all.clone().step_by(size).map(move |first| first..all.end.min(first + size))
}

/// Words that fit a binding wherever they start.
pub(super) fn usable_words(device: &impl Launcher) -> usize {
    (device.binding_limit() / 4).saturating_sub(ALIGNMENT)
}

/// How many rows of these tensors one launch can take, if a row costs `work` multiplications.
pub(super) fn rows_at_once(
    device: &impl Launcher,
    layouts: impl IntoIterator<Item = Layout>,
    work: usize,
) -> Result<usize, BackendError> {
    let most = (MAX_WORK / work.max(1)).max(1).next_multiple_of(TILE.0).min(MAX_GROUPS);
    layouts.into_iter().try_fold(most, |most, Layout { rows, columns, stride, .. }| {
        let spare = usable_words(device).checked_sub(columns).ok_or_else(|| {
            let limit = device.binding_limit();
            BackendError::OutOfMemory(format!(
                "a row of {columns} values does not fit a binding of {limit} bytes"
            ))
        })?;
        Ok(most.min(rows).min(spare.checked_div(stride).map_or(rows, |further| further + 1)))
    })
}

/// Launches a routine whose operands all have one row for each token, on as many tokens at once as fit.
pub(super) fn launch_rows<L: Launcher>(
    device: &mut L,
    routine: Routine,
    p: Parameters,
    operands: &[&Operand<'_, L::Memory>],
    planes: &[L::Memory],
) -> Result<(), BackendError> {
    let y = operands[0].layout;
    let work = if matches!(routine, Routine::Matmul(_)) { y.columns * p.depth } else { y.columns };
    let batch = rows_at_once(device, operands.iter().map(|operand| operand.layout), work)?;
    cut(0..y.rows, batch).try_for_each(|tokens| {
        let operands: Vec<_> = operands.iter().map(|operand| operand.rows(&tokens)).collect();
        launch(device, routine, p, &operands.iter().collect::<Vec<_>>(), planes)
    })
}

pub(super) fn launch<L: Launcher>(
    device: &mut L,
    routine: Routine,
    p: Parameters,
    operands: &[&Operand<'_, L::Memory>],
    planes: &[L::Memory],
) -> Result<(), BackendError> {
    let Layout { rows: tokens, columns, .. } = operands[0].layout;
    let mut parameters = [0; PARAMETER_WORDS];
    let (places, settings) = parameters.split_at_mut(6);
    // A span's length bounds every stride that is used, and `Call::validate` bounds positions.
    let spans = operands.iter().zip(places.chunks_mut(2)).map(|(Operand { memory, layout }, place)| {
        let skipped = layout.offset % ALIGNMENT;
        place.copy_from_slice(&[skipped as u32, layout.stride as u32]);
        Span { memory: *memory, words: layout.offset - skipped..layout.end() }
    });
    let operands = spans.collect();
    settings.copy_from_slice(&p.words(tokens, columns));
    let grid = routine.grid(&p, tokens, columns).map(|groups| groups as u32);
    device.launch(Launch { routine, parameters, grid, operands, planes })
}
