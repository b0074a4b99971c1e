//! Judges every op in another engine's trace.
//!
//! [`Verify::run`] takes the judge through the model's graph with the tensors that the trace holds. Four more steps
//! keep the verdict honest: `quantized` tries the roundings that a quantized checkpoint intends,
//! `retry` tries whether a failure is only a rounding that the engine did not declare,
//! `other_model` refuses a trace of another checkpoint, and `leftovers` makes a gap of every tensor that was not judged.
//! `other_graphs` tries the graphs that a healthy engine may have followed in place of the model's.
//! `logprobs` and `greedy` judge what an engine makes of its logits. `media` takes runs with images or audio, and
//! `ranks` and `partial_sums` those that are split over several processes. `twins` allows for pages that requests share.

mod greedy;
mod inner_nodes;
mod leftovers;
mod logprobs;
mod long_rope;
mod matched;
mod media;
mod other_graphs;
mod other_model;
mod partial_sums;
mod quantized;
mod ranks;
mod retry;
mod twins;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use layerdiff_core::{Allow, Precision, Rounding, Schedule};
use layerdiff_cpu::parallel;
use layerdiff_judge::{Judge, Observation, Observer, SearchBudget, Settings};
use layerdiff_model::{Graph, Model};
use layerdiff_report::{Evidence, Gap, Ignore, ModelInput, ModelRun};
use layerdiff_trace::{Trace, TraceError};

use self::greedy::{Generated, Greedy};
use self::other_graphs::as_doubt;
use self::quantized::QuantizedRetry;
use crate::executor::{Batch, Executor, check_positions};
use crate::input::{MAX_TOKENS, check_vocabulary, input_notes};
use crate::judged_run::JudgedRun;
use crate::progress::SILENT;
use crate::{Error, Layers, Progress, Report};

/// The executor searches all its slots for each sequence of a step, so with more there is no drift.
const MAX_DRIFT_SEQUENCES: usize = 4096;

/// Holds traces against a [`Model`].
///
/// ```
/// use layerdiff::{Check, Cpu, Model, Trace, Verify};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.safetensors");
/// let model = Model::builtin();
/// // This stands in for your engine.
/// Check::new(&model).inject("rope-reversed@1".parse()?).record(Cpu, &path)?;
///
/// let report = Verify::new(&model).run(&Trace::open(&path)?)?;
/// assert_eq!(report.runs[0].faults[0].causes[0].id, "rope-reversed");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Verify<'a> {
    model: &'a Model,
    allow: Allow,
    activations: Option<Precision>,
    pub(crate) ignore: Ignore,
    layers: Layers,
    has_drift: bool,
    search: Arc<SearchBudget>,
    generated: Option<Generated>,
    progress: Progress<'a>,
}

impl<'a> Verify<'a> {
    /// Allows only the roundings that a trace itself declares.
    pub fn new(model: &'a Model) -> Self {
        Self {
            model,
            allow: Allow::default(),
            activations: None,
            ignore: Ignore::default(),
            layers: Layers::ALL,
            has_drift: true,
            generated: None,
            search: SearchBudget::new(SearchBudget::USUAL).into(),
            progress: SILENT,
        }
    }

    /// Declares a rounding that the engine does on purpose.
    #[must_use]
    pub fn allow(self, rounding: Rounding) -> Self {
        Self { allow: self.allow.with(rounding), ..self }
    }

    /// Says that the engine computes in `precision`, where the recorded tensors are too fine to show it.
    ///
    /// A trace whose values are coarser than that cannot bear it out, and is an error.
    #[must_use]
    pub fn activations(self, precision: Precision) -> Self {
        Self { activations: Some(precision), ..self }
    }

    /// Lets the run pass although taps that match `pattern` could not be judged. `*` stands for any text, and `?` for
    /// one character. Calls add up. It hides no fault, and no NaN.
    #[must_use]
    pub fn ignore(self, pattern: &str) -> Self {
        Self { ignore: self.ignore.with(pattern), ..self }
    }

    /// Tells `progress` how far the work has come.
    #[must_use]
    pub fn progress(self, progress: Progress<'a>) -> Self {
        Self { progress, ..self }
    }

    /// Judges only these layers, so that a large model can be split over jobs or machines.
    #[must_use]
    pub fn layers(self, layers: Layers) -> Self {
        Self { layers, ..self }
    }

