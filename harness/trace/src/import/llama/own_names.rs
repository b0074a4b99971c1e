//! Every node of llama.cpp's graphs under a name of its own, for the architectures that no table covers.

use std::collections::{BTreeSet, HashMap};

use layerdiff_model::{canonical_path, kind_of};

use super::graph::GgmlNode;
use crate::import::Import;
use crate::tensor::{EngineNodes, Tensor};

/// Ops that show all of their operand's values again.
const VIEWS: [&str; 3] = ["RESHAPE", "PERMUTE", "TRANSPOSE"];
/// The other ops that compute nothing.
const MOVES: [&str; 5] = ["VIEW", "CONT", "CPY", "CONCAT", "REPEAT"];

/// The layer in `Qcur-3` or `Qcur-3 (view)`.
pub(super) fn layer_in(name: &str) -> Option<usize> {
    name.split(' ').next()?.rsplit_once('-')?.1.parse().ok()
}

/// ggml numbers the nodes that got no name, and the numbers change from step to step.
fn is_unnamed(node: &GgmlNode) -> bool {
    node.name.starts_with("node_") || node.name.starts_with(' ') || node.name.is_empty()
}

/// The nodes of `graph` that have values, each with its name and its layer. Names may repeat.
fn named(graph: &[GgmlNode]) -> Vec<(&GgmlNode, String, Option<usize>)> {
    let mut next = "the end";
    let mut all = Vec::new();
    let mut counts = HashMap::<&str, usize>::new();
    graph.iter().for_each(|node| *counts.entry(&node.name).or_default() += 1);
    for node in graph.iter().rev().filter(|node| node.values.is_some() && !VIEWS.contains(&node.op.as_str()))
    {
        let weight =
            node.sources.iter().find(|source| source.node.is_none() && source.name.starts_with("blk."));
        // Some architectures give a node of each layer the same name, without the layer's number.
        let lacks_layer =
            layer_in(&node.name).is_none() && counts[node.name.as_str()] > 1 && layer_in(next).is_some();
        let name = match (is_unnamed(node), weight) {
            (true, Some(weight)) => format!("{} with {}", node.op, weight.name),
            (true, None) => format!("{} before {next}", node.op),
            (false, _) if lacks_layer => format!("{} before {next}", node.name),
            (false, _) => {
                next = &node.name;
                node.name.clone()
            }
        };
        all.push((node, name, layer_in(next)));
    }
    all.reverse();
    all
}

/// A name that several nodes have, as `Qcur-0` does, is followed by the op, and then by a count if that is not enough.
pub(super) fn nodes(graphs: &[Vec<GgmlNode>], options: &Import) -> EngineNodes {
    let graphs = Vec::from_iter(graphs.iter().map(|graph| named(graph)));
    let mut repeated = BTreeSet::new();
    for graph in &graphs {
        let mut seen = BTreeSet::new();
        repeated
            .extend(graph.iter().filter(|(_, name, _)| !seen.insert(name)).map(|(_, name, _)| kind_of(name)));
    }
    let mut nodes = EngineNodes::new();
    for (step, graph) in graphs.iter().enumerate() {
        let mut counts = HashMap::<(&str, &str), usize>::new();
        for (node, name, layer) in graph {
            let count = counts.entry((name, &node.op)).and_modify(|count| *count += 1).or_insert(1);
            // llama.cpp's `norm` has no weight yet, so it must not be read as `model.norm`.
            let needs_op =
                !is_unnamed(node) && (repeated.contains(&kind_of(name)) || canonical_path(name) != *name);
            let own = match (needs_op, *count) {
                (false, 1) => name.clone(),
                (false, count) => format!("{name} (no.{count})"),
                (true, 1) => format!("{name} ({})", node.op),
                (true, count) => format!("{name} ({} no.{count})", node.op),
            };
            let is_logits = node.name == "result_output" || node.name == "logits";
            let ours = options
                .mapped(&own)
                .or_else(|| options.mapped(name))
                .or(is_logits.then(|| "logits".to_owned()));
            let (is_named, shape) = (ours.is_some(), node.ne.into_iter().rev().collect());
            let entry = nodes.entry(ours.unwrap_or(own)).or_default();
            (entry.is_named, entry.is_move, entry.layer) =
                (is_named, MOVES.contains(&node.op.as_str()), *layer);
            entry.by_step.extend(node.values.clone().map(|values| (step, Tensor { shape, values })));
        }
    }
    nodes
}
