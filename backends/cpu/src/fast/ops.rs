//! Runs whole ops, on the rows of a backend's call, of f32 arrays or of f64 arrays.

use layerdiff_core::{Call, Layout, Op, Segment};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, CowArray, Ix2, ShapeBuilder, aview1, concatenate, s};

use super::attention::{NARROW, attend};
use super::decode::dequantize_row;
use super::matmul::{multiply_experts, multiply_rows};
use super::recurrent::conv;
use super::tuned::Tuned;
use crate::simd::map;
use crate::{parallel, reference};

/// The most values of a long step that are widened to f64 at once.
const WIDE_VALUES: usize = 1 << 22;
/// The fewest values that are worth handing to another thread.
const TASK_VALUES: usize = 1 << 15;

/// As [`reference::run`], but faster. Matmuls and attention are computed in f32, and other ops to 10 digits or more.
///
/// # Panics
/// If the inputs do not fit the op.
pub fn run(op: &Op, tokens: &[u32], positions: &[usize], inputs: &[ArrayView2<f64>]) -> Array2<f64> {
    let shape = || {
        let widths = Vec::from_iter(inputs.iter().map(|x| x.ncols()));
        (
            inputs.first().map_or(tokens.len(), |x| x.nrows()),
            op.output_width(&widths).expect("the inputs fit the op"),
        )
    };
    let narrow = || Vec::from_iter(inputs.iter().map(|x| map([x], |[x]| x as f32)));
    let widen = |y: Array2<f32>| map([&y], |[y]| f64::from(y));
    match Tuned::of(op, positions.iter().max().map_or(0, |last| last + 1)) {
        Tuned::Rowwise(op) => {
            let mut y = Array2::zeros(shape());
            let inputs = [0, inputs.len() - 1].map(|input| inputs[input].as_standard_layout());
            for (row, y) in y.outer_iter_mut().enumerate() {
                let operands = inputs.each_ref().map(|x| x.row(row).to_slice().expect("a standard layout"));
                op.row(positions[row], operands, y.into_slice().expect("a new array"), |y| y);
            }
            y
        }
        Tuned::Embed(_) | Tuned::Matmul(_) | Tuned::ExpertMatmul(_) => {
            let (inputs, mut y) = (narrow(), Array2::zeros(shape()));
            apply(op, tokens, 0, &Vec::from_iter(inputs.iter().map(|x| x.view())), y.view_mut());
            widen(y)
        }
        Tuned::Recurrence(recurrence) => {
            let end = positions.iter().max().map_or(0, |last| last + 1);
            let inputs = Vec::from_iter(inputs.iter().map(|x| x.slice(s![..end, ..])));
            recurrence.run(&inputs, &mut vec![0.0; op.state_lengths(0)[0]], |y| y).select(Axis(0), positions)
        }
        Tuned::Attention(attention) => {
            let (inputs, mut y, mut first) =
                (narrow(), Array2::zeros((positions.len(), attention.width())), 0);
            for run in positions.chunk_by(|&a, &b| a + 1 == b) {
                let rows = s![first..first + run.len(), ..];
                let own = inputs
                    .iter()
                    .enumerate()
                    .map(|(input, x)| if op.looks_back_at(input) { x.view() } else { x.slice(rows) });
                y.slice_mut(rows).assign(&attend(&attention, &Vec::from_iter(own), run[0]));
                first += run.len();
            }
            widen(y)
        }
        Tuned::ChooseKeys(_) | Tuned::Select(_) | Tuned::Conv(_) | Tuned::Reference => {
            reference::run(op, tokens, positions, inputs)
        }
    }
}

/// Runs an op that has no state on `tokens` at the positions from `start` on, in f32.
///
/// # Panics
/// If the op has a state, the operands do not fit it, or their rows are not contiguous.
pub fn apply(op: &Op, tokens: &[u32], start: usize, inputs: &[ArrayView2<f32>], output: ArrayViewMut2<f32>) {
    let segment = Segment { rows: 0..tokens.len(), start, ..Segment::default() };
    apply_with_state(op, tokens, &segment, inputs, &mut [], output);
}

/// Runs a call that has been validated.
pub(crate) fn compute(op: &Op, call: &mut Call<'_, Vec<f32>>) {
    for segment in parts(op, call.all_segments()) {
        let mut call = call.part(op, &segment);
        let inputs = Vec::from_iter(call.inputs.iter().map(|input| view(input.buffer, input.layout)));
        if op.is_recurrent() && call.start == 0 {
            call.state[0][..op.state_lengths(0)[0]].fill(0.0);
        }
        let output = view_mut(call.output.buffer, call.output.layout);
        apply_with_state(op, call.tokens, &segment, &inputs, &mut call.state, output);
    }
}

/// The parts in which `op` takes these `segments`.
///
/// A product of more than [`NARROW`] rows sums in another order than one of fewer. So narrow segments share a product only
/// up to that width, and a token's bits do not depend on its neighbours.
fn parts(op: &Op, segments: Vec<Segment>) -> Vec<Segment> {
    let most = if op.is_matmul() { NARROW } else { usize::MAX };
    let mut parts = Vec::<Segment>::new();
    for segment in segments {
        match parts
            .last_mut()
            .filter(|last| !op.reads_position() && segment.rows.end - last.rows.start <= most)
        {
            Some(last) => last.rows.end = segment.rows.end,
            None => parts.push(segment),
        }
    }
    parts
}

