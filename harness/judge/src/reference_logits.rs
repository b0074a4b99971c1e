//! The logits that the reference gives for a run's tokens, with how far a healthy engine's may lie from them.
//!
//! They are replayed as any unrecorded tensor is, so the perturbed copies beside them give their noise.

use std::ops::Range;

use layerdiff_core::{Precision, Timeline};
use layerdiff_model::Graph;
use layerdiff_trace::Trace;
use ndarray::{Array1, Array2, Axis};

use crate::judge::Settings;
use crate::ops;
use crate::replay::TensorStore;
use crate::stats::Z_LIMIT;
use crate::taps::{Observation, Precisions};

/// The logits of one token.
#[derive(Clone, Debug)]
pub struct LogitsRow {
    /// One for each token of the vocabulary.
    pub values: Vec<f32>,
    /// They have none if they are the engine's own.
    noise: Option<Noise>,
}

/// How rounding moves the logits of a row against each other. What moves all alike changes no choice, and is left out.
#[derive(Clone, Debug)]
struct Noise {
    precision: Precision,
    /// The error of each perturbed copy, less its mean.
    errors: Array2<f32>,
    /// The mean square of those.
    variance: f64,
}

impl LogitsRow {
    /// The logits that the engine itself had.
    pub fn recorded(values: Vec<f32>) -> Self {
        Self { values, noise: None }
    }

    /// How far apart the logits of two tokens may be, for a healthy engine still to have them in the other order.
    pub fn near_tie(&self, tokens: [usize; 2]) -> f64 {
        let Some(Noise { errors, .. }) = &self.noise else { return 0.0 };
        let sampled = (&errors.column(tokens[0]) - &errors.column(tokens[1])).pow2().mean().unwrap_or(0.0);
        // A few copies may all miss the noise by chance, so each logit gets at least that of its row.
        Z_LIMIT * f64::from(sampled).max(self.variance(tokens[0]) + self.variance(tokens[1])).sqrt()
    }

    /// The square of one logit's error scale.
    pub(crate) fn variance(&self, token: usize) -> f64 {
        let own =
            |noise: &Noise| noise.variance + noise.precision.half_ulp(self.values[token].into()).powi(2);
        self.noise.as_ref().map_or(0.0, own)
    }
}

/// A run that has been replayed up to its head.
pub struct ReferenceLogits<'a> {
    store: TensorStore<'a>,
}

impl<'a> ReferenceLogits<'a> {
    /// Replays the tokens of `trace` for an engine with these `settings`. Of its taps, only the choices of experts and of
    /// keys are read, since rounding can tip those.
    pub fn new(graph: &'a Graph, trace: &Trace, Settings { precision, allow }: Settings) -> Self {
        let timeline = Timeline::new(trace.schedule()).into();
        let mut store = TensorStore::new(graph, timeline, Precisions::uniform(precision), allow);
        store.needs_replay = (0..graph.nodes.len()).map(|id| !graph.gaps.contains_key(&id)).collect();
        for block in &graph.blocks[..graph.blocks.len() - 1] {
            for id in block.nodes.clone() {
                let node = &graph.nodes[id];
                let mut names = node.names.iter().filter(|_| ops::rules(&node.op).is_choice());
                let choice = names.find_map(|name| trace.read(name, node.width).ok().flatten());
                store.insert(id, &choice.map(Observation::given).unwrap_or_default());
            }
            store.leave(block);
        }
        Self { store }
    }

    /// The logits of each of `rows`, or why it has none. Only a few rows are held at once.
    pub fn rows(&self, rows: &[usize]) -> impl Iterator<Item = Result<LogitsRow, &'static str>> {
        const AT_ONCE: usize = 32;
        let runs = rows.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(AT_ONCE));
        runs.flat_map(|run| self.consecutive_rows(&(run[0]..run[0] + run.len())))
    }

    fn consecutive_rows(&self, rows: &Range<usize>) -> Vec<Result<LogitsRow, &'static str>> {
        let (mut store, graph) = (self.store.of_rows(rows), self.store.graph);
        let head = graph.blocks[graph.blocks.len() - 1].nodes.clone();
        head.for_each(|id| store.insert(id, &Observation::default()));
        let precision = store.precisions.coarsest();
        let has_given = self.store.timeline.rows.iter().any(|row| row.is_given);
        let row = |row: usize| {
            (!has_given).then_some(())?;
            let logits = store.estimate(graph.output())?;
            let errors = logits.errors_of_row(row, precision);
            let errors =
                &errors - &errors.mean_axis(Axis(1)).unwrap_or(Array1::zeros(0)).insert_axis(Axis(1));
            let variance = errors.pow2().mean().map(f64::from).filter(|variance| variance.is_finite())?;
            Some(LogitsRow {
                values: logits.values.row(row).to_vec(),
                noise: Some(Noise { precision, errors, variance }),
            })
        };
        (0..rows.len()).map(|index| row(index).ok_or_else(|| self.store.why_unjudged())).collect()
    }
}
