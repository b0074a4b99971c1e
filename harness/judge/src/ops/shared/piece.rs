//! An op with its inputs on some rows, which is what a scale or a mistake is computed from.

use layerdiff_core::{Allow, Op, Precision, Row};
use layerdiff_cpu::fast::{Rowwise, apply, attend, gated_delta};
use layerdiff_cpu::reference;
use layerdiff_cpu::simd::map;
use ndarray::{ArcArray2, Array2, ArrayRef2, Axis, s};

use crate::arrays::{flat, flat_mut, widen_rows};
use crate::rounding::RoundedWeights;

/// An op and its inputs on some rows of a run, in f64. A run is cut into pieces so that they fit memory and can be
/// replayed in parallel. All rows of a piece have one precision, and see one history.
#[derive(Clone)]
pub(crate) struct Piece<'a> {
    pub op: &'a Op,
    pub rows: Vec<Row>,
    /// The row at each position from 0 on, if the op looks at earlier tokens.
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

impl Piece<'_> {
    pub fn positions(&self) -> Vec<usize> {
        self.rows.iter().map(|row| row.position).collect()
    }

    /// This piece's rows of a tensor of the whole run.
    pub fn rows_of(&self, values: &ArrayRef2<f32>) -> Array2<f64> {
        widen_rows(values, &self.rows)
    }

    /// The plain reference's result.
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
                let operands = inputs.each_ref().map(|x| flat(x.row(index)));
                tuned.row(row.position, operands, flat_mut(y), |y| y);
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
        (self.inputs[0].nrows(), self.op.output_width(&widths).expect("a piece's inputs fit its op"))
    }

    /// Whether each row has the position after that of the row before.
    pub fn is_consecutive(&self) -> bool {
        self.rows.windows(2).all(|pair| pair[0].position + 1 == pair[1].position)
    }
}
