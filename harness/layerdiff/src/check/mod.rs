//! Runs the same tokens through backends, and judges or records every op.

mod backend_run;
mod inject;

use std::path::Path;

use layerdiff_core::{Backend, Precision, Rounding, Schedule};
use layerdiff_judge::{Judge, Observation, Settings};
use layerdiff_model::Model;
use layerdiff_report::{Evidence, Gap, Ignore, ModelInput, ModelRun};
use layerdiff_trace::logits::LOGITS;
use layerdiff_trace::{Metadata, Recorded, TraceWriter};
use ndarray::ArcArray2;

use self::backend_run::BackendRun;
pub use self::inject::Injection;
use crate::executor::{Batch, Executor, Policy, Source, check_positions, row_major};
use crate::input::{check_vocabulary, input_notes, with_other_sequences};
use crate::judged_run::JudgedRun;
use crate::progress::SILENT;
use crate::{Case, Error, Input, Progress, Report, Run};

/// A model, an input and a precision to run on backends.
#[derive(Clone)]
pub struct Check<'a> {
    pub(crate) model: &'a Model,
    schedule: Option<Schedule>,
    pub(crate) settings: Settings,
    injection: Option<Injection>,
    pub(crate) ignore: Ignore,
    pub(crate) has_drift: bool,
    pub(crate) progress: Progress<'a>,
}

impl<'a> Check<'a> {
    /// A check of `model` in f32, on the default [`Input`] and then on steps with several sequences.
    pub fn new(model: &'a Model) -> Self {
        Self {
            model,
            schedule: None,
            settings: Settings::default(),
            injection: None,
            ignore: Ignore::default(),
            has_drift: true,
            progress: SILENT,
        }
    }

    /// Runs these steps. [`Input::schedule`] makes them.
    #[must_use]
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// Rounds the result of every op to `precision`.
    #[must_use]
    pub fn activations(mut self, precision: Precision) -> Self {
        self.settings.precision = precision;
        self
    }

    /// Declares a rounding that the backends do on purpose.
    #[must_use]
    pub fn allow(mut self, rounding: Rounding) -> Self {
        self.settings.allow = self.settings.allow.with(rounding);
        self
    }

    /// Leaves out the taps of a whole [engine](Self::run_engine) that match `pattern`: see [`Verify::ignore`](crate::Verify::ignore).
    #[must_use]
    pub fn ignore(self, pattern: &str) -> Self {
        Self { ignore: self.ignore.with(pattern), ..self }
    }

    /// Plants a fault in each backend.
    #[must_use]
    pub fn inject(self, injection: Injection) -> Self {
        Self { injection: Some(injection), ..self }
    }

    /// Whether to measure drift and compare predictions, as is the default. That takes a run of the reference,
    /// which is about a quarter of the time, and it never changes the verdict.
    #[must_use]
    pub fn drift(self, has_drift: bool) -> Self {
        Self { has_drift, ..self }
    }

    /// Tells `progress` how far the work has come.
    #[must_use]
    pub fn progress(self, progress: Progress<'a>) -> Self {
        Self { progress, ..self }
    }

    /// Judges every op on one backend.
    pub fn run(&self, backend: impl Backend) -> Result<Report, Error> {
        self.run_all(vec![backend])
    }

    /// Judges every op on each backend. [`AnyBackend`](crate::AnyBackend) lets them differ in type.
    pub fn run_all<B: Backend>(&self, backends: Vec<B>) -> Result<Report, Error> {
        let (graph, schedule) = (self.model.graph(), self.with_serving(self.checked_schedule()?));
        let (mut baseline, joined) = (Executor::baseline(graph, &schedule), schedule.joined());
        let start = |backend: B| {
            let (evidence, mut run) = (self.evidence(&backend), self.start(backend, &schedule));
            run.may_fuse = true;
            (evidence, run, JudgedRun::new(graph, Judge::new(graph, &schedule, self.settings)))
        };
        let mut runs: Vec<_> = backends.into_iter().map(start).collect();
        let batches = Batch::all(graph, &schedule);
        let (mut done, total, has_drift) = (0, batches.len() * runs.len(), self.has_drift);
        for batch in &batches {
            let mut expected: Option<ArcArray2<f32>> = None;
            for (_, run, judged) in &mut runs {
                let outputs =
                    graph.nodes[batch.block.nodes.clone()].iter().zip(run.outputs(batch, &schedule)?);
                let observations: Vec<_> =
                    outputs.map(|(node, output)| self.observation(node.name(), output)).collect();
                judged.add(batch, &observations, || {
                    if has_drift && expected.is_none() {
                        expected = Some(baseline.block_output(batch, &joined)?);
                    }
                    Ok(expected.clone())
                })?;
                done += 1;
                (self.progress)(done, total);
            }
        }
        let runs = runs.into_iter().map(|(mut evidence, mut run, judged)| {
            let figures = judged.finish(&mut evidence, &schedule);
            evidence
                .faults
                .iter_mut()
                .for_each(|fault| Case::observe_weights_of(run.executor.backend_mut(), fault));
            self.conclude(evidence, ModelRun { filled_in: run.executor.filled_in(), ..figures })
        });
        let input = ModelInput::new(self.model.name(), &schedule);
        Ok(Report::new(input, runs.collect(), input_notes(&schedule, self.model)))
    }

