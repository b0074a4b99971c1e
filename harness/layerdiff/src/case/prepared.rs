//! Tests any run of ops against a kernel that is ready, which no [`Fused`](layerdiff_core::Fused) need describe.

use layerdiff_core::{Backend, Precision, Stage};
use layerdiff_cpu::Cpu;
use layerdiff_judge::OpRun;

use super::memory::{self, Placement};
use super::{Case, CaseResult, TestOptions};

impl Case {
    /// As [`Case::test`], with `kernel` in place of the one that the backend would prepare.
    pub(crate) fn test_prepared<B: Backend>(
        &self,
        backend: &mut B,
        kernel: &B::Kernel,
        options: TestOptions,
    ) -> CaseResult {
        let mut run = |placement| self.catching_panics(|| memory::run(backend, kernel, self, placement));
        self.test_runs(options, &mut run)
    }

    /// Judges a single run of `kernel`.
    pub(crate) fn judge_prepared<B: Backend>(&self, backend: &mut B, kernel: &B::Kernel) -> CaseResult {
        self.judge_own_rows(
            &self.catching_panics(|| memory::run(backend, kernel, self, Placement::of_run(0)))?,
        )
    }

    /// Whether the result of every stage is well within the range of the case's type. If not, a right kernel may overflow.
    pub(crate) fn stays_in_range(&self) -> bool {
        // The judge squares values in f32, which limits the wider types.
        let limit = if self.precision == Precision::F16 { 6e4 } else { 1e18 };
        let mut tensors = self.inputs.clone();
        self.stages.iter().all(|Stage { op, inputs }| {
            let inputs = Vec::from_iter(inputs.iter().map(|&input| tensors[input].clone()));
            let run = OpRun { op, schedule: &self.schedule, inputs: &inputs, precision: Precision::F32 };
            let output = crate::run_op(Cpu, &run).ok().filter(|y| y.iter().all(|y| y.abs() < limit));
            output.map(|output| tensors.push(output)).is_some()
        })
    }
}
