//! Runs a case several times on a backend, and says what is wrong with any of the runs.

use std::panic::{AssertUnwindSafe, catch_unwind};

use layerdiff_core::{Backend, BackendError, Fused, Precision, Stage};
use layerdiff_cpu::Cpu;
use layerdiff_judge::Mistake;
use layerdiff_report::wording::count;
use ndarray::ArcArray2;

use super::fault::caused_by;
use super::memory::{self, SENTINEL, Setting, first_change};
use super::{Case, Ruling};
use crate::Fault;

/// How hard a case is tested.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rigour {
    /// Runs in each of the two layouts.
    pub repeats: usize,
    /// Whether runs that differ within rounding are a fault.
    pub is_bit_exact: bool,
    /// A mistake to plant in each output.
    pub mistake: Option<&'static Mistake>,
}

impl Default for Rigour {
    fn default() -> Self {
        Self { repeats: 2, is_bit_exact: false, mistake: None }
    }
}

/// What came of a case.
pub(crate) enum Tested {
    Unsupported,
    Unjudged,
    Passed {
        output: ArcArray2<f32>,
        /// Something odd that is no fault.
        note: Option<&'static str>,
    },
    /// With the output, if that shows the fault.
    Failed(Box<Fault>, Option<ArcArray2<f32>>),
}

impl Tested {
    /// For an output that was made elsewhere.
    pub fn of(case: &Case, output: ArcArray2<f32>) -> Self {
        match case.judge(&output) {
            Ruling::Right => Self::Passed { output, note: None },
            Ruling::Wrong(fault) => Self::Failed(fault, Some(output)),
            Ruling::Unjudged => Self::Unjudged,
        }
    }
}

const DIFFERS: &str = "runs on the same input differ within rounding, as with atomic sums or a race";

/// Why a backend gave no output.
enum Stop {
    Error(BackendError),
    /// A kernel in Rust panics where one in C would read or write out of bounds.
    Panic(String),
}

/// Only the backend's own work goes in here, as a panic of ours is no verdict on it.
fn catching<T>(work: impl FnOnce() -> Result<T, BackendError>) -> Result<T, Stop> {
    let result = catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Stop::Panic(text.unwrap_or("a panic").to_owned())
    });
    result?.map_err(Stop::Error)
}

impl Case {
    pub(crate) fn test<B: Backend>(&self, backend: &mut B, rigour: Rigour) -> Result<Tested, BackendError> {
        let result = catching(|| prepare(backend, &self.stages, self.precision())).and_then(|kernel| {
            let run = |index: usize| Setting { is_strided: index % 2 == 1, poison: f32::NAN };
            let mut runs = Runs { case: self, backend, kernel, rigour, right: Vec::new(), note: None };
            runs.all((0..2 * rigour.repeats.max(1)).map(run))
        });
        result.or_else(|stop| match stop {
            Stop::Error(BackendError::Unsupported) => Ok(Tested::Unsupported),
            Stop::Error(error) => Err(error),
            Stop::Panic(text) => {
                Ok(Tested::Failed(Box::new(self.wrong_memory("panic", "the kernel panics", text)), None))
            }
        })
    }

    /// As [`Case::test`], but a run of ops that the backend does not fuse is tested op by op.
    pub(crate) fn test_any_way<B: Backend>(
        &self,
        backend: &mut B,
        rigour: Rigour,
    ) -> Result<Tested, BackendError> {
        let mut whole = self.test(backend, rigour)?;
        if self.stages.len() == 1 || !matches!(whole, Tested::Unsupported) {
            return Ok(whole);
        }
        let mut values = self.inputs.clone();
        for Stage { op, inputs } in &self.stages {
            let stages = vec![Stage { op: op.clone(), inputs: (0..inputs.len()).collect() }];
            let inputs = inputs.iter().map(|&input| values[input].clone()).collect();
            let part = Self { stages, inputs, found: None, ..self.clone() };
            match part.test(backend, rigour)? {
                Tested::Passed { output, note } => {
                    values.push(output.clone());
                    whole = Tested::Passed { output, note };
                }
                Tested::Unsupported => {
                    values.push(crate::run_op(Cpu, &part.as_run().expect("it is one op"))?)
                }
                Tested::Failed(fault, _) => return Ok(Tested::Failed(fault, None)),
                Tested::Unjudged => return Ok(Tested::Unjudged),
            }
        }
        Ok(whole)
    }

