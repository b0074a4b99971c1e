//! One op with all of its operands: what the suite runs, what a failure is saved as, and what is replayed.

mod cut;
pub(crate) mod fields;
mod file;
mod judge;
mod memory;
mod prepared;
mod runs;
mod text;
mod unit_rows;
mod validate;

pub(crate) use cut::note_saved;
pub(crate) use file::EXTENSION;
pub(crate) use judge::{CaseResult, NotPassed, Passed, name_wrong_result};
use layerdiff_core::{Allow, Op, Precision, Schedule, Stage};
use layerdiff_judge::OpRun;
pub(crate) use memory::{CHANGES_INPUT, WRITES_OUTSIDE};
use ndarray::ArcArray2;
pub(crate) use runs::{TestOptions, has_kernel};
pub(crate) use validate::is_too_large;

/// An op, or a run of ops, with its weights and inputs.
///
/// It holds all that running and judging need, so a failure can be reproduced without the model.
#[derive(Clone, Debug)]
pub struct Case {
    /// The trial or the tap that it comes from.
    pub(crate) name: String,
    pub(crate) stages: Vec<Stage>,
    pub(crate) schedule: Schedule,
    /// Each has one row for each token of the schedule.
    pub(crate) inputs: Vec<ArcArray2<f32>>,
    /// The type of the activations.
    pub(crate) precision: Precision,
    pub(crate) allow: Allow,
    /// Leading rows that are put in attention's caches and not computed. They form the first step.
    pub(crate) cached: usize,
    /// Whether each row has a right answer.
    pub(crate) judged: Vec<bool>,
    pub(crate) fault: Option<SavedFault>,
}

/// The failure that a case was saved for.
#[derive(Clone, Debug)]
pub(crate) struct SavedFault {
    pub engine: String,
    /// What was wrong, in words.
    pub problem: String,
    /// The wrong output. A write out of bounds leaves none.
    pub output: Option<ArcArray2<f32>>,
}

impl Case {
    /// The op and its inputs, unless this is a run of several ops. [`run_op`](crate::run_op) runs it.
    pub fn as_run(&self) -> Option<OpRun<'_>> {
        let [Stage { op, .. }] = &self.stages[..] else { return None };
        Some(OpRun { op, schedule: &self.schedule, inputs: &self.inputs, precision: self.precision })
    }

    /// Such as `matmul`, or `rms_norm+matmul` for a run of ops.
    fn op_name(&self) -> String {
        Vec::from_iter(self.stages.iter().map(|stage| stage.op.name())).join("+")
    }

    pub(crate) fn last_op(&self) -> &Op {
        &self.stages[self.stages.len() - 1].op
    }

    /// The widths of the inputs, and then of each stage's output. It is `None` if they do not fit the ops.
    fn widths(&self) -> Option<Vec<usize>> {
        let mut widths = Vec::from_iter(self.inputs.iter().map(|input| input.ncols()));
        for Stage { op, inputs } in &self.stages {
            let taken = inputs.iter().map(|&input| widths.get(input).copied()).collect::<Option<Vec<_>>>()?;
            widths.push(op.output_width(&taken)?);
        }
        Some(widths)
    }

    /// Values in a row of the output.
    fn width(&self) -> usize {
        self.widths().and_then(|mut widths| widths.pop()).expect("a case is valid")
    }

    /// Values that a backend has to compute.
    pub(crate) fn output_values(&self) -> usize {
        (self.schedule.rows() - self.cached) * self.width()
    }

    /// The wrong output that it was saved with, if there is one.
    pub(crate) fn saved_output(&self) -> Option<&ArcArray2<f32>> {
        self.fault.as_ref()?.output.as_ref()
    }

    pub(crate) fn tokens_mut(&mut self) -> impl Iterator<Item = &mut u32> {
        self.schedule.steps.iter_mut().flat_map(|step| &mut step.tokens)
    }

    /// This case, also allowing `more`.
    pub(crate) fn allowing(self, more: Allow) -> Self {
        Self { allow: self.allow.iter().chain(more.iter()).collect(), ..self }
    }
}
