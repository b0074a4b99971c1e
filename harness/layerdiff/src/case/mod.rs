//! One op with all of its operands: what the suite runs, what a failure is saved as, and what is replayed.

mod cut;
mod fault;
mod fields;
mod file;
mod memory;
mod ruling;
mod runs;
mod text;
mod validate;

pub(crate) use file::{EXTENSION, read_output};
use layerdiff_core::{Allow, Op, Precision, Schedule, Stage};
use layerdiff_judge::{OpRun, Settings};
use ndarray::ArcArray2;
use ruling::Ruling;
pub(crate) use runs::{Rigour, Tested};

/// An op, or a run of ops, with its weights and inputs.
#[derive(Clone, Debug)]
pub struct Case {
    /// The trial or the tap that it comes from.
    pub(crate) name: String,
    pub(crate) stages: Vec<Stage>,
    pub(crate) schedule: Schedule,
    pub(crate) inputs: Vec<ArcArray2<f32>>,
    pub(crate) settings: Settings,
    /// Leading rows, a step of their own, that are put in attention's caches and not computed.
    pub(crate) cached: usize,
    /// The rows that have a right answer.
    pub(crate) judged: Vec<bool>,
    pub(crate) found: Option<Found>,
}

/// The failure that a case was saved for.
#[derive(Clone, Debug)]
pub(crate) struct Found {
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
        Some(OpRun { op, schedule: &self.schedule, inputs: &self.inputs, precision: self.settings.precision })
    }

    /// Such as `matmul`, or `rms_norm+matmul` for a run of ops.
    pub(crate) fn op_name(&self) -> String {
        Vec::from_iter(self.stages.iter().map(|stage| stage.op.name())).join("+")
    }

    pub(crate) fn last_op(&self) -> &Op {
        &self.stages[self.stages.len() - 1].op
    }

    /// The widths of the inputs, and then of each stage's output.
    fn widths(&self) -> Option<Vec<usize>> {
        let mut widths = Vec::from_iter(self.inputs.iter().map(|input| input.ncols()));
        for Stage { op, inputs } in &self.stages {
            let taken = inputs.iter().map(|&input| widths.get(input).copied()).collect::<Option<Vec<_>>>()?;
            widths.push(op.output_width(&taken)?);
        }
        Some(widths)
    }

    /// Values in a row of the output.
    pub(crate) fn width(&self) -> usize {
        self.widths().and_then(|mut widths| widths.pop()).expect("a case is valid")
    }

    /// This case, also allowing `more`.
    pub(crate) fn allowing(mut self, more: Allow) -> Self {
        self.settings.allow = self.settings.allow.iter().chain(more.iter()).collect();
        self
    }

    pub(crate) fn precision(&self) -> Precision {
        self.settings.precision
    }
}
