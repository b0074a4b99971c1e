//! Walks a graph block by block, and judges every tensor that was recorded.

use std::ops::Range;

use layerdiff_core::{Allow, Precision, Schedule, Timeline};
use layerdiff_model::{Block, Graph, NodeId};
use rayon::prelude::*;

use crate::docket::Docket;
use crate::finding::{BlockError, Findings};
use crate::knowledge::Knowledge;
use crate::observe::{Observation, Observer};
use crate::precision::Precisions;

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
    knowledge: Knowledge<'a>,
    docket: Docket,
}

impl<'a> Judge<'a> {
    /// For a run in which every node is observed. Every token of `schedule` must be in the graph's vocabulary.
    pub fn new(graph: &'a Graph, schedule: &Schedule, settings: Settings) -> Self {
        let (timeline, precisions) = (Timeline::new(schedule), Precisions::uniform(settings.precision));
        let bridged = vec![false; graph.nodes.len()];
        let knowledge =
            Knowledge::new(graph, timeline.into(), precisions.into(), settings.allow, bridged, false);
        Self { knowledge, docket: Docket::default() }
    }

    /// For a trace, which may lack any taps. No step is held to a finer type than that of `settings`.
    pub fn of_trace(observer: &Observer<'a>, settings: Settings) -> Self {
        let (timeline, precisions) =
            (observer.timeline.clone(), observer.precisions().at_least(settings.precision));
        let knowledge = Knowledge::new(
            observer.graph,
            timeline,
            precisions.into(),
            settings.allow,
            observer.bridged(),
            true,
        );
        Self { knowledge, docket: Docket::default() }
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
        let all = self.knowledge.timeline.rows.len();
        let mut batch = (rows.len() < all).then(|| self.knowledge.of_rows(rows));
        let (knowledge, docket) = (batch.as_mut().unwrap_or(&mut self.knowledge), &mut self.docket);
        let nodes: Vec<(NodeId, &Observation)> = block.nodes.clone().zip(observations).collect();
        nodes.iter().for_each(|&(id, observation)| knowledge.learn(id, observation));
        let knowledge = &*knowledge;
        let examine = |&(id, observation): &(NodeId, &Observation)| {
            knowledge.subject(id, observation).map(|subject| (subject.examine(), subject))
        };
        let examined: Vec<_> = nodes.par_iter().map(examine).collect();

        // A fault in one batch says nothing about the rows of the next.
        let tainted = (rows.end < all).then(|| docket.tainted.clone());
        docket.hear(knowledge, block, rows.start, observations, examined);
        if let Some(tainted) = tainted {
            docket.tainted = tainted;
            return None;
        }
        self.knowledge.leave(block);
        self.docket.close(all)
    }

    /// What was found in all blocks.
    pub fn finish(self) -> Findings {
        self.docket.finish(self.knowledge.graph)
    }
}
