//! A ggml graph, as a dump describes it: the nodes of one step, in the order in which they ran.

use crate::Values;

/// A node of a ggml graph.
#[derive(Clone, Debug)]
pub struct GgmlNode {
    /// As in `Qcur-0`.
    pub name: String,
    /// As `ggml_op_desc` spells it.
    pub op: String,
    /// Its shape, fastest axis first.
    pub ne: [usize; 4],
    /// Its operands, in order.
    pub sources: Vec<NodeInput>,
    /// Its output, if the dump has that.
    pub values: Option<Values>,
}

impl GgmlNode {
    /// Its tokens, if they lie along `axis`. A recurrent layer has its sequences along the next one.
    pub fn rows_from(&self, axis: usize) -> usize {
        self.ne[axis..].iter().fold(1, |rows, &length| rows.saturating_mul(length))
    }
}

/// An operand of a [`GgmlNode`].
#[derive(Clone, Debug)]
pub struct NodeInput {
    /// As in `blk.0.attn_q.weight`.
    pub name: String,
    /// The index of the node that made it, if that is in the graph.
    pub node: Option<usize>,
}

/// A node's output under its name in the trace format.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeTap {
    /// The module path.
    pub name: String,
    /// The index of the node.
    pub node: usize,
    /// The tokens that the node holds. In the last layer these may be only those with logits.
    pub rows: usize,
}

/// The node that made an operand of node `at`.
pub fn maker(graph: &[GgmlNode], at: usize, operand: usize) -> Option<usize> {
    graph[at].sources.get(operand)?.node.filter(|&source| source < at)
}
