//! What a family's text model does with the tokens of images and audio, by its config.

use layerdiff_core::{GeneralAttention, Op};
use serde_json::Value;

use crate::{Block, Graph, NodeId};

/// The tap that holds the embeddings of all tokens, with the given ones in their places.
const INPUTS_EMBEDS: &str = "inputs_embeds";

/// Starts of the `model_type` of families whose text model is causal over an image, and gives it the positions of text.
const AS_TEXT: [&str; 13] = [
    "aya_vision",
    "cohere2_vision",
    "gemma3n",
    "gemma4",
    "got_ocr2",
    "idefics2",
    "idefics3",
    "internvl",
    "lfm2_vl",
    "llama4",
    "llava",
    "mistral3",
    "smolvlm",
];

/// Starts of the `model_type` of families with M-RoPE, with their default sections and whether those are interleaved.
const WITH_SECTIONS: [(&str, [usize; 3], bool); 8] = [
    ("glm4v", [8, 12, 12], false),
    ("qwen2_5_omni", [16, 24, 24], false),
    ("qwen2_5_vl", [16, 24, 24], false),
    ("qwen2_vl", [16, 24, 24], false),
    ("qwen3_5", [11, 11, 10], true),
    ("qwen3_omni", [24, 20, 20], true),
    ("qwen3_vl", [24, 20, 20], true),
    ("qwen4", [11, 11, 10], true),
];

/// `graph` for a run with given embeddings, and whether `config` tells how the family treats an image.
///
/// Where the embedding is scaled, an engine may take the given ones after that or before, so there are two graphs.
pub(crate) fn graph_for_media(graph: &Graph, config: &Value) -> (Vec<Graph>, bool) {
    let family = config["model_type"].as_str().unwrap_or_default();
    let whole = config.get("thinker_config").unwrap_or(config);
    let text = whole.get("text_config").unwrap_or(whole);
    let listed = ["rope_parameters", "rope_scaling"]
        .iter()
        .find_map(|key| serde_json::from_value::<[usize; 3]>(text[key]["mrope_section"].clone()).ok());
    let sections = WITH_SECTIONS.iter().find(|(start, ..)| family.starts_with(start));
    let is_two_way = |op: &GeneralAttention| {
        family == "gemma3" || text["use_bidirectional_attention"] == "vision" && op.window.is_some()
    };
    let mut graph = graph.clone();
    for node in &mut graph.nodes {
        if let Some((op, &(_, usual, is_interleaved))) = node.op.as_rope().zip(sections) {
            node.op = Op::GeneralRope(op.with_sections(listed.unwrap_or(usual), is_interleaved));
        } else if let Some(op) = node.op.as_attention().filter(is_two_way) {
            node.op = Op::GeneralAttention(GeneralAttention { two_way: true, ..op });
        }
    }
    // Qwen3-VL's DeepStack adds the features of some of the tower's layers to the outputs of the first text layers.
    let added = whole["vision_config"]["deepstack_visual_indexes"].as_array().map_or(0, Vec::len);
    let layers = graph.blocks.iter().filter(|block| block.layer.is_some_and(|layer| layer < added));
    let given_at = |embedding: NodeId| {
        let mut own = graph.clone();
        let reader = own.nodes.iter_mut().find(|node| node.inputs.first() == Some(&embedding));
        reader.into_iter().for_each(|reader| reader.fed.insert(0, INPUTS_EMBEDS.to_owned()));
        own.fed_from_outside = [embedding].into_iter().chain(layers.clone().map(Block::output)).collect();
        own
    };
    let lookup = graph.nodes.iter().position(|node| matches!(node.op, Op::Embed(_))).unwrap_or(0);
    let scaled = graph.readers(lookup).first().filter(|&&id| matches!(graph.nodes[id].op, Op::Scale(_)));
    let graphs = scaled.copied().into_iter().chain([lookup]).map(given_at).collect();
    let is_known =
        family == "gemma3" || sections.is_some() || AS_TEXT.iter().any(|start| family.starts_with(start));
    (graphs, is_known)
}
