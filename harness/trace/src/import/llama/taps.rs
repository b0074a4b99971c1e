//! Which nodes of a llama.cpp graph are which taps. Names repeat, so this goes by op, weight and edge.

use layerdiff_model::{LAYER_MODULES, MODEL_MODULES};

use super::graph::{GgmlNode, NodeTap, maker};
use super::{linear, projections};

/// The nodes of a layer that are told by their names alone.
const NAMED: [(&str, &str); 14] = [
    ("l_out", ""),
    ("Vcur_normed", ".self_attn.v_norm"),
    ("Qcur_attn_temp_scaled", ".self_attn.q_scaled"),
    ("ffn_moe_topk", ".mlp.gate.topk_ids"),
    ("ffn_moe_weights_norm", ".mlp.gate.topk_weights"),
    ("ffn_moe_gate", ".mlp.switch_mlp.gate_proj"),
    ("ffn_moe_up", ".mlp.switch_mlp.up_proj"),
    ("ffn_moe_swiglu", ".mlp.switch_mlp.down_proj:in"),
    ("ffn_moe_geglu", ".mlp.switch_mlp.down_proj:in"),
    ("ffn_moe_down", ".mlp.switch_mlp"),
    ("ffn_moe_out", ".mlp.experts"),
    ("shared_expert_gate_sigmoid", ".mlp.shared_expert_weight"),
    ("ffn_shexp_gated", ".mlp.shared_expert_weighted"),
    ("gate_sigmoid", ".self_attn.gate"),
];
/// Taps whose tokens lie along the third axis, after heads, experts or layers.
const GROUPED: [&str; 7] =
    ["_rope", "q_scaled", "q_norm", "k_norm", "v_norm", "switch_mlp", "per_layer_inputs"];
/// Taps whose input is no other tap's output.
const WITH_INPUT: [&str; 4] = ["o_proj", "down_proj", "per_layer_input_gate", "per_layer_projection"];
/// Gemma 4's names for the taps of experts, after Qwen's. Its weights are scaled later, with the experts' results.
const GEMMA4_TAPS: [(&str, &str); 5] = [
    (".mlp.gate.topk_ids", ".router.topk_ids"),
    (".mlp.gate.topk_weights", ".router.topk_weights.unscaled"),
    (".mlp.gate", ".router.proj"),
    (".mlp.switch_mlp", ".experts.switch_glu"),
    (".mlp.experts", ".experts"),
];

