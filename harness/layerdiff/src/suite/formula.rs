//! Tests a kernel for an op that layerdiff does not have, against the graph of a plain torch function.
//!
//! Python reads that graph anew at each case's sizes, and it becomes the case's run of ops. So the kernel is judged as a
//! fused one is, whether or not it rounds between those ops.

use layerdiff_core::{Backend, BackendError, Op, Precision, Stage};
use layerdiff_report::wording::{count, grouped};

use super::Suite;
use super::fill::{Fill, ORDINARY, OUTLIERS, POSITIVE, SMALL, WIDE};
use super::random::MAX_SIZES;
use super::report::{SuiteReport, SuiteRunBuilder};
use super::shrink::shrink;
use super::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use super::trial::Trial;
use crate::case::{CaseResult, NotPassed, SavedFault, note_saved};
use crate::python::{Captured, FormulaInfo};
use crate::{Case, Error, Fault, PythonFunction};

/// Between −100 and 100, where an exponential overflows in every type unless a kernel takes care.
static STEEP: Fill = Fill(|at| at.within(100.0));
static FILLS: [&Fill; 6] = [&ORDINARY, &POSITIVE, &SMALL, &OUTLIERS, &WIDE, &STEEP];
/// By the number of a formula's sizes, their values in most listed cases, and the most that a random case gives each.
const USUAL: [(&[usize], usize); 5] =
    [(&[], 1), (&[132], 600), (&[20, 34], 80), (&[6, 10, 18], 24), (&[4, 6, 8, 10], 12)];
/// The values that each size takes in turn, while the others are small.
const LARGE: [usize; 2] = [257, 4100];
/// The weights of a case come from one of this many seeds, which its name holds.
const WEIGHT_SEEDS: usize = 1000;
const MISREAD: &str = "the formula does not compute the graph that was read from it, as when it depends on the \
                       number of tokens or rounds on purpose; write it in plain arithmetic";
const NO_ANSWER: &str = "cases with no right answer count as declined, as where the formula gives NaN, leaves the \
                         type's range or chooses among ties";

/// The sizes of a formula, in the order of their names.
#[derive(Clone, Debug)]
struct FormulaShape(Vec<usize>);

impl CaseShape for FormulaShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        let (_, most) = USUAL[self.0.len()];
        // Their names are known only to Python, and no shape is given by them.
        self.0.iter_mut().map(|size| ("size", size, 1..=most)).collect()
    }

    /// This only stands in until Python has read the graph.
    fn build(&self, _: &Draw) -> Computation {
        Computation::of(Op::Scale(1.0), &[1])
    }
}

fn trial(formula: &FormulaInfo) -> Trial {
    let count = formula.sizes.len();
    let usual = case(FormulaShape(USUAL[count].0.to_vec()));
    let mut cases = Vec::from_iter(usual.clone().widths(&[24]).each_fill(&FILLS));
    cases.extend([usual.clone(), usual.widths(&[65]), case(FormulaShape(vec![1; count])).widths(&[2])]);
    for (index, large) in (0..count).flat_map(|index| LARGE.map(|large| (index, large))) {
        let shape = FormulaShape((0..count).map(|each| if each == index { large } else { 3 }).collect());
        cases.extend(case(shape).widths(&[5]).each_fill(&FILLS[..2]));
    }
    Trial::new(&FILLS, cases).named(&formula.name)
}

/// What Python needs to make a case's weights and graph again.
struct Recipe {
    sizes: Vec<usize>,
    seed: usize,
}

impl Recipe {
    fn of(spec: &CaseSpec) -> Self {
        let sizes = spec.sizes().into_iter().map(|(_, size)| size).collect();
        Self { sizes, seed: spec.seed.below(WEIGHT_SEEDS) }
    }

    /// The name of a saved case, such as `gated_norm::33x4::17`.
    fn name(&self, formula: &FormulaInfo) -> String {
        let sizes = Vec::from_iter(self.sizes.iter().map(usize::to_string)).join("x");
        format!("{}::{sizes}::{}", formula.name, self.seed)
    }

