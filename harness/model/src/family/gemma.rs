//! Gemma 2 and Gemma 3: a scaled embedding, norms by `1 + w` on both sides of each branch, and layers that
//! take turns at a sliding window.

use layerdiff_core::{Op, Rope};

use super::forward::{Family, Forward};
use super::rope::{self, RopeRules};
use super::settings::{self, Defaults, SLIDING};
use crate::components::{Builder, CommonSettings, LayerPath, SelfAttention};
use crate::config::Config;
use crate::{NodeId, Result};

pub const LOGIT_CAP: &str = "final_logit_softcapping";
const SCORE_CAP: &str = "attn_logit_softcapping";

const GEMMA2: Defaults = Defaults {
    vocabulary: 256_000,
    hidden: 2304,
    layers: 26,
    heads: 8,
    intermediate: 9216,
    kv_heads: Some(4),
    head_dim: Some(256),
    context: 8192,
    tied_head: true,
    activation: ("hidden_activation", "gelu_pytorch_tanh"),
    implemented: &[LOGIT_CAP, SCORE_CAP],
    ..Defaults::PLAIN
};

/// transformers does not cap Gemma 3's scores whatever the config says, and other engines do.
pub const GEMMA3: Defaults = Defaults {
    vocabulary: 262_208,
    context: 131_072,
    rope: RopeRules { is_sliding: Some(true), ..RopeRules::PLAIN },
    implemented: &[LOGIT_CAP],
    ..GEMMA2
};

struct Gemma {
    /// One for each layer.
    attention: Vec<SelfAttention>,
    logit_cap: Option<f64>,
}

impl Forward for Gemma {
    fn forward(&self, graph: &mut Builder) -> Result<()> {
        let (mut x, table) = graph.embedding(Some((graph.common.hidden as f64).sqrt()))?;
        for index in 0..graph.common.layers {
            let layer = LayerPath(index);
            let normed = graph.input_norm(layer, x)?;
            let branch = self.attention(graph, &layer.child("self_attn"), index, normed)?;
            let branch = graph.norm(&layer.child("post_attention_layernorm"), branch)?;

            let [sum, normed] = graph.add_and_norm(layer, "pre_feedforward_layernorm", [x, branch])?;
            let branch = graph.mlp(&layer.child("mlp"), None, graph.common.intermediate, normed)?;
            let branch = graph.norm(&layer.child("post_feedforward_layernorm"), branch)?;
            x = graph.end_layer(layer, Op::Add, &[sum, branch])?;
        }
        graph.head(x, table, self.logit_cap)
    }

    fn attention(&self, graph: &mut Builder, module: &str, index: usize, x: NodeId) -> Result<NodeId> {
        self.attention[index].append(graph, module, x)
    }
}

pub fn read_gemma2(config: &Config) -> Result<Family> {
    let cap = |key, default| if config.mentions(key) { config.positive(key) } else { Ok(Some(default)) };
    let ((common, mut attention), score_cap) = (with_pattern(config, &GEMMA2, 2)?, cap(SCORE_CAP, 50.0)?);
    attention.iter_mut().for_each(|layer| layer.soft_cap = score_cap);
    Ok(Family::new(common, Gemma { attention, logit_cap: cap(LOGIT_CAP, 30.0)? }))
}

pub fn read_gemma3(config: &Config) -> Result<Family> {
    let period = config.size("sliding_window_pattern")?.unwrap_or(6);
    let (common, mut attention) = with_pattern(config, &GEMMA3, period)?;
    attention.iter_mut().for_each(|layer| layer.head_norms = true);
    for layer in attention.iter_mut().filter(|layer| layer.window.is_none()) {
        layer.rope = global_rope(config, layer.rope.head_dim)?;
    }
    Ok(Family::new(common, Gemma { attention, logit_cap: config.positive(LOGIT_CAP)? }))
}

/// The RoPE of the layers that have no window.
pub fn global_rope(config: &Config, head_dim: usize) -> Result<Rope> {
    let rules = RopeRules { theta: 1e6, is_sliding: Some(false), ..RopeRules::PLAIN };
    rope::read(config, head_dim, settings::context(config, &GEMMA3)?, rules)
}

/// Unless `layer_types` says otherwise, the last of every `period` layers has no window.
fn with_pattern(
    config: &Config,
    defaults: &Defaults,
    period: usize,
) -> Result<(CommonSettings, Vec<SelfAttention>)> {
    let (mut common, mut attention) = settings::common(config, defaults)?;
    common.norm_adds_one = true;
    let window =
        settings::sliding_window(config)?.ok_or_else(|| config.invalid("sliding_window", "given"))?;
    attention.scale = config.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip();
    let slides = settings::local_layers(config, common.layers, SLIDING, |layer| (layer + 1) % period != 0)?;
    Ok((common, attention.with_windows(slides.into_iter().map(|slides| slides.then_some(window)))))
}