/// The taps in one graph, which may lack any nodes. Queries and keys keep the GGUF's order.
pub fn taps(graph: &[GgmlNode]) -> Vec<NodeTap> {
    let sources = || graph.iter().flat_map(|node| &node.sources);
    // Gemma norms the output of attention, and calls the norm before its MLP something else.
    let norms_attention_output = sources().any(|source| source.name.ends_with(".post_attention_norm.weight"));
    let is_gemma4 = sources().any(|source| source.name.ends_with(".pre_ffw_norm_2.weight"));
    let mut taps: Vec<NodeTap> = Vec::new();
    let mut tap = |name: String, node: usize| {
        let rows = graph[node].rows_from(if GROUPED.iter().any(|part| name.contains(part)) { 2 } else { 1 });
        let name = if is_gemma4 { in_gemma4(name) } else { name };
        // A bias or a scale is a later node, and takes the tap over.
        taps.retain(|tap| tap.name != name);
        taps.push(NodeTap { name, node, rows });
    };
    for (index, node) in graph.iter().enumerate() {
        let module = node.sources.iter().find_map(|source| module(&source.name, norms_attention_output));
        match (node.op.as_str(), module, node.name.rsplit_once('-')) {
            ("GET_ROWS", Some(module), _) if module == "lm_head" => {
                tap("model.embed_tokens".to_owned(), index)
            }
            ("GET_ROWS", Some(module), _) => tap(module, index),
            ("SCALE", ..) if node.name == "inp_per_layer" => tap("model.per_layer_inputs".to_owned(), index),
            // Versions differ in which of the constants around this norm they fold into it.
            (_, Some(module), _) if module == "model.per_layer_projection_norm" => {}
            ("SCALE", ..) if node.name == "inp_scaled" => tap("model.embed_tokens".to_owned(), index),
            ("MUL_MAT_ID", Some(module), _) => tap(module.trim_end_matches(".down_proj").to_owned(), index),
            ("MUL_MAT" | "MUL" | "ADD", Some(module), _) => {
                let input = match node.op.as_str() {
                    "MUL_MAT" if is_gemma4 && module.ends_with(".mlp.gate") => maker(graph, index, 1),
                    "MUL_MAT" if WITH_INPUT.iter().any(|end| module.ends_with(end)) => maker(graph, index, 1),
                    "MUL" if !module.contains("self_attn") && !module.ends_with("input_layernorm") => {
                        let norm = maker(graph, index, 0).filter(|&at| graph[at].op.ends_with("NORM"));
                        norm.and_then(|norm| maker(graph, norm, 0))
                    }
                    _ => None,
                };
                input.into_iter().for_each(|input| tap(format!("{module}:in"), input));
                tap(module, index);
            }
            ("ROPE", _, Some((name, layer))) if name.starts_with("Qcur") || name.starts_with("Kcur") => {
                tap(format!("model.layers.{layer}.self_attn.{}_rope", name[..1].to_lowercase()), index);
            }
            // Qwen3.5 gives the last layer's output this name in place of its own.
            ("ADD", ..) if node.name == "h_pre_norm" => {
                let layer = node.sources.first().and_then(|source| source.name.strip_prefix("ffn_out-"));
                layer.into_iter().for_each(|layer| tap(format!("model.layers.{layer}"), index));
            }
            // Only with a shared expert is this a sum, and no projection.
            ("ADD", _, Some(("ffn_out", layer))) => tap(format!("model.layers.{layer}.mlp"), index),
            (_, _, Some((name, layer))) if layer.parse::<usize>().is_ok() => {
                if let Some((_, module)) = NAMED.iter().find(|known| known.0 == name) {
                    tap(format!("model.layers.{layer}{module}"), index);
                }
            }
            _ => {}
        }
        if node.name == "result_output" || node.name == "logits" {
            tap("logits".to_owned(), index);
        }
    }
    let value_heads = linear::ValueHeads::of(graph);
    if value_heads.is_some() {
        taps.extend(linear::taps(graph));
    }
    projections::split_fused(graph, &mut taps);
    projections::follow_scales(graph, &mut taps);
    if let Some(linear::ValueHeads::Grouped) = value_heads {
        // In transformers, Qwen3-Next's two products are one.
        taps.retain(|tap| !["_qkv.unscaled", "_z.unscaled"].iter().any(|end| tap.name.ends_with(end)));
    }
    taps
}

fn in_gemma4(tap: String) -> String {
    let renamed = GEMMA4_TAPS.iter().find_map(|(qwen, own)| {
        let (layer, rest) = tap.split_once(qwen)?;
        (rest.is_empty() || rest.starts_with(['.', ':'])).then(|| format!("{layer}{own}{rest}"))
    });
    renamed.unwrap_or(tap)
}

fn module(weight: &str, norms_attention_output: bool) -> Option<String> {
    let weight = weight.strip_suffix(".weight").or(weight.strip_suffix(".bias"))?;
    // The scheduler of a GPU build puts the backend before the name of a tensor that it copies.
    match weight.rsplit('#').next()? {
        "token_embd" => Some("lm_head".to_owned()),
        weight if let Some((_, module)) = MODEL_MODULES.iter().find(|known| known.0 == weight) => {
            Some((*module).to_owned())
        }
        weight => {
            let (layer, role) = weight.strip_prefix("blk.")?.split_once('.')?;
            let module = match role {
                "ffn_norm" if norms_attention_output => "pre_feedforward_layernorm",
                _ => LAYER_MODULES.iter().find(|known| known.0 == role)?.1,
            };
            Some(format!("model.layers.{layer}.{module}"))
        }
    }
}
