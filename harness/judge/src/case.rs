//! An op with its inputs: over a whole run, and cut into pieces that are small enough to replay.

use layerdiff_core::{Allow, Op, Precision, Rounding, Row, Timeline};
use layerdiff_cpu::fast::{Rowwise, apply, attend, gated_delta};
use layerdiff_cpu::reference;
use layerdiff_cpu::simd::{all, fill, map};
use ndarray::{ArcArray2, Array2, ArrayRef2, Axis, s};

use crate::rounded_weights::RoundedWeights;

/// Enough rows to pay for decoding the weights.
const PIECE_ROWS: usize = 288;
/// Each expert gets only a few of the rows, so their pieces are as large as this.
const EXPERT_VALUES: usize = 1 << 22;
/// Few enough that several arrays of them stay in the processor's cache.
const CACHED_VALUES: usize = 1 << 13;

/// An op and its inputs over a whole run. A row that nobody knows holds NaN.
#[derive(Clone)]
pub(crate) struct Operands<'a> {
    pub op: &'a Op,
    pub inputs: Vec<ArcArray2<f32>>,
    /// Values in a row of the output.
    pub width: usize,
    pub timeline: &'a Timeline,
    /// The finest type that any step is held to.
    pub precision: Precision,
    /// The type of each step, where some are coarser than that.
    pub by_step: &'a [Precision],
    pub allow: Allow,
}

/// An op on some rows.
#[derive(Clone)]
pub(crate) struct Case<'a> {
    pub op: &'a Op,
    pub rows: Vec<Row>,
    /// The row at each position, if the op looks back.
    pub history: Vec<Row>,
    /// One row for each of `rows`, or for each of `history` if the op looks back at that input.
    pub inputs: Vec<Array2<f64>>,
    /// The variance of each input, where the engine rounds it in a way that is not replayed.
    pub noise: Vec<Option<Array2<f64>>>,
    /// How the engine rounds the op's matrices, if that is declared.
    pub weights: Option<RoundedWeights>,
    /// The first input over the whole run, for roundings that take one scale from all rows of a step.
    pub whole_input: Option<ArcArray2<f32>>,
    pub precision: Precision,
    /// The roundings that the scale must allow for.
    pub allow: Allow,
}

impl<'a> Operands<'a> {
    /// The rows whose inputs are all known and finite.
    pub fn replayable(&self) -> Vec<Row> {
        let finite: Vec<Vec<bool>> = self.inputs.iter().map(|x| finite_rows(x)).collect();
        if !self.op.has_history() {
            return self
                .timeline
                .rows
                .iter()
                .filter(|row| finite.iter().all(|x| x[row.index]))
                .copied()
                .collect();
        }
        // Healthy engines mask by adding or multiplying, so one bad key may spoil every query of a step.
        let mut rows = Vec::new();
        for segment in &self.timeline.segments {
            let is_sound =
                |row: usize| (0..finite.len()).all(|x| finite[x][row] || !self.op.looks_back_at(x));
            let sound = segment.history.iter().take_while(|&&row| is_sound(row)).count();
            let all = self.timeline.rows[segment.rows.clone()].iter();
            rows.extend(all.filter(|row| finite[0][row.index] && row.step_end() <= sound));
        }
        rows
    }

    /// The type that a step is held to.
    pub fn precision_in(&self, step: usize) -> Precision {
        self.by_step.get(step).map_or(self.precision, |&own| own.max(self.precision))
    }

    /// The coarsest type of any step.
    pub fn coarsest(&self) -> Precision {
        self.by_step.iter().copied().fold(self.precision, Precision::max)
    }

    /// What to allow, given that a 16-bit engine casts an input that was recorded in a finer type, and its cache
    /// when it changes type between steps.
    pub fn with_cast(&self) -> Allow {
        let mut allow = self.allow;
        for (precision, inputs, cache) in [
            (Precision::F16, Rounding::F16Activations, Rounding::F16Cache),
            (Precision::Bf16, Rounding::Bf16Activations, Rounding::Bf16Cache),
        ] {
            let mut rows = self.timeline.rows.iter();
            let Some(last) = rows.rfind(|row| self.precision_in(row.step) == precision) else { continue };
            let is_finer = |x: &ArcArray2<f32>| {
                x.row(last.index).iter().any(|&x| x.is_finite() && precision.round(x) != x)
            };
            if self.inputs.iter().any(is_finer) {
                // An engine that mixes the two 16-bit types is held to bf16, and may cast to f16.
                allow = allow.with(inputs).with(Rounding::F16Activations);
            }
            if rows.any(|earlier| self.precision_in(earlier.step) != precision) {
                allow = allow.with(cache);
            }
        }
        allow
    }

