//! An op with its inputs on some rows, which is what a scale or a mistake is computed from.

use layerdiff_core::{Allow, Op, Precision, Row};
use layerdiff_cpu::{fast, reference};
use ndarray::{ArcArray2, Array2, ArrayRef2, ArrayView2};

use crate::arrays::widen_rows;
use crate::rounding::RoundedWeights;

/// [`reference::run`] or [`fast::run`].
type Runner = fn(&Op, &[u32], &[usize], &[ArrayView2<f64>]) -> Array2<f64>;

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
        self.run(op, reference::run)
    }

    /// The result from the tuned kernels.
    pub fn replay_fast(&self) -> Array2<f64> {
        self.replay_fast_as(self.op)
    }

    /// The tuned kernels' result for another op on the same inputs.
    pub fn replay_fast_as(&self, op: &Op) -> Array2<f64> {
        self.run(op, fast::run)
    }

    fn run(&self, op: &Op, run: Runner) -> Array2<f64> {
        let has_options = self.rows.iter().any(|row| !row.is_plain()) && op.depends_on_position();
        if op.depends_on_step() || has_options {
            return reference::run_rows(op, &self.rows, &self.views());
        }
        run(op, &self.tokens(), &self.positions(), &self.views())
    }

    fn tokens(&self) -> Vec<u32> {
        self.rows.iter().map(|row| row.token).collect()
    }

    pub fn views(&self) -> Vec<ArrayView2<'_, f64>> {
        self.inputs.iter().map(|x| x.view()).collect()
    }

    /// Whether each row is plain, and has the position after that of the row before.
    pub fn is_consecutive(&self) -> bool {
        self.rows.windows(2).all(|pair| pair[0].position + 1 == pair[1].position)
            && self.rows.iter().all(Row::is_plain)
    }
}
