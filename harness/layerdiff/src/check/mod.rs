//! Runs the same tokens through backends, and judges or records every op.

mod backend_run;
mod inject;
mod kernel_faults;
mod usage;

use std::path::Path;

use layerdiff_core::{Backend, Precision, Rounding, Schedule};
use layerdiff_judge::{Judge, Observation, Settings};
use layerdiff_model::Model;
use layerdiff_report::{Evidence, Gap, Ignore, ModelInput, ModelRun};
use layerdiff_trace::logits::LOGITS;
use layerdiff_trace::{Metadata, Recorded, TraceWriter};
use ndarray::ArcArray2;

use self::backend_run::{BackendRun, NodeOutput};
pub use self::inject::Injection;
use self::kernel_faults::KernelFaults;
use crate::executor::{Batch, Executor, Policy, Source, check_positions, row_major};
use crate::input::{check_vocabulary, input_notes, with_other_sequences};
use crate::judged_run::{JudgedRun, cover_nodes};
use crate::progress::SILENT;
use crate::weight_format::trial_name;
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

    /// Whether to measure drift and compare predictions, as is the default. That never changes the verdict. It takes a
    /// run of the reference, which is about a quarter of the time, unless the first backend is the cpu backend in f32.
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
    ///
    /// The reference runs the ops and the steps that the backend declines. [`Report::covers`] says whether a kernel ran.
    pub fn run(&self, backend: impl Backend) -> Result<Report, Error> {
        self.run_all(vec![backend])
    }

    /// Judges every op on each backend. [`AnyBackend`](crate::AnyBackend) lets them differ in type.
    pub fn run_all<B: Backend>(&self, backends: Vec<B>) -> Result<Report, Error> {
        let (graph, schedule) = (self.model.graph(), self.with_serving(self.checked_schedule()?));
        let start = |backend: B| {
            let (evidence, settings) = (self.evidence(&backend), self.settings_for(&backend));
            let mut run = self.start(backend, &schedule);
            run.executor.go_on_after_faults();
            run.kernel_faults = Some(KernelFaults::new(graph, &schedule, settings));
            (evidence, run, JudgedRun::new(graph, Judge::new(graph, &schedule, settings)))
        };
        let first_is_baseline = backends.first().is_some_and(B::is_baseline)
            && self.settings.precision == Precision::F32
            && self.injection.is_none();
        let mut baseline = (!first_is_baseline).then(|| Executor::baseline(graph, &schedule));
        let joined = schedule.joined();
        let mut runs: Vec<_> = backends.into_iter().map(start).collect();
        let batches = Batch::all(graph, &schedule);
        let (mut done, total, mut in_baseline) = (0, batches.len() * runs.len(), 0);
        for (index, batch) in batches.iter().enumerate() {
            let mut expected: Option<ArcArray2<f32>> = None;
            for (_, run, judged) in &mut runs {
                let outputs =
                    graph.nodes[batch.block.nodes.clone()].iter().zip(run.outputs(batch, &schedule)?);
                let observations: Vec<_> =
                    outputs.map(|(node, output)| self.observation(node.name(), output)).collect();
                // Only an output of the backend's has a drift. So the baseline waits for one, and may never run.
                let output = observations.last().and_then(Observation::output).filter(|_| self.has_drift);
                judged.add(batch, &observations, || {
                    if let Some(baseline) = baseline.as_mut().filter(|_| output.is_some()) {
                        while in_baseline <= index {
                            expected = Some(baseline.block_output(&batches[in_baseline], &joined)?);
                            in_baseline += 1;
                        }
                    } else if expected.is_none() {
                        expected = output.map(|output| output.values.clone());
                    }
                    Ok(expected.clone())
                })?;
                if let Some(faults) = &mut run.kernel_faults {
                    faults.after(batch, judged.has_failed(batch.block));
                    if faults.nodes().any(|id| batch.block.nodes.contains(&id)) {
                        judged.mark_failed(batch.block);
                    }
                }
                done += 1;
                (self.progress)(done, total);
            }
        }
        let runs = runs.into_iter().map(|(mut evidence, mut run, judged)| {
            let figures = judged.finish(&mut evidence, &schedule);
            let mut covered = figures.judged_nodes.clone();
            if let Some(faults) = run.kernel_faults.take() {
                covered.extend(faults.nodes());
                faults.finish(&mut evidence);
            }
            cover_nodes(&mut evidence.coverage, graph, covered.iter().copied());
            // A fused kernel is listed as itself, and not as its ops, which may have kernels of their own.
            let kernel =
                |id| run.usage.kernel_of(id).map_or_else(|| trial_name(&graph.nodes[id].op), str::to_owned);
            evidence.coverage.ops = covered.into_iter().map(kernel).collect();
            evidence
                .faults
                .iter_mut()
                .for_each(|fault| Case::observe_weights_of(run.executor.backend_mut(), fault));
            self.conclude(evidence, &run, figures)
        });
        let input = ModelInput::new(self.model.name(), &schedule);
        Ok(Report::new(input, runs.collect(), input_notes(&schedule, self.model)))
    }

    /// What is known of a run on `backend` before it starts.
    pub(crate) fn evidence(&self, backend: &impl Backend) -> Evidence {
        let Settings { precision, allow } = self.settings_for(backend);
        let mut evidence = Evidence::of_backend(backend.describe(), backend.is_gpu());
        evidence.coverage.precisions.insert(precision);
        Evidence { precision: Some(precision), allow, ..evidence }
    }

    /// The check's settings, with the roundings that `backend` declares itself.
    fn settings_for(&self, backend: &impl Backend) -> Settings {
        let allow = self.settings.allow.iter().chain(backend.roundings().iter()).collect();
        Settings { allow, ..self.settings }
    }

    /// The verdict on `run`, with what its backend left to the reference.
    pub(crate) fn conclude<B: Backend>(
        &self,
        mut evidence: Evidence,
        run: &BackendRun<B>,
        figures: ModelRun,
    ) -> Run {
        if evidence.coverage.ops.is_empty() && !run.usage.has_run() {
            let reason = if run.usage.has_declined() {
                "the backend declined every call, so none of its kernels ran; choose steps and a type that they take"
            } else {
                "the backend has a kernel for none of this model's ops; choose a model that has them"
            };
            // The judge's own remedy for a run in which nothing was judged is meant for a trace.
            evidence.gaps = vec![Gap::new(reason)];
        }
        evidence.warnings.splice(..0, run.usage.notes());
        evidence.conclude(&self.ignore, ModelRun { filled_in: run.filled_in(), ..figures })
    }

    /// Writes the output of every op on `backend` to a trace. Nothing is judged.
    pub fn record(&self, backend: impl Backend, path: &Path) -> Result<(), Error> {
        layerdiff_trace::check_outputs(&[path], &[Path::new(self.model.name())])?;
        let (graph, schedule) = (self.model.graph(), self.checked_schedule()?);
        let allow =
            self.settings_for(&backend).allow.iter().map(|rounding| rounding.name().to_owned()).collect();
        let metadata = Metadata { engine: Some(backend.describe().to_string()), allow, rank: None };
        let mut run = self.start(backend, &schedule);
        let mut taps: Vec<(&str, usize)> = graph.nodes.iter().map(|node| (node.name(), node.width)).collect();
        if let Some(last) = taps.last_mut() {
            last.0 = LOGITS;
        }
        let mut writer = TraceWriter::create(path, &metadata, &schedule, self.settings.precision, &taps)?;
        let batches = Batch::all(graph, &schedule);
        for (index, batch) in batches.iter().enumerate() {
            for (id, NodeOutput { values, .. }) in
                batch.block.nodes.clone().zip(run.outputs(batch, &schedule)?)
            {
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

    fn observation(&self, name: &str, output: NodeOutput) -> Observation {
        let NodeOutput { source, values, own_rows } = output;
        // Later ops read the reference's rows too, but only the backend's are judged.
        let present = if source == Source::Backend { own_rows } else { vec![true; values.nrows()] };
        let recorded =
            Recorded { name: name.to_owned(), precision: self.settings.precision, values, present };
        match source {
            Source::Backend => recorded.into(),
            Source::Reference | Source::Caller => Observation::given(recorded),
            Source::Fused => Observation::fused(),
        }
    }
}

impl Report {
    /// Whether any run judged the kernel with this name, or found it to fault. A kernel that the model does not need, or
    /// that declined every call, is not covered.
    ///
    /// Kernels have the names of the op suite's trials, such as `rms_norm`, `matmul::q4_k` or `fused::add_norm`. An op's
    /// name alone stands for any of its formats.
    pub fn covers(&self, kernel: &str) -> bool {
        let mut covered = self.runs.iter().flat_map(|run| &run.coverage.ops);
        covered.any(|name| {
            name.strip_prefix(kernel).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
        })
    }
}