    /// What is known of a run on `backend` before it starts.
    pub(crate) fn evidence(&self, backend: &impl Backend) -> Evidence {
        let Settings { precision, allow } = self.settings;
        let mut evidence = Evidence::of_backend(backend.describe(), backend.is_gpu());
        evidence.coverage.precisions.insert(precision);
        Evidence { precision: Some(precision), allow, ..evidence }
    }

    pub(crate) fn conclude(&self, mut evidence: Evidence, figures: ModelRun) -> Run {
        if evidence.coverage.ops.is_empty() && !figures.filled_in.is_empty() {
            let reason =
                "the backend has a kernel for none of this model's ops; choose a model that has them";
            evidence.gaps.insert(0, Gap::new(reason));
        }
        evidence.conclude(&self.ignore, figures)
    }

    /// Writes the output of every op on `backend` to a trace. Nothing is judged.
    pub fn record(&self, backend: impl Backend, path: &Path) -> Result<(), Error> {
        layerdiff_trace::check_outputs(&[path], &[Path::new(self.model.name())])?;
        let (graph, schedule) = (self.model.graph(), self.checked_schedule()?);
        let allow = self.settings.allow.iter().map(|rounding| rounding.name().to_owned()).collect();
        let metadata = Metadata { engine: Some(backend.describe().to_string()), allow, rank: None };
        let mut run = self.start(backend, &schedule);
        let mut taps: Vec<(&str, usize)> = graph.nodes.iter().map(|node| (node.name(), node.width)).collect();
        if let Some(last) = taps.last_mut() {
            last.0 = LOGITS;
        }
        let mut writer = TraceWriter::create(path, &metadata, &schedule, self.settings.precision, &taps)?;
        let batches = Batch::all(graph, &schedule);
        for (index, batch) in batches.iter().enumerate() {
            for (id, (_, values)) in batch.block.nodes.clone().zip(run.outputs(batch, &schedule)?) {
                writer.append(id, &row_major(&values))?;
            }
            (self.progress)(index + 1, batches.len());
        }
        Ok(writer.finish()?)
    }

    pub(crate) fn start<B: Backend>(&self, backend: B, schedule: &Schedule) -> BackendRun<'_, B> {
        let (graph, precision) = (self.model.graph(), self.settings.precision);
        let executor = Executor::new(graph, backend, precision, Policy::Stream, schedule.positions());
        BackendRun::new(executor, self.injection.as_ref())
    }

    pub(crate) fn checked_schedule(&self) -> Result<Schedule, Error> {
        self.injection.iter().try_for_each(|injection| injection.check_against(self.model.graph()))?;
        let schedule = self.schedule.clone().map_or_else(|| Input::default().schedule(self.model), Ok)?;
        if schedule.rows() == 0 {
            return Err(Error::NoTokens);
        } else if schedule.has_gaps() || schedule.steps.iter().any(|step| step.tokens.is_empty()) {
            return Err(Error::BrokenSchedule);
        }
        check_vocabulary(&schedule, self.model.graph())?;
        check_positions(self.model.graph(), schedule.positions())?;
        Ok(schedule)
    }

    /// `schedule` and, if that is the default one, steps with several sequences after it.
    pub(crate) fn with_serving(&self, schedule: Schedule) -> Schedule {
        if self.schedule.is_some() { schedule } else { with_other_sequences(&schedule, self.model.graph()) }
    }

    fn observation(&self, name: &str, (source, values): (Source, ArcArray2<f32>)) -> Observation {
        let present = vec![true; values.nrows()];
        let recorded =
            Recorded { name: name.to_owned(), precision: self.settings.precision, values, present };
        match source {
            Source::Backend => recorded.into(),
            Source::Reference | Source::Caller => Observation::given(recorded),
            Source::Fused => Observation::fused(),
        }
    }
}
