//! Projections that take more than one node: those with a scale, and q, k and v as one matrix.

use super::graph::{GgmlNode, NodeTap, maker};

/// The nodes that may stand between a node and the tensor that it stems from, without changing any value.
const MOVES: [&str; 5] = ["VIEW", "CONT", "RESHAPE", "REPEAT", "GET_ROWS"];
/// The names of the parts of a fused projection.
const PARTS: [(&str, &str); 4] =
    [("Qcur", "q_proj"), ("Qcur_full", "q_proj"), ("Kcur", "k_proj"), ("Vcur", "v_proj")];

/// Node `at`, and the nodes that its values were moved from, latest first.
fn origins(graph: &[GgmlNode], at: usize) -> impl Iterator<Item = usize> {
    let earlier = |&at: &usize| maker(graph, at, 0).filter(|_| MOVES.contains(&graph[at].op.as_str()));
    std::iter::successors(Some(at), earlier)
}

/// Taps the parts of each `attn_qkv` that holds attention's three projections.
pub(super) fn split_fused(graph: &[GgmlNode], taps: &mut Vec<NodeTap>) {
    for (index, node) in graph.iter().enumerate() {
        let numbered = node.name.rsplit_once('-').filter(|(_, layer)| layer.parse::<usize>().is_ok());
        let Some((name, layer)) = numbered else { continue };
        let Some((_, part)) = PARTS.iter().find(|known| known.0 == name) else { continue };
        let Some(whole) = origins(graph, index).skip(1).last().map(|at| &graph[at]) else { continue };
        if whole.sources.iter().any(|source| source.name.contains(".attn_qkv.")) {
            // In a gated delta layer, the same name stands for another matrix.
            let name = format!("model.layers.{layer}.self_attn.{part}");
            let other = format!("model.layers.{layer}.linear_attn.");
            taps.retain(|tap| tap.name != name && !tap.name.starts_with(&other));
            taps.push(NodeTap { name, node: index, rows: whole.ne[1] });
        }
    }
}

/// Where a product is multiplied by its matrix's `.scale`, the tap moves on to that, and the product is `.unscaled`.
pub(super) fn follow_scales(graph: &[GgmlNode], taps: &mut Vec<NodeTap>) {
    for (index, node) in graph.iter().enumerate().filter(|(_, node)| node.op == "MUL") {
        // Each token's scales are picked from those of all experts.
        let picked = maker(graph, index, 1).into_iter().flat_map(|factor| origins(graph, factor));
        let mut factors =
            node.sources.get(1).into_iter().chain(picked.filter_map(|at| graph[at].sources.first()));
        let Some(product) =
            maker(graph, index, 0).filter(|_| factors.any(|factor| factor.name.ends_with(".scale")))
        else {
            continue;
        };
        // Gemma 4's scale on the experts' results is one on their weights in transformers.
        let is_scaled = |tap: &&mut NodeTap| tap.node == product && !tap.name.ends_with(".switch_glu");
        if let Some(tap) = taps.iter_mut().find(is_scaled) {
            let unscaled = NodeTap { name: format!("{}.unscaled", tap.name), ..tap.clone() };
            tap.node = index;
            taps.push(unscaled);
        }
    }
}
