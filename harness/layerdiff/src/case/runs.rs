//! Runs a case several times on a backend, and says what is wrong with any of the runs.

use std::panic::{AssertUnwindSafe, catch_unwind};

use layerdiff_core::{Backend, BackendError, Fused, Precision, Stage};
use layerdiff_cpu::Cpu;
use layerdiff_judge::Mistake;
use layerdiff_report::wording::count;
use layerdiff_report::{Cause, Fault};
use ndarray::ArcArray2;

use super::memory::{self, Placement, SENTINEL, first_change};
use super::{Case, CaseResult};

const DIFFERS: &str = "runs on the same input differ within rounding, as with atomic sums or a race";
const RACE: &str =
    "the same input gives a right result in another run, as with a race or state left by an earlier call";
const READS_OUTSIDE: &str = "the kernel reads outside its inputs, or what nothing has written: it is right \
                             with zeros there, and wrong with NaN";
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

/// Why a backend gave no output.
enum NoOutput {
    Error(BackendError),
    /// A kernel in Rust panics where one in C would read or write out of bounds.
    Panic(String),
}

/// Only the backend's own work goes in here, as a panic of ours is no verdict on it.
fn catching_panics<T>(work: impl FnOnce() -> Result<T, BackendError>) -> Result<T, NoOutput> {
    let result = catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        NoOutput::Panic(text.unwrap_or("a panic").to_owned())
    });
    result?.map_err(NoOutput::Error)
}

fn prepare<B: Backend>(
    backend: &mut B,
    stages: &[Stage],
    precision: Precision,
) -> Result<B::Kernel, NoOutput> {
    catching_panics(|| match stages {
        [Stage { op, .. }] => backend.prepare(op, precision),
        _ => backend.prepare_fused(&Fused::of(stages).ok_or(BackendError::Unsupported)?, precision),
    })
}

/// Whether `backend` has one kernel for these ops. A kernel that fails to build counts, as testing must report it.
pub(crate) fn has_kernel(backend: &mut impl Backend, stages: &[Stage], precision: Precision) -> bool {
    !matches!(prepare(backend, stages, precision), Err(NoOutput::Error(BackendError::Unsupported)))
}

impl Case {
    /// Runs the case as one kernel, several times in each layout, and judges every run.
    pub(crate) fn test<B: Backend>(
        &self,
        backend: &mut B,
        options: TestOptions,
    ) -> Result<CaseResult, BackendError> {
        let result = prepare(backend, &self.stages, self.precision).and_then(|kernel| {
            self.test_runs(options, &mut |placement| {
                let (output, fault) = catching_panics(|| memory::run(backend, &kernel, self, placement))?;
                // A mistake is made in every row, which for a long cache would take minutes.
                let planting = options.mistake.zip(self.as_run().filter(|_| self.cached == 0));
                let planted = planting.and_then(|(mistake, run)| run.with_mistake(mistake, &[]));
                Ok((planted.map_or(output, Into::into), fault))
            })
        });
        result.or_else(|reason| match reason {
            NoOutput::Error(BackendError::Unsupported) => Ok(CaseResult::Unsupported),
            NoOutput::Error(error) => Err(error),
            NoOutput::Panic(text) => {
                let fault = Box::new(self.fault(vec![Cause::new("panic", "the kernel panics")], text));
                Ok(CaseResult::Failed { fault, output: None })
            }
        })
    }

    /// As [`Case::test`], but a run of ops that the backend does not fuse is tested op by op.
    pub(crate) fn test_fused_or_apart<B: Backend>(
        &self,
        backend: &mut B,
        options: TestOptions,
    ) -> Result<CaseResult, BackendError> {
        let mut whole = self.test(backend, options)?;
        if self.stages.len() == 1 || !matches!(whole, CaseResult::Unsupported) {
            return Ok(whole);
        }
        let mut tensors = self.inputs.clone();
        for Stage { op, inputs } in &self.stages {
            let stages = vec![Stage { op: op.clone(), inputs: (0..inputs.len()).collect() }];
            let inputs = inputs.iter().map(|&input| tensors[input].clone()).collect();
            let part = Self { stages, inputs, fault: None, ..self.clone() };
            match part.test(backend, options)? {
                CaseResult::Passed { output, note } => {
                    tensors.push(output.clone());
                    whole = CaseResult::Passed { output, note };
                }
                CaseResult::Unsupported => {
                    tensors.push(crate::run_op(Cpu, &part.as_run().expect("it is one op"))?)
                }
                CaseResult::Failed { fault, .. } => return Ok(CaseResult::Failed { fault, output: None }),
                CaseResult::Unjudged => return Ok(CaseResult::Unjudged),
            }
        }
        Ok(whole)
    }

