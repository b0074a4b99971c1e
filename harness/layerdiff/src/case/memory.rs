//! Runs a case once, in buffers that show what a kernel reads and writes besides its own operands.

use std::ops::Range;

use layerdiff_core::{Backend, BackendError, Call, Layout, PAGE, Segment, View, ViewMut};
use layerdiff_report::wording::count;
use ndarray::{ArcArray2, Array2, s};

use super::{Case, NotPassed};
use crate::executor::{PlannedStep, fill_in, offer, plan, row_major};

/// Fills what a kernel must not write. Every precision holds it, and a stray NaN differs from it.
pub(super) const SENTINEL: f32 = -12_288.0;
/// The id and the text of two causes, which a backend that has guards of its own gives too.
pub(crate) const WRITES_OUTSIDE: (&str, &str) =
    ("writes-outside-output", "the kernel writes outside its output");
pub(crate) const CHANGES_INPUT: (&str, &str) = ("changes-input", "the kernel writes to an input");
/// Values after each step's rows, on top of one whole row.
const GUARD: usize = 70;

/// How the operands of one run lie in memory.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    /// Whether each operand has an odd offset and stride of its own, and each cache has rows to spare.
    pub is_strided: bool,
    /// Fills what a kernel must not read, which is NaN unless we ask whether that made a difference.
    pub padding: f32,
}

impl Placement {
    /// The runs of a case alternate between the two layouts.
    pub fn of_run(index: usize) -> Self {
        Self { is_strided: index % 2 == 1, padding: f32::NAN }
    }
}

/// Where each step's rows of one tensor lie, with a gap after them.
struct TensorLayout {
    /// The rows of each step, and their place.
    steps: Vec<(Range<usize>, Layout)>,
    /// Values in the whole buffer.
    length: usize,
}

impl TensorLayout {
    fn new(case: &Case, operand: usize, columns: usize, placement: Placement) -> Self {
        let (skew, stride) =
            if placement.is_strided { (3 + 2 * operand, columns + 1 + 2 * operand) } else { (0, columns) };
        let (mut steps, mut length) = (Vec::new(), 0_usize);
        for (_, rows) in case.schedule.spans().filter(|(_, rows)| rows.start >= case.cached) {
            let layout =
                Layout { offset: length.next_multiple_of(64) + skew, rows: rows.len(), columns, stride };
            length = layout.end() + stride + GUARD;
            steps.push((rows, layout));
        }
        Self { steps, length }
    }

    /// Each row of the tensor, and where it lies.
    fn rows(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.steps.iter().flat_map(|(rows, at)| {
            let starts = (at.offset..).step_by(at.stride);
            rows.clone().zip(starts.map(|start| start..start + at.columns))
        })
    }

    fn buffer(&self, values: &ArcArray2<f32>, gaps: f32) -> Vec<f32> {
        let mut buffer = vec![gaps; self.length];
        for (row, place) in self.rows() {
            ndarray::aview_mut1(&mut buffer[place]).assign(&values.row(row));
        }
        buffer
    }

    /// Says in words where an index outside the rows lies.
    fn describe(&self, index: usize) -> String {
        match self.rows().take_while(|(_, place)| place.end <= index).last() {
            Some((row, at)) => format!("{} past the end of row {row}", count(index - at.end + 1, "value")),
            None => "before the first row".to_owned(),
        }
    }
}

/// The index of the first value whose bits differ. Any two NaNs count as equal.
///
/// This reads every buffer of every run. It is not generic, so that it is optimised with this crate and not with the test
/// that names the backend.
pub(super) fn first_change(now: &[f32], before: &[f32]) -> Option<usize> {
    let pairs = || now.iter().zip(before);
    // A loop that cannot end early is vectorised.
    let other_bits = pairs().fold(0, |bits, (a, b)| bits | a.to_bits() ^ b.to_bits());
    (other_bits != 0).then_some(())?;
    pairs().position(|(a, b)| a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan()))
}

/// What came of one run.
pub(super) struct RunOutput {
    /// The reference has filled in the rows of any call that the backend declined.
    pub values: ArcArray2<f32>,
    /// The rows that have a right answer and that the backend computed.
    pub judged: Vec<bool>,
    /// The first thing that the kernel did to memory and should not have.
    pub misuse: Option<NotPassed>,
}