    fn from_name(name: &str) -> Option<Self> {
        let mut parts = name.rsplit("::");
        let (seed, sizes) = (parts.next()?.parse().ok()?, parts.next()?.split_terminator('x'));
        Some(Self { sizes: sizes.map(|size| size.parse().ok()).collect::<Option<_>>()?, seed })
    }
}

impl Suite {
    /// Holds a Python function against its formula, on the suite's own cases or else on a `saved` one.
    pub fn run_formula(
        &self,
        python: &mut PythonFunction,
        saved: Option<&Case>,
    ) -> Result<SuiteReport, Error> {
        let most = MAX_SIZES.min(USUAL.len() - 1);
        let formula = python.formula().filter(|formula| formula.sizes.len() <= most).cloned();
        let formula = formula.ok_or(Error::OutOfRange { what: "a formula's named sizes", least: 0, most })?;
        let (run, trial) = (SuiteRunBuilder::on(python, self.allow), trial(&formula));
        let mut runner = FormulaRunner { suite: self, python, formula, trial, run };
        let fault = match saved {
            Some(case) => runner.replay(case)?,
            None => runner.first_fault()?,
        };
        runner.run.evidence.faults.extend(fault);
        Ok(SuiteReport::of(runner.run.finish()))
    }
}

struct FormulaRunner<'a> {
    suite: &'a Suite,
    python: &'a mut PythonFunction,
    formula: FormulaInfo,
    trial: Trial,
    run: SuiteRunBuilder,
}

