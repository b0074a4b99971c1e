//! Turns the blocks of a graph file into a [`Graph`], one node after the other.

use std::collections::{BTreeMap, HashMap};

use layerdiff_core::Op;
use serde_json::Value;

use super::fields::read_op;
use super::json::{self, Budget, Object, Parsed};
use super::tensors::Tensors;
use crate::{Block, Graph, Node, NodeId, canonical_path};

/// The `op` of a tensor that the graph cannot compute.
pub const GAP: &str = "gap";
/// The name that every trace has for the last node's output.
const LOGITS: &str = "logits";
const MAX_NODES: usize = 1 << 17;

/// What is wrong with a file, and in which node if it is in one.
pub struct Problem {
    pub node: Option<String>,
    pub text: String,
}

impl From<String> for Problem {
    fn from(text: String) -> Self {
        Self { node: None, text }
    }
}

pub fn read(blocks: &[Value], vocabulary: usize, tensors: &mut Tensors) -> Result<Graph, Problem> {
    let listed = blocks.iter().filter_map(|block| block.get("nodes")?.as_array());
    if listed.map(Vec::len).sum::<usize>() > MAX_NODES {
        return Err(format!("it has more than {MAX_NODES} nodes").into());
    }
    let (nodes, names, gaps) = Default::default();
    let mut reader = Reader { tensors, budget: Budget::new(), vocabulary, nodes, names, gaps };
    let mut read = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        let in_block = |problem| format!("block {index}: {problem}");
        let (layer, nodes) = open_block(block).map_err(in_block)?;
        let first = reader.nodes.len();
        for node in nodes {
            let node = Object::new(node).map_err(in_block)?;
            let name = node.required("name", json::text).map_err(in_block)?;
            let in_node = |text| Problem { node: Some(name.to_owned()), text };
            reader.add(name, &node, index + 1 == blocks.len()).map_err(in_node)?;
        }
        read.push(Block { layer, nodes: first..reader.nodes.len() });
    }
    let Reader { mut nodes, names, gaps, .. } = reader;
    let (count, last) = (nodes.len(), nodes.last_mut().ok_or("it has no blocks".to_owned())?);
    match names.get(LOGITS) {
        None => last.names.push(LOGITS.to_owned()),
        Some(&id) if id + 1 == count => {}
        Some(_) => return Err(format!("only the last node may be called {LOGITS}").into()),
    }
    let mut graph = Graph::new(nodes, read, vocabulary);
    graph.gaps = gaps;
    Ok(graph)
}

/// A block's layer and its nodes.
fn open_block(block: &Value) -> Parsed<(Option<usize>, &[Value])> {
    let block = Object::new(block)?;
    let (layer, nodes) = (block.optional("layer", json::whole)?, block.required("nodes", json::items)?);
    block.finish()?;
    match layer {
        _ if nodes.is_empty() => Err("it has no nodes".to_owned()),
        Some(layer) if layer > u16::MAX.into() => Err(format!("no model has a layer {layer}")),
        _ => Ok((layer, nodes)),
    }
}

struct Reader<'a> {
    tensors: &'a mut Tensors,
    budget: Budget,
    vocabulary: usize,
    nodes: Vec<Node>,
    /// The node that has each name or alias.
    names: HashMap<String, NodeId>,
    gaps: BTreeMap<NodeId, String>,
}

impl Reader<'_> {
    fn add(&mut self, name: &str, node: &Object, is_in_head: bool) -> Parsed<()> {
        let id = self.nodes.len();
        let paths = |key| -> Parsed<Vec<String>> {
            let paths = |value| json::list(value, |path| json::text(path).map(canonical_path));
            Ok(node.optional(key, paths)?.unwrap_or_default())
        };
        let earlier = |input: &String| {
            self.names.get(input).copied().ok_or_else(|| format!("inputs: no earlier node is called {input}"))
        };
        let inputs: Vec<NodeId> = paths("inputs")?.iter().map(earlier).collect::<Parsed<_>>()?;
        let mut fed = paths("fed")?;
        fed.retain(|tap| inputs.first().is_some_and(|first| self.names.get(tap) != Some(first)));
        let mut names = Vec::new();
        for name in [canonical_path(name)].into_iter().chain(paths("aliases")?) {
            match self.names.insert(name.clone(), id) {
                None => names.push(name),
                Some(other) if other == id => {}
                Some(_) => return Err(format!("an earlier node is also called {name}")),
            }
        }
        let (op, width) = match node.required("op", json::text)? {
            GAP => self.gap(node, &inputs)?,
            op => {
                let widths = Vec::from_iter(inputs.iter().map(|&input| self.nodes[input].width));
                read_op(op, node, &widths, self.tensors, &self.budget)?
            }
        };
        if is_in_head && op.has_history() {
            return Err(format!("{} reads other tokens, so it cannot be in the last block", op.name()));
        } else if let Op::Embed(table) = &op
            && table.rows() < self.vocabulary
        {
            let (name, rows) = (table.name(), table.rows());
            return Err(format!("{name} has {rows} rows, and the vocabulary {} tokens", self.vocabulary));
        }
        self.nodes.push(Node { op, inputs, width, names, fed });
        Ok(())
    }

    fn gap(&mut self, node: &Object, inputs: &[NodeId]) -> Parsed<(Op, usize)> {
        let width = node.required("width", json::size)?;
        let is_text = |value: &Value| value.as_str().map(|text| text.replace(char::is_control, " "));
        let reason =
            node.required("reason", |value| is_text(value).ok_or_else(|| json::mismatch(value, "text")))?;
        node.finish()?;
        if !inputs.is_empty() || width > json::MAX_LENGTH {
            return Err(format!("a gap has no inputs, and at most {} columns", json::MAX_LENGTH));
        }
        self.gaps.insert(self.nodes.len(), reason);
        Ok((Op::Input { width }, width))
    }
}