/// The backend may decline some of the steps. The case is unsupported if that leaves no row to judge.
pub(super) fn run<B: Backend>(
    backend: &mut B,
    kernel: &B::Kernel,
    case: &Case,
    placement: Placement,
) -> Result<RunOutput, BackendError> {
    let (op, precision) = (case.last_op(), case.precision);
    let (steps, has_several) =
        (plan(&case.schedule, op.has_history()), case.schedule.has_several_sequences());
    if case.schedule.has_options() || has_several && op.has_history() && !backend.takes_segments() {
        return Err(BackendError::Unsupported);
    }
    let mut inputs = Vec::new();
    for (index, values) in case.inputs.iter().enumerate() {
        let layout = TensorLayout::new(case, index + 1, values.ncols(), placement);
        let before = layout.buffer(values, placement.padding);
        inputs.push((backend.upload(&before, op.input_precision(index, precision))?, layout, before));
    }
    let state_before = initial_state(case, &steps, placement);
    let state_precision = op.state_precision(precision);
    let state = state_before.iter().map(|values| backend.upload(values, state_precision));
    let mut state = state.collect::<Result<Vec<_>, _>>()?;
    // A sentinel shows an element that is not written, and NaN one that is read first.
    let shape = (case.schedule.rows(), case.width());
    let blank = ArcArray2::from_elem(shape, if placement.is_strided { placement.padding } else { SENTINEL });
    let layout = TensorLayout::new(case, 0, shape.1, placement);
    let mut output = backend.upload(&layout.buffer(&blank, SENTINEL), op.output_precision(precision))?;

    let (mut judged, mut filled_in) = (case.judged.clone(), Vec::new());
    for (index, step) in steps[usize::from(case.cached > 0)..].iter().enumerate() {
        let views = inputs.iter().map(|(buffer, layout, _)| View { buffer, layout: layout.steps[index].1 });
        let segments = Vec::from_iter(step.segments.iter().map(|(append, segment)| match op.cache_width() {
            Some(_) => segment.clone(),
            None => Segment { pages: Vec::new(), copied: None, state: append.slot, ..segment.clone() },
        }));
        let mut call = Call {
            tokens: &step.tokens,
            start: segments[0].start,
            segments: if has_several { &segments } else { &[] },
            inputs: views.collect(),
            state: state.iter_mut().collect(),
            output: ViewMut { buffer: &mut output, layout: layout.steps[index].1 },
        };
        let (first, is_together) = (layout.steps[index].0.start, backend.takes_segments());
        let mut run = |mut call: Call<B::Buffer>, first: usize| {
            if !offer(backend, kernel, &mut call)? {
                let rows = first..first + call.tokens.len();
                judged[rows.clone()].fill(false);
                if !judged.contains(&true) {
                    return Err(BackendError::Unsupported);
                }
                filled_in.push((rows, fill_in(backend, &case.stages, precision, call)?));
            }
            Ok(())
        };
        if is_together {
            run(call, first)?;
        } else {
            segments
                .iter()
                .try_for_each(|segment| run(call.part(op, segment), first + segment.rows.start))?;
        }
    }

    let mut download = |buffer: &B::Buffer, length: usize| {
        let values = Some(backend.download(buffer)?).filter(|values| values.len() == length);
        values.ok_or_else(|| BackendError::InvalidCall("download did not give back the whole buffer".into()))
    };
    let (mut after, mut values) = (download(&output, layout.length)?, Array2::zeros(shape));
    for (row, place) in layout.rows() {
        values.row_mut(row).assign(&ndarray::aview1(&after[place.clone()]));
        after[place].fill(SENTINEL);
    }
    filled_in.into_iter().for_each(|(rows, own)| values.slice_mut(s![rows, ..]).assign(&own));
    let mut fault = first_change(&after, &vec![SENTINEL; after.len()]).map(|index| {
        let pattern = format!("{} was written {}", after[index], layout.describe(index));
        case.failure(WRITES_OUTSIDE.0, WRITES_OUTSIDE.1, pattern)
    });
    for (input, (buffer, _, before)) in inputs.iter().enumerate() {
        let changed = first_change(&download(buffer, before.len())?, before).map(|index| {
            let pattern = format!("value {index} of the buffer of input {input} changed");
            case.failure(CHANGES_INPUT.0, CHANGES_INPUT.1, pattern)
        });
        fault = fault.or(changed);
    }
    for (index, (buffer, before)) in state.iter().zip(&state_before).enumerate() {
        fault = fault.or(check_state(case, &steps, index, &download(buffer, before.len())?));
    }
    Ok(RunOutput { values: values.into_shared(), judged, misuse: fault })
}

