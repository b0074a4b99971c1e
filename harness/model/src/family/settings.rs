//! The settings that several families spell in the same way.

use layerdiff_core::Activation;
use serde_json::Value;

use crate::config::Config;
use crate::decoder::{Biases, Decoder};
use crate::{ModelError, rope};

const MOST_LAYERS: u64 = 10_000;
const DEFAULT_WINDOW: usize = 4096;

/// Settings with which some engine computes another model, each with the value that changes nothing.
const UNIMPLEMENTED: [(&str, Value); 10] = [
    ("attention_chunk_size", Value::Null),
    ("attn_logit_softcapping", Value::Null),
    ("clip_qkv", Value::Null),
    ("final_logit_softcapping", Value::Null),
    ("is_causal", Value::Bool(true)),
    ("llama_4_scaling", Value::Null),
    ("per_layer_config", Value::Null),
    ("rope_interleaved", Value::Bool(false)),
    ("rope_traditional", Value::Bool(false)),
    ("use_bidirectional_attention", Value::Bool(false)),
];

/// What a family's config class assumes for a setting that is left out.
pub struct Defaults {
    pub vocabulary: usize,
    pub intermediate: usize,
    /// `None` for as many as there are query heads.
    pub kv_heads: Option<usize>,
    /// `None` for the hidden size divided among the query heads.
    pub head_dim: Option<usize>,
    pub context: usize,
}

/// A decoder with no biases, head norms or windows.
pub fn plain_decoder(config: &Config, defaults: &Defaults) -> Result<Decoder, ModelError> {
    UNIMPLEMENTED.iter().try_for_each(|(key, neutral)| config.refuse_unless(key, neutral))?;
    let hidden = config.size("hidden_size")?.unwrap_or(4096);
    let heads = config.size("num_attention_heads")?.unwrap_or(32);
    let kv_heads = nullable_size(config, "num_key_value_heads", defaults.kv_heads)?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(config.invalid("num_key_value_heads", &format!("a divisor of the {heads} query heads")));
    }
    let head_dim = config.size("head_dim")?.or(defaults.head_dim).unwrap_or(hidden / heads);
    if head_dim == 0 || !head_dim.is_multiple_of(2) {
        return Err(config.invalid("head_dim", &format!("even and above 0, where it comes to {head_dim}")));
    }
    let context = config.size("max_position_embeddings")?.unwrap_or(defaults.context);
    Ok(Decoder {
        vocabulary: config.size("vocab_size")?.unwrap_or(defaults.vocabulary),
        hidden,
        intermediate: config.size("intermediate_size")?.unwrap_or(defaults.intermediate),
        heads,
        kv_heads,
        rope: rope::read(config, head_dim, context)?,
        eps: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
        activation: activation(config)?,
        tied_head: config.flag("tie_word_embeddings")?.unwrap_or(false),
        biases: Biases::default(),
        head_norms: false,
        windows: vec![None; config.whole("num_hidden_layers", 1, MOST_LAYERS)?.unwrap_or(32)],
    })
}

/// The biases that `attention_bias` turns on.
pub fn attention_biases(config: &Config) -> Result<Biases, ModelError> {
    let bias = config.flag("attention_bias")?.unwrap_or(false);
    Ok(Biases { qkv: bias, output: bias, mlp: false })
}

/// The window of the layers that slide, in a family that has one.
pub fn sliding_window(config: &Config) -> Result<Option<usize>, ModelError> {
    nullable_size(config, "sliding_window", Some(DEFAULT_WINDOW))
}

/// Each layer's window: by `layer_types` if it is given, else `window` from layer `first_sliding` on.
pub fn windows(
    config: &Config,
    layers: usize,
    window: Option<usize>,
    first_sliding: usize,
) -> Result<Vec<Option<usize>>, ModelError> {
    const KEY: &str = "layer_types";
    let list = format!("a list of {layers} types, one for each layer");
    let Some(types) =
        config.typed(KEY, &list, |value| value.as_array().filter(|types| types.len() == layers))?
    else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first_sliding)).collect());
    };
    let window_of = |layer_type: &Value| match layer_type.as_str() {
        Some("full_attention") => Ok(None),
        Some("sliding_attention") if window.is_some() => Ok(window),
        Some("sliding_attention") => Err(config.invalid(KEY, "all full_attention in a model with no window")),
        _ => Err(config.unsupported(KEY, &format!("full_attention or sliding_attention, not {layer_type}"))),
    };
    types.iter().map(window_of).collect()
}

fn activation(config: &Config) -> Result<Activation, ModelError> {
    match config.text("hidden_act")?.unwrap_or("silu") {
        "silu" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        _ => Err(config.unsupported("hidden_act", "silu, gelu or gelu_pytorch_tanh")),
    }
}

/// A size that takes its default when it is left out, but not when it is null.
fn nullable_size(config: &Config, key: &str, default: Option<usize>) -> Result<Option<usize>, ModelError> {
    if config.mentions(key) { config.size(key) } else { Ok(default) }
}
