//! Gemma 2 and Gemma 3: a scaled embedding, norms by `1 + w` on both sides of each branch, and layers that
//! take turns at a sliding window.

use layerdiff_core::Rope;

use super::settings::{self, Defaults, SLIDING};
use crate::config::Config;
use crate::decoder::Decoder;
use crate::{ModelError, rope};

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
    eps: 1e-6,
    tied_head: true,
    activation: ("hidden_activation", "gelu_pytorch_tanh"),
    rope: rope::Rules::PLAIN,
    implemented: &[LOGIT_CAP, SCORE_CAP],
};

/// transformers does not cap Gemma 3's scores whatever the config says, and other engines do.
pub const GEMMA3: Defaults = Defaults {
    vocabulary: 262_208,
    context: 131_072,
    rope: rope::Rules { is_sliding: Some(true), ..rope::Rules::PLAIN },
    implemented: &[LOGIT_CAP],
    ..GEMMA2
};

pub fn read_gemma2(config: &Config) -> Result<Decoder, ModelError> {
    let cap = |key, default| if config.mentions(key) { config.positive(key) } else { Ok(Some(default)) };
    let (mut decoder, score_cap) = (with_pattern(config, &GEMMA2, 2)?, cap(SCORE_CAP, 50.0)?);
    decoder.extras.logit_cap = cap(LOGIT_CAP, 30.0)?;
    decoder.layers.iter_mut().for_each(|layer| layer.attention.soft_cap = score_cap);
    Ok(decoder)
}

pub fn read_gemma3(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = with_pattern(config, &GEMMA3, config.size("sliding_window_pattern")?.unwrap_or(6))?;
    decoder.extras.head_norms = true;
    for layer in decoder.layers.iter_mut().filter(|layer| layer.attention.window.is_none()) {
        layer.attention.rope = global_rope(config, layer.attention.rope.head_dim)?;
    }
    Ok(decoder)
}

/// What every Gemma has, apart from its windows.
pub fn common(config: &Config, defaults: &Defaults) -> Result<Decoder, ModelError> {
    let mut decoder = settings::plain_decoder(config, defaults)?;
    decoder.biases = settings::attention_biases(config)?;
    (decoder.extras.scaled_embedding, decoder.extras.branch_norms) = (true, true);
    decoder.extras.logit_cap = config.positive(LOGIT_CAP)?;
    Ok(decoder)
}

/// The RoPE of the layers that have no window.
pub fn global_rope(config: &Config, head_dim: usize) -> Result<Rope, ModelError> {
    let rules = rope::Rules { theta: 1e6, is_sliding: Some(false), ..rope::Rules::PLAIN };
    rope::read(config, head_dim, settings::context(config, &GEMMA3)?, rules)
}

/// Unless `layer_types` says otherwise, the last of every `period` layers has no window.
fn with_pattern(config: &Config, defaults: &Defaults, period: usize) -> Result<Decoder, ModelError> {
    let mut decoder = common(config, defaults)?;
    decoder.norm.adds_one = true;
    let window =
        settings::sliding_window(config)?.ok_or_else(|| config.invalid("sliding_window", "given"))?;
    let scale = config.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip();
    let slides =
        settings::local_layers(config, decoder.layers.len(), SLIDING, |layer| (layer + 1) % period != 0)?;
    for (layer, slides) in decoder.layers.iter_mut().zip(slides) {
        (layer.attention.window, layer.attention.scale) = (slides.then_some(window), scale);
    }
    Ok(decoder)
}
