//! Qwen3-Next and Qwen3.5: most layers use the gated delta rule, and the others gated attention with partial
//! RoPE. Next and Qwen3.5-MoE have experts, with one that is shared.

use layerdiff_core::{Activation, Op};
use serde_json::json;

use super::forward::{Family, Forward};
use super::rope::RopeRules;
use super::settings::{self, Defaults};
use crate::components::{Builder, Experts, LayerPath, LinearAttention, SelfAttention, input_of};
use crate::config::Config;
use crate::{NodeId, Result};

/// Far above any real head count or size, and small enough that a sum of their products cannot overflow.
const MAX_LINEAR_SIZE: u64 = 1 << 24;

const NEXT: Defaults = Defaults {
    vocabulary: 151_936,
    hidden: 2048,
    layers: 48,
    heads: 16,
    intermediate: 5632,
    kv_heads: Some(2),
    head_dim: Some(256),
    context: 32_768,
    rope: RopeRules { share: Some(0.25), ..RopeRules::PLAIN },
    ..Defaults::PLAIN
};
const QWEN3_5: Defaults = Defaults {
    vocabulary: 248_320,
    hidden: 4096,
    layers: 32,
    intermediate: 12_288,
    kv_heads: Some(4),
    ..NEXT
};
const EXPERTS: Experts =
    Experts { count: 512, chosen: 10, intermediate: 512, renormalise: true, shared: Some(512) };

struct Qwen3Next {
    attention: SelfAttention,
    linear: LinearAttention,
    /// By layer, whether it has `linear` in place of `attention`.
    is_linear: Vec<bool>,
    /// By layer, the experts that take the place of its MLP.
    experts: Vec<Option<Experts>>,
}

impl Forward for Qwen3Next {
    fn forward(&self, graph: &mut Builder) -> Result<()> {
        let (mut x, table) = graph.embedding(None)?;
        for index in 0..graph.common.layers {
            let layer = LayerPath(index);
            let normed = graph.input_norm(layer, x)?;
            let branch = if self.is_linear[index] {
                graph.linear_attention(&layer.child("linear_attn"), &self.linear, normed)?
            } else {
                self.attention(graph, &layer.child("self_attn"), index, normed)?
            };
            x = graph.add_and_feed_forward(layer, self.experts[index].as_ref(), [x, branch])?;
        }
        graph.head(x, table, None)
    }

    /// For each head, `q_proj` gives a query and then a gate for that head's result.
    fn attention(&self, graph: &mut Builder, module: &str, _: usize, x: NodeId) -> Result<NodeId> {
        let attention = &self.attention;
        let (heads, head_dim, path) =
            (attention.heads, attention.rope.head_dim, |child| format!("{module}.{child}"));
        let [both, k, v] = SelfAttention { heads: 2 * heads, ..attention.clone() }.qkv(graph, module, x)?;
        let q = graph.split(&input_of(&path("q_norm")), both, heads, 0..head_dim);
        let qk = attention.norm_heads(graph, module, [q, k])?;
        let [q, k] = attention.rotate(graph, module, qk);
        let attended = graph.op(&path("ungated"), attention.op(), &[q, k, v]);
        let gate = graph.split(&input_of(&path("gate")), both, heads, head_dim..2 * head_dim);
        let gate = graph.op(&path("gate"), Op::Activation(Activation::Sigmoid), &[gate]);
        attention.output(graph, module, Op::Mul, &[gate, attended])
    }
}

pub fn read_next(config: &Config) -> Result<Family> {
    read(config, &NEXT, Some(EXPERTS), true)
}

pub fn read_3_5(config: &Config) -> Result<Family> {
    read(config, &QWEN3_5, None, false)
}

pub fn read_3_5_moe(config: &Config) -> Result<Family> {
    // transformers ignores these, and other engines do not.
    for (key, neutral) in
        [("norm_topk_prob", json!(true)), ("decoder_sparse_step", json!(1)), ("mlp_only_layers", json!([]))]
    {
        config.refuse_unless(key, &neutral)?;
    }
    let experts = Some(Experts { count: 256, chosen: 8, ..EXPERTS });
    read(config, &Defaults { hidden: 2048, layers: 40, kv_heads: Some(2), ..QWEN3_5 }, experts, false)
}

fn read(config: &Config, defaults: &Defaults, experts: Option<Experts>, is_fused: bool) -> Result<Family> {
    let (mut common, attention) = settings::common(config, defaults)?;
    // transformers would also use another activation after the convolution, and other engines would not.
    if common.activation != Activation::Silu {
        return Err(config.unsupported("hidden_act", "silu"));
    }
    common.norm_adds_one = true;
    let size =
        |key, least, default| config.whole(key, least, MAX_LINEAR_SIZE).map(|size| size.unwrap_or(default));
    let linear = LinearAttention {
        key_heads: size("linear_num_key_heads", 1, 16)?,
        value_heads: size("linear_num_value_heads", 1, 32)?,
        key_dim: size("linear_key_head_dim", 1, 128)?,
        value_dim: size("linear_value_head_dim", 1, 128)?,
        taps: size("linear_conv_kernel_dim", 2, 4)?,
        is_fused,
    };
    if !linear.value_heads.is_multiple_of(linear.key_heads) {
        let divisor = format!("a divisor of the {} value heads", linear.value_heads);
        return Err(config.invalid("linear_num_key_heads", &divisor));
    }
    let period = config.size("full_attention_interval")?.unwrap_or(4);
    let is_linear =
        settings::local_layers(config, common.layers, "linear_attention", |layer| (layer + 1) % period != 0)?;
    let experts =
        experts.map_or(Ok(vec![None; common.layers]), |it| settings::experts(config, common.layers, it))?;
    Ok(Family::new(common, Qwen3Next { attention, linear, is_linear, experts }))
}
