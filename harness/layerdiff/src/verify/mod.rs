//! Judges every op in another engine's trace.

mod hidden_rounding;
mod other_model;

use layerdiff_core::{Precision, canonical_path};
use layerdiff_judge::{Allow, Judge, Observation, Observer, Rounding, Settings};
use layerdiff_model::Model;
use layerdiff_trace::{Trace, TraceError};
use rayon::prelude::*;

use self::hidden_rounding::{hidden_rounding, is_unexplained};
use self::other_model::{Weights, is_past_last_layer, weights_evidence};
use crate::batch::Batch;
use crate::input::{blind_spots, check_vocabulary};
use crate::progress::SILENT;
use crate::reference_run::ReferenceRun;
use crate::report::RunBuilder;
use crate::{Error, Layers, Progress, Report, Verdict};

/// Holds traces against a [`Model`], or against the [`Modules`](crate::Modules) of a family that has no graph.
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
pub struct Verify<'a, M = Model> {
    pub(crate) model: &'a M,
    allow: Allow,
    activations: Precision,
    layers: Layers,
    has_drift: bool,
    pub(crate) progress: Progress<'a>,
}

impl<'a, M> Verify<'a, M> {
    /// Allows only the roundings that a trace itself declares.
    pub fn new(model: &'a M) -> Self {
        Self {
            model,
            allow: Allow::default(),
            activations: Precision::F32,
            layers: Layers::ALL,
            has_drift: true,
            progress: SILENT,
        }
    }

    /// Declares a rounding that the engine does on purpose.
    #[must_use]
    pub fn allow(self, rounding: Rounding) -> Self {
        Self { allow: self.allow.with(rounding), ..self }
    }

    /// Says that the engine computes in `precision`, where the recorded tensors are too fine to show it.
    #[must_use]
    pub fn activations(self, precision: Precision) -> Self {
        Self { activations: precision, ..self }
    }

    /// Tells `progress` how far the work has come.
    #[must_use]
    pub fn progress(self, progress: Progress<'a>) -> Self {
        Self { progress, ..self }
    }

    /// What to hold `trace` to, given the precision that its values show.
    pub(crate) fn settings(&self, trace: &Trace, shown: Precision) -> Result<Settings, Error> {
        Ok(Settings { precision: shown.max(self.activations), allow: declared(self.allow, trace)? })
    }
}

impl Verify<'_> {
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

    /// Judges every op whose output `trace` holds.
    pub fn run(&self, trace: &Trace) -> Result<Report, Error> {
        trace.check_replayable()?;
        let (graph, schedule) = (self.model.graph(), trace.schedule());
        check_vocabulary(schedule, graph).map_err(|error| self.other_model(trace, error.to_string()))?;
        let chosen = self.layers.nodes(graph)?;
        let observer = Observer::new(graph, trace, declared(self.allow, trace)?)?.only(chosen.clone());
        let unknown = observer.unknown_taps();
        if let Some(tap) = unknown.iter().find(|tap| is_past_last_layer(tap, graph)) {
            return Err(self.other_model(trace, format!("it has {tap:?}, and the model has fewer layers")));
        }
        let settings = self.settings(trace, observer.precision())?;
        let mut builder =
            RunBuilder::new(graph, Judge::new(graph, schedule, settings, Some(&observer)), settings);

        let is_recorded = |id: usize| observer.is_judged(id);
        let mut batches = Batch::all(graph, schedule);
        let last = batches.iter().rposition(|batch| batch.block.nodes.clone().any(is_recorded));
        batches.truncate(last.map_or(0, |last| last + 1));
        // Without the earlier positions and layers, the reference has no run of its own to compare with.
        let mut reference = (self.has_drift && !schedule.has_gaps() && chosen.start == 0)
            .then(|| ReferenceRun::new(graph, schedule.positions()));
        let joined = schedule.joined();
        for (index, batch) in batches.iter().enumerate() {
            let expected = || reference.as_mut().map(|run| run.block(batch, &joined)).transpose();
            builder.block(batch, &observe(&observer, batch)?, expected)?;
            (self.progress)(index + 1, batches.len());
        }

        let mut run = builder.finish(engine_of(trace), None, schedule);
        if let Some(tap) =
            unknown.iter().find(|tap| run.verdict == Verdict::Pass && holds_nan(trace, &canonical_path(tap)))
        {
            let reason = format!(
                "{tap} holds NaN, and was not judged; name it with --map, or record the taps before it"
            );
            (run.verdict, run.reason) = (Verdict::Inconclusive, Some(reason));
        }
        if unknown.len() > (0..graph.nodes.len()).filter(|&id| is_recorded(id)).count() {
            run.warnings.push("most taps have names that this model lacks; --map renames them".to_owned());
        }
        run.unjudged.extend(unknown);
        run.unjudged.extend(trace.printed_taps().map(str::to_owned));
        run.warnings.extend(trace.origin().notes.iter().cloned());
        if let Some(cause) = hidden_rounding(graph, trace, &observer, settings, &run) {
            run.faults.iter_mut().for_each(|fault| fault.causes.push(cause.clone()));
        } else if settings.precision == Precision::F32 && run.faults.iter().any(is_unexplained) {
            let note = "the ops between taps were held to f32; if the engine rounds more there, pass --activations or --allow";
            run.warnings.push(note.to_owned());
        }
        let mut warnings = blind_spots(schedule, graph);
        if chosen.len() < graph.nodes.len() {
            warnings.push(format!("only layers {} were judged", self.layers));
        }
        match weights_evidence(graph, trace, &run, &is_recorded) {
            Weights::Unremarkable => {}
            Weights::Doubtful => warnings.push(
                "every recorded tensor that a weight matrix gives is wrong in every step; check that the engine ran \
                 this very checkpoint, with this quantization"
                    .to_owned(),
            ),
            Weights::Other => {
                return Err(self.other_model(trace, "every op that reads a weight gives other values".to_owned()));
            }
        }
        Ok(Report::new(self.model, schedule, vec![run], warnings))
    }

    fn other_model(&self, trace: &Trace, evidence: String) -> Error {
        Error::OtherModel { trace: trace.path().to_owned(), model: self.model.name().to_owned(), evidence }
    }
}

/// What a report calls the engine that wrote `trace`.
pub(crate) fn engine_of(trace: &Trace) -> String {
    trace.metadata().engine.clone().unwrap_or_else(|| "trace".to_owned())
}

/// `allow`, and the roundings that `trace` declares.
pub(crate) fn declared(allow: Allow, trace: &Trace) -> Result<Allow, Error> {
    let unknown = |cause| Error::TraceRounding { trace: trace.path().to_owned(), cause };
    trace
        .metadata()
        .allow
        .iter()
        .try_fold(allow, |allow, name| Ok(allow.with(name.parse().map_err(unknown)?)))
}

/// One for each node of `batch`.
fn observe(observer: &Observer, batch: &Batch) -> Result<Vec<Observation>, TraceError> {
    batch.block.nodes.clone().into_par_iter().map(|id| observer.observe(id, &batch.rows)).collect()
}

/// Infinity is left alone, as masks and routers hold it on purpose.
pub(crate) fn holds_nan(trace: &Trace, path: &str) -> bool {
    let mut values =
        trace.stored(path).filter_map(|(_, tensor)| Some(tensor.precision()?.decode(&tensor.bytes)));
    values.any(|values| values.iter().any(|value| value.is_nan()))
}
