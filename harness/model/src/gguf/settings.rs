//! An architecture's metadata as a transformers config. What is left out gets llama.cpp's default.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::architecture::Architecture;
use super::shards::Shards;
use super::tensors::EMBEDDING;
use crate::ModelError;
use crate::config::Config;
use crate::family::MAX_LAYERS;

pub const KV_HEADS: &str = "attention.head_count_kv";

/// The sizes that other settings depend on.
pub struct Layout {
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub head_dim: usize,
}

impl Layout {
    /// The `partial_rotary_factor` that rotates this many values of a head.
    pub fn share_of_head(&self, rotated: usize) -> f64 {
        // Half a value more, so that the product with the head's size cannot round down to fewer.
        ((rotated as f64 + 0.5) / self.head_dim as f64).min(1.0)
    }
}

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

/// An architecture's metadata. Any other key that nothing reads is taken to change the arithmetic.
pub struct Reader<'a> {
    pub metadata: &'a Config,
    read: BTreeSet<&'static str>,
}

type Read<'a, T> = fn(&'a Config, &str) -> Result<Option<T>, ModelError>;

/// A size, or a list with one for each layer.
pub fn sizes(metadata: &Config, key: &str) -> Result<Option<Vec<usize>>, ModelError> {
    metadata.typed(key, "a size above 0, or a list of them", |value| {
        let sizes = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let size = |size: &Value| {
            i32::try_from(size.as_u64()?).ok().filter(|&size| size > 0).map(|size| size as usize)
        };
        sizes.iter().map(size).collect::<Option<Vec<_>>>().filter(|sizes| !sizes.is_empty())
    })
}

/// The same, in a family where all layers have one size.
pub fn uniform(metadata: &Config, key: &str) -> Result<Option<usize>, ModelError> {
    match sizes(metadata, key)? {
        Some(sizes) if sizes.iter().any(|&size| size != sizes[0]) => {
            Err(metadata.unsupported(key, "one size for all layers"))
        }
        sizes => Ok(sizes.map(|sizes| sizes[0])),
    }
}

impl<'a> Reader<'a> {
    pub fn optional<T>(&mut self, key: &'static str, read: Read<'a, T>) -> Result<Option<T>, ModelError> {
        self.read.insert(key);
        read(self.metadata, key)
    }

    pub fn required<T>(&mut self, key: &'static str, read: Read<'a, T>) -> Result<T, ModelError> {
        self.read.insert(key);
        self.metadata.required(key, read)
    }

    /// Accepts `key` with any value.
    pub fn ignore(&mut self, key: &'static str) {
        self.read.insert(key);
    }

    /// Accepts `key` only with this value.
    pub fn only(&mut self, key: &'static str, value: impl Into<Value>) -> Result<(), ModelError> {
        self.read.insert(key);
        self.metadata.refuse_unless(key, &value.into())
    }

    /// The `rope_parameters` of the layers that attend to the whole context.
    pub fn rope(&mut self) -> Result<Value, ModelError> {
        let context = self.required("context_length", Config::size)?;
        let original = self.optional("rope.scaling.original_context_length", Config::size)?;
        self.only("rope.scaling.attn_factor", 1)?;
        self.only("rope.scaling.yarn_ext_factor", 1)?;
        // llama.cpp derives YaRN's amplitude from its factor, whatever this says.
        self.ignore("rope.scaling.yarn_attn_factor");
        let oldest_spelling = self.optional("rope.scale_linear", Config::nonzero)?;
        let factor = self.optional("rope.scaling.factor", Config::nonzero)?.or(oldest_spelling);
        let kind = match (self.optional("rope.scaling.type", Config::text)?, factor) {
            (Some("none"), _) | (None | Some("linear" | "yarn"), None) => "default",
            (None | Some("linear"), _) => "linear",
            (Some("yarn"), _) => "yarn",
            _ => return Err(self.metadata.unsupported("rope.scaling.type", "none, linear or yarn")),
        };
        Ok(json!({
            "rope_type": kind,
            "rope_theta": self.optional("rope.freq_base", Config::positive)?.unwrap_or(10_000.0),
            "factor": factor.filter(|_| kind != "default"),
            "original_max_position_embeddings": original.unwrap_or(context),
            "beta_fast": self.optional("rope.scaling.yarn_beta_fast", Config::positive)?,
            "beta_slow": self.optional("rope.scaling.yarn_beta_slow", Config::positive)?,
        }))
    }

    pub fn layout(&mut self) -> Result<Layout, ModelError> {
        let hidden = self.required("embedding_length", Config::size)?;
        let heads = self.required("attention.head_count", uniform)?;
        // Values do not take their default from the keys.
        let head_dim = self.optional("attention.key_length", Config::size)?.unwrap_or(hidden / heads);
        if self.optional("attention.value_length", Config::size)?.unwrap_or(hidden / heads) != head_dim {
            return Err(self
                .metadata
                .invalid("attention.value_length", &format!("{head_dim}, as for the keys")));
        }
        let layers = self.required("block_count", |metadata, key| metadata.whole(key, 1, MAX_LAYERS))?;
        Ok(Layout { layers, hidden, heads, head_dim })
    }
}

pub fn translate(
    architecture: &Architecture,
    metadata: &Config,
    shards: &mut Shards,
) -> Result<Config, ModelError> {
    let mut reader = Reader { metadata, read: BTreeSet::new() };
    let layout = reader.layout()?;
    let table = shards.tensors.get(EMBEDDING).ok_or_else(|| shards.lacks(EMBEDDING))?;
    let vocabulary = reader.optional("vocab_size", Config::size)?.or(table.tensor.shape.first().copied());
    let mut common = json!({
        "model_type": architecture.model_type,
        "vocab_size": vocabulary,
        "num_hidden_layers": layout.layers,
        "hidden_size": layout.hidden,
        "num_attention_heads": layout.heads,
        "head_dim": layout.head_dim,
        "max_position_embeddings": reader.required("context_length", Config::size)?,
        "rms_norm_eps": reader.required("attention.layer_norm_rms_epsilon", Config::positive)?,
        "rope_parameters": reader.rope()?,
        // A head that is stored is used all the same.
        "tie_word_embeddings": true,
    });
    let own = (architecture.settings)(&mut reader, shards)?;

    if own.get("intermediate_size").is_none() {
        common["intermediate_size"] = reader.required("feed_forward_length", uniform)?.into();
    }
    if own.get("num_key_value_heads").is_none() {
        common["num_key_value_heads"] = reader.optional(KV_HEADS, uniform)?.unwrap_or(layout.heads).into();
    }

    let neutral = [
        ("rope.dimension_count", json!(layout.head_dim)),
        ("embedding_length_out", json!(layout.hidden)),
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