    /// Cases that cover `rows`, which must be replayable and in order.
    pub fn cases<'r>(&'r self, rows: &'r [Row]) -> impl Iterator<Item = Case<'a>> + 'r {
        self.pieces(rows).map(|rows| self.case(rows))
    }

    /// Runs of `rows` that have one type and see one history, and that are each worth a thread.
    pub fn pieces<'r>(&'r self, rows: &'r [Row]) -> impl Iterator<Item = &'r [Row]> + 'r {
        let most = match self.op {
            // Each piece would start again from position 0.
            Op::Conv(_) | Op::GatedDelta(_) => rows.len().max(1),
            Op::ExpertMatmul(_) => (EXPERT_VALUES / self.width).max(PIECE_ROWS),
            _ => PIECE_ROWS,
        };
        let looks_back = self.op.has_history();
        let are_alike = move |a: &Row, b: &Row| {
            self.precision_in(a.step) == self.precision_in(b.step)
                && (!looks_back || self.timeline.segment_of(a) == self.timeline.segment_of(b))
        };
        rows.chunk_by(are_alike)
            .flat_map(move |rows| rows.chunks(rows.len().div_ceil(rows.len().div_ceil(most))))
    }

    /// How many rows of a piece to replay at once, if they need not be together.
    pub fn rows_at_once(&self) -> usize {
        if Rowwise::of(self.op).is_some() { CACHED_VALUES.div_ceil(self.width) } else { usize::MAX }
    }

    /// `rows` must lie in one piece.
    pub fn case(&self, rows: &[Row]) -> Case<'a> {
        let own: Vec<usize> = rows.iter().map(|row| row.index).collect();
        let last = rows.last().filter(|_| self.op.has_history());
        let earlier = last.and_then(|last| self.timeline.history_after(last.step)).unwrap_or_default();
        let inputs = self.inputs.iter().enumerate().map(|(input, values)| {
            widen_rows(values, if self.op.looks_back_at(input) { earlier } else { &own })
        });
        let history = earlier.iter().map(|&row| self.timeline.rows[row]).collect();
        let (inputs, noise) = (inputs.collect(), vec![None; self.inputs.len()]);
        Case {
            op: self.op,
            rows: rows.to_vec(),
            history,
            inputs,
            noise,
            weights: None,
            whole_input: self.inputs.first().cloned(),
            precision: rows.first().map_or(self.precision, |row| self.precision_in(row.step)),
            allow: self.allow,
        }
    }

    /// An output over the whole run, from `compute` on each case of `rows`. Other rows hold NaN.
    pub fn assemble(&self, rows: &[Row], mut compute: impl FnMut(Case<'a>) -> Array2<f64>) -> Array2<f32> {
        let mut output = Array2::from_elem((self.timeline.rows.len(), self.width), f32::NAN);
        for case in self.cases(rows) {
            let rows = case.rows.clone();
            narrow_rows(&compute(case), &rows, &mut output);
        }
        output
    }

    /// The same from the tuned kernels, without widening the inputs.
    pub fn replay_fast(&self, rows: &[Row]) -> Array2<f32> {
        if self.op.has_history() || !self.inputs.iter().all(|x| x.is_standard_layout()) {
            return self.assemble(rows, |case| case.replay_fast());
        }
        let mut output = Array2::from_elem((self.timeline.rows.len(), self.width), f32::NAN);
        for run in rows.chunk_by(|a, b| (a.index + 1, a.position + 1) == (b.index, b.position)) {
            let (span, tokens) =
                (s![run[0].index..run[0].index + run.len(), ..], run.iter().map(|row| row.token));
            let inputs = Vec::from_iter(self.inputs.iter().map(|x| x.slice(span)));
            apply(self.op, &Vec::from_iter(tokens), run[0].position, &inputs, output.slice_mut(span));
        }
        output
    }
}

