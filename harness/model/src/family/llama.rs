//! Llama, whose forward pass the Mistrals and the Qwens up to Qwen3 share.

use layerdiff_core::Op;

use super::forward::{Family, Forward};
use super::rope;
use super::settings::{self, Defaults};
use crate::components::{Builder, Experts, LayerPath, SelfAttention};
use crate::config::Config;
use crate::{NodeId, Result};

/// Pre-norm layers of attention and a gated MLP.
struct Llama {
    /// One for each layer.
    attention: Vec<SelfAttention>,
    /// By layer, the experts that take the place of its MLP.
    experts: Vec<Option<Experts>>,
}

impl Forward for Llama {
    fn forward(&self, graph: &mut Builder) -> Result<()> {
        let (mut x, table) = graph.embedding(None)?;
        for index in 0..graph.common.layers {
            let layer = LayerPath(index);
            let normed = graph.input_norm(layer, x)?;
            let branch = self.attention(graph, &layer.child("self_attn"), index, normed)?;
            let [sum, normed] = graph.add_and_norm(layer, "post_attention_layernorm", [x, branch])?;
            let branch = match &self.experts[index] {
                Some(experts) => graph.experts(&layer.child("mlp"), experts, normed)?,
                None => graph.mlp(&layer.child("mlp"), None, graph.common.intermediate, normed)?,
            };
            x = graph.end_layer(layer, Op::Add, &[sum, branch])?;
        }
        graph.head(x, table, None)
    }

    fn attention(&self, graph: &mut Builder, module: &str, index: usize, x: NodeId) -> Result<NodeId> {
        self.attention[index].append(graph, module, x)
    }
}

/// Llama itself: optional biases on attention and on the MLP, and no sliding window.
pub fn read(config: &Config) -> Result<Family> {
    // Given a window, transformers would trim Llama's cache but not its mask, which is no model at all. A
    // window that holds the whole context trims nothing.
    let context = settings::context(config, &Defaults::PLAIN)?;
    if config.size("sliding_window")?.is_some_and(|window| window < context) {
        return Err(config.unsupported("sliding_window", "null, or the model_type mistral"));
    }
    let mut family = family(config, &Defaults::PLAIN, |layers| settings::windows(config, layers, None, 0))?;
    family.common.mlp_bias = config.flag("mlp_bias")?.unwrap_or(false);
    Ok(family)
}

/// Any family with this forward pass. Given the number of layers, `windows` reads the window of each.
pub fn family(
    config: &Config,
    defaults: &Defaults,
    windows: impl FnOnce(usize) -> Result<Vec<Option<usize>>>,
) -> Result<Family> {
    let (common, mut attention) = settings::common(config, defaults)?;
    let (windows, experts) = (windows(common.layers)?, settings::experts(config, common.layers, defaults)?);
    if defaults.rope.has_query_scale {
        attention.query_scale = rope::query_scale(config, settings::context(config, defaults)?)?;
    }
    Ok(Family::new(common, Llama { attention: attention.with_windows(windows), experts }))
}