    /// Alternates between the two layouts, and stops at the first fault.
    fn test_runs(&self, options: TestOptions, run: &mut RunOnce) -> Result<CaseResult, NoOutput> {
        // The first output in each layout, which was right. An equal output needs no judging.
        let (mut right, mut note) = (Vec::new(), None);
        for index in 0..2 * options.repeats.max(1) {
            let placement = Placement { is_strided: index % 2 == 1, padding: f32::NAN };
            let (output, memory_fault) = match run(placement) {
                Err(NoOutput::Error(BackendError::Unsupported)) if placement.is_strided => {
                    note = Some("views with a stride are not supported, so they were not tested");
                    continue;
                }
                other => other?,
            };
            let differs = |earlier: &ArcArray2<f32>| first_change(earlier, &output).is_some();
            if right.iter().all(differs) {
                match self.judge(&output) {
                    CaseResult::Passed { .. } => {}
                    CaseResult::Failed { mut fault, .. } => {
                        if let Some(cause) =
                            self.observed_cause(&fault, &output, index >= 2, placement, run)?
                        {
                            fault.causes = vec![cause];
                        }
                        return Ok(CaseResult::Failed { fault, output: Some(output) });
                    }
                    undecided => return Ok(undecided),
                }
            }
            let inexact = (options.is_bit_exact && right.first().is_some_and(differs)).then(|| {
                let pattern = format!("run {} differs from the first", index + 1);
                self.fault(vec![Cause::new("not-bit-exact", DIFFERS)], pattern)
            });
            if let Some(fault) = memory_fault.or(inexact) {
                return Ok(CaseResult::Failed { fault: Box::new(fault), output: None });
            }
            if index < 2 {
                right.push(output);
            } else if right.get(index % 2).is_some_and(differs) {
                note = Some(DIFFERS);
            }
        }
        Ok(CaseResult::Passed { output: right.swap_remove(0), note })
    }

    /// What the memory around a wrong output, and further runs, show about it. Such a cause was observed, so it
    /// replaces those that merely fit the output's values.
    fn observed_cause(
        &self,
        fault: &Fault,
        output: &ArcArray2<f32>,
        was_right_before: bool,
        placement: Placement,
        run: &mut RunOnce,
    ) -> Result<Option<Cause>, NoOutput> {
        // A right value may equal the sentinel by chance, but then it is not the worst.
        let is_unwritten = fault.worst.as_ref().is_some_and(|worst| worst.got == SENTINEL);
        let mut is_right =
            |placement| Ok(matches!(self.judge(&run(placement)?.0), CaseResult::Passed { .. }));
        Ok(if was_right_before || is_right(placement)? {
            Some(Cause::new("race", RACE))
        } else if is_unwritten {
            let unwritten = count(output.iter().filter(|&&y| y == SENTINEL).count(), "value");
            Some(Cause::new("unwritten", format!("{unwritten} of the output never written")))
        } else if output.iter().any(|y| y.is_nan()) && is_right(Placement { padding: 0.0, ..placement })? {
            Some(Cause::new("reads-outside-input", READS_OUTSIDE))
        } else {
            placement.is_strided.then(|| Cause::new("offset-or-stride", ONLY_STRIDED))
        })
    }
}

/// Runs the kernel once, and gives its output and the first thing that it did to memory and should not have.
type RunOnce<'a> = dyn FnMut(Placement) -> Result<(ArcArray2<f32>, Option<Fault>), NoOutput> + 'a;
