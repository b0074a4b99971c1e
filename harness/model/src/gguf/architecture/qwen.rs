//! The settings of the Qwens that have experts or linear attention.

use serde_json::{Value, json};

use crate::Result;
use crate::config::Config;
use crate::gguf::reader::{MetadataReader, uniform};
use crate::names::gguf::NamePairs;

/// The converter also writes the gate and up matrices of experts as one, if it is asked to.
pub const EXPERT_MODULES: NamePairs = &[("ffn_gate_up_exps", "mlp.switch_mlp.gate_up_proj")];

pub const HYBRID_MODULES: NamePairs = &[
    EXPERT_MODULES[0],
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    // The first files of Qwen3-Next hold the two above as transformers does.
    ("ssm_in", "linear_attn.in_proj_qkvz"),
    ("ssm_ba", "linear_attn.in_proj_ba"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
];

/// llama.cpp gives every layer experts, and always renormalises their weights.
pub fn moe(reader: &mut MetadataReader) -> Result<Value> {
    reader.ignore("feed_forward_length");
    // These say what every such model does: weights by softmax, renormalised.
    reader.only("expert_gating_func", 1)?;
    reader.only("expert_weights_norm", true)?;
    let intermediate = reader.required("expert_feed_forward_length", uniform)?;
    Ok(json!({
        "num_experts": reader.required("expert_count", Config::size)?,
        "num_experts_per_tok": reader.required("expert_used_count", Config::size)?,
        "moe_intermediate_size": intermediate,
        "intermediate_size": intermediate,
        "norm_topk_prob": true,
    }))
}

pub fn hybrid(reader: &mut MetadataReader) -> Result<Value> {
    let metadata = reader.metadata;
    // The last blocks may be for speculation, and are no part of the model's own pass.
    let drafts =
        reader.optional("nextn_predict_layers", |metadata, key| metadata.whole(key, 0, 255))?.unwrap_or(0);
    if drafts >= reader.layers {
        return Err(metadata.invalid("nextn_predict_layers", "less than block_count"));
    }
    let layers = reader.layers - drafts;
    for draft in layers..reader.layers {
        reader.shards.tensors.retain(|name, _| !name.starts_with(&format!("blk.{draft}.")));
    }

    let value_heads = reader.required("ssm.time_step_rank", Config::size)?;
    let values = reader.required("ssm.inner_size", Config::size)?;
    if !values.is_multiple_of(value_heads) {
        return Err(
            metadata.invalid("ssm.inner_size", &format!("a multiple of the {value_heads} value heads"))
        );
    }
    // Later converters store two projections of one input as one tensor.
    for layer in 0..layers.min(reader.shards.tensors.len()) {
        reader.shards.split(layer, "attn_qkv_gate", &["attn_qkv", "attn_gate"], values);
        reader.shards.split(layer, "ssm_beta_alpha", &["ssm_beta", "ssm_alpha"], value_heads);
    }
    let types = reader.optional("attention.recurrent_layers", |metadata, key| {
        let name = |flag: &Value| Some(if flag.as_bool()? { "linear_attention" } else { "full_attention" });
        metadata.typed(key, "a list of flags", |value| {
            value.as_array()?.iter().map(name).collect::<Option<Vec<_>>>()
        })
    })?;
    let rotated = reader.optional("rope.dimension_count", Config::size)?.unwrap_or(reader.head_dim);
    let mut rope = reader.rope()?;
    rope["partial_rotary_factor"] = reader.share_of_head(rotated).into();
    if rotated > reader.head_dim {
        return Err(metadata.invalid("rope.dimension_count", "at most the size of a head"));
    }
    Ok(json!({
        "num_hidden_layers": layers,
        "rope_parameters": rope,
        "layer_types": types.map(|types| Vec::from_iter(types.into_iter().take(layers))),
        "full_attention_interval": reader.optional("full_attention_interval", Config::size)?,
        "linear_conv_kernel_dim": reader.required("ssm.conv_kernel", Config::size)?,
        "linear_num_key_heads": reader.required("ssm.group_count", Config::size)?,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": reader.required("ssm.state_size", Config::size)?,
        "linear_value_head_dim": values / value_heads,
    }))
}

pub fn hybrid_moe(reader: &mut MetadataReader) -> Result<Value> {
    let mut settings = hybrid(reader)?;
    for (key, value) in moe(reader)?.as_object().into_iter().flatten() {
        settings[key] = value.clone();
    }
    settings["shared_expert_intermediate_size"] =
        reader.required("expert_shared_feed_forward_length", Config::size)?.into();
    Ok(settings)
}
