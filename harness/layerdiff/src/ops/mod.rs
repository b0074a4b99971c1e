//! The op suite: each op on its own, in each weight format, on the cases where kernels tend to break.

mod error;
mod exchange;
mod format;
#[cfg(feature = "trials")]
mod harness;
mod listed;
mod noise;
mod recipe;
mod replay;
mod report;
mod run;
mod search;
mod settings;
mod trial;
mod values;

use std::path::PathBuf;
use std::sync::Arc;

pub use error::OpsError;
pub use format::WeightRange;
use layerdiff_core::{Allow, Precision, Rounding};
use layerdiff_gpu::KernelFile;
use layerdiff_judge::Mistake;
use layerdiff_model::Model;
pub use replay::assert_case;
pub use report::{SuiteInput, SuiteReport, SuiteRun, TrialOutcome};
use trial::Trial;

use crate::case::Rigour;
use crate::{Case, Error};

/// Where failures are saved unless another folder is named.
pub const CASES_FOLDER: &str = "layerdiff-cases";

/// Tests each op that a backend has a kernel for, and shrinks and saves what fails.
///
/// ```
/// use layerdiff::{Cpu, Suite};
///
/// Suite::default().only("rms_norm").only("matmul::q4_k").run(Cpu)?.assert_passed();
/// # Ok::<(), layerdiff::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Suite {
    filters: Vec<String>,
    precisions: Vec<Precision>,
    allow: Allow,
    random_cases: Option<usize>,
    seed: u64,
    rigour: Rigour,
    model: Option<Arc<[Trial]>>,
    kernels: Vec<KernelFile>,
    folder: Option<PathBuf>,
    stops_at_first_fault: bool,
}

impl Default for Suite {
    fn default() -> Self {
        Self {
            filters: Vec::new(),
            precisions: Precision::ALL.into(),
            allow: Allow::default(),
            random_cases: None,
            seed: 0,
            rigour: Rigour::default(),
            model: None,
            kernels: Vec::new(),
            folder: Some(CASES_FOLDER.into()),
            stops_at_first_fault: false,
        }
    }
}

impl Suite {
    /// Keeps the trials of an op (`matmul`), of a format (`q4_k`) or of both (`matmul::q4_k`). Calls add up.
    ///
    /// A backend that has a kernel for none of one filter's trials does not pass.
    pub fn only(mut self, filter: &str) -> Self {
        self.filters.push(filter.to_owned());
        self
    }

    /// Tests these types of activation, in place of all three. An empty list changes nothing.
    pub fn activations(mut self, precisions: &[Precision]) -> Self {
        if !precisions.is_empty() {
            self.precisions = Precision::ALL.into_iter().filter(|each| precisions.contains(each)).collect();
        }
        self
    }

    /// Declares a rounding that the backend does on purpose.
    pub fn allow(self, rounding: Rounding) -> Self {
        Self { allow: self.allow.with(rounding), ..self }
    }

    /// Runs this many random cases in each trial, in place of 8, after the listed ones.
    pub fn random_cases(self, count: usize) -> Self {
        Self { random_cases: Some(count), ..self }
    }

    /// Draws other values and other random cases.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs each case this many times in each of its two layouts, in place of twice. More find rarer races.
    pub fn repeats(mut self, count: usize) -> Self {
        self.rigour.repeats = count;
        self
    }

    /// Requires the same bits from every run of a case. Otherwise each run only has to be right.
    pub fn bit_exact(mut self) -> Self {
        self.rigour.is_bit_exact = true;
        self
    }

    /// Tests the ops of `model`, with its own shapes and weights, in place of the usual trials.
    pub fn model(self, model: &Model) -> Self {
        Self { model: Some(Trial::of_model(model.graph()).into()), ..self }
    }

    /// Keeps the trials that run one of these files. It is an error if one of them would not run.
    pub fn reaching(self, kernels: &[KernelFile]) -> Self {
        Self { kernels: kernels.to_vec(), ..self }
    }

    /// Saves failures in `folder`, in place of [`CASES_FOLDER`]. With `None`, they are shrunk and not saved.
    pub fn save_in(self, folder: Option<PathBuf>) -> Self {
        Self { folder, ..self }
    }

    /// Ends a run at its first fault, and neither shrinks nor saves that.
    pub fn fail_fast(self) -> Self {
        Self { stops_at_first_fault: true, ..self }
    }

    /// Plants a mistake in every case that it changes, to show what a failure looks like.
    pub fn inject(mut self, mistake: &'static Mistake) -> Self {
        self.rigour.mistake = Some(mistake);
        self
    }

    /// The names of its trials.
    pub fn names(&self) -> Result<Vec<String>, Error> {
        Ok(self.chosen()?.into_iter().map(|trial| trial.name).collect())
    }

    /// Each case of each trial, made when it is asked for.
    pub fn cases(&self) -> Result<impl Iterator<Item = Case>, Error> {
        Ok(self.chosen()?.into_iter().flat_map(move |trial| {
            let recipes = Vec::from_iter(self.recipes(&trial));
            recipes.into_iter().map(move |recipe| self.case(&trial, &recipe))
        }))
    }
}
