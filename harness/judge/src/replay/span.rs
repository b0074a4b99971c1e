//! The ops that lie between recorded tensors.

use std::collections::BTreeMap;

use layerdiff_model::{Block, Graph, NodeId};
use layerdiff_trace::Level;
use ndarray::ArcArray2;

use crate::budget::SearchBudget;
use crate::ops::{self, OutputKind};
use crate::stats::{RowSums, Tally};
use crate::taps::Observer;

/// Within one layer, rounding explains an error this large only if the engine declares a very coarse one. The worst
/// token gets more room than over several layers, because the last layer cancels the largest values.
const FAR_IN_A_LAYER: Level = Level { median: 0.1, worst: 0.3 };

/// What the search of a long span needs: the trace, to read the span's inputs again, and the time that it may take.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub observer: &'a Observer<'a>,
    pub budget: &'a SearchBudget,
    /// The row of the run at which the rows that are being judged start.
    pub first_row: usize,
}

/// A recorded node, with the unrecorded nodes before it that it is replayed through. An error in its output may stem
/// from any of them.
#[derive(Clone)]
pub(crate) struct UnrecordedSpan<'a> {
    pub graph: &'a Graph,
    /// In graph order. Only the last one's output was recorded.
    pub nodes: Vec<NodeId>,
    /// The healthy value of each of them and of their inputs, if the store still holds them all.
    pub values: Option<BTreeMap<NodeId, ArcArray2<f32>>>,
    /// For the earlier nodes that were recorded in some steps, which rows were. Later ops got those very values.
    pub in_part: BTreeMap<NodeId, Vec<bool>>,
    /// Without it, only a short span is searched for causes.
    pub source: Option<Source<'a>>,
}

impl UnrecordedSpan<'_> {
    /// The node whose output was recorded.
    pub fn last(&self) -> NodeId {
        self.nodes[self.nodes.len() - 1]
    }

    /// The last of its nodes that looks at earlier tokens.
    pub fn last_with_history(&self) -> Option<NodeId> {
        self.nodes.iter().copied().rfind(|&id| self.graph.nodes[id].op.has_history())
    }

    /// Whether its output, whose errors `tally` sums, is further from the replay than healthy engines are.
    pub fn is_far(&self, tally: &Tally) -> bool {
        let far = match () {
            () if !self.crosses_layers() => FAR_IN_A_LAYER,
            () if self.holds_all_layers() => Level::FAR_WITHOUT_LAYERS,
            () => Level::FAR,
        };
        Level::of(tally.rows.iter().map(RowSums::relative_error)).exceeds(far)
    }

    /// Whether known mistakes are tried in it if its output is merely suspect. A run that would pass spends nothing on
    /// a span whose values are no longer held.
    pub fn is_searched_if_suspect(&self, tally: &Tally) -> bool {
        self.values.is_some() || self.is_far(tally)
    }

    pub fn crosses_layers(&self) -> bool {
        let is_crossed = |block: &&Block| block.layer.is_some() && self.nodes.contains(&block.output());
        self.graph.blocks.iter().filter(is_crossed).count() > 1
    }

    /// Whether any of its ops computes a value from many others.
    pub fn mixes_values(&self) -> bool {
        self.nodes.iter().any(|&id| matches!(ops::rules(&self.graph.nodes[id].op).output, OutputKind::Mixed))
    }

    /// Whether the output of every layer is among its unrecorded nodes.
    fn holds_all_layers(&self) -> bool {
        let inner = &self.nodes[..self.nodes.len() - 1];
        self.graph.blocks.iter().all(|block| block.layer.is_none() || inner.contains(&block.output()))
    }

    /// The taps that would narrow the fault most: those of whole blocks first.
    pub fn missing_taps(&self) -> Vec<String> {
        let inner = &self.nodes[..self.nodes.len() - 1];
        let outputs: Vec<NodeId> =
            self.graph.blocks.iter().map(|block| block.output()).filter(|id| inner.contains(id)).collect();
        let computes = |&id: &NodeId| {
            let node = &self.graph.nodes[id];
            let is_constant = node.inputs.is_empty() && !ops::rules(&node.op).has_matrix();
            !is_constant && ops::rules(&node.op).copies_until != Some(usize::MAX)
        };
        // An engine seldom holds a copy or a constant as a tensor of its own.
        let computed: Vec<NodeId> = inner.iter().copied().filter(computes).collect();
        let taps = match (outputs.len(), computed.len()) {
            (2.., _) => &outputs,
            (_, 1..) => &computed,
            _ => inner,
        };
        taps.iter().map(|&id| self.graph.nodes[id].name().to_owned()).collect()
    }
}
