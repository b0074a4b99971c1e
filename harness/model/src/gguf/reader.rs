//! Reads an architecture's metadata, and keeps track of the keys that were read.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::shards::Shards;
use crate::Result;
use crate::config::Config;
use crate::family::MAX_LAYERS;

pub const KV_HEADS: &str = "attention.head_count_kv";

/// An architecture's metadata and tensors. Any key that nothing reads is taken to change the arithmetic.
pub struct MetadataReader<'a> {
    pub metadata: &'a Config,
    /// Some settings show only in the tensors, and a tensor that holds nothing but settings is taken out.
    pub shards: &'a mut Shards,
    pub read: BTreeSet<&'static str>,
    // The sizes that other settings depend on.
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub head_dim: usize,
}

type Read<'a, T> = fn(&'a Config, &str) -> Result<Option<T>>;

/// A size, or a list with one for each layer.
pub fn sizes(metadata: &Config, key: &str) -> Result<Option<Vec<usize>>> {
    metadata.typed(key, "a size above 0, or a list of them", |value| {
        let sizes = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let size = |size: &Value| {
            i32::try_from(size.as_u64()?).ok().filter(|&size| size > 0).map(|size| size as usize)
        };
        sizes.iter().map(size).collect::<Option<Vec<_>>>().filter(|sizes| !sizes.is_empty())
    })
}

/// The same, in a family where all layers have one size.
pub fn uniform(metadata: &Config, key: &str) -> Result<Option<usize>> {
    match sizes(metadata, key)? {
        Some(sizes) if sizes.iter().any(|&size| size != sizes[0]) => {
            Err(metadata.unsupported(key, "one size for all layers"))
        }
        sizes => Ok(sizes.map(|sizes| sizes[0])),
    }
}

impl<'a> MetadataReader<'a> {
    pub fn new(metadata: &'a Config, shards: &'a mut Shards) -> Result<Self> {
        let mut new = Self { metadata, shards, read: [].into(), layers: 0, hidden: 0, heads: 0, head_dim: 0 };
        new.hidden = new.required("embedding_length", Config::size)?;
        new.heads = new.required("attention.head_count", uniform)?;
        // Values do not take their default from the keys.
        let default = new.hidden / new.heads;
        new.head_dim = new.optional("attention.key_length", Config::size)?.unwrap_or(default);
        if new.optional("attention.value_length", Config::size)?.unwrap_or(default) != new.head_dim {
            let expected = format!("{}, as for the keys", new.head_dim);
            return Err(metadata.invalid("attention.value_length", &expected));
        }
        new.layers = new.required("block_count", |metadata, key| metadata.whole(key, 1, MAX_LAYERS))?;
        Ok(new)
    }

    pub fn optional<T>(&mut self, key: &'static str, read: Read<'a, T>) -> Result<Option<T>> {
        self.read.insert(key);
        read(self.metadata, key)
    }

    pub fn required<T>(&mut self, key: &'static str, read: Read<'a, T>) -> Result<T> {
        self.read.insert(key);
        self.metadata.required(key, read)
    }

    /// Accepts `key` with any value.
    pub fn ignore(&mut self, key: &'static str) {
        self.read.insert(key);
    }

    /// Accepts `key` only with this value.
    pub fn only(&mut self, key: &'static str, value: impl Into<Value>) -> Result<()> {
        self.read.insert(key);
        self.metadata.refuse_unless(key, &value.into())
    }

    /// The `rope_parameters` of the layers that attend to the whole context.
    pub fn rope(&mut self) -> Result<Value> {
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

    /// The `partial_rotary_factor` that rotates this many values of a head.
    pub fn share_of_head(&self, rotated: usize) -> f64 {
        // Half a value more, so that the product with the head's size cannot round down to fewer.
        ((rotated as f64 + 0.5) / self.head_dim as f64).min(1.0)
    }
}