    /// Whether to measure drift and compare predictions, as is the default. That takes a run of the reference,
    /// which is about a third of the time, and it never changes the verdict.
    #[must_use]
    pub fn drift(self, has_drift: bool) -> Self {
        Self { has_drift, ..self }
    }

    /// How long each run may look for the cause of a fault that lies behind many unrecorded ops, as with logits alone.
    /// The default is 20 seconds. It is counted in work, as two usual cores do it, so no report depends on the machine.
    #[must_use]
    pub fn search_time(self, time: Duration) -> Self {
        Self { search: SearchBudget::new(time).into(), ..self }
    }

    /// Says that the engine chose its tokens greedily, and judges those choices too. A token counts as generated if it is
    /// a step on its own, and no rollback drops it.
    #[must_use]
    pub fn greedy(self) -> Self {
        Self { generated: self.generated.or(Some(Generated::InSingleSteps)), ..self }
    }

    /// As [`greedy`](Self::greedy), where the prompt has `position` tokens and all later ones count as generated.
    #[must_use]
    pub fn generated_from(self, position: usize) -> Self {
        Self { generated: Some(Generated::From(position)), ..self }
    }

    /// Judges every op whose output `trace` holds.
    pub fn run(&self, trace: &Trace) -> Result<Report, Error> {
        if trace.metadata().rank.is_some() {
            return self.run_ranks(std::slice::from_ref(trace));
        }
        let (evidence, figures) = self.gather(trace)?;
        Ok(self.conclude(trace, evidence, figures))
    }

    /// The evidence on the taps of `trace`, and on its tokens if those were chosen greedily.
    fn gather(&self, trace: &Trace) -> Result<(Evidence, ModelRun), Error> {
        let own = self.clone().search_time(self.search.time());
        let (mut evidence, mut figures) = if self.generated.is_some() && trace.all_taps().next().is_none() {
            self.check_tokens(trace)?;
            let evidence =
                Evidence { allow: trace.declared_roundings(self.allow)?, ..Evidence::new(engine_of(trace)) };
            (Evidence { gaps: trace.unread().collect(), ..evidence }, ModelRun::default())
        } else {
            own.gather_with_logprobs(trace, Precision::F32)?
        };
        if let Some(generated) = self.generated {
            let settings = greedy::settings(&mut evidence, self.activations);
            let logits_tap = figures.logits_tap.take();
            figures.greedy = Some(
                Greedy { model: self.model, trace, generated, logits_tap, settings }.add_to(&mut evidence),
            );
        }
        Ok((evidence, figures))
    }

    /// Judges the ids that an engine has `generated` greedily after `prompt`, where nothing else was recorded.
    ///
    /// ```
    /// use layerdiff::{Input, Model, Precision, Verify};
    ///
    /// let model = Model::builtin();
    /// // This stands in for your engine.
    /// let input = Input { tokens: Some("5,6,7".parse()?), generate: 8, ..Input::default() };
    /// let ids = input.schedule(&model)?.joined().steps.remove(0).tokens;
    ///
    /// Verify::new(&model).activations(Precision::F32).run_tokens(&ids[..3], &ids[3..])?.assert_passed();
    /// # Ok::<(), layerdiff::Error>(())
    /// ```
    pub fn run_tokens(&self, prompt: &[u32], generated: &[u32]) -> Result<Report, Error> {
        if prompt.is_empty() || generated.is_empty() {
            return Err(Error::NoTokens);
        } else if prompt.len() + generated.len() > MAX_TOKENS {
            return Err(Error::TooManyTokens);
        }
        let schedule = Schedule::consecutive([prompt].into_iter().chain(generated.chunks(1)));
        check_vocabulary(&schedule, self.model.graph())?;
        let trace = Trace::from_steps(Path::new("tokens"), schedule, Vec::new());
        let mut report = self.clone().generated_from(prompt.len()).run(&trace)?;
        report.runs.iter_mut().for_each(|run| run.engine = "engine".to_owned());
        Ok(report)
    }

    /// Fails unless the model can run the tokens of `trace`.
    fn check_tokens(&self, trace: &Trace) -> Result<(), Error> {
        trace.check_replayable()?;
        check_vocabulary(trace.schedule(), self.model.graph())
            .map_err(|error| self.other_model(trace, error.to_string()))?;
        check_positions(self.model.graph(), trace.schedule().positions())
    }

