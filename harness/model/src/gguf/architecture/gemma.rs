//! The settings of the Gemmas, some of which llama.cpp hard-codes and no file holds.

use serde_json::{Value, json};

use crate::Result;
use crate::config::Config;
use crate::gguf::reader::{KV_HEADS, MetadataReader, sizes, uniform};
use crate::gguf::shards::ROPE_FACTORS;
use crate::names::gguf::NamePairs;

pub const MODULES: NamePairs =
    &[("post_attention_norm", "post_attention_layernorm"), ("ffn_norm", "pre_feedforward_layernorm")];

pub const GEMMA4_MODULES: NamePairs = &[
    MODULES[0],
    MODULES[1],
    ("ffn_gate_inp", "router.proj"),
    ("ffn_gate_exps", "experts.switch_glu.gate_proj"),
    ("ffn_up_exps", "experts.switch_glu.up_proj"),
    ("ffn_gate_up_exps", "experts.switch_glu.gate_up_proj"),
    ("ffn_down_exps", "experts.switch_glu.down_proj"),
];
/// llama.cpp multiplies each expert's result by the second, where transformers multiplies the expert's weight.
pub const GEMMA4_PARAMETERS: NamePairs =
    &[("ffn_gate_inp.scale", "router.scale"), ("ffn_down_exps.scale", "router.per_expert_scale")];

const PATTERN: &str = "attention.sliding_window_pattern";
const SHARED: &str = "attention.shared_kv_layers";
const LOGIT_CAP: &str = "final_logit_softcapping";
/// The converter stops a pair from rotating by dividing its frequency by this.
const NO_ROTATION: f32 = 1e30;

pub fn gemma2(reader: &mut MetadataReader) -> Result<Value> {
    Ok(json!({
        "query_pre_attn_scalar": query_scalar(reader, 46),
        "sliding_window": reader.optional("attention.sliding_window", Config::size)?.unwrap_or(4096),
        "layer_types": layer_types(&sliding_layers(reader, 2)?),
        "attn_logit_softcapping": reader.optional("attn_logit_softcapping", Config::positive)?.unwrap_or(50.0),
        LOGIT_CAP: reader.optional(LOGIT_CAP, Config::positive)?.unwrap_or(30.0),
    }))
}

pub fn gemma3(reader: &mut MetadataReader) -> Result<Value> {
    let full = reader.rope()?;
    Ok(json!({
        "query_pre_attn_scalar": query_scalar(reader, 62),
        "sliding_window": reader.required("attention.sliding_window", Config::size)?,
        "layer_types": layer_types(&sliding_layers(reader, 6)?),
        "rope_parameters": by_layer_type(reader, &full)?,
        LOGIT_CAP: reader.optional(LOGIT_CAP, Config::nonzero)?,
    }))
}

