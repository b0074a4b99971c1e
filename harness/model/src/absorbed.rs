//! The absorbed form of multi-head latent attention (MLA).
//!
//! MLA expands one narrow latent into the keys and values of every head. As that is linear, an engine can multiply the
//! queries by the keys' half of the matrix instead, attend over the latent itself with one KV head, and apply the
//! values' half to the result. The function is the same, but the tensors and their roundings are not.

use std::sync::Arc;

use layerdiff_core::{GeneralAttention, Matmul, Op, Weight};

use crate::{Block, Graph, Node, NodeId};

/// A column of a node's output.
type Column = (NodeId, usize);

/// A graph whose latent attention is absorbed.
#[derive(Clone, Debug)]
pub struct Absorbed {
    /// It still has the expanded keys and values, which no attention reads, as some engines absorb only in short steps.
    pub graph: Graph,
    /// The tensors that only an absorbing engine computes: the absorbed queries, and the latent results.
    pub added: Vec<NodeId>,
    /// The expanded keys and values, and the matmuls that give them.
    pub bypassed: Vec<NodeId>,
}

impl Absorbed {
    /// Nothing if `plain` has no latent attention.
    pub fn of(plain: &Graph) -> Option<Self> {
        let found = Vec::from_iter((0..plain.nodes.len()).map(|id| LatentAttention::at(plain, id)));
        found.iter().flatten().next()?;
        // `moved` has the new id of each node of `plain`, and `starts` that of the first node that stands for it.
        let (mut nodes, mut moved, mut starts) = (Vec::new(), Vec::new(), Vec::new());
        let (mut added, mut bypassed) = (Vec::new(), Vec::new());
        for (node, latent) in plain.nodes.iter().zip(found) {
            let start = nodes.len();
            let node =
                Node { inputs: node.inputs.iter().map(|&input| moved[input]).collect(), ..node.clone() };
            if let Some(latent) = latent {
                let expansion = plain.nodes[latent.expansion].name();
                let module = expansion.rsplit_once('.').map_or(expansion, |(module, _)| module);
                bypassed.extend([moved[latent.expansion], node.inputs[1], node.inputs[2]]);
                added.extend(latent.absorb(&node, &moved, &mut Appender { nodes: &mut nodes, module })?);
                nodes.last_mut()?.names.extend(node.names);
            } else {
                nodes.push(node);
            }
            starts.push(start);
            moved.push(nodes.len() - 1);
        }
        let block = |old: &Block| Block { nodes: starts[old.nodes.start]..moved[old.output()] + 1, ..*old };
        let mut graph = Graph::new(nodes, plain.blocks.iter().map(block).collect(), plain.vocabulary);
        graph.positions = plain.positions;
        graph.gaps = plain.gaps.iter().map(|(&id, reason)| (moved[id], reason.clone())).collect();
        Some(Self { graph, added, bypassed })
    }
}

/// An attention whose values, and a part of whose keys, are one matmul's result.
struct LatentAttention {
    settings: GeneralAttention,
    /// That matmul, and its input.
    expansion: NodeId,
    latent: NodeId,
    /// The places in a head at which the keys come from the latent.
    expanded: Vec<usize>,
    /// The other places, each with the column that the keys of all heads have there.
    shared: Vec<(usize, Column)>,
    /// For each head, the rows of the matrix that give its keys, and those that give its values.
    key_matrices: Vec<Weight>,
    value_matrices: Vec<Weight>,
}

impl LatentAttention {
    fn at(graph: &Graph, id: NodeId) -> Option<Self> {
        let settings =
            graph.nodes[id].op.as_attention().filter(|op| op.heads > 1 && op.kv_heads == op.heads)?;
        let &[queries, keys, values, ..] = &graph.nodes[id].inputs[..] else { return None };
        let (expansion, _) = origin(graph, (values, 0));
        let Op::Matmul(Matmul { weight, bias: None }) = &graph.nodes[expansion].op else { return None };
        let latent = graph.nodes[expansion].inputs[0];
        // A fused projection of ordinary attention gives the queries too, or shares its input with theirs.
        if graph.readers(latent) != [expansion] || origin(graph, (queries, 0)).0 == expansion {
            return None;
        }
        let origins =
            |id: NodeId| Vec::from_iter((0..graph.nodes[id].width).map(|at| origin(graph, (id, at))));
        let (keys, values) = (origins(keys), origins(values));
        let (expanded, others): (Vec<_>, Vec<_>) =
            (0..settings.head_dim).partition(|&at| keys[at].0 == expansion);
        let shared = Vec::from_iter(others.into_iter().map(|at| (at, keys[at])));
        let matrix = |columns: &mut dyn Iterator<Item = Column>| {
            let rows: Option<Arc<[usize]>> =
                columns.map(|(node, row)| (node == expansion).then_some(row)).collect();
            weight.picked(&rows?).ok()
        };
        let of_keys = |head: &[Column]| {
            let is_shared = shared.iter().all(|&(at, column)| head[at] == column);
            matrix(&mut expanded.iter().map(|&at| head[at])).filter(|_| is_shared)
        };
        let key_matrices = keys.chunks(settings.head_dim).map(of_keys).collect::<Option<_>>()?;
        let of_values = |head: &[Column]| matrix(&mut head.iter().copied());
        let value_matrices = values.chunks(settings.value_dim).map(of_values).collect::<Option<_>>()?;
        Some(Self { settings, expansion, latent, expanded, shared, key_matrices, value_matrices })
    }

