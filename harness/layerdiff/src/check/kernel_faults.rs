//! The faults that the judge cannot report alone, as it knows nodes and not kernels.
//!
//! A kernel that crashes or hangs leaves nothing to judge. One with two results is judged as two nodes, but only a case
//! of the whole kernel reproduces its fault.

use std::sync::Arc;

use layerdiff_core::{BackendError, Schedule, Timeline};
use layerdiff_judge::Settings;
use layerdiff_model::{Graph, NodeId};
use layerdiff_report::{Cause, Evidence, Fault, Gap, Reproducer};
use ndarray::ArcArray2;

use crate::Case;
use crate::case::name_wrong_result;
use crate::executor::{Batch, KernelRun};

pub(super) struct KernelFaults<'a> {
    graph: &'a Graph,
    schedule: &'a Schedule,
    settings: Settings,
    /// Those that the backend reported, each with its node.
    reported: Vec<(NodeId, Fault)>,
    /// The two nodes of each kernel with two results.
    pairs: Vec<[NodeId; 2]>,
    /// The operands of those that the judge has not finished, and of the first wrong one.
    pending: Vec<([NodeId; 2], Reproducer)>,
    first_wrong: Option<([NodeId; 2], Reproducer)>,
}

impl<'a> KernelFaults<'a> {
    pub fn new(graph: &'a Graph, schedule: &'a Schedule, settings: Settings) -> Self {
        let (reported, pairs, pending) = Default::default();
        Self { graph, schedule, settings, reported, pairs, pending, first_wrong: None }
    }

    /// Takes in the `run` of node `id`, which faulted or has two results, with its `inputs` on the rows of `batch`.
    pub fn add(&mut self, id: NodeId, batch: &Batch, run: &KernelRun, inputs: Vec<ArcArray2<f32>>) {
        let (Settings { precision, allow }, all) = (self.settings, Vec::from_iter(batch.rows.clone()));
        let mut reproducer = Reproducer {
            stages: run.stages.clone(),
            schedule: self.schedule.select(&all),
            inputs,
            output: ArcArray2::default((0, 0)),
            judged: run.own_rows.clone(),
            precision,
            allow,
            spot: (0, 0),
        };
        if let Some(BackendError::Faulted { id: cause, text, detail }) = &run.fault {
            // A fault that shows only when the backend waits for its work may lie in any call.
            let rows = run.calls.current.clone().unwrap_or(0..all.len());
            reproducer.judged[rows.clone()].fill(true);
            reproducer.spot.0 = rows.start;
            let row = Timeline::new(self.schedule).rows[all[rows.start]];
            let op = Vec::from_iter(run.stages.iter().map(|stage| stage.op.name())).join("+");
            let fault = Fault {
                found_in: run.calls.current.is_none().then(|| format!("{op}, in one of the steps")),
                op,
                step: row.step,
                sequence: row.named_sequence(),
                position: row.position,
                precision,
                pattern: detail.clone(),
                causes: vec![Cause::new(*cause, *text)],
                reproducer: Some(Arc::new(reproducer)),
                ..Fault::at(self.graph.nodes[id].name())
            };
            self.reported.push((id, fault));
        } else if let Some((second, output)) = run.second.clone().filter(|_| run.own_rows.contains(&true)) {
            self.pairs.push([id, second]);
            self.pending.push(([id, second], Reproducer { output, ..reproducer }));
        }
    }

    /// Follows the judging of `batch`, whose block `has_failed` or not. That is known only with its last batch.
    pub fn after(&mut self, batch: &Batch, has_failed: bool) {
        if has_failed && self.first_wrong.is_none() {
            let wrong = |(nodes, all): &(_, Reproducer)| Some((*nodes, Case::if_wrong(all.clone())?));
            self.first_wrong = self.pending.iter().find_map(wrong);
        }
        let is_done = batch.rows.end == self.schedule.rows();
        self.pending.retain(|([_, second], _)| !is_done || *second > batch.block.output());
    }

    /// The nodes at which the backend reported a fault.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.reported.iter().map(|(id, _)| *id)
    }

    /// Adds its faults to the judge's, in graph order.
    pub fn finish(self, evidence: &mut Evidence) {
        let (nodes, faults) = (&self.graph.nodes, &mut evidence.faults);
        for pair in &self.pairs {
            let at = pair.map(|id| faults.iter().position(|fault| fault.tap == nodes[id].name()));
            let Some((result, index)) = at.iter().enumerate().find_map(|(result, at)| Some((result, (*at)?)))
            else {
                continue;
            };
            name_wrong_result(&mut faults[index], result);
            let own = self.first_wrong.as_ref().filter(|(wrong, _)| wrong == pair);
            faults[index].reproducer = own.map(|(_, reproducer)| Arc::new(reproducer.clone()));
            // The norm was held against the sum that the kernel wrote. If that is wrong, the norm may have had another.
            if let [Some(_), Some(norm)] = at {
                let Fault { tap, steps, .. } = faults.remove(norm);
                evidence.judged -= steps;
                evidence.gaps.push(Gap::at(&tap, "it is computed from a wrong tensor"));
            }
        }
        evidence.judged += self.reported.len();
        for (id, fault) in self.reported {
            let is_earlier = |other: &Fault| nodes[..id].iter().any(|node| node.name() == other.tap);
            faults.insert(faults.partition_point(is_earlier), fault);
        }
    }
}
