//! Feeds a wrong matmul kernel unit rows, which show the weights that it uses.

use layerdiff_core::{Backend, Op, Schedule};
use layerdiff_report::{CauseKind, Fault};
use ndarray::{ArcArray2, s};

use super::Case;

/// The most multiply-adds that the unit rows may take, and the most weights that are read.
const MAX_WORK: usize = 1 << 36;
const MAX_WEIGHTS: usize = 1 << 24;

impl Case {
    /// Adds to `fault` what is wrong with the weights that `backend` used for `output`, if this case is one matmul and
    /// nothing has explained it yet.
    pub(crate) fn observe_weights(
        &self,
        backend: &mut impl Backend,
        output: &ArcArray2<f32>,
        fault: &mut Fault,
    ) {
        let is_explained =
            fault.is_explained() && fault.causes.iter().all(|cause| cause.kind != CauseKind::OtherWeights);
        let Some((run, Op::Matmul(op))) = self.as_run().filter(|_| !is_explained).map(|run| (run, run.op))
        else {
            return;
        };
        let (inputs, weights) = (op.weight.columns(), op.weight.columns() * op.weight.rows());
        // An engine picks its kernel by the width of a step, so the unit rows come in steps as wide as the wrong one.
        let width = self.schedule.steps.get(fault.step).map_or(1, |step| step.tokens.len());
        let rows = inputs.next_multiple_of(width);
        if weights > MAX_WEIGHTS || weights * rows > MAX_WORK || inputs * rows > 4 * MAX_WEIGHTS {
            return;
        }
        let steps = (0..rows).step_by(width).map(|start| (start, vec![0; width]));
        let units = Self {
            schedule: Schedule::starting_at(steps),
            inputs: vec![ArcArray2::from_shape_fn((rows, inputs), |(row, column)| {
                f32::from(u8::from(row == column))
            })],
            judged: vec![true; rows],
            fault: None,
            ..self.clone()
        };
        let Some(results) = units.run_once(backend) else { return };
        fault.observed.extend(run.used_weights(
            output,
            &self.judged,
            self.allow,
            &results.slice(s![..inputs, ..]).to_owned(),
        ));
    }

    /// As [`Self::observe_weights`], for a `fault` of a model's run on `backend`.
    pub(crate) fn observe_weights_of(backend: &mut impl Backend, fault: &mut Fault) {
        let Some(reproducer) = fault.reproducer.clone() else { return };
        Self::of(&reproducer, fault, String::new()).observe_weights(backend, &reproducer.output, fault);
    }
}
