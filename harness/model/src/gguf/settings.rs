//! An architecture's metadata as a transformers config. What is left out gets llama.cpp's default.

use serde_json::{Map, Value, json};

use super::architecture::Architecture;
use super::reader::{KV_HEADS, MetadataReader, uniform};
use super::shards::Shards;
use crate::Result;
use crate::config::Config;

const EMBEDDING: &str = "token_embd.weight";

/// The beginnings of the keys that have no bearing on what the text model computes.
const UNRELATED: [&str; 12] = [
    // These concern images and sound.
    "audio.",
    "image_",
    "mm.",
    "n_deepstack_layers",
    "rope.dimension_sections",
    "video_",
    "vision.",
    "vision_",
    // This says what to do with the model's output.
    "pooling_type",
    // llama.cpp reads these only for other architectures, or not at all.
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "tensor_data_layout",
];

pub fn translate(architecture: &Architecture, metadata: &Config, shards: &mut Shards) -> Result<Config> {
    let mut reader = MetadataReader::new(metadata, shards)?;
    let table = reader.shards.tensors.get(EMBEDDING).ok_or_else(|| reader.shards.lacks(EMBEDDING))?;
    let rows = table.tensor.shape.first().copied();
    let mut common = json!({
        "model_type": architecture.model_type,
        "vocab_size": reader.optional("vocab_size", Config::size)?.or(rows),
        "num_hidden_layers": reader.layers,
        "hidden_size": reader.hidden,
        "num_attention_heads": reader.heads,
        "head_dim": reader.head_dim,
        "max_position_embeddings": reader.required("context_length", Config::size)?,
        "rms_norm_eps": reader.required("attention.layer_norm_rms_epsilon", Config::positive)?,
        "rope_parameters": reader.rope()?,
        // A head that is stored is used all the same.
        "tie_word_embeddings": true,
    });
    let own = (architecture.settings)(&mut reader)?;

    if own.get("intermediate_size").is_none() {
        common["intermediate_size"] = reader.required("feed_forward_length", uniform)?.into();
    }
    if own.get("num_key_value_heads").is_none() {
        common["num_key_value_heads"] = reader.optional(KV_HEADS, uniform)?.unwrap_or(reader.heads).into();
    }

    let neutral = [
        ("rope.dimension_count", json!(reader.head_dim)),
        ("embedding_length_out", json!(reader.hidden)),
        ("attention.causal", json!(true)),
        ("attention.clamp_kqv", json!(0)),
        ("attention.max_alibi_bias", json!(0)),
        ("attention.sliding_window", json!(0)),
        ("attention.temperature_scale", json!(0)),
        ("rope.scaling.yarn_log_multiplier", json!(0)),
        ("nextn_predict_layers", json!(0)),
        ("expert_weights_scale", json!(1)),
        ("expert_shared_count", json!(0)),
        ("expert_feed_forward_length", json!(0)),
        ("expert_count", json!(0)),
        ("expert_used_count", json!(0)),
        ("expert_shared_feed_forward_length", json!(0)),
    ];
    let is_unrelated = |key: &str| UNRELATED.iter().any(|start| key.starts_with(start));
    for key in metadata.keys().filter(|key| !reader.read.contains(key) && !is_unrelated(key)) {
        let value = neutral.iter().find(|(name, _)| *name == key).map_or(&Value::Null, |(_, value)| value);
        metadata.refuse_unless(key, value)?;
    }
    let values: Map<_, _> = [common, own].iter().filter_map(Value::as_object).flat_map(Map::clone).collect();
    Ok(Config::of(&shards.first, "", values))
}
