//! An EAGLE-3 draft head: one Llama layer that guesses on from three layers of a target model.

use layerdiff_core::Op;
use serde_json::Value;

use crate::checkpoint::Quantization;
use crate::components::{Builder, CommonSettings, EMBEDDING, input_of};
use crate::config::Config;
use crate::family::Family;
use crate::source::CheckpointSource;
use crate::{Graph, Model, ModelError, NodeId, family, folder};

const LAYER_IDS: &str = "eagle_aux_hidden_state_layer_ids";
/// Settings of later variants, which add norms.
const UNIMPLEMENTED: [&str; 3] = ["fc_norm", "norm_before_fc", "norm_output"];

/// A head with its weights. No op joins tensors, so its graph has three blocks, each of which starts with an
/// [`Op::Input`]:
///
/// | Block | Is given | Ends with |
/// |---|---|---|
/// | 0 | The [captured](Self::captures) taps, side by side | The hidden state |
/// | 1 | That, or the head's own [output](Self::output) for the token before | The two [halves](Self::halves) |
/// | 2 | The halves, side by side | The logits of the draft vocabulary |
#[derive(Clone, Debug)]
pub struct Eagle3 {
    /// The name under which it was opened.
    pub name: String,
    /// Its ops and weights.
    pub graph: Graph,
    /// The target's taps that it reads.
    pub captures: Vec<String>,
    /// The normed embedding and the normed hidden state.
    pub halves: [NodeId; 2],
    /// The layer's output, before the final norm.
    pub output: NodeId,
    /// The target's id for each token of the draft vocabulary.
    pub target_ids: Vec<u32>,
}

impl Eagle3 {
    /// Opens a head's folder or, with the `hub` feature, its Hugging Face id.
    pub fn open(spec: &str, target: &Model) -> Result<Self, ModelError> {
        let (source, target) = (CheckpointSource::find(spec)?, target.graph());
        let config = folder::config(source.folder())?;
        UNIMPLEMENTED.iter().try_for_each(|key| config.refuse_unless(key, &Value::Bool(false)))?;
        let layer_config = config.object("transformer_layer_config")?.unwrap_or_else(|| config.clone());
        let Family { common, forward } = family::read(&layer_config)?;
        if common.layers != 1 {
            return Err(layer_config.invalid("num_hidden_layers", "1 in an EAGLE-3 head"));
        }
        let (hidden, captured) = (common.hidden, captured(&config, target)?);
        let checkpoint = source.map_weights(Quantization::read(&config)?)?;
        let module =
            if checkpoint.has("midlayer.hidden_norm.weight") { "midlayer" } else { "model.layers.0" };
        let path = |child: &str| format!("{module}.{child}");
        let mut graph = Builder::new(checkpoint, CommonSettings { vocabulary: target.vocabulary, ..common });

        let width = captured.iter().map(|&id| target.nodes[id].width).sum();
        let features = graph.op(&input_of("fc"), Op::Input { width }, &[]);
        graph.linear("fc", features, hidden, false)?;
        graph.end_block(None, &["fc"])?;

        let state = graph.op(&input_of(module), Op::Input { width: hidden }, &[]);
        let table = match &target.nodes[0].op {
            Op::Embed(table)
                if !graph.checkpoint.has(&format!("{EMBEDDING}.weight")) && table.columns() == hidden =>
            {
                table.clone()
            }
            _ => graph.checkpoint.matrix(EMBEDDING, target.vocabulary, hidden)?,
        };
        let embedded = graph.op(EMBEDDING, Op::Embed(table), &[]);
        let halves =
            [graph.norm(&path("input_layernorm"), embedded)?, graph.norm(&path("hidden_norm"), state)?];
        graph.end_block(None, &[])?;

        let joined = graph.op(&input_of(&path("self_attn")), Op::Input { width: 2 * hidden }, &[]);
        let branch = forward.attention(&mut graph, &path("self_attn"), 0, joined)?;
        let residual = if config.flag("norm_before_residual")? == Some(true) { halves[1] } else { state };
        let second_norm = path("post_attention_layernorm");
        let x = graph.op(&input_of(&second_norm), Op::Add, &[residual, branch]);
        let normed = graph.norm(&second_norm, x)?;
        let branch = graph.mlp(&path("mlp"), None, common.intermediate, normed)?;
        let output = graph.op(module, Op::Add, &[x, branch]);
        let normed = graph.norm("model.norm", output)?;
        let drafted = config.size("draft_vocab_size")?.unwrap_or(target.vocabulary);
        graph.linear("lm_head", normed, drafted, false)?;
        graph.end_block(Some(0), &[module, "model.norm", "lm_head"])?;

        // `d2t` holds how far each token's id in the target lies past its own.
        let target_id = |index: usize, offset: i64| {
            u32::try_from(offset.checked_add(index as i64)?)
                .ok()
                .filter(|&id| (id as usize) < target.vocabulary)
        };
        let target_ids = if drafted == target.vocabulary && !graph.checkpoint.has("d2t") {
            (0..drafted as u32).collect()
        } else {
            graph.checkpoint.integers("d2t", drafted, target_id)?
        };
        let captures = captured.iter().map(|&id| target.nodes[id].name().to_owned()).collect();
        Ok(Self { name: spec.to_owned(), graph: graph.finish().0, captures, halves, output, target_ids })
    }
}

/// The target's nodes that the head reads.
///
/// At the top of a config, the ids count the layers whose inputs these are. Under `eagle_config` they count those
/// whose outputs they are.
fn captured(config: &Config, target: &Graph) -> Result<Vec<NodeId>, ModelError> {
    // The embedding is the first block and the head the last, so block N gives the input of layer N.
    let layers = target.blocks.len() - 2;
    let nested = config.object("eagle_config")?.filter(|nested| nested.value(LAYER_IDS).is_some());
    let (config, shift) = nested.as_ref().map_or((config, 0), |nested| (nested, 1));
    let expected = format!("a list of layers that fits a target with {layers} of them");
    let listed = config.typed(LAYER_IDS, &expected, |value| {
        let id = |id: &Value| usize::try_from(id.as_u64()?).ok()?.checked_add(shift);
        value.as_array()?.iter().map(id).collect::<Option<Vec<_>>>()
    })?;
    let blocks = listed.or_else(|| Some(vec![2, layers / 2, layers.checked_sub(3)?]));
    let blocks = blocks.filter(|blocks| !blocks.is_empty() && blocks.iter().all(|&block| block <= layers));
    let blocks = blocks.ok_or_else(|| config.invalid(LAYER_IDS, &expected))?;
    Ok(blocks.into_iter().map(|block| target.blocks[block].output()).collect())
}
