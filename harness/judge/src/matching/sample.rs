//! Replays a graph on a few rows of a run, with recorded tensors in place of its own.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Allow, Op, Precision, Row, Schedule, Timeline};
use layerdiff_model::{Graph, NodeId};
use layerdiff_trace::Form;
use ndarray::{ArcArray2, Axis};

use super::distance::is_finite;
use super::tap::Tap;
use crate::replay::Operands;

/// The rows on which tensors are compared, and the part of the graph that is replayed.
pub(super) struct Sample<'a> {
    pub graph: &'a Graph,
    /// One past the last node that is replayed.
    pub end: NodeId,
    /// The rows of the run, in order.
    pub rows: Vec<usize>,
    /// Those rows as a run of their own, for ops that look at no other row.
    pub picked: Timeline,
    /// The run as far as the last of them.
    prefix: Timeline,
}

/// Every node's tensor on the rows of a [`Sample`]. A row that is not known holds NaN.
#[derive(Clone, Default)]
pub(super) struct Pass {
    /// What each op gives for the `values` of its inputs.
    pub replays: Vec<ArcArray2<f32>>,
    /// The record of each node that has one, in the reference's form.
    pub recorded: BTreeMap<NodeId, ArcArray2<f32>>,
    /// What later ops read: the record where there is one, and else the replay.
    pub values: Vec<ArcArray2<f32>>,
    /// The inputs of ops that look at earlier tokens, on all rows of the prefix, if the sample skips any.
    earlier: BTreeMap<NodeId, ArcArray2<f32>>,
}

/// Tensors to read in place of those of a [`Pass`].
pub(super) type Changes = BTreeMap<NodeId, ArcArray2<f32>>;

impl<'a> Sample<'a> {
    /// Takes the first rows of the `questioned` taps, and so few that a replay of the whole graph is quick.
    pub fn new<'t>(
        graph: &'a Graph,
        end: NodeId,
        schedule: &Schedule,
        questioned: impl Iterator<Item = &'t Tap<'t>>,
    ) -> Option<Self> {
        const ROWS: usize = 24;
        /// A tap that has only each step's last row gets this many.
        const OWN_ROWS: usize = 4;
        let (mut first, mut rows) = (BTreeSet::new(), BTreeSet::new());
        for tap in questioned {
            first.extend(tap.recorded_rows().take(ROWS));
            rows.extend(tap.recorded_rows().take(OWN_ROWS));
        }
        rows.extend(first.into_iter().take(ROWS));
        let (length, rows) = (rows.last()? + 1, Vec::from_iter(rows));
        let prefix = Timeline::new(&schedule.select(&Vec::from_iter(0..length)));
        Some(Self { graph, end, picked: prefix.select(&rows), rows, prefix })
    }

    /// Replays each node in turn. `record` then says which tap later ops are to read in its place, and in which form.
    pub fn walk<'t>(&self, mut record: impl FnMut(NodeId, &Pass) -> Option<(&'t Tap<'t>, Form)>) -> Pass {
        let (nodes, mut pass) = (&self.graph.nodes[..self.end], Pass::default());
        let all = Vec::from_iter(0..self.prefix.rows.len());
        let has_history = |&id: &NodeId| self.graph.nodes[id].op.has_history();
        let needs_earlier = (0..self.end).rfind(has_history).filter(|_| all.len() > self.rows.len());
        for (id, node) in nodes.iter().enumerate() {
            pass.replays.push(self.replay(id, &pass, &Changes::new()));
            let found = record(id, &pass);
            let read = |rows: &[usize]| found.as_ref().map(|(tap, form)| form.undo(&tap.read(rows)));
            pass.values.push(pass.replays[id].clone());
            read(&self.rows).into_iter().for_each(|recorded| pass.record(id, recorded));
            if Some(id) < needs_earlier {
                let inputs = node.inputs.iter().map(|input| pass.earlier[input].clone()).collect();
                let whole = self.run(id, inputs, &self.prefix, |_| true);
                pass.earlier.insert(id, read(&all).map_or(whole.clone(), |read| overlaid(&whole, &read)));
                let is_read = |&reader: &NodeId| reader > id || has_history(&reader);
                pass.earlier.retain(|&held, _| self.graph.readers(held).iter().any(is_read));
            }
        }
        pass
    }

    /// What node `id` gives for the tensors of `pass`, with these `changes`.
    pub fn replay(&self, id: NodeId, pass: &Pass, changes: &Changes) -> ArcArray2<f32> {
        let node = &self.graph.nodes[id];
        let inputs =
            node.inputs.iter().map(|input| changes.get(input).unwrap_or(&pass.values[*input]).clone());
        if !node.op.has_history() {
            return self.run(id, inputs.collect(), &self.picked, |_| true);
        }
        let inputs = inputs.zip(&node.inputs).map(|(own, input)| {
            let Some(mut whole) = pass.earlier.get(input).cloned() else { return own };
            own.outer_iter().zip(&self.rows).for_each(|(own, &row)| whole.row_mut(row).assign(&own));
            whole
        });
        let is_wanted = |row: &Row| self.rows.binary_search(&row.index).is_ok();
        self.run(id, inputs.collect(), &self.prefix, is_wanted).select(Axis(0), &self.rows).into_shared()
    }

    /// Adds to `changes` the replays that follow from them, among the nodes before `end` that are `passable`. A recorded
    /// node stops a change, and its replay is returned instead.
    pub fn propagate(
        &self,
        pass: &Pass,
        changes: &mut Changes,
        end: NodeId,
        passable: impl Fn(NodeId) -> bool,
    ) -> Changes {
        let (mut reached, given) = (Changes::new(), BTreeSet::from_iter(changes.keys().copied()));
        for id in given.first().map_or(end, |first| first + 1)..end.min(self.end) {
            if !self.graph.nodes[id].inputs.iter().any(|input| changes.contains_key(input)) || !passable(id) {
                continue;
            }
            let replay = self.replay(id, pass, changes);
            if pass.recorded.contains_key(&id) || given.contains(&id) {
                reached.insert(id, replay);
            } else {
                changes.insert(id, replay);
            }
        }
        reached
    }

    fn run(
        &self,
        id: NodeId,
        inputs: Vec<ArcArray2<f32>>,
        timeline: &Timeline,
        is_wanted: impl Fn(&Row) -> bool,
    ) -> ArcArray2<f32> {
        let (node, precision, allow) = (&self.graph.nodes[id], Precision::F32, Allow::default());
        let operands =
            Operands { op: &node.op, inputs, width: node.width, timeline, precision, by_step: &[], allow };
        let mut rows = operands.replayable();
        rows.retain(|row| is_wanted(row) && !matches!(node.op, Op::Input { .. }));
        operands.replay_fast(&rows).into_shared()
    }
}

impl Pass {
    /// Has later ops read `recorded` as the output of node `id`.
    pub fn record(&mut self, id: NodeId, recorded: ArcArray2<f32>) {
        self.values[id] = overlaid(&self.replays[id], &recorded);
        self.recorded.insert(id, recorded);
    }
}

/// `replay` with the rows that are finite in `recorded`.
pub(super) fn overlaid(replay: &ArcArray2<f32>, recorded: &ArcArray2<f32>) -> ArcArray2<f32> {
    let mut values = replay.clone();
    for (row, recorded) in recorded.outer_iter().enumerate().filter(|(_, row)| is_finite(*row)) {
        values.row_mut(row).assign(&recorded);
    }
    values
}
