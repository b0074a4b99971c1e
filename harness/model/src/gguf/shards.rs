//! One GGUF file, or all the shards that `llama-gguf-split` made of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde_json::Value;

use crate::checkpoint::{CONVERT_AGAIN, CheckpointEntry};
use crate::config::Config;
use crate::file::gguf::{GgufFile, GgufTensor};
use crate::{ModelError, Result, StoredTensor, dtype_of};

/// The tensor with a divisor for each of RoPE's frequencies.
pub const ROPE_FACTORS: &str = "rope_freqs.weight";
/// A file counts its shards in 16 bits.
const MAX_SHARDS: u64 = u16::MAX as u64;

/// The metadata and all the tensors of a model, whichever shards hold them.
pub struct Shards {
    /// The only shard that describes the model.
    pub first: PathBuf,
    pub metadata: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, CheckpointEntry>,
}

impl Shards {
    /// Takes any of the shards.
    pub fn open(path: &Path) -> Result<Self> {
        let given = GgufFile::open(path)?;
        let split = group_of(path, &given.metadata, "split");
        let count = split.whole("count", 0, MAX_SHARDS)?.unwrap_or(0);
        if count <= 1 {
            let mut whole =
                Self { first: path.to_owned(), metadata: given.metadata, tensors: BTreeMap::new() };
            return whole.add(path, given.tensors).map(|()| whole);
        }

        let suffix = |index: usize| format!("-{:05}-of-{count:05}.gguf", index + 1);
        let own_suffix = suffix(split.whole("no", 0, count as u64 - 1)?.unwrap_or(0));
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let renamed = format!("is one of {count} shards; give it back its name, which ends in {own_suffix}");
        let stem = name.strip_suffix(&own_suffix).ok_or_else(|| ModelError::file(path, renamed))?;
        let path_of = |index| path.with_file_name(format!("{stem}{}", suffix(index)));
        let mut shards = Self { first: path_of(0), metadata: BTreeMap::new(), tensors: BTreeMap::new() };
        for index in 0..count {
            let path = path_of(index);
            if !path.exists() {
                let problem = format!("is missing; put all {count} shards in one folder");
                return Err(ModelError::file(&path, problem));
            }
            let file = GgufFile::open(&path)?;
            let own = group_of(&path, &file.metadata, "split");
            let is_sibling = ["count", "tensors.count"].iter().all(|key| own.value(key) == split.value(key));
            if !is_sibling || own.value("no") != Some(&index.into()) {
                let problem = format!("is not shard {} of this model; download it again", index + 1);
                return Err(ModelError::file(&path, problem));
            }
            shards.add(&path, file.tensors)?;
            if index == 0 {
                shards.metadata = file.metadata;
            }
        }
        // A head that went missing would otherwise pass for a tied one.
        if split.size("tensors.count")? != Some(shards.tensors.len()) {
            let held =
                format!("the {} tensors that the shards hold; download them again", shards.tensors.len());
            return Err(split.invalid("tensors.count", &held));
        }
        Ok(shards)
    }

    /// The metadata under a `group` such as `general`.
    pub fn settings(&self, group: &str) -> Config {
        group_of(&self.first, &self.metadata, group)
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Cuts a layer's projection `whole` into `parts`. Each but the first gets `rows` rows, and all get its scale.
    ///
    /// A tensor that cannot be cut so stays as it is, for the model to refuse.
    pub fn split(&mut self, layer: usize, whole: &str, parts: &[&str], rows: usize) {
        for suffix in ["weight", "bias", "scale"] {
            let name = |module: &str| format!("blk.{layer}.{module}.{suffix}");
            let Some(entry) = self.tensors.get(&name(whole)).cloned() else { continue };
            let tensor = &entry.tensor;
            let all = tensor.shape.first().copied().unwrap_or(0);
            let first_rows = all.saturating_sub(rows.saturating_mul(parts.len() - 1));
            let can_be_cut = first_rows > 0 && tensor.bytes.len().is_multiple_of(all);
            if suffix != "scale" && !can_be_cut || parts.iter().any(|part| self.has(&name(part))) {
                continue;
            }
            self.tensors.remove(&name(whole));
            for (index, part) in parts.iter().enumerate() {
                let mut own = tensor.clone();
                if suffix != "scale" {
                    let (end, row) = (first_rows + index * rows, tensor.bytes.len() / all);
                    own.shape[0] = if index == 0 { first_rows } else { rows };
                    own.bytes = tensor.bytes.slice((end - own.shape[0]) * row..end * row);
                }
                self.tensors
                    .insert(name(part), CheckpointEntry { name: name(part), tensor: own, ..entry.clone() });
            }
        }
    }

    /// The error for a tensor that the model needs.
    pub fn lacks(&self, name: &str) -> ModelError {
        let problem = format!("is missing; {CONVERT_AGAIN}");
        ModelError::Tensor { path: self.first.clone(), name: name.to_owned(), problem }
    }

    fn add(&mut self, file: &Path, tensors: BTreeMap<String, GgufTensor>) -> Result<()> {
        for (name, GgufTensor { kind, shape, bytes }) in tensors {
            let tensor = StoredTensor { dtype: kind.precision().map_or(Dtype::U8, dtype_of), shape, bytes };
            let entry = CheckpointEntry::new(file, name.clone(), tensor, Some(kind));
            if let Some(earlier) = self.tensors.insert(name, entry) {
                return Err(earlier.error("is also in another shard; download the shards again"));
            }
        }
        Ok(())
    }
}

/// The keys that begin with `group` and a dot, without that beginning.
fn group_of(path: &Path, metadata: &BTreeMap<String, Value>, group: &str) -> Config {
    let prefix = format!("{group}.");
    let inner =
        |(key, value): (&String, &Value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone()));
    Config::of(path, &prefix, metadata.iter().filter_map(inner).collect())
}
