//! One GGUF file, or all the shards that `llama-gguf-split` made of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::metadata;
use crate::file::gguf::GgufValue;
use crate::file::gguf::{GgufFile, GgufTensor};
use crate::{ModelError, Result};

/// The remedy for a tensor that does not fit the metadata.
pub const REMEDY: &str = "convert the model again";
/// The tensor with a divisor for each of RoPE's frequencies.
pub const ROPE_FACTORS: &str = "rope_freqs.weight";
/// A file counts its shards in 16 bits.
const MAX_SHARDS: u64 = u16::MAX as u64;

/// A tensor with what an error message says about it.
#[derive(Clone)]
pub struct ShardEntry {
    pub file: PathBuf,
    pub name: String,
    pub tensor: GgufTensor,
}

impl ShardEntry {
    pub fn error(&self, problem: impl Into<String>) -> ModelError {
        ModelError::Tensor { path: self.file.clone(), name: self.name.clone(), problem: problem.into() }
    }
}

/// The metadata and all the tensors of a model, whichever shards hold them.
pub struct Shards {
    /// The only shard that describes the model.
    pub first: PathBuf,
    pub metadata: BTreeMap<String, GgufValue>,
    pub tensors: BTreeMap<String, ShardEntry>,
}

impl Shards {
    /// Takes any of the shards.
    pub fn open(path: &Path) -> Result<Self> {
        let given = GgufFile::open(path)?;
        let split = metadata::under(path, &given.metadata, "split");
        let count = split.whole("count", 0, MAX_SHARDS)?.unwrap_or(0);
        if count <= 1 {
            let mut whole =
                Self { first: path.to_owned(), metadata: given.metadata, tensors: BTreeMap::new() };
            return whole.add(path, given.tensors).map(|()| whole);
        }

        let suffix = |index: usize| format!("-{:05}-of-{count:05}.gguf", index + 1);
        let own_suffix = suffix(split.whole("no", 0, count as u64 - 1)?.unwrap_or(0));
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let stem = name.strip_suffix(&own_suffix).ok_or_else(|| {
            shard_error(
                path,
                format!("is one of {count} shards; give it back its name, which ends in {own_suffix}"),
            )
        })?;
        let path_of = |index| path.with_file_name(format!("{stem}{}", suffix(index)));
        let mut shards = Self { first: path_of(0), metadata: BTreeMap::new(), tensors: BTreeMap::new() };
        for index in 0..count {
            let path = path_of(index);
            if !path.exists() {
                return Err(shard_error(&path, format!("is missing; put all {count} shards in one folder")));
            }
            let file = GgufFile::open(&path)?;
            let own = metadata::under(&path, &file.metadata, "split");
            let is_sibling = ["count", "tensors.count"].iter().all(|key| own.value(key) == split.value(key));
            if !is_sibling || own.value("no") != Some(&index.into()) {
                let problem = format!("is not shard {} of this model; download it again", index + 1);
                return Err(shard_error(&path, problem));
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

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Cuts a layer's projection `whole` into `parts`. Each but the first gets `rows` rows, and all get its scale.
    ///
    /// A tensor that cannot be cut so stays as it is, for the model to refuse.
    pub fn split(&mut self, layer: usize, whole: &str, parts: &[&str], rows: usize) {
        for suffix in ["weight", "bias", "scale"] {
            let name = |module: &str| format!("blk.{layer}.{module}.{suffix}");
            let Some(ShardEntry { file, tensor, .. }) = self.tensors.get(&name(whole)).cloned() else {
                continue;
            };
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
                    .insert(name(part), ShardEntry { file: file.clone(), name: name(part), tensor: own });
            }
        }
    }

    /// The error for a tensor that the model needs.
    pub fn lacks(&self, name: &str) -> ModelError {
        let problem = format!("is missing; {REMEDY}");
        ModelError::Tensor { path: self.first.clone(), name: name.to_owned(), problem }
    }

    fn add(&mut self, file: &Path, tensors: BTreeMap<String, GgufTensor>) -> Result<()> {
        for (name, tensor) in tensors {
            if let Some(earlier) =
                self.tensors.insert(name.clone(), ShardEntry { file: file.to_owned(), name, tensor })
            {
                return Err(earlier.error("is also in another shard; download the shards again"));
            }
        }
        Ok(())
    }
}

fn shard_error(path: &Path, problem: String) -> ModelError {
    ModelError::Shard { path: path.to_owned(), problem }
}
