//! The settings that several families spell in the same way.

use layerdiff_core::Activation;
use serde_json::Value;

use super::rope::{self, RopeRules};
use crate::Result;
use crate::components::{CommonSettings, Experts, SelfAttention};
use crate::config::Config;

pub const MAX_LAYERS: u64 = 10_000;
pub const LAYER_TYPES: &str = "layer_types";
pub const SLIDING: &str = "sliding_attention";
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
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub intermediate: usize,
    /// `None` for as many as there are query heads.
    pub kv_heads: Option<usize>,
    /// `None` for the hidden size divided among the query heads.
    pub head_dim: Option<usize>,
    pub context: usize,
    pub eps: f64,
    pub tied_head: bool,
    /// The setting that names the activation, and its value.
    pub activation: (&'static str, &'static str),
    pub rope: RopeRules,
    pub biases: Biases,
    /// The settings that other families refuse, and that this one reads itself.
    pub implemented: &'static [&'static str],
}

/// The projections of attention that have a bias.
#[derive(PartialEq)]
pub enum Biases {
    None,
    OnQkv,
    /// All four, if `attention_bias` says so.
    Configured,
}

impl Defaults {
    /// Llama's, from which the others depart.
    pub const PLAIN: Self = Self {
        vocabulary: 32_000,
        hidden: 4096,
        layers: 32,
        heads: 32,
        intermediate: 11_008,
        kv_heads: None,
        head_dim: None,
        context: 2048,
        eps: 1e-6,
        tied_head: false,
        activation: ("hidden_act", "silu"),
        rope: RopeRules::PLAIN,
        biases: Biases::Configured,
        implemented: &[],
    };
}

/// What every family has, and its attention with no window or cap.
pub fn common(config: &Config, defaults: &Defaults) -> Result<(CommonSettings, SelfAttention)> {
    let mut refused = UNIMPLEMENTED.into_iter().filter(|(key, _)| !defaults.implemented.contains(key));
    refused.try_for_each(|(key, neutral)| config.refuse_unless(key, &neutral))?;
    let hidden = config.size("hidden_size")?.unwrap_or(defaults.hidden);
    let heads = config.size("num_attention_heads")?.unwrap_or(defaults.heads);
    let kv_heads = kv_heads(config, "num_key_value_heads", heads, defaults.kv_heads)?;
    let head_dim = head_dim(config, "head_dim", defaults.head_dim.unwrap_or(hidden / heads))?;
    let rope = rope::read(config, head_dim, context(config, defaults)?, defaults.rope)?;
    let common = CommonSettings {
        intermediate: config.size("intermediate_size")?.unwrap_or(defaults.intermediate),
        vocabulary: config.size("vocab_size")?.unwrap_or(defaults.vocabulary),
        hidden,
        mlp_bias: false,
        eps: config.positive("rms_norm_eps")?.unwrap_or(defaults.eps),
        norm_adds_one: false,
        activation: activation(config, defaults.activation)?,
        tied_head: config.flag("tie_word_embeddings")?.unwrap_or(defaults.tied_head),
        layers: layers(config)?.unwrap_or(defaults.layers),
    };
    let output_bias = defaults.biases == Biases::Configured && config.flag("attention_bias")? == Some(true);
    let qkv_bias = output_bias || defaults.biases == Biases::OnQkv;
    let attention = SelfAttention { qkv_bias, output_bias, ..SelfAttention::new(heads, kv_heads, rope) };
    Ok((common, attention))
}

pub fn layers(config: &Config) -> Result<Option<usize>> {
    config.whole("num_hidden_layers", 1, MAX_LAYERS)
}

/// The number of key and value heads. A null, or no `default`, stands for one to each of the query `heads`.
pub fn kv_heads(config: &Config, key: &str, heads: usize, default: Option<usize>) -> Result<usize> {
    let kv_heads = nullable_size(config, key, default)?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(config.invalid(key, &format!("a divisor of the {heads} query heads")));
    }
    Ok(kv_heads)
}

