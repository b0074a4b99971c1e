//! The unrecorded nodes that were only screened, kept so that they can be replayed again with all perturbed copies.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_model::{Graph, NodeId};

use crate::replay::estimate::Estimate;
use crate::taps::Observation;

/// What it takes to replay one node again.
#[derive(Clone)]
pub(super) struct ScreenedNode {
    pub observation: Observation,
    /// Those of its inputs that were not screened themselves.
    pub inputs: Vec<(NodeId, Estimate)>,
    /// Whether only the full sampling can tell what the node gives.
    pub is_open: bool,
}

/// The screened nodes that an estimate in the store still depends on.
#[derive(Clone, Default)]
pub(super) struct ScreenedNodes(BTreeMap<NodeId, ScreenedNode>);

impl ScreenedNodes {
    pub fn insert(&mut self, id: NodeId, node: ScreenedNode) {
        self.0.insert(id, node);
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.0.contains_key(&id)
    }

    /// Whether a screen of the block that starts at node `first` can go on from these.
    pub fn are_usable(&self, first: NodeId) -> bool {
        /// A trace with taps in some steps only makes a chain of screened nodes through all layers, with their tensors.
        const MAX_HELD_VALUES: usize = 1 << 26;
        let held = |ScreenedNode { observation, inputs, .. }: &ScreenedNode| {
            let records =
                [&observation.output, &observation.returned, &observation.fed].into_iter().flatten();
            records.map(|it| it.values.len()).chain(inputs.iter().map(|(_, it)| it.size())).sum::<usize>()
        };
        self.0.values().all(|node| !node.is_open)
            && self.0.range(..first).map(|(_, node)| held(node)).sum::<usize>() <= MAX_HELD_VALUES
    }

    /// Drops the nodes that none of the `needed` ones is replayed through.
    pub fn keep_for(&mut self, graph: &Graph, mut needed: BTreeSet<NodeId>) {
        for &id in self.0.keys().rev() {
            if needed.contains(&id) {
                needed.extend(&graph.nodes[id].inputs);
            }
        }
        self.0.retain(|id, _| needed.contains(id));
    }

    /// Drops all nodes, and gives those before `first`.
    pub fn take_before(&mut self, first: NodeId) -> BTreeMap<NodeId, ScreenedNode> {
        self.0.retain(|&id, _| id < first);
        std::mem::take(&mut self.0)
    }
}