/// Each state buffer, of which a recurrent op has one for each slot: the cached rows, padding for the rest, and a guard.
fn initial_state(case: &Case, steps: &[PlannedStep], placement: Placement) -> Vec<Vec<f32>> {
    let rows = steps.iter().map(PlannedStep::cache_length).max().unwrap_or(0);
    let positions = rows + if placement.is_strided { PAGE - 1 } else { 0 };
    let slots = steps.iter().flat_map(|step| &step.segments).map(|(append, _)| append.slot + 1).max();
    let copies = slots.filter(|_| case.last_op().is_recurrent()).unwrap_or(1);
    let buffer = |(index, length): (usize, usize)| {
        let cached = case.inputs.get(index + 1).map(|rows| rows.slice(s![..case.cached, ..]));
        let mut values = cached.map_or_else(Vec::new, |rows| row_major(&rows).into_owned());
        values.resize(length, placement.padding);
        values.extend([SENTINEL; GUARD]);
        values
    };
    case.last_op().state_lengths(positions).repeat(copies).into_iter().enumerate().map(buffer).collect()
}

/// Checks the guard after a state buffer and, for attention, that the cache holds each position's row.
fn check_state(case: &Case, steps: &[PlannedStep], index: usize, after: &[f32]) -> Option<NotPassed> {
    if let Some(past) = first_change(&after[after.len() - GUARD..], &[SENTINEL; GUARD]) {
        let pattern = format!("value {past} after state buffer {index} changed");
        return Some(case.failure("writes-past-state", "the kernel writes past its state", pattern));
    }
    // A backend that declares a rounding in attention may keep its caches rounded.
    let width = case.last_op().cache_widths().nth(index)?;
    if case.allow.iter().any(|rounding| layerdiff_judge::affects(rounding, case.last_op())) {
        return None;
    }
    // The row of the case that each row of the cache should hold in the end.
    let (mut writers, mut rows) = (vec![None; after.len() / width], 0..);
    for (_, segment) in steps.iter().flat_map(|step| &step.segments) {
        segment.copy().into_iter().for_each(|[from, to]| writers.copy_within(from, to.start));
        segment.positions().for_each(|position| writers[segment.cache_row(position)] = rows.next());
    }
    // A backend is free to do as it likes with the rows that a rollback has dropped.
    if !case.schedule.has_several_sequences() {
        writers.truncate(steps.last()?.positions());
    }
    let (precision, all) = (case.precision, row_major(&case.inputs[index + 1]));
    let rows = Vec::from_iter(all.chunks(width));
    let is_other = |(&x, &held): (&f32, &f32)| {
        let x = precision.round(x);
        x != precision.round(held) && x.abs() >= precision.tiny() as f32
    };
    let differs = |(&row, held): (&Option<usize>, &[f32])| {
        let written = row.map_or(&[][..], |row| rows[row]);
        first_change(written, held).is_some() && written.iter().zip(held).any(is_other)
    };
    let position = writers.iter().zip(after.chunks(width)).position(differs)?;
    let pattern = format!("position {position} of the cache of {}", ["keys", "values"][index]);
    Some(case.failure("cache-changed", "the cache does not hold what was written to it", pattern))
}

#[cfg(test)]
mod tests {
    use super::first_change;

    #[test]
    fn the_sign_of_a_zero_is_a_change_and_the_bits_of_a_nan_are_none() {
        let before = [1.0, f32::NAN, 0.0];
        assert_eq!(first_change(&[1.0, -f32::NAN, 0.0], &before), None);
        assert_eq!(first_change(&[1.0, -f32::NAN, -0.0], &before), Some(2));
        assert_eq!(first_change(&[1.0, 2.0, 3.0], &before), Some(1));
    }
}