/// The number of experts that a token goes through, of the `count` that there are.
pub fn chosen_experts(config: &Config, key: &str, count: usize, default: Option<usize>) -> Result<usize> {
    match config.size(key)?.or(default) {
        Some(chosen) if chosen <= count => Ok(chosen),
        _ => Err(config.invalid(key, &format!("at most the {count} experts"))),
    }
}

/// The experts of each layer that has them, in Qwen's spelling.
pub fn experts(config: &Config, layers: usize, defaults: Experts) -> Result<Vec<Option<Experts>>> {
    let count = config.size("num_experts")?.or(config.size("num_local_experts")?).unwrap_or(defaults.count);
    let shared = |default| config.size("shared_expert_intermediate_size").map(|size| size.unwrap_or(default));
    let experts = Experts {
        count,
        chosen: chosen_experts(config, "num_experts_per_tok", count, Some(defaults.chosen))?,
        intermediate: config.size("moe_intermediate_size")?.unwrap_or(defaults.intermediate),
        renormalise: config.flag("norm_topk_prob")?.unwrap_or(defaults.renormalise),
        shared: defaults.shared.map(shared).transpose()?,
    };
    let period = config.size("decoder_sparse_step")?.unwrap_or(1);
    let dense: Option<Vec<u64>> = config.typed("mlp_only_layers", "a list of layer indices", |value| {
        value.as_array()?.iter().map(Value::as_u64).collect()
    })?;
    let dense = dense.unwrap_or_default();
    let is_sparse = |layer: usize| (layer + 1).is_multiple_of(period) && !dense.contains(&(layer as u64));
    Ok((0..layers).map(|layer| is_sparse(layer).then_some(experts)).collect())
}

/// The size of a head, which RoPE needs to be even.
pub fn head_dim(config: &Config, key: &str, default: usize) -> Result<usize> {
    let head_dim = config.size(key)?.unwrap_or(default);
    if head_dim == 0 || !head_dim.is_multiple_of(2) {
        return Err(config.invalid(key, &format!("even and above 0, where it comes to {head_dim}")));
    }
    Ok(head_dim)
}

pub fn context(config: &Config, defaults: &Defaults) -> Result<usize> {
    Ok(config.size("max_position_embeddings")?.unwrap_or(defaults.context))
}

/// The window of the layers that slide, in a family that has one.
pub fn sliding_window(config: &Config) -> Result<Option<usize>> {
    nullable_size(config, "sliding_window", Some(DEFAULT_WINDOW))
}

/// Each layer's window: by `layer_types` if it is given, else `window` from layer `first_sliding` on.
pub fn windows(
    config: &Config,
    layers: usize,
    window: Option<usize>,
    first_sliding: usize,
) -> Result<Vec<Option<usize>>> {
    let slides = local_layers(config, layers, SLIDING, |layer| window.is_some() && layer >= first_sliding)?;
    if window.is_none() && slides.contains(&true) {
        return Err(config.invalid(LAYER_TYPES, "all full_attention in a model with no window"));
    }
    Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// Whether each layer is of the type `local`, and not full attention: by `layer_types`, else by `default`.
pub fn local_layers(
    config: &Config,
    layers: usize,
    local: &str,
    default: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let list = format!("a list of {layers} types, one for each layer");
    let Some(types) =
        config.typed(LAYER_TYPES, &list, |value| value.as_array().filter(|types| types.len() == layers))?
    else {
        return Ok((0..layers).map(default).collect());
    };
    let is_local = |layer_type: &Value| match layer_type.as_str() {
        Some("full_attention") => Ok(false),
        Some(name) if name == local => Ok(true),
        _ => Err(config.unsupported(LAYER_TYPES, &format!("full_attention or {local}, not {layer_type}"))),
    };
    types.iter().map(is_local).collect()
}

fn activation(config: &Config, (key, default): (&str, &str)) -> Result<Activation> {
    match config.text(key)?.unwrap_or(default) {
        "silu" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        _ => Err(config.unsupported(key, "silu, gelu or gelu_pytorch_tanh")),
    }
}

/// A size that takes its default when it is left out, but not when it is null.
fn nullable_size(config: &Config, key: &str, default: Option<usize>) -> Result<Option<usize>> {
    if config.mentions(key) { config.size(key) } else { Ok(default) }
}