    /// Whether the backend has a kernel for this.
    pub(crate) fn is_supported(backend: &mut impl Backend, stages: &[Stage], precision: Precision) -> bool {
        !matches!(
            catching(|| prepare(backend, stages, precision)),
            Err(Stop::Error(BackendError::Unsupported))
        )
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

struct Runs<'a, B: Backend> {
    case: &'a Case,
    backend: &'a mut B,
    kernel: B::Kernel,
    rigour: Rigour,
    /// The first output in each layout.
    right: Vec<ArcArray2<f32>>,
    note: Option<&'static str>,
}

impl<B: Backend> Runs<'_, B> {
    fn all(&mut self, settings: impl Iterator<Item = Setting>) -> Result<Tested, Stop> {
        for (index, setting) in settings.enumerate() {
            let (output, trespass) = match self.once(setting) {
                Err(Stop::Error(BackendError::Unsupported)) if setting.is_strided => {
                    self.note = Some("views with a stride are not supported, so they were not tested");
                    continue;
                }
                other => other?,
            };
            let differs = |earlier: &ArcArray2<f32>| first_change(earlier, &output).is_some();
            if self.right.iter().all(differs) {
                match self.case.judge(&output) {
                    Ruling::Wrong(fault) => {
                        let fault = self.explain(*fault, &output, index, setting)?;
                        return Ok(Tested::Failed(Box::new(fault), Some(output)));
                    }
                    Ruling::Unjudged => return Ok(Tested::Unjudged),
                    Ruling::Right => {}
                }
            }
            let unsteady = (self.rigour.is_bit_exact && self.right.first().is_some_and(differs)).then(|| {
                let pattern = format!("run {} differs from the first", index + 1);
                self.case.wrong_memory("not-bit-exact", DIFFERS, pattern)
            });
            if let Some(fault) = trespass.or(unsteady) {
                return Ok(Tested::Failed(Box::new(fault), None));
            }
            if index < 2 {
                self.right.push(output);
            } else if self.right.get(index % 2).is_some_and(differs) {
                self.note = Some(DIFFERS);
            }
        }
        Ok(Tested::Passed { output: self.right.swap_remove(0), note: self.note })
    }

    fn once(&mut self, setting: Setting) -> Result<(ArcArray2<f32>, Option<Fault>), Stop> {
        let (output, trespass) = catching(|| memory::run(self.backend, &self.kernel, self.case, setting))?;
        // A mistake is made in every row, which for a long cache would take minutes.
        let run = self.case.as_run().filter(|_| self.case.cached == 0);
        let planted = self.rigour.mistake.zip(run).and_then(|(mistake, run)| run.with_mistake(mistake, &[]));
        Ok((planted.map_or(output, Into::into), trespass))
    }

    /// Adds what the memory around a wrong output, and the other runs, say about it.
    fn explain(
        &mut self,
        fault: Fault,
        output: &ArcArray2<f32>,
        run: usize,
        setting: Setting,
    ) -> Result<Fault, Stop> {
        // A right value may equal the sentinel by chance, but then it is not the worst.
        let is_unwritten = fault.worst.as_ref().is_some_and(|worst| worst.got == SENTINEL);
        let mut is_right =
            |setting| self.once(setting).map(|(output, _)| matches!(self.case.judge(&output), Ruling::Right));
        Ok(if run >= 2 || is_right(setting)? {
            caused_by(
                fault,
                "race",
                "the same input gives a right result in another run, as with a race or state left by an earlier call",
            )
        } else if is_unwritten {
            let unwritten = output.iter().filter(|&&y| y == SENTINEL).count();
            caused_by(
                fault,
                "unwritten",
                &format!("{} of the output never written", count(unwritten, "value")),
            )
        } else if output.iter().any(|y| y.is_nan()) && is_right(Setting { poison: 0.0, ..setting })? {
            let text = "the kernel reads outside its inputs, or what nothing has written: it is right with zeros there, and wrong with NaN";
            caused_by(fault, "reads-outside-input", text)
        } else if setting.is_strided {
            caused_by(
                fault,
                "offset-or-stride",
                "it is wrong only where views have an odd offset and a stride wider than a row",
            )
        } else {
            fault
        })
    }
}