    /// Appends the nodes that stand for `attention`, whose inputs have their new ids. `moved` has those of all nodes.
    /// Returns those that are [added](Absorbed::added).
    ///
    /// `embed_q` and `unembed_out` are the names of mlx-lm's modules. Each head counts as an expert that is always chosen.
    fn absorb(self, attention: &Node, moved: &[NodeId], to: &mut Appender) -> Option<[NodeId; 3]> {
        let GeneralAttention { heads, head_dim, .. } = self.settings;
        let (queries, latent) = (attention.inputs[0], moved[self.latent]);
        let rank = to.nodes[latent].width;
        let of_heads = (0..heads).flat_map(|head| self.expanded.iter().map(move |at| head * head_dim + at));
        let unabsorbed = to.push("embed_q:in", Op::Select(of_heads.collect()), &[queries])?;
        let ids = to.push("heads", Op::ExpertIds((0..heads).collect()), &[])?;
        let matrices = self.key_matrices.iter().map(Weight::transposed).collect();
        let absorbed = to.push("embed_q", Op::ExpertMatmul(matrices), &[unabsorbed, ids])?;

        let query = |head: usize| {
            let rest = self.shared.iter().map(move |(at, _)| (queries, head * head_dim + at));
            (head * rank..(head + 1) * rank).map(move |at| (absorbed, at)).chain(rest)
        };
        let queries = to.gather("latent_q", (0..heads).flat_map(query).collect())?;
        let shared = self.shared.iter().map(|&(_, (node, at))| (moved[node], at));
        let keys = to.gather("latent_k", (0..rank).map(|at| (latent, at)).chain(shared).collect())?;

        let head_dim = rank + self.shared.len();
        let op = GeneralAttention { kv_heads: 1, head_dim, value_dim: rank, ..self.settings };
        let inputs = [&[queries, keys, latent], &attention.inputs[3..]].concat();
        let result = to.push("unembed_out:in", Op::GeneralAttention(op), &inputs)?;
        to.push("unembed_out", Op::ExpertMatmul(self.value_matrices.into()), &[result, ids])?;
        Some([absorbed, queries, result])
    }
}

/// The computed column that `column` is a copy of.
fn origin(graph: &Graph, (mut id, mut at): Column) -> Column {
    loop {
        let node = &graph.nodes[id];
        match &node.op {
            Op::Select(columns) => (id, at) = (node.inputs[0], columns[at]),
            Op::Concat => {
                for &input in &node.inputs {
                    id = input;
                    let Some(later) = at.checked_sub(graph.nodes[input].width) else { break };
                    at = later;
                }
            }
            _ => return (id, at),
        }
    }
}

/// Appends nodes that are named within one module.
struct Appender<'a> {
    nodes: &'a mut Vec<Node>,
    module: &'a str,
}

impl Appender<'_> {
    fn push(&mut self, name: &str, op: Op, inputs: &[NodeId]) -> Option<NodeId> {
        let width = op.output_width(&Vec::from_iter(inputs.iter().map(|&input| self.nodes[input].width)))?;
        let names = vec![format!("{}.{name}", self.module)];
        self.nodes.push(Node { op, inputs: inputs.to_vec(), width, names, fed: Vec::new() });
        Some(self.nodes.len() - 1)
    }

    /// A node with these columns of other nodes. It is one of those if that has them all in order.
    fn gather(&mut self, name: &str, columns: Vec<Column>) -> Option<NodeId> {
        let (mut sources, mut starts, mut width) = (Vec::new(), Vec::new(), 0);
        let mut place = |(node, at): Column| {
            let index = sources.iter().position(|&source| source == node).unwrap_or_else(|| {
                sources.push(node);
                starts.push(width);
                width += self.nodes[node].width;
                sources.len() - 1
            });
            starts[index] + at
        };
        let places: Arc<[usize]> = columns.into_iter().map(&mut place).collect();
        let is_whole = places.iter().copied().eq(0..width);
        let joined = match sources[..] {
            [only] => only,
            _ if is_whole => self.push(name, Op::Concat, &sources)?,
            _ => self.push(&format!("{name}.parts"), Op::Concat, &sources)?,
        };
        if is_whole { Some(joined) } else { self.push(name, Op::Select(places), &[joined]) }
    }
}
