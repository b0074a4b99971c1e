//! The settings of Llama and of the Mistrals.

use serde_json::{Value, json};

use crate::Result;
use crate::config::Config;
use crate::gguf::reader::MetadataReader;

/// The earlier Mistrals are stored as this too, without their window.
pub fn llama(reader: &mut MetadataReader) -> Result<Value> {
    Ok(json!({
        "attention_bias": reader.shards.has("blk.0.attn_q.bias") || reader.shards.has("blk.0.attn_qkv.bias"),
        "mlp_bias": reader.shards.has("blk.0.ffn_up.bias"),
    }))
}

/// Ministral 3, and Mistral Small 3.1 and 3.2, which have neither YaRN nor a scale on the queries.
pub fn mistral3(reader: &mut MetadataReader) -> Result<Value> {
    let mut rope = reader.rope()?;
    rope["llama_4_scaling_beta"] = reader.optional("attention.temperature_scale", Config::nonzero)?.into();
    rope["mscale_all_dim"] = reader.optional("rope.scaling.yarn_log_multiplier", Config::nonzero)?.into();
    rope["mscale"] = 1.into();
    Ok(json!({"rope_parameters": rope}))
}