impl Case<'_> {
    pub fn positions(&self) -> Vec<usize> {
        self.rows.iter().map(|row| row.position).collect()
    }

    /// This case's rows of a tensor of the whole run.
    pub fn rows_of(&self, values: &ArrayRef2<f32>) -> Array2<f64> {
        widen_rows(values, &Vec::from_iter(self.rows.iter().map(|row| row.index)))
    }

    /// The rows of its history of a tensor of the whole run.
    pub fn history_of(&self, values: &ArrayRef2<f32>) -> Array2<f64> {
        widen_rows(values, &Vec::from_iter(self.history.iter().map(|row| row.index)))
    }

    /// The reference's result.
    pub fn replay(&self) -> Array2<f64> {
        self.replay_as(self.op)
    }

    /// The reference's result for another op on the same inputs.
    pub fn replay_as(&self, op: &Op) -> Array2<f64> {
        let tokens: Vec<u32> = self.rows.iter().map(|row| row.token).collect();
        let inputs: Vec<_> = self.inputs.iter().map(|x| x.view()).collect();
        reference::run(op, &tokens, &self.positions(), &inputs)
    }

    /// The result from the tuned kernels.
    pub fn replay_fast(&self) -> Array2<f64> {
        let narrow = |input: usize| map([&self.inputs[input]], |[x]| x as f32);
        let widen = |y: Array2<f32>| map([&y], |[y]| f64::from(y));
        if let Some(tuned) = Rowwise::of(self.op) {
            let inputs = [0, self.inputs.len() - 1].map(|input| self.inputs[input].as_standard_layout());
            let mut y = Array2::zeros(self.output_shape());
            for ((index, y), row) in y.outer_iter_mut().enumerate().zip(&self.rows) {
                let operands = inputs.each_ref().map(|x| x.row(index).to_slice().unwrap_or_default());
                tuned.row(row.position, operands, y.into_slice().unwrap_or_default(), |y| y);
            }
            return y;
        }
        match self.op {
            Op::Matmul(_) | Op::ExpertMatmul(_) => {
                let inputs = Vec::from_iter((0..self.inputs.len()).map(narrow));
                let mut y = Array2::zeros(self.output_shape());
                apply(self.op, &[], 0, &Vec::from_iter(inputs.iter().map(|x| x.view())), y.view_mut());
                widen(y)
            }
            Op::GatedDelta(op) => {
                let (positions, mut state) = (self.positions(), vec![0.0; op.value_width() * op.key_dim]);
                let end = positions.iter().max().map_or(0, |last| last + 1);
                let inputs = [0, 1, 2].map(|input| self.inputs[input].slice(s![..end, ..]));
                gated_delta(op, inputs, &mut state, |y| y).select(Axis(0), &positions)
            }
            Op::Attention(op) if self.is_consecutive() => {
                widen(attend(op, narrow(0).view(), narrow(1).view(), narrow(2).view(), self.rows[0].position))
            }
            _ => self.replay(),
        }
    }

    fn output_shape(&self) -> (usize, usize) {
        let widths = Vec::from_iter(self.inputs.iter().map(Array2::ncols));
        (self.inputs[0].nrows(), self.op.output_width(&widths).expect("a case's inputs fit its op"))
    }

    pub fn is_consecutive(&self) -> bool {
        self.rows.windows(2).all(|pair| pair[0].position + 1 == pair[1].position)
    }
}

/// Whether each row is free of NaN and infinity.
pub(crate) fn finite_rows(values: &ArrayRef2<f32>) -> Vec<bool> {
    let values = values.as_standard_layout();
    values.outer_iter().map(|row| all(row.to_slice().unwrap_or_default(), f32::is_finite)).collect()
}

/// Some rows of `values`, in f64.
pub(crate) fn widen_rows(values: &ArrayRef2<f32>, rows: &[usize]) -> Array2<f64> {
    let mut wide = Array2::zeros((rows.len(), values.ncols()));
    for (wide, row) in wide.outer_iter_mut().zip(rows.iter().map(|&row| values.row(row))) {
        let row = row.as_standard_layout();
        fill(wide.into_slice().unwrap_or_default(), [row.as_slice().unwrap_or_default()], |[x]| x.into());
    }
    wide
}

/// Stores each row of `values` in the row of `output` that `rows` gives.
pub(crate) fn narrow_rows(values: &Array2<f64>, rows: &[Row], output: &mut ArrayRef2<f32>) {
    for (wide, row) in values.outer_iter().zip(rows) {
        let (wide, narrow) = (wide.as_standard_layout(), output.row_mut(row.index).into_slice());
        fill(narrow.expect("rows are contiguous"), [wide.as_slice().unwrap_or_default()], |[x]| x as f32);
    }
}
