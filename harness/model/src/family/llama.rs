//! Llama, whose forward pass the Mistrals and the Qwens up to Qwen3 share.

use layerdiff_core::{Factors, Op};

use super::forward::{Family, Forward};
use super::settings::{self, Defaults};
use crate::components::{Builder, Experts, LayerPath, SelfAttention};
use crate::config::Config;
use crate::{NodeId, Result};

/// Pre-norm layers of attention and a gated MLP.
#[derive(Default)]
pub struct Llama {
    /// One for each layer.
    pub attention: Vec<SelfAttention>,
    /// Whether each query and key head is normed before RoPE.
    pub head_norms: bool,
    /// Multiplies the queries after RoPE.
    pub query_scale: Option<Factors>,
    /// By layer, the experts that take the place of its MLP. It is empty in a dense model.
    pub experts: Vec<Option<Experts>>,
}

impl Forward for Llama {
    fn forward(&self, graph: &mut Builder) -> Result<()> {
        let (mut x, table) = graph.embedding(None)?;
        for index in 0..graph.common.layers {
            let layer = LayerPath(index);
            let normed = graph.input_norm(layer, x)?;
            let branch = self.attention(graph, &layer.child("self_attn"), index, normed)?;
            let [sum, normed] = graph.add_and_norm(layer, "post_attention_layernorm", [x, branch])?;
            let branch = match self.experts.get(index) {
                Some(Some(experts)) => graph.experts(&layer.child("mlp"), experts, normed)?,
                _ => graph.mlp(&layer.child("mlp"), None, graph.common.intermediate, normed)?,
            };
            x = graph.end_layer(layer, Op::Add, &[sum, branch])?;
        }
        graph.head(x, table, None)
    }

    fn attention(&self, graph: &mut Builder, module: &str, index: usize, x: NodeId) -> Result<NodeId> {
        let attention = &self.attention[index];
        let [q, k, v] = attention.qkv(graph, module, x)?;
        let qk = if self.head_norms { attention.norm_heads(graph, module, [q, k])? } else { [q, k] };
        let [mut q, k] = attention.rotate(graph, module, qk);
        if let Some(factors) = &self.query_scale {
            q = graph.op(&format!("{module}.q_scaled"), Op::Rescale(factors.clone()), &[q]);
        }
        attention.output(graph, module, attention.op(), &[q, k, v])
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
    let (mut common, attention) = settings::common_with_bias(config, &Defaults::PLAIN)?;
    common.mlp_bias = config.flag("mlp_bias")?.unwrap_or(false);
    let attention = attention.with_windows(settings::windows(config, common.layers, None, 0)?);
    Ok(Family::new(common, Llama { attention, ..Llama::default() }))
}