fn apply_with_state(
    op: &Op,
    tokens: &[u32],
    segment: &Segment,
    inputs: &[ArrayView2<f32>],
    state: &mut [&mut Vec<f32>],
    mut output: ArrayViewMut2<f32>,
) {
    let (start, end) = (segment.start, segment.positions().end);
    match Tuned::of(op, end) {
        Tuned::Rowwise(op) => for_each_row(output, &|row, y| {
            let operands = [0, inputs.len() - 1].map(|input| inputs[input].row(row).to_slice());
            op.row(start + row, operands.map(|x| x.expect("rows are contiguous")), y, |y| y as f32);
        }),
        Tuned::Embed(table) => for_each_row(output, &|row, y| dequantize_row(table, tokens[row] as usize, y)),
        Tuned::Select(columns) => for_each_row(output, &|row, y| {
            let x = inputs[0].row(row);
            y.iter_mut().zip(columns).for_each(|(y, &column)| *y = x[column]);
        }),
        Tuned::Matmul(op) => {
            multiply_rows(&op.weight, inputs[0], output.view_mut());
            op.bias.iter().for_each(|bias| output += &aview1(bias));
        }
        Tuned::ExpertMatmul(experts) => {
            multiply_experts(experts, inputs[0], inputs[1], output, multiply_rows)
        }
        Tuned::Attention(op) => {
            let inputs = with_caches(inputs, state, segment);
            output.assign(&attend(&op, &Vec::from_iter(inputs.iter().map(|x| x.view())), start));
        }
        Tuned::ChooseKeys(op) => {
            let inputs =
                Vec::from_iter(with_caches(inputs, state, segment).iter().map(|x| x.mapv(f64::from)));
            let inputs = Vec::from_iter(inputs.iter().map(|x| x.view()));
            let ids = reference::choose_keys(op, &inputs, &Vec::from_iter(start..end));
            output.zip_mut_with(&ids, |y, &id| *y = id as f32);
        }
        Tuned::Conv(op) => {
            let state = view_mut(state[0], Layout::of_rows(0..op.taps - 1, op.channels()));
            output.assign(&conv(op, inputs[0], state));
        }
        Tuned::Recurrence(op) => output.assign(&op.run(inputs, state[0], |y| y as f32)),
        Tuned::Reference => {
            let batch = WIDE_VALUES.div_ceil(output.ncols());
            for (first, mut y) in (0..).step_by(batch).zip(output.axis_chunks_iter_mut(Axis(0), batch)) {
                let rows = first..first + y.nrows();
                let positions = Vec::from_iter(rows.clone().map(|row| start + row));
                let inputs =
                    Vec::from_iter(inputs.iter().map(|x| x.slice(s![rows.clone(), ..]).mapv(f64::from)));
                let inputs = Vec::from_iter(inputs.iter().map(|x| x.view()));
                let wide = reference::run(op, &tokens[rows], &positions, &inputs);
                y.zip_mut_with(&wide, |y, &wide| *y = wide as f32);
            }
        }
    }
}

/// Writes a segment's rows into the `caches`, and gives the inputs with its history in place of each input that they hold.
fn with_caches<'a>(
    inputs: &'a [ArrayView2<f32>],
    caches: &'a mut [&mut Vec<f32>],
    segment: &Segment,
) -> Vec<CowArray<'a, f32, Ix2>> {
    let mut all = Vec::from_iter(inputs.iter().map(|x| CowArray::from(x.view())));
    for (cache, new) in caches.iter_mut().zip(&mut all[1..]) {
        let width = new.ncols();
        if let Some([from, to]) = segment.copy() {
            cache.copy_within(from.start * width..from.end * width, to.start * width);
        }
        for [positions, rows] in segment.cache_runs(segment.positions()) {
            let own = positions.start - segment.start..positions.end - segment.start;
            view_mut(cache, Layout::of_rows(rows, width)).assign(&new.slice(s![own, ..]));
        }
        let runs = segment.cache_runs(0..segment.positions().end).into_iter();
        *new = match &Vec::from_iter(runs.map(|[_, rows]| view(cache, Layout::of_rows(rows, width))))[..] {
            &[only] => only.into(),
            runs => concatenate(Axis(0), runs).expect("the runs have one width").into(),
        };
    }
    all
}

/// Calls `fill` with each row of `output` and its index, on all cores.
pub(crate) fn for_each_row(mut output: ArrayViewMut2<f32>, fill: &(dyn Fn(usize, &mut [f32]) + Sync)) {
    let batch = TASK_VALUES.div_ceil(output.ncols());
    parallel::for_each(output.axis_chunks_iter_mut(Axis(0), batch).enumerate(), |(task, mut rows)| {
        for (row, y) in (task * batch..).zip(rows.outer_iter_mut()) {
            fill(row, y.into_slice().expect("rows are contiguous"));
        }
    });
}

fn view(buffer: &[f32], at: Layout) -> ArrayView2<'_, f32> {
    let shape = (at.rows, at.columns).strides((at.stride, 1));
    ArrayView2::from_shape(shape, &buffer[at.offset..]).expect("the call was validated")
}

pub(crate) fn view_mut(buffer: &mut [f32], at: Layout) -> ArrayViewMut2<'_, f32> {
    let shape = (at.rows, at.columns).strides((at.stride, 1));
    ArrayViewMut2::from_shape(shape, &mut buffer[at.offset..]).expect("the call was validated")
}
