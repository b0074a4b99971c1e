//! Judges every op in another engine's trace.

use layerdiff_core::{Encoding, Op, canonical_path};
use layerdiff_judge::{Allow, Judge, Observer, Rounding, Settings};
use layerdiff_model::{Graph, Model};
use layerdiff_trace::Trace;
use rayon::prelude::*;

use crate::input::{blind_spots, check_vocabulary};
use crate::progress::SILENT;
use crate::report::RunBuilder;
use crate::runner::Runner;
use crate::{Error, Progress, Report, Run};

/// Holds traces against a model.
#[derive(Clone, Copy)]
pub struct Verify<'a> {
    model: &'a Model,
    allow: Allow,
    progress: Progress<'a>,
}

impl<'a> Verify<'a> {
    /// Allows only the roundings that a trace itself declares.
    pub fn new(model: &'a Model) -> Self {
        Self { model, allow: Allow::default(), progress: SILENT }
    }

    /// Declares a rounding that the engine does on purpose.
    #[must_use]
    pub fn allow(self, rounding: Rounding) -> Self {
        Self { allow: self.allow.with(rounding), ..self }
    }

    /// Tells `progress` how far the work has come.
    #[must_use]
    pub fn progress(self, progress: Progress<'a>) -> Self {
        Self { progress, ..self }
    }

    /// Judges every op whose output `trace` holds.
    pub fn run(&self, trace: &Trace) -> Result<Report, Error> {
        let (graph, schedule) = (self.model.graph(), trace.schedule());
        check_vocabulary(schedule, graph).map_err(|error| self.other_model(trace, error.to_string()))?;
        let observer = Observer::new(graph, trace)?;
        let unknown = observer.unknown_taps();
        if let Some(tap) = unknown.iter().find(|tap| is_past_last_layer(tap, graph)) {
            return Err(self.other_model(trace, format!("it has {tap:?}, and the model has fewer layers")));
        }
        let settings = Settings { precision: observer.precision(), allow: self.declared(trace)? };
        let mut builder =
            RunBuilder::new(graph, Judge::new(graph, schedule, settings, Some(observer.present())), settings);

        let is_recorded = |id: usize| observer.present()[id].contains(&true);
        let blocks = graph
            .blocks
            .iter()
            .rposition(|block| block.nodes.clone().any(is_recorded))
            .map_or(0, |last| last + 1);
        // Without the earlier positions, the reference has no run of its own to compare with.
        let mut reference = (!schedule.has_gaps()).then(|| Runner::reference(graph, schedule.positions()));
        let joined = schedule.joined();
        for (index, block) in graph.blocks[..blocks].iter().enumerate() {
            let (expected, observations) = rayon::join(
                || reference.as_mut().map(|runner| runner.block_output(block, &joined)).transpose(),
                || {
                    block
                        .nodes
                        .clone()
                        .into_par_iter()
                        .map(|id| observer.observe(id))
                        .collect::<Result<Vec<_>, _>>()
                },
            );
            builder.block(block, &observations?, expected?.as_ref());
            (self.progress)(index + 1, blocks);
        }

        let mut run = builder.finish(
            trace.metadata().engine.clone().unwrap_or_else(|| "trace".to_owned()),
            None,
            schedule,
        );
        run.unjudged.extend(unknown);
        let mut warnings = blind_spots(schedule, graph);
        match weights_evidence(graph, &run, &is_recorded) {
            Weights::Unremarkable => {}
            Weights::Doubtful => warnings.push(
                "every op that reads a weight matrix is wrong, and no known mistake fits; check that the engine ran \
                 this very checkpoint, with this quantization"
                    .to_owned(),
            ),
            Weights::Other => {
                return Err(self.other_model(trace, "every op that reads a weight gives other values".to_owned()));
            }
        }
        Ok(Report::new(self.model, schedule, vec![run], warnings))
    }

    fn declared(&self, trace: &Trace) -> Result<Allow, Error> {
        let unknown = |cause| Error::TraceRounding { trace: trace.path().to_owned(), cause };
        trace
            .metadata()
            .allow
            .iter()
            .try_fold(self.allow, |allow, name| Ok(allow.with(name.parse().map_err(unknown)?)))
    }

    fn other_model(&self, trace: &Trace, evidence: String) -> Error {
        Error::OtherModel { trace: trace.path().to_owned(), model: self.model.name().to_owned(), evidence }
    }
}

fn is_past_last_layer(tap: &str, graph: &Graph) -> bool {
    let tap = canonical_path(tap);
    let layer =
        tap.strip_prefix("model.layers.").and_then(|rest| rest.split(['.', ':']).next()?.parse().ok());
    layer.is_some_and(|layer: usize| graph.blocks.iter().all(|block| block.layer != Some(layer)))
}

/// What a run's faults say about the weights that the engine had.
enum Weights {
    Unremarkable,
    Doubtful,
    Other,
}

/// A broken kernel spares some op that reads weights. Another checkpoint of the same shapes spares none.
fn weights_evidence(graph: &Graph, run: &Run, is_recorded: &dyn Fn(usize) -> bool) -> Weights {
    let unexplained: Vec<String> = run
        .faults
        .iter()
        .filter(|fault| fault.causes.is_empty())
        .map(|fault| canonical_path(&fault.tap))
        .collect();
    let is_unexplained = |id: usize| {
        let readers = graph.nodes.iter().filter(|node| node.inputs.first() == Some(&id));
        graph.nodes[id]
            .names
            .iter()
            .chain(readers.flat_map(|node| &node.fed))
            .any(|name| unexplained.contains(name))
    };
    // Whether there are recorded ops of a kind, and all of them are wrong for no known reason.
    let all_wrong = |is_kind: fn(&Op) -> bool| {
        let mut ids =
            (0..graph.nodes.len()).filter(|&id| is_kind(&graph.nodes[id].op) && is_recorded(id)).peekable();
        ids.peek().is_some() && ids.all(is_unexplained)
    };
    let lookup_is_wrong =
        all_wrong(|op| matches!(op, Op::Embed(table) if matches!(table.encoding(), Encoding::Dense(..))));
    let matrices_are_wrong = all_wrong(|op| matches!(op, Op::Embed(_) | Op::Matmul(_)));
    let layers_are_wrong = || {
        graph.blocks.iter().filter(|block| block.layer.is_some()).all(|block| is_unexplained(block.output()))
    };
    let has_projections = all_wrong(|op| matches!(op, Op::Matmul(_)));
    if matrices_are_wrong
        && has_projections
        && (lookup_is_wrong || all_wrong(|op| matches!(op, Op::RmsNorm(_))))
    {
        Weights::Other
    } else if matrices_are_wrong || layers_are_wrong() {
        Weights::Doubtful
    } else {
        Weights::Unremarkable
    }
}