pub fn gemma4(reader: &mut MetadataReader) -> Result<Value> {
    let metadata = reader.metadata;
    let head_dim = reader.required("attention.key_length_swa", Config::size)?;
    reader.only("attention.value_length_swa", head_dim)?;
    reader.only("rope.dimension_count_swa", head_dim)?;
    reader.only("rope.scaling.factor", 1)?;

    let slides = sliding_layers(reader, 6)?;
    if slides.ends_with(&[true]) {
        return Err(metadata.invalid(PATTERN, "false for the last layer"));
    }
    // llama.cpp reads the caches of the last two layers that have one, and transformers the last of each type.
    let shared = reader.optional(SHARED, count)?.unwrap_or(0);
    let owners = reader.layers.saturating_sub(shared);
    if shared > 0 && !slides[..owners].ends_with(&[true, false]) {
        return Err(metadata.unsupported(SHARED, "a count that leaves a sliding layer and a full one last"));
    }

    let kv_heads = reader.optional(KV_HEADS, sizes)?.unwrap_or(vec![reader.heads]);
    if ![1, reader.layers].contains(&kv_heads.len()) {
        return Err(metadata.invalid(KV_HEADS, "one number, or one for each layer"));
    }
    let sizes_of = |(layer, &kv_heads): (usize, &usize)| {
        let head_dim = if slides[layer] { head_dim } else { reader.head_dim };
        (layer.to_string(), json!({"head_dim": head_dim, "num_key_value_heads": kv_heads}))
    };
    let overrides: Value = (0..slides.len()).zip(kv_heads.iter().cycle()).map(sizes_of).collect();
    // No key says that the full layers take their values from `k_proj`. They just have no matrix for them.
    let first_full = slides.iter().take_while(|&&slides| slides).count();
    let has_values = ["attn_v", "attn_qkv"]
        .iter()
        .any(|name| reader.shards.has(&format!("blk.{first_full}.{name}.weight")));

    let widths = reader.required("feed_forward_length", sizes)?;
    let width_of = |layer: usize, widening: usize| widths[0] * if layer < owners { 1 } else { widening };
    let is_widened = |by| widths.iter().enumerate().all(|(layer, &width)| width == width_of(layer, by));
    if !is_widened(1) && !is_widened(2) {
        let supported = "one width, or twice it in the layers that share";
        return Err(metadata.unsupported("feed_forward_length", supported));
    }

    let mut full = reader.rope()?;
    full["rope_type"] = "proportional".into();
    full["partial_rotary_factor"] = rotated_share(reader)?.into();
    Ok(json!({
        "head_dim": head_dim,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": overrides,
        "attention_k_eq_v": !has_values,
        "layer_types": layer_types(&slides),
        "enable_moe_block": reader.shards.has("blk.0.ffn_gate_inp.weight"),
        "num_experts": reader.optional("expert_count", count)?,
        "top_k_experts": reader.optional("expert_used_count", count)?,
        "moe_intermediate_size": reader.optional("expert_feed_forward_length", experts_width)?,
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": !is_widened(1),
        "hidden_size_per_layer_input": reader.required("embedding_length_per_layer_input", count)?,
        "sliding_window": reader.required("attention.sliding_window", Config::size)?,
        "rope_parameters": by_layer_type(reader, &full)?,
        LOGIT_CAP: reader.required(LOGIT_CAP, Config::positive)?,
    }))
}

/// Whether each layer has a window. The file may list that, or give another `period` of the layers that have none.
fn sliding_layers(reader: &mut MetadataReader, period: usize) -> Result<Vec<bool>> {
    let (layers, metadata) = (reader.layers, reader.metadata);
    reader.ignore(PATTERN);
    let Some(Value::Array(flags)) = metadata.value(PATTERN) else {
        let period = metadata.size(PATTERN)?.unwrap_or(period);
        return Ok((1..=layers).map(|layer| layer % period != 0).collect());
    };
    let flags: Option<Vec<bool>> = flags.iter().map(Value::as_bool).collect();
    flags
        .filter(|flags| flags.len() == layers)
        .ok_or_else(|| metadata.invalid(PATTERN, "one flag for each layer"))
}

fn layer_types(slides: &[bool]) -> Value {
    slides.iter().map(|&slides| if slides { "sliding_attention" } else { "full_attention" }).collect()
}

/// A model without experts may give them a width of 0.
fn experts_width(metadata: &Config, key: &str) -> Result<Option<usize>> {
    if metadata.value(key) == Some(&0.into()) { Ok(None) } else { uniform(metadata, key) }
}

fn count(metadata: &Config, key: &str) -> Result<Option<usize>> {
    metadata.whole(key, 0, i32::MAX as u64)
}

/// llama.cpp tells the 27B model, which scales its scores in another way, by its number of layers.
fn query_scalar(reader: &MetadataReader, layers_of_27b: usize) -> usize {
    if reader.layers == layers_of_27b { reader.hidden / reader.heads } else { reader.head_dim }
}

fn by_layer_type(reader: &mut MetadataReader, full: &Value) -> Result<Value> {
    let theta = reader.optional("rope.freq_base_swa", Config::positive)?.unwrap_or(10_000.0);
    Ok(json!({"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": theta}}))
}

/// The share of a full layer's head that rotates. Proportional RoPE is stored as a divisor for each of its pairs.
fn rotated_share(reader: &mut MetadataReader) -> Result<f64> {
    let stored =
        reader.shards.tensors.remove(ROPE_FACTORS).ok_or_else(|| reader.shards.lacks(ROPE_FACTORS))?;
    let pairs = reader.head_dim / 2;
    let divisors = stored.f32_vector(pairs).unwrap_or_default();
    let rotated = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
    if rotated == 0 || divisors[rotated..].iter().any(|&divisor| divisor != NO_ROTATION) {
        return Err(stored.mismatch(format!("must be {pairs} f32 values, first 1 and then {NO_ROTATION:e}")));
    }
    Ok(reader.share_of_head(2 * rotated))
}