    /// The inconclusive report on a `trace` of a `model` that has no graph. It gives `why`, which has the remedy.
    pub fn without_graph(model: &str, trace: &Trace, why: &Error) -> Report {
        let mut evidence = Evidence::new(engine_of(trace));
        evidence.gaps.push(Gap::new(why.to_string()));
        let run = evidence.conclude(&Ignore::default(), ModelRun::default());
        Report::new(ModelInput::new(model, trace.schedule()), vec![run], Vec::new())
    }

    /// Turns the evidence on `trace` into a verdict, and puts that in a report.
    pub(crate) fn conclude(&self, trace: &Trace, evidence: Evidence, figures: ModelRun) -> Report {
        let schedule = trace.schedule();
        let run = evidence.conclude(&self.ignore, figures);
        Report::new(
            ModelInput::new(self.model.name(), schedule),
            vec![run],
            input_notes(schedule, self.model),
        )
    }

    /// The faults, gaps and figures of `trace`. No step is held to a finer type than `finest`.
    fn gather_evidence(&self, trace: &Trace, finest: Precision) -> Result<(Evidence, ModelRun), Error> {
        self.check_tokens(trace)?;
        let with_engine_names = self.model.has_graph_from_file().then(|| trace.with_engine_names()).flatten();
        let trace = with_engine_names.as_ref().unwrap_or(trace);
        let judge = |graph: &Graph| {
            other_graphs::judge_with_best(graph, trace, |graph| self.judge_matched(graph, trace, finest))
        };
        let (mut evidence, figures) = if trace.schedule().places().any(|place| place.options.is_given) {
            media::judge_with_media(self.model, trace, judge)?
        } else {
            judge(self.model.graph())?
        };
        doubt_if_unmodelled(trace, &mut evidence);
        Ok((evidence, figures))
    }

    /// What to hold `trace` to, apart from the precision `shown` by its values.
    fn settings(&self, trace: &Trace, shown: Precision) -> Result<Settings, Error> {
        if let Some(stated) = self.activations.filter(|&stated| stated < shown) {
            return Err(Error::CoarserThanStated { trace: trace.path().to_owned(), shown, stated });
        }
        Ok(Settings {
            precision: self.activations.unwrap_or_default(),
            allow: trace.declared_roundings(self.allow)?,
        })
    }

    /// Judges `trace` under the names and in the forms that its values show.
    fn judge_matched(
        &self,
        graph: &Graph,
        trace: &Trace,
        finest: Precision,
    ) -> Result<(Evidence, ModelRun), Error> {
        let judge = |trace: &Trace| self.judge_trace(graph, trace, finest);
        matched::judge_matched(graph, &self.layers.nodes(graph)?, trace, &self.ignore, judge)
    }

    /// Judges `trace` under the names that its taps have.
    fn judge_trace(
        &self,
        graph: &Graph,
        trace: &Trace,
        finest: Precision,
    ) -> Result<(Evidence, ModelRun), Error> {
        let other_model = |sign| self.other_model(trace, sign);
        let nodes = self.layers.nodes(graph)?;
        let observer =
            Observer::new(graph, trace, trace.declared_roundings(self.allow)?)?.only(nodes.clone());
        let known = observer.known_taps();
        let (matched, unknown): (Vec<_>, Vec<_>) = trace.taps().partition(|(name, _)| known.contains(name));
        other_model::check_layers(graph, &unknown).map_err(other_model)?;

        let mut settings = self.settings(trace, observer.precisions().coarsest())?;
        settings.precision = settings.precision.max(finest);
        // An f32 run that was saved in 16 bits no longer has the exact inputs of its ops.
        let is_saved_rounded = observer.has_exact_operands()? == Some(false);
        let rounded_inputs =
            Rounding::of_inputs(observer.precisions().coarsest()).filter(|_| is_saved_rounded);
        settings.allow = rounded_inputs.into_iter().fold(settings.allow, Allow::with);

        let judge = |settings| self.judge_graph(graph, trace, &observer, settings);
        let mut judged = judge(settings)?;
        let has_doubt = !judged.0.faults.is_empty() && {
            let intended = self.model.intended_roundings()?;
            QuantizedRetry { graph, observer: &observer, intended, judge: &judge }
                .run(&mut settings, &mut judged)?
        };
        let (mut evidence, mut figures) = judged;
        if !has_doubt
            && let Some((wider, cause)) =
                retry::hidden_rounding(graph, trace, &observer, settings, &evidence)?
        {
            // The first fault is then only a doubt, and any other must also show with that rounding allowed.
            let first = evidence.faults.swap_remove(0);
            (evidence, figures) = self.judge_graph(graph, trace, &observer, wider)?;
            evidence.faults.insert(0, as_doubt(first, cause));
        }
        twins::doubt_shared_pages(graph, &observer, trace.schedule(), &mut evidence.faults)?;
        if is_saved_rounded {
            let note = "the trace keeps fewer bits than the engine computed with, so its inputs were taken as rounded";
            evidence.warnings.push(note.to_owned());
        }
        let warning =
            other_model::check_weights(graph, trace, &observer, &evidence.faults).map_err(other_model)?;
        evidence.warnings.extend(warning);
        let matched = Vec::from_iter(matched.into_iter().map(|(name, _)| name));
        leftovers::account_for(graph, &nodes, trace, &matched, &mut evidence);
        Ok((evidence, figures))
    }

