//! An architecture's metadata as a transformers config. What is left out gets llama.cpp's default.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::architecture::Architecture;
use super::shards::Shards;
use super::tensors::EMBEDDING;
use crate::ModelError;
use crate::config::Config;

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

/// An architecture's metadata. A key that nothing reads is taken to change the arithmetic.
pub struct Reader<'a> {
    pub metadata: &'a Config,
    read: BTreeSet<&'static str>,
}

type Read<'a, T> = fn(&'a Config, &str) -> Result<Option<T>, ModelError>;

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
        self.optional("rope.scaling.finetuned", Config::flag)?;
        self.only("rope.scaling.attn_factor", 1)?;
        self.only("rope.scaling.yarn_beta_fast", 32)?;
        self.only("rope.scaling.yarn_beta_slow", 1)?;
        let theta = self.optional("rope.freq_base", Config::positive)?.unwrap_or(10_000.0);
        let factor = self.optional("rope.scaling.factor", Config::positive)?;
        Ok(match (self.optional("rope.scaling.type", Config::text)?, factor) {
            (Some("none"), _) | (None | Some("linear" | "yarn"), None) => {
                json!({"rope_type": "default", "rope_theta": theta})
            }
            (None | Some("linear"), _) => {
                json!({"rope_type": "linear", "rope_theta": theta, "factor": factor})
            }
            (Some("yarn"), _) => json!({
                "rope_type": "yarn",
                "rope_theta": theta,
                "factor": factor,
                "original_max_position_embeddings": original.unwrap_or(context),
            }),
            _ => return Err(self.metadata.unsupported("rope.scaling.type", "none, linear or yarn")),
        })
    }

    /// The MLP's width in each layer, or one for all.
    pub fn feed_forward(&mut self) -> Result<Vec<usize>, ModelError> {
        self.required("feed_forward_length", |metadata, key| {
            metadata.typed(key, "a size, or a list of sizes", |value| {
                let widths = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                let widths = widths
                    .iter()
                    .map(|width| u32::try_from(width.as_u64()?).ok().map(|width| width as usize));
                widths.collect::<Option<Vec<_>>>().filter(|widths| !widths.is_empty())
            })
        })
    }

    pub fn layout(&mut self) -> Result<Layout, ModelError> {
        let hidden = self.required("embedding_length", Config::size)?;
        let heads = self.required("attention.head_count", Config::size)?;
        // Values do not take their default from the keys.
        let head_dim = self.optional("attention.key_length", Config::size)?.unwrap_or(hidden / heads);
        if self.optional("attention.value_length", Config::size)?.unwrap_or(hidden / heads) != head_dim {
            return Err(self
                .metadata
                .invalid("attention.value_length", &format!("{head_dim}, as for the keys")));
        }
        Ok(Layout { layers: self.required("block_count", Config::size)?, hidden, heads, head_dim })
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
        "num_key_value_heads": reader.optional("attention.head_count_kv", Config::size)?.unwrap_or(layout.heads),
        "max_position_embeddings": reader.required("context_length", Config::size)?,
        "rms_norm_eps": reader.required("attention.layer_norm_rms_epsilon", Config::positive)?,
        "rope_parameters": reader.rope()?,
        // A head that is stored is used all the same.
        "tie_word_embeddings": true,
    });
    let own = (architecture.settings)(&mut reader, shards)?;

    if own.get("intermediate_size").is_none() {
        common["intermediate_size"] = reader.required("feed_forward_length", Config::size)?.into();
    }

    let neutral = [
        ("rope.dimension_count", json!(layout.head_dim)),
        ("attention.causal", json!(true)),
        ("expert_count", json!(0)),
        ("expert_used_count", json!(0)),
        ("expert_shared_feed_forward_length", json!(0)),
    ];
    for key in metadata.keys().filter(|key| !reader.read.contains(key)) {
        let value = neutral.iter().find(|(name, _)| *name == key).map_or(&Value::Null, |(_, value)| value);
        metadata.refuse_unless(key, value)?;
    }
    let values: Map<_, _> = [common, own].iter().filter_map(Value::as_object).flat_map(Map::clone).collect();
    Ok(Config::of(&shards.first, "", values))
}
