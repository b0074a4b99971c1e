//! Llama, whose forward pass the Mistrals and the Qwens up to Qwen3 share.

use super::forward::{Family, Forward};
use super::settings::{self, Defaults};
use crate::components::{Builder, Experts, LayerPath, SelfAttention};
use crate::config::Config;
use crate::{NodeId, Result};

/// Pre-norm layers of attention and a gated MLP.
pub struct Llama {
    /// One for each layer.
    pub attention: Vec<SelfAttention>,
    /// By layer, the experts that take the place of its MLP.
    pub experts: Vec<Option<Experts>>,
}

impl Llama {
    /// With this attention in each layer, and no experts.
    pub fn dense(attention: Vec<SelfAttention>) -> Self {
        Self { experts: vec![None; attention.len()], attention }
    }
}

impl Forward for Llama {
    fn forward(&self, graph: &mut Builder) -> Result<()> {
        let (mut x, table) = graph.embedding(None)?;
        for index in 0..graph.common.layers {
            let layer = LayerPath(index);
            let normed = graph.input_norm(layer, x)?;
            let branch = self.attention(graph, &layer.child("self_attn"), index, normed)?;
            x = graph.add_and_feed_forward(layer, self.experts[index].as_ref(), [x, branch])?;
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
    let (mut common, attention) = settings::common(config, &Defaults::PLAIN)?;
    let windows = settings::windows(config, common.layers, None, 0)?;
    common.mlp_bias = config.flag("mlp_bias")?.unwrap_or(false);
    Ok(Family::new(common, Llama::dense(attention.with_windows(windows))))
}
