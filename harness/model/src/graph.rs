//! A model as a list of ops with named taps. Running, judging and reporting all walk it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use layerdiff_core::Op;

/// The index of a node in [`Graph::nodes`]. It also stands for the node's output.
pub type NodeId = usize;

/// Ends the name of a product that the next node multiplies by a stored factor, which completes its module.
pub const UNSCALED: &str = ".unscaled";

/// One op and the names under which a trace may hold its operands.
#[derive(Clone, Debug)]
pub struct Node {
    /// What is computed.
    pub op: Op,
    /// Earlier nodes, in the order that the op takes them.
    pub inputs: Vec<NodeId>,
    /// Values in a row of the output.
    pub width: usize,
    /// The modules whose output this is, innermost first, such as `…mlp.down_proj` and `…mlp`. An output
    /// that no module returns has the `:in` name of the module that takes it. Never empty.
    pub names: Vec<String>,
    /// The `:in` names that hold a copy of the first input as this op gets it, outermost first, such as
    /// `…mlp:in` and `…mlp.up_proj:in`. None of them is in that input's own `names`.
    pub fed: Vec<String>,
}

impl Node {
    /// The name of the output in our own traces and reports.
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    /// The keys and any values, if it caches them.
    fn cached(&self) -> &[NodeId] {
        self.inputs.get(1..=self.op.cache_widths().count()).unwrap_or_default()
    }
}

/// Consecutive nodes that a report shows as one line: an embedding, a decoder layer or the head.
#[derive(Clone, Debug)]
pub struct Block {
    /// The decoder layer's index. The embedding and the head have none.
    pub layer: Option<usize>,
    /// The last of them is the block's output.
    pub nodes: Range<NodeId>,
}

impl Block {
    /// The node whose value leaves the block.
    pub fn output(&self) -> NodeId {
        self.nodes.end - 1
    }
}

/// A whole model, from token ids to logits.
#[derive(Clone, Debug)]
pub struct Graph {
    /// In the order in which they run, with q before k before v. The last gives the logits.
    pub nodes: Vec<Node>,
    /// They cover the nodes, in order.
    pub blocks: Vec<Block>,
    /// Tokens that the embedding table has.
    pub vocabulary: usize,
    /// The graph only holds below this position, as where a learned table of positions ends.
    pub positions: Option<usize>,
    /// The nodes whose output the graph cannot compute, each with the reason. Their op is [`Op::Input`].
    pub gaps: BTreeMap<NodeId, String>,
    /// In a [graph for images and audio](crate::Model::graph_for_media), the nodes whose readers get other values in those
    /// rows: the embedding, and then any layer to whose output a tower adds features.
    pub fed_from_outside: Vec<NodeId>,
    /// For each node, those that read it, in order.
    readers: Vec<Vec<NodeId>>,
    /// The last attention node, if another one reads the same keys and values.
    last_sharing: Option<NodeId>,
}

impl Graph {
    /// Indexes the edges between `nodes`, which must not change afterwards.
    pub fn new(nodes: Vec<Node>, blocks: Vec<Block>, vocabulary: usize) -> Self {
        let mut readers = vec![Vec::new(); nodes.len()];
        for (id, node) in nodes.iter().enumerate() {
            node.inputs.iter().for_each(|&input| readers[input].push(id));
        }
        readers.iter_mut().for_each(Vec::dedup);
        let last_attention = nodes.iter().rposition(|node| !node.cached().is_empty());
        let last_sharing = last_attention
            .filter(|&last| nodes[..last].iter().any(|node| node.cached() == nodes[last].cached()));
        let (gaps, fed_from_outside) = Default::default();
        Self { nodes, blocks, vocabulary, positions: None, gaps, fed_from_outside, readers, last_sharing }
    }

    /// How many decoder layers it has. One that runs several times counts once.
    pub fn layers(&self) -> usize {
        BTreeSet::from_iter(self.blocks.iter().filter_map(|block| block.layer)).len()
    }

    /// The node that gives the logits.
    pub fn output(&self) -> NodeId {
        self.nodes.len() - 1
    }

    /// The nodes that read the output of `node`, in order.
    pub fn readers(&self, node: NodeId) -> &[NodeId] {
        &self.readers[node]
    }

    /// The last node that reads the output of `node`.
    pub fn last_reader(&self, node: NodeId) -> Option<NodeId> {
        self.readers[node].last().copied()
    }

    /// Whether any node after `block` reads the output of `node`, or could by mistake: where layers share
    /// keys and values, every layer's are candidates.
    pub fn is_kept_after(&self, node: NodeId, block: &Block) -> bool {
        let is_later = |id: Option<NodeId>| id >= Some(block.nodes.end);
        let is_cached =
            || self.readers[node].iter().any(|&reader| self.nodes[reader].cached().contains(&node));
        is_later(self.last_reader(node)) || is_later(self.last_sharing) && is_cached()
    }
}
