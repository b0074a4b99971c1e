//! The op suite: each op on its own, in each weight format, on the cases where kernels tend to break.
//!
//! A `Trial` tests one op in one format. The op's file in `ops` lists its cases, and gives the ranges for
//! `random` ones. Each starts as a `CaseSpec` of a few numbers, which the trial expands into a [`Case`] with
//! weights and inputs. `run` tests those on a backend, and has `shrink` lower the numbers of one that fails.
//! In place of one that the backend declines, it tests the `nearest` that the backend takes.

#[cfg(feature = "trials")]
mod cargo_test;
mod emit;
mod fill;
mod formula;
mod nearest;
mod ops;
mod random;
mod replay;
mod report;
mod run;
mod seed;
mod sequences;
mod shape;
mod shrink;
mod spec;
mod steps;
mod trial;
mod weights;

use std::path::PathBuf;
use std::sync::Arc;

use layerdiff_core::{Allow, Precision, Rounding};
use layerdiff_judge::Mistake;
use layerdiff_model::Model;
pub use replay::assert_case;
pub use report::{SuiteInput, SuiteReport, SuiteRun, TrialOutcome};
use seed::Seed;
use shape::Shape;
use spec::CaseSpec;
use trial::Trial;
pub use weights::WeightRange;

pub use crate::weight_format::WeightFormat;

use crate::case::TestOptions;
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
    shapes: Vec<String>,
    precisions: Vec<Precision>,
    allow: Allow,
    random_cases: Option<usize>,
    seed: u64,
    options: TestOptions,
    model: Option<Arc<[Trial]>>,
    folder: Option<PathBuf>,
    stops_at_first_fault: bool,
}

impl Default for Suite {
    fn default() -> Self {
        Self {
            filters: Vec::new(),
            shapes: Vec::new(),
            precisions: Precision::ALL.into(),
            allow: Allow::default(),
            random_cases: None,
            seed: 0,
            options: TestOptions::default(),
            model: None,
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

    /// Tests these sizes in place of the usual cases, as in `inputs=5120,outputs=1024,tokens=7`. Calls add up.
    ///
    /// A shape is for the trials that have all of [its names](Self::size_names), and trials with no shape are left out. A
    /// size that it does not name is that of the trial's first case. A shape that fits no trial is an error of the run.
    pub fn shape(mut self, sizes: &str) -> Self {
        self.shapes.push(sizes.to_owned());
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
        self.options.repeats = count;
        self
    }

    /// Requires the same bits from every run of a case. Otherwise each run only has to be right.
    pub fn bit_exact(mut self) -> Self {
        self.options.is_bit_exact = true;
        self
    }

    /// Tests the ops of `model`, with its own shapes and weights, in place of the usual trials.
    pub fn model(self, model: &Model) -> Self {
        Self { model: Some(Trial::of_model(model.graph(), &ops::all()).into()), ..self }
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
        self.options.mistake = Some(mistake);
        self
    }

    /// The names of its trials.
    pub fn names(&self) -> Result<Vec<String>, Error> {
        Ok(self.chosen()?.into_iter().map(|trial| trial.name).collect())
    }

    /// For each of its trials, the name and the sizes that a [shape](Self::shape) can give.
    pub fn size_names(&self) -> Result<Vec<(String, Vec<&'static str>)>, Error> {
        Ok(self.chosen()?.iter().map(|trial| (trial.name.clone(), shape::names_in(trial))).collect())
    }

    /// Each case of each trial, made when it is asked for. Those with several sequences come only if a filter names `paged`
    /// or `batched`, as a program that reads cases has to know about parents for them.
    pub fn cases(&self) -> Result<impl Iterator<Item = Case>, Error> {
        Ok(self.cases_and_requirements()?.map(|(case, _)| case))
    }

    /// The [cases](Self::cases), each with the [requirement](Trial::requirement) that it meets.
    fn cases_and_requirements(&self) -> Result<impl Iterator<Item = (Case, Option<String>)>, Error> {
        let is_named = |filter: &String| {
            [sequences::PAGED, sequences::BATCHED].iter().any(|end| filter.trim().ends_with(end))
        };
        let is_asked_for = move |trial: &Trial| {
            !trial.has_sequences
                || self.filters.iter().any(|filter| is_named(filter) && trial.matches(filter))
        };
        Ok(self.chosen()?.into_iter().filter(is_asked_for).flat_map(move |trial| {
            let specs = Vec::from_iter(self.specs(&trial));
            specs.into_iter().map(move |spec| (trial.case(&spec, self.allow), trial.requirement(&spec)))
        }))
    }

    /// The trials that the filters name.
    fn chosen(&self) -> Result<Vec<Trial>, Error> {
        let mut trials = self.model.as_deref().map_or_else(ops::all, <[_]>::to_vec);
        if let Some(idle) = self.filters.iter().find(|name| !trials.iter().any(|trial| trial.matches(name))) {
            return Err(Error::NoTrial(idle.clone()));
        }
        trials.retain(|trial| self.filters.is_empty() || self.filters.iter().any(|name| trial.matches(name)));
        if self.shapes.is_empty() {
            return Ok(trials);
        }
        let shapes = self.shapes.iter().map(|text| Shape::parse(text).map(Arc::new));
        shape::trials_of(&shapes.collect::<Result<Vec<_>, _>>()?, &trials, &self.filters)
    }

    /// The listed cases of `trial` in each precision, and then its random ones.
    fn specs<'a>(&'a self, trial: &'a Trial) -> impl Iterator<Item = CaseSpec> + 'a {
        let seed = trial.name.bytes().fold(Seed(self.seed), |seed, byte| seed.at(byte.into()));
        let listed = self.precisions.iter().flat_map(move |&precision| {
            let listed = trial.listed.iter().cloned().enumerate();
            listed.map(move |(index, spec)| trial.fit(CaseSpec { precision, seed: seed.at(index), ..spec }))
        });
        // A model's matrices are large, as a user's shapes may be, and little else could vary.
        let has_own_sizes = self.model.is_some() || !self.shapes.is_empty();
        let count = self.random_cases.unwrap_or(if has_own_sizes { 0 } else { 8 });
        let random = random::specs(trial, &self.precisions, seed).take(count).enumerate();
        listed.chain(random.map(|(index, spec)| shape::random_case(trial, index, spec)))
    }
}
