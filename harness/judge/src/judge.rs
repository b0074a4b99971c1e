//! Walks a graph block by block, and judges every tensor that was recorded.

use std::ops::Range;

use layerdiff_core::{Allow, Precision, Schedule, Timeline};
use layerdiff_cpu::parallel;
use layerdiff_model::{Block, Graph};

use crate::budget::SearchBudget;
use crate::collector::Collector;
use crate::findings::{BlockError, Findings};
use crate::replay::{PlainRows, Source, TensorStore};
use crate::taps::{Observation, Observer, Precisions};

/// How an engine computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The type of its activations.
    pub precision: Precision,
    /// The roundings that it declares.
    pub allow: Allow,
}

/// Judges one run of a graph. It takes the blocks in order, and keeps only what later blocks need.
pub struct Judge<'a> {
    store: TensorStore<'a>,
    collector: Collector,
    plain: PlainRows,
}

impl<'a> Judge<'a> {
    /// For a run on a backend, in which every node is observed. Every token of `schedule` must be in the graph's vocabulary.
    ///
    /// Any backend may run the cpu backend's tuned code, so this holds a [sample](PlainRows::Sample) of each op against
    /// the plain reference.
    pub fn new(graph: &'a Graph, schedule: &Schedule, Settings { precision, allow }: Settings) -> Self {
        let store =
            TensorStore::new(graph, Timeline::new(schedule).into(), Precisions::uniform(precision), allow);
        Self { store, collector: Collector::default(), plain: PlainRows::Sample }
    }

    /// For a trace, which may lack any taps. No step is held to a finer type than that of `settings`.
    pub fn of_trace(observer: &Observer<'a>, settings: Settings) -> Self {
        let store = TensorStore::of_trace(observer, settings.precision, settings.allow);
        Self { store, collector: Collector::default(), plain: PlainRows::OnlyFailures }
    }

    /// Also looks for the cause of a fault that lies behind many unrecorded ops, as far as `budget` reaches. `observer` is
    /// that of the trace which is judged.
    #[must_use]
    pub fn searching(mut self, observer: &'a Observer<'a>, budget: &'a SearchBudget) -> Self {
        self.store.source = Some(Source { observer, budget, first_row: 0 });
        self
    }

    /// Holds these rows of every op against the plain reference.
    #[must_use]
    pub fn plain_rows(self, plain: PlainRows) -> Self {
        Self { plain, ..self }
    }

    /// Judges the next block on `rows` of the run, given one observation of those rows for each of its nodes.
    ///
    /// Only the last block may come in several batches of rows, in order. Its ops must look at no other row.
    pub fn block(
        &mut self,
        block: &Block,
        rows: &Range<usize>,
        observations: &[Observation],
    ) -> Option<BlockError> {
        let all = self.store.timeline.rows.len();
        let mut batch = (rows.len() < all).then(|| self.store.of_rows(rows));
        let (store, collector) = (batch.as_mut().unwrap_or(&mut self.store), &mut self.collector);
        let nodes = || block.nodes.clone().zip(observations);
        nodes().for_each(|(id, observation)| store.insert(id, observation));
        let assess = |(id, observation)| Some(store.observed(id, observation)?.assess(self.plain));
        let assessed = parallel::map(nodes(), assess);

        // A fault in one batch says nothing about the rows of the next.
        let tainted = (rows.end < all).then(|| collector.tainted.clone());
        collector.add_block(store, block, rows.start, observations, assessed);
        if let Some(tainted) = tainted {
            collector.tainted = tainted;
            return None;
        }
        self.store.leave(block);
        self.collector.finish_block(all)
    }

    /// What was found in all blocks.
    pub fn finish(self) -> Findings {
        self.collector.finish(self.store.graph)
    }
}
