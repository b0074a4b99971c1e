//! llama.cpp's graphs, from its text dumps or from an index with whole tensors, and its saved results.

mod files;
mod graph;
mod linear;
mod own_names;
mod pairing;
mod projections;
mod roundings;
mod taps;

use std::collections::BTreeMap;

pub(super) use files::{add_index, add_results, add_text};
use graph::{GgmlNode, NodeInput, NodeTap};
use layerdiff_model::split_layer;
use pairing::RopePairing;
use taps::taps;

use super::dump::Dump;
use crate::TraceProblem;
use crate::tensor::Tensor;

/// Ops that only move values, and nodes that hold padding, have no token axis or are a step within an op.
const INTERNAL_OPS: [&str; 15] = [
    "CONCAT",
    "L2_NORM",
    "GATED_DELTA_NET",
    "VIEW",
    "RESHAPE",
    "PERMUTE",
    "TRANSPOSE",
    "CONT",
    "CPY",
    "SET_ROWS",
    "GET_ROWS",
    "RMS_NORM",
    "NORM",
    "ARGSORT",
    "FLASH_ATTN_EXT",
];
const INTERNAL_NAMES: [&str; 13] = [
    "a_softplus",
    "beta_sigmoid",
    "ffn_moe_gate_up",
    "ffn_moe_down_scaled",
    "wqkv",
    "kq",
    "cache_",
    "node_",
    "ffn_moe_probs",
    "ffn_moe_weights_sum",
    "ffn_moe_weighted",
    "inp_per_layer_selected",
    "per_layer_proj",
];

/// The tokens of the step.
fn tokens_of(graph: &[GgmlNode]) -> usize {
    let widest = taps(graph).iter().map(|tap| tap.rows).max();
    widest.or(graph.first().map(|node| node.ne[1])).unwrap_or(1)
}

/// The known taps, those that the user maps, and then every other per-token node under its own name.
fn named_nodes(graph: &[GgmlNode], dump: &Dump) -> Vec<NodeTap> {
    let (known, tokens) = (taps(graph), tokens_of(graph));
    let mut is_known = vec![false; graph.len()];
    known.iter().for_each(|tap| is_known[tap.node] = true);
    for node in known.iter().map(|tap| &graph[tap.node]) {
        // A product without its bias is part of the tap, and nothing to compare apart from it.
        if let [NodeInput { node: Some(product), .. }, bias] = &node.sources[..] {
            is_known[*product] |= bias.name.ends_with(".bias");
        }
    }
    let mut named: BTreeMap<String, NodeTap> = known.into_iter().map(|tap| (tap.name.clone(), tap)).collect();
    for (index, node) in graph.iter().enumerate() {
        let rows = match node.ne {
            [_, _, rows, 1] | [_, rows, 1, 1] if rows == tokens => rows,
            [_, 1, 1, 1] => 1,
            _ => continue,
        };
        let is_internal = INTERNAL_OPS.contains(&node.op.as_str())
            || node.sources.iter().any(|source| source.name.ends_with(".ssm_a"))
            || INTERNAL_NAMES.iter().any(|prefix| node.name.starts_with(prefix));
        let own = (!is_known[index] && !is_internal).then(|| node.name.clone());
        if let Some(name) = dump.options.mapped(&node.name).or(own) {
            named.insert(name.clone(), NodeTap { name, node: index, rows });
        }
    }
    named.into_values().collect()
}

/// The roundings of a build with default settings and f16 weights, for dumps that name no types.
pub(super) fn declare_defaults(dump: &mut Dump) {
    dump.metadata.engine = Some("llama.cpp".to_owned());
    dump.metadata.allow = vec!["f16-activations".to_owned(), "f16-cache".to_owned()];
}

fn add_graphs(graphs: &[Vec<GgmlNode>], dump: &mut Dump) -> Result<(), TraceProblem> {
    let pairing = graphs.iter().find_map(|graph| pairing::of(graph));
    let ropes = graphs.iter().flatten().filter(|node| node.op == "ROPE");
    let heads: BTreeMap<usize, usize> =
        ropes.filter_map(|node| Some((split_layer(&node.name)?.1, node.ne[0]))).collect();
    for (step, graph) in graphs.iter().enumerate() {
        let (tokens, value_heads) = (tokens_of(graph), linear::ValueHeads::of(graph));
        for NodeTap { mut name, node, rows } in named_nodes(graph, dump) {
            let Some(values) = graph[node].values.clone() else { continue };
            let mut tensor = Tensor { shape: graph[node].ne.to_vec(), values }.with_rows(rows);
            if name == graph[node].name {
                dump.import_info.add_inner(&name, own_names::layer_in(&graph[node].name));
            }
            if rows != tokens && rows != 1 {
                dump.leave_out("the dump does not say which tokens its rows are", &name);
                continue;
            }
            if name.contains(".self_attn.q_") || name.contains(".self_attn.k_") {
                let head =
                    split_layer(&name).and_then(|(_, layer, _)| heads.get(&layer).or(heads.values().next()));
                match (pairing, head) {
                    (Some(RopePairing::Halves), _) => {}
                    (Some(RopePairing::Adjacent), Some(&head))
                        if head % 2 == 0 && tensor.shape[1].is_multiple_of(head) =>
                    {
                        tensor.values = tensor.values.swapped(head / 2, 2, 1);
                        dump.import_info.reordered.insert(name.clone(), head);
                    }
                    // Only another dump of llama.cpp has this name, and the same order.
                    _ => {
                        name += " (GGUF order)";
                        dump.import_info.add_inner(&name, own_names::layer_in(&graph[node].name));
                    }
                }
            }
            match value_heads.unwrap_or(linear::ValueHeads::Grouped).grouped(&name, tensor) {
                Some(tensor) => dump.add(step, &name, tensor)?,
                None => dump.leave_out("its width is not that of the layer's heads", &name),
            }
        }
    }
    Ok(())
}
