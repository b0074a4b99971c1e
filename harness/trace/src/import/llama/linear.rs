//! The nodes of the gated delta layers of Qwen3-Next and Qwen3.5.

use super::graph::{GgmlNode, NodeTap, maker};
use crate::tensor::Tensor;

/// The node that takes each of a layer's weights.
const BY_WEIGHT: [(&str, &str); 8] = [
    ("attn_qkv", "in_proj_qkv"),
    ("attn_gate", "in_proj_z"),
    ("ssm_in", "in_proj_qkvz"),
    ("ssm_ba", "in_proj_ba"),
    ("ssm_beta", "in_proj_b"),
    ("ssm_alpha", "in_proj_a"),
    ("ssm_conv1d", "conv1d"),
    ("ssm_norm", "norm.ungated"),
];

/// The layer and the role of the weight that a node takes.
fn weight(node: &GgmlNode) -> Option<(&str, &str)> {
    let mut names = node.sources.iter().filter_map(|source| source.name.strip_suffix(".weight"));
    names.find_map(|name| name.rsplit('#').next()?.strip_prefix("blk.")?.split_once('.'))
}

/// How the value heads of a graph are arranged.
#[derive(Clone, Copy)]
pub(super) enum ValueHeads {
    /// As in transformers, where those that share a key head lie together.
    Grouped,
    /// The first of each key head, then the second of each. Qwen3.5's converter does this.
    Interleaved { keys: usize, values: usize, size: usize },
}

impl ValueHeads {
    /// Nothing for another architecture, or for a dump that lacks the nodes that tell.
    pub fn of(graph: &[GgmlNode]) -> Option<Self> {
        let width = |role| {
            graph.iter().find(|node| weight(node).is_some_and(|own| own.1 == role)).map(|node| node.ne[0])
        };
        if width("ssm_ba").is_some() {
            return Some(Self::Grouped);
        }
        let (values, size) = (width("ssm_alpha")?, width("ssm_norm")?);
        let keys = width("ssm_conv1d")?.checked_div(size)?.checked_sub(values)? / 2;
        (values > 0 && values.is_multiple_of(keys)).then_some(Self::Interleaved { keys, values, size })
    }

    /// The `[rows, width]` of a tap, in transformers' order. Nothing if its width does not fit the heads.
    pub fn grouped(self, name: &str, tensor: Tensor) -> Option<Tensor> {
        let (Self::Interleaved { keys, values, size }, Some((_, tap))) =
            (self, name.split_once(".linear_attn."))
        else {
            return Some(tensor);
        };
        let (before, size) = match tap.trim_end_matches(".unscaled") {
            "out_proj" => return Some(tensor),
            "in_proj_qkv" | "conv1d" | "conv_act" => (2 * keys, size),
            "in_proj_a" | "in_proj_b" => (0, 1),
            _ => (0, size),
        };
        let heads = before + values;
        let place = |run: usize| match (run % heads).checked_sub(before) {
            Some(head) => run - head + head % keys * (values / keys) + head / keys,
            None => run,
        };
        (heads.checked_mul(size) == Some(tensor.shape[1]))
            .then(|| Tensor { values: tensor.values.moved(size, place), ..tensor })
    }
}

pub(super) fn taps(graph: &[GgmlNode]) -> Vec<NodeTap> {
    let mut taps = Vec::new();
    for (index, node) in
        graph.iter().enumerate().filter(|(_, node)| node.op != "RESHAPE" && node.op != "VIEW")
    {
        let mut tap = |layer: &str, name: &str, at: Option<usize>, axis: usize| {
            let name = format!("model.layers.{layer}.linear_attn.{name}");
            taps.extend(at.map(|at| NodeTap { name, node: at, rows: graph[at].rows_from(axis) }));
        };
        if let Some(layer) = node.name.strip_prefix("conv_output_silu-") {
            tap(layer, "conv_act", Some(index), 1);
        }
        let Some((layer, role)) = weight(node) else { continue };
        if let Some((_, name)) = BY_WEIGHT.iter().find(|known| known.0 == role) {
            tap(layer, name, Some(index), if role == "ssm_norm" { 2 } else { 1 });
        }
        match role {
            "ssm_norm" => {
                tap(layer, "norm:in", maker(graph, index, 0).and_then(|norm| maker(graph, norm, 0)), 2)
            }
            "ssm_out" => tap(layer, "norm", maker(graph, index, 1), 1),
            _ => {}
        }
    }
    taps
}