    /// Takes the judge through the graph, as far as anything was recorded.
    fn judge_graph(
        &self,
        graph: &Graph,
        trace: &Trace,
        observer: &Observer,
        settings: Settings,
    ) -> Result<(Evidence, ModelRun), Error> {
        let schedule = trace.schedule();
        let mut judged =
            JudgedRun::new(graph, Judge::of_trace(observer, settings).searching(observer, &self.search));
        let (mut batches, last) = (Batch::all(graph, schedule), observer.last_recorded());
        batches.retain(|batch| Some(batch.block.nodes.start) <= last);
        // Without the earlier positions and layers, or with images or a gap in the graph, there is no baseline for the drift.
        let is_whole = !schedule.has_gaps()
            && !schedule.has_options()
            && graph.gaps.is_empty()
            && self.layers.nodes(graph)?.start == 0;
        let mut baseline = (self.has_drift && is_whole && schedule.sequences() <= MAX_DRIFT_SEQUENCES)
            .then(|| Executor::baseline(graph, schedule));
        let joined = schedule.joined();
        // Before the first tap, the judge's replay is the baseline's run too.
        let untapped =
            batches.partition_point(|batch| Some(batch.block.nodes.end) <= observer.first_recorded());
        for (index, batch) in batches.iter().enumerate() {
            if let Some(baseline) = baseline.as_mut().filter(|_| index == untapped) {
                baseline.skip(&batches[..index], &joined, |id| judged.judge.replay(id))?;
            }
            let running = baseline.as_mut().filter(|_| index >= untapped);
            let expected = || running.map(|run| run.block_output(batch, &joined)).transpose();
            judged.add(batch, &observe(observer, batch)?, expected)?;
            (self.progress)(index + 1, batches.len());
        }
        let precisions = observer.precisions().at_least(settings.precision);
        let mut evidence = evidence_of(trace, Settings { precision: precisions.coarsest(), ..settings });
        evidence.coverage.precisions.insert(precisions.finest());
        let figures = judged.finish(&mut evidence, schedule);
        Ok((evidence, figures))
    }

    fn other_model(&self, trace: &Trace, sign: String) -> Error {
        Error::OtherModel {
            trace: trace.path().to_owned(),
            model: self.model.name().to_owned(),
            evidence: sign,
        }
    }
}

fn engine_of(trace: &Trace) -> &str {
    trace.metadata().engine.as_deref().unwrap_or("trace")
}

/// What is known of the engine that wrote `trace`, before anything is judged.
fn evidence_of(trace: &Trace, Settings { precision, allow }: Settings) -> Evidence {
    let mut evidence = Evidence::new(engine_of(trace));
    evidence.coverage.precisions.insert(precision);
    Evidence { precision: Some(precision), allow, ..evidence }
}

/// Why a difference from a replay proves nothing, if the engine did something that no replay does.
fn unmodelled(trace: &Trace) -> Option<String> {
    Some(format!("the run cannot be replayed as it was: {}", trace.import_info().unmodelled.as_ref()?))
}

fn doubt_if_unmodelled(trace: &Trace, evidence: &mut Evidence) {
    let Some(doubt) = unmodelled(trace) else { return };
    for fault in &mut evidence.faults {
        (fault.doubt, fault.reproducer) = (Some(doubt.clone()), None);
    }
}

/// One for each node of `batch`.
fn observe(observer: &Observer, batch: &Batch) -> Result<Vec<Observation>, TraceError> {
    parallel::map(batch.block.nodes.clone(), |id| observer.observe(id, &batch.rows)).into_iter().collect()
}
