//! Runs a case several times on a backend, and says what is wrong with any of the runs.

use std::panic::{AssertUnwindSafe, catch_unwind};

use layerdiff_core::{Backend, BackendError, Fused, Precision, Stage};
use layerdiff_cpu::Cpu;
use layerdiff_judge::Mistake;
use layerdiff_report::Cause;
use layerdiff_report::wording::count;
use ndarray::ArcArray2;

use super::memory::{self, Placement, RunOutput, SENTINEL, first_change};
use super::{Case, CaseResult, NotPassed, Passed};
use crate::executor::row_major;

const DIFFERS: &str = "runs on the same input differ within rounding, as with atomic sums or a race";
const RACE: &str =
    "the same input gives a right result in another run, as with a race or state left by an earlier call";
const READS_OUTSIDE: &str = "the kernel reads outside its inputs, or what nothing has written: it is right \
                             with zeros there, and wrong with NaN";
const DECLINED: &str = "the backend declined some steps of its cases, and only the others were judged";
const ONLY_STRIDED: &str = "it is wrong only where views have an odd offset and a stride wider than a row";

/// How a case is tested.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TestOptions {
    /// Runs in each of the two layouts.
    pub repeats: usize,
    /// Whether runs that differ within rounding are a fault.
    pub is_bit_exact: bool,
    /// A mistake to plant in each output.
    pub mistake: Option<&'static Mistake>,
}

impl Default for TestOptions {
    fn default() -> Self {
        Self { repeats: 2, is_bit_exact: false, mistake: None }
    }
}

fn prepare<B: Backend>(
    backend: &mut B,
    stages: &[Stage],
    precision: Precision,
) -> Result<B::Kernel, BackendError> {
    match stages {
        [Stage { op, .. }] => backend.prepare(op, precision),
        _ => backend.prepare_fused(&Fused::of(stages).ok_or(BackendError::Unsupported)?, precision),
    }
}

/// Whether `backend` has one kernel for these ops. A kernel that fails to build counts, as testing must report it.
pub(crate) fn has_kernel(backend: &mut impl Backend, stages: &[Stage], precision: Precision) -> bool {
    let prepared = catch_unwind(AssertUnwindSafe(|| prepare(backend, stages, precision)));
    !matches!(prepared, Ok(Err(BackendError::Unsupported)))
}

impl Case {
    /// Runs the case as one kernel, several times in each layout, and judges every run.
    pub(crate) fn test(&self, backend: &mut impl Backend, options: TestOptions) -> CaseResult {
        let kernel = self.catching_panics(|| prepare(backend, &self.stages, self.precision))?;
        self.test_runs(options, &mut |placement| {
            let output = self.catching_panics(|| memory::run(backend, &kernel, self, placement))?;
            // A mistake is made in every row, which for a long cache would take minutes.
            let planting = options.mistake.zip(self.as_run().filter(|_| self.cached == 0));
            let planted = planting.and_then(|(mistake, run)| run.with_mistake(mistake, &[]));
            Ok(RunOutput { values: planted.map_or(output.values, Into::into), ..output })
        })
    }

    /// Adds to a failure what the kernel shows when it is asked for the weights that it uses.
    pub(crate) fn measure(&self, backend: &mut impl Backend, result: &mut CaseResult) {
        if let Err(NotPassed::Failed(fault, Some(output))) = result {
            self.observe_weights(backend, output, fault);
        }
    }

    /// The output of one run, which is not judged.
    pub(super) fn run_once(&self, backend: &mut impl Backend) -> Option<ArcArray2<f32>> {
        self.first_run(backend).ok().filter(|output| output.judged == self.judged).map(|output| output.values)
    }

    fn first_run(&self, backend: &mut impl Backend) -> Result<RunOutput, NotPassed> {
        let run = || {
            let kernel = prepare(backend, &self.stages, self.precision)?;
            memory::run(backend, &kernel, self, Placement::of_run(0))
        };
        self.catching_panics(run)
    }

    /// Whether `backend` answers `Unsupported` when it prepares the case or runs any of its steps.
    pub(crate) fn is_declined_by(&self, backend: &mut impl Backend) -> bool {
        match self.first_run(backend) {
            Ok(output) => output.judged != self.judged,
            Err(failure) => matches!(failure, NotPassed::Backend(BackendError::Unsupported)),
        }
    }

    /// As [`Case::test`], but a run of ops that the backend does not fuse is tested op by op.
    pub(crate) fn test_fused_or_apart(&self, backend: &mut impl Backend, options: TestOptions) -> CaseResult {
        let mut whole = self.test(backend, options);
        if self.stages.len() == 1 || !matches!(whole, Err(NotPassed::Backend(BackendError::Unsupported))) {
            return whole;
        }
        let mut tensors = self.inputs.clone();
        for Stage { op, inputs } in &self.stages {
            let stages = vec![Stage { op: op.clone(), inputs: (0..inputs.len()).collect() }];
            let inputs = inputs.iter().map(|&input| tensors[input].clone()).collect();
            let part = Self { stages, inputs, fault: None, ..self.clone() };
            match part.test(backend, options) {
                Ok(passed) => {
                    tensors.push(passed.output.clone());
                    whole = Ok(passed);
                }
                Err(NotPassed::Backend(BackendError::Unsupported)) => {
                    let run = part.as_run().expect("it is one op");
                    tensors.push(crate::run_op(Cpu, &run).map_err(NotPassed::Backend)?);
                }
                Err(NotPassed::Failed(fault, _)) => return Err(NotPassed::Failed(fault, None)),
                other => return other,
            }
        }
        whole
    }

