//! Qwen3-Next and Qwen3.5: most layers use the gated delta rule, and the others gated attention with partial
//! RoPE. Next and Qwen3.5-MoE have experts, with one that is shared.

use layerdiff_core::Activation;
use serde_json::json;

use super::settings::{self, Defaults};
use super::{qwen3, qwen3_moe};
use crate::config::Config;
use crate::decoder::{Decoder, Experts, LinearAttention};
use crate::{ModelError, rope};

/// Far above any real head count or size, and small enough that a sum of their products cannot overflow.
const LARGEST: u64 = 1 << 24;

const NEXT: Defaults = Defaults {
    vocabulary: 151_936,
    hidden: 2048,
    layers: 48,
    heads: 16,
    intermediate: 5632,
    kv_heads: Some(2),
    head_dim: Some(256),
    context: 32_768,
    rope: rope::Rules { share: Some(0.25), ..rope::Rules::PLAIN },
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

pub fn read_next(config: &Config) -> Result<Decoder, ModelError> {
    qwen3_moe::with_experts(config, hybrid(config, &NEXT, true)?, EXPERTS)
}

pub fn read_3_5(config: &Config) -> Result<Decoder, ModelError> {
    hybrid(config, &QWEN3_5, false)
}

pub fn read_3_5_moe(config: &Config) -> Result<Decoder, ModelError> {
    // transformers ignores these, and other engines do not.
    for (key, neutral) in
        [("norm_topk_prob", json!(true)), ("decoder_sparse_step", json!(1)), ("mlp_only_layers", json!([]))]
    {
        config.refuse_unless(key, &neutral)?;
    }
    let defaults = Defaults { hidden: 2048, layers: 40, kv_heads: Some(2), ..QWEN3_5 };
    qwen3_moe::with_experts(
        config,
        hybrid(config, &defaults, false)?,
        Experts { count: 256, chosen: 8, ..EXPERTS },
    )
}

fn hybrid(config: &Config, defaults: &Defaults, is_fused: bool) -> Result<Decoder, ModelError> {
    let mut decoder = qwen3::without_windows(config, defaults)?;
    // transformers would also use another activation after the convolution, and other engines would not.
    if decoder.activation != Activation::Silu {
        return Err(config.unsupported("hidden_act", "silu"));
    }
    (decoder.norm.adds_one, decoder.extras.attention_gate) = (true, true);
    let size = |key, least, default| config.whole(key, least, LARGEST).map(|size| size.unwrap_or(default));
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
    let types = settings::local_layers(config, decoder.layers.len(), "linear_attention", |layer| {
        (layer + 1) % period != 0
    })?;
    for (layer, is_linear) in decoder.layers.iter_mut().zip(types) {
        layer.linear_attention = is_linear.then_some(linear);
    }
    Ok(decoder)
}