impl FormulaRunner<'_> {
    /// Counts the cases up to the first that fails, which it shrinks and saves.
    fn first_fault(&mut self) -> Result<Option<Fault>, Error> {
        for spec in Vec::from_iter(self.suite.specs(&self.trial)) {
            let spec = in_one_step(spec);
            let (case, result) = self.test_spec(&spec);
            let is_declined = matches!(result, Err(NotPassed::Backend(BackendError::Unsupported)));
            self.run.require(&case.name, self.trial.requirement(&spec), !is_declined);
            if let Some(mut fault) = self.count(&case, &Recipe::of(&spec), result)? {
                if !self.suite.stops_at_first_fault {
                    self.shrink_and_save(spec, &mut fault);
                }
                return Ok(Some(fault));
            }
        }
        Ok(None)
    }

    /// Only the inputs come from the file, as the function needs the weights in the form that Python draws them in.
    fn replay(&mut self, saved: &Case) -> Result<Option<Fault>, Error> {
        let name = self.formula.name.clone();
        let unfit = |cause| Error::of_backend(&name, &saved.name, cause);
        let other = || unfit(BackendError::InvalidCall("the case was saved for other shapes".to_owned()));
        let recipe = Recipe::from_name(&saved.name).filter(|it| it.sizes.len() == self.formula.sizes.len());
        let recipe = recipe.ok_or_else(other)?;
        let captured = self.capture(&recipe, saved.precision).map_err(unfit)?;
        if !saved.inputs.iter().map(|input| input.ncols()).eq(captured.widths.iter().copied()) {
            return Err(other());
        }
        let case = Case { name: name.clone(), stages: captured.stages.clone(), ..saved.clone() };
        let result = self.test(&case, &captured);
        self.count(&case, &recipe, result)
    }

    fn capture(&mut self, recipe: &Recipe, precision: Precision) -> Result<Captured, BackendError> {
        let mut captured = self.python.capture(&recipe.sizes, precision, recipe.seed)?;
        let Captured { stages, widths, .. } = &mut captured;
        // A case lays its buffers out for its last op, and gives a lone op all of its inputs in order.
        let is_plain = |Stage { op, inputs }: &Stage| {
            let is_exact = |input| op.input_precision(input, Precision::F16) != Precision::F16;
            let takes_all = inputs.iter().copied().eq(0..widths.len());
            !op.has_history() && !(0..widths.len()).any(is_exact) && (stages.len() > 2 || takes_all)
        };
        // Python ends each graph with a copy, which is kept only where the op before it cannot be the last.
        if stages.iter().nth_back(1).is_some_and(is_plain) {
            stages.pop();
        }
        Ok(captured)
    }

    fn test_spec(&mut self, spec: &CaseSpec) -> (Case, CaseResult) {
        match self.capture(&Recipe::of(spec), spec.precision) {
            Ok(captured) => {
                let shape = Computation { stages: captured.stages.clone(), widths: captured.widths.clone() };
                let case =
                    self.trial.case(&CaseSpec { shape: Box::new(shape), ..spec.clone() }, self.suite.allow);
                let result = self.test(&case, &captured);
                (case, result)
            }
            Err(cause) => (self.trial.case(spec, self.suite.allow), Err(NotPassed::Backend(cause))),
        }
    }

    /// The formula itself must pass before its graph may judge the kernel. A case with no right answer is declined.
    fn test(&mut self, case: &Case, captured: &Captured) -> CaseResult {
        let invalid = |problem: &str| NotPassed::Backend(BackendError::InvalidCall(problem.to_owned()));
        case.validate().map_err(invalid)?;
        let own = case.stays_in_range().then(|| case.judge_prepared(self.python, &captured.formula));
        match own {
            Some(Ok(_)) => case.test_prepared(self.python, &captured.kernel, self.suite.options),
            Some(Err(NotPassed::Failed(..))) => Err(invalid(MISREAD)),
            Some(Err(NotPassed::Backend(cause))) => Err(NotPassed::Backend(cause)),
            None | Some(Err(NotPassed::Unjudged)) => {
                let warnings = &mut self.run.evidence.warnings;
                warnings.extend(Some(NO_ANSWER.to_owned()).filter(|note| !warnings.contains(note)));
                Err(NotPassed::Backend(BackendError::Unsupported))
            }
        }
    }

    fn count(&mut self, case: &Case, recipe: &Recipe, result: CaseResult) -> Result<Option<Fault>, Error> {
        let place = self.describe(case, recipe);
        if let Err(NotPassed::Backend(cause @ BackendError::InvalidCall(_))) = result {
            return Err(Error::of_backend(self.python.describe(), place, cause));
        }
        let fault = self.run.count(case, result)?;
        Ok(fault.map(|fault| Fault { found_in: Some(place), op: self.formula.name.clone(), ..fault }))
    }

    fn shrink_and_save(&mut self, spec: CaseSpec, fault: &mut Fault) {
        let (trial, finest) = (self.trial.clone(), self.suite.precisions[0]);
        // A wrong value must stay a wrong value, and a misuse of memory a misuse of memory.
        let mut fails = |spec: &CaseSpec| match self.test_spec(spec).1 {
            Err(NotPassed::Failed(new, _)) => Some(new.worst.is_some() == fault.worst.is_some()),
            _ => Some(false),
        };
        let smallest = shrink(&trial, spec, finest, &mut fails);
        let (recipe, (case, result)) = (Recipe::of(&smallest), self.test_spec(&smallest));
        fault.shrunk_to = Some(self.describe(&case, &recipe));
        let output = if let Err(NotPassed::Failed(_, output)) = result { output } else { None };
        let saved =
            SavedFault { engine: self.run.engine.clone(), problem: fault.summary().to_owned(), output };
        let case = Case { name: recipe.name(&self.formula), fault: Some(saved), ..case };
        match self.suite.folder.as_ref().map(|folder| case.save(folder)) {
            None => {}
            Some(Err(error)) => self.run.evidence.warnings.push(format!("no case was saved: {error}")),
            Some(Ok(path)) => note_saved(fault, &case, &path, None),
        }
    }

    /// Such as `gated_norm in f16, 9 tokens, heads 4, dim 33`.
    fn describe(&self, case: &Case, recipe: &Recipe) -> String {
        let sizes = self.formula.sizes.iter().zip(&recipe.sizes);
        let sizes = String::from_iter(sizes.map(|(name, &size)| format!(", {name} {}", grouped(size))));
        format!("{} in {}, {}{sizes}", case.name, case.precision, count(case.schedule.rows(), "token"))
    }
}

/// A formula keeps nothing between calls, so it gets all tokens at once.
fn in_one_step(spec: CaseSpec) -> CaseSpec {
    let tokens = spec.steps.iter().map(|(_, width)| width).sum();
    spec.widths(&[tokens])
}