    /// A kernel in Rust panics where one in C would read or write out of bounds, so a panic is a fault. Only the
    /// backend's own work goes in here, as a panic of ours is no verdict on it.
    pub(super) fn catching_panics<T>(
        &self,
        work: impl FnOnce() -> Result<T, BackendError>,
    ) -> Result<T, NotPassed> {
        let result = catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            self.failure("panic", "the kernel panics", text.to_owned())
        });
        result?.map_err(|error| match error {
            BackendError::Faulted { id, text, detail } => self.failure(id, text, detail),
            other => NotPassed::Backend(other),
        })
    }

    /// Alternates between the two layouts, and stops at the first fault. So a kernel hangs at most once.
    pub(super) fn test_runs(&self, options: TestOptions, run: &mut RunOnce) -> CaseResult {
        // The first output in each layout, which was right. An equal output needs no judging.
        let (mut right, mut note) = (Vec::<RunOutput>::new(), None);
        for index in 0..2 * options.repeats.max(1) {
            let mut output = match run(Placement::of_run(index)) {
                Err(NotPassed::Backend(BackendError::Unsupported)) if Placement::of_run(index).is_strided => {
                    note = Some("views with a stride are not supported, so they were not tested");
                    continue;
                }
                other => other.map_err(|failure| after_right_runs(failure, index))?,
            };
            note = note.or((output.judged != self.judged).then_some(DECLINED));
            let misuse = output.misuse.take();
            let is_alike = |earlier: &&RunOutput| earlier.judged == output.judged;
            let differs = |earlier: &RunOutput| {
                first_change(&row_major(&earlier.values), &row_major(&output.values)).is_some()
            };
            if right.iter().filter(is_alike).all(differs) {
                self.judge_run(&output, index, run)?;
            }
            misuse.map_or(Ok(()), Err)?;
            if options.is_bit_exact && right.first().filter(is_alike).is_some_and(differs) {
                let pattern = format!("run {} differs from the first", index + 1);
                return Err(self.failure("not-bit-exact", DIFFERS, pattern));
            } else if index < 2 {
                right.push(output);
            } else if right.get(index % 2).is_some_and(differs) {
                note = Some(DIFFERS);
            }
        }
        let RunOutput { values, judged, .. } = right.swap_remove(0);
        Ok(Passed { output: values, note, is_partial: judged != self.judged })
    }

    /// Judges the rows that the backend computed.
    pub(super) fn judge_own_rows(&self, RunOutput { values, judged, .. }: &RunOutput) -> CaseResult {
        Self { judged: judged.clone(), ..self.clone() }.judge(values)
    }

    /// Judges the output of run `index`. If it is wrong, the memory around it and further runs may show why. Such a
    /// cause was observed, so it replaces those that merely fit the output's values.
    fn judge_run(&self, whole: &RunOutput, index: usize, run: &mut RunOnce) -> CaseResult {
        let (mut result, placement, output) =
            (self.judge_own_rows(whole), Placement::of_run(index), &whole.values);
        let Err(NotPassed::Failed(fault, _)) = &mut result else { return result };
        let mut is_right = |placement| match run(placement) {
            // Declining a case does not take back a wrong result.
            Err(NotPassed::Backend(BackendError::Unsupported)) => Ok(false),
            other => other.map(|output| self.judge_own_rows(&output).is_ok()),
        };
        if index >= 2 || is_right(placement)? {
            fault.causes = vec![Cause::new("race", RACE)];
        } else if fault.worst.as_ref().is_some_and(|worst| worst.got == SENTINEL) {
            // A right value may equal the sentinel by chance, but then it is not the worst.
            let unwritten = count(output.iter().filter(|&&y| y == SENTINEL).count(), "value");
            fault.causes = vec![Cause::new("unwritten", format!("{unwritten} of the output never written"))];
        } else if output.iter().any(|y| y.is_nan()) && is_right(Placement { padding: 0.0, ..placement })? {
            fault.causes = vec![Cause::new("reads-outside-input", READS_OUTSIDE)];
        } else if placement.is_strided {
            fault.causes = vec![Cause::new("offset-or-stride", ONLY_STRIDED)];
        }
        result
    }
}

/// Adds to a crash, a hang or a panic in run `index` what sets that run apart from the right ones before it.
fn after_right_runs(mut failure: NotPassed, index: usize) -> NotPassed {
    if let NotPassed::Failed(fault, _) = &mut failure {
        fault.causes.extend(match index {
            0 => None,
            1 => Some(Cause::new("offset-or-stride", ONLY_STRIDED)),
            _ => Some(Cause::new("race", RACE)),
        });
    }
    failure
}

/// Runs the kernel once.
type RunOnce<'a> = dyn FnMut(Placement) -> Result<RunOutput, NotPassed> + 'a;
