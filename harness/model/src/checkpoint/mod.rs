//! A checkpoint's tensors by canonical name, handed out as weights of the shapes that a family asks for.

mod entry;
mod intended;
mod library;
mod matrices;
mod quantization;
mod stored;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use entry::{CONVERT_AGAIN, CheckpointEntry, StoredOrder};
pub use intended::IntendedRoundings;
use library::Library;
pub use library::SETTINGS_FILES;
pub use matrices::reordered;
pub use quantization::Quantization;
use safetensors::Dtype;
pub use stored::{Stored, StoredWeight};

use crate::{ModelError, Result, StoredTensor, canonical_path};

/// The tensors that no op has taken yet.
pub struct Checkpoint {
    folder: PathBuf,
    entries: BTreeMap<String, CheckpointEntry>,
    quantization: Option<Quantization>,
    /// Whether its files say that MLX wrote them.
    pub is_from_mlx: bool,
}

impl Checkpoint {
    /// An empty one. With no `quantization`, it refuses a weight that is packed with separate scales.
    pub fn new(folder: &Path, quantization: Option<Quantization>) -> Self {
        Self { folder: folder.to_owned(), entries: BTreeMap::new(), quantization, is_from_mlx: false }
    }

    /// Adds a tensor of a safetensors file.
    pub fn insert(&mut self, file: &Path, name: String, tensor: StoredTensor) -> Result<()> {
        let earlier = self.insert_as(canonical_path(&name), CheckpointEntry::new(file, name, tensor, None));
        earlier.map_or(Ok(()), |earlier| Err(earlier.error("is stored twice; keep one copy")))
    }

    /// Adds a tensor under its `canonical` name, and gives the one that had that name.
    pub fn insert_as(&mut self, canonical: String, entry: CheckpointEntry) -> Option<CheckpointEntry> {
        self.entries.insert(canonical, entry)
    }

    /// Completes a checkpoint whose tensors are all there, with settings that were `found` outside its config, if any.
    pub fn finish(mut self, found: Option<Quantization>) -> Result<Self> {
        self.quantization = self.quantization.or(found);
        self.library().map_or(Ok(()), |library| library.normalise(&mut self.entries))?;
        Ok(self)
    }

    fn library(&self) -> Option<Library> {
        if let Some(Quantization::Library(library)) = &self.quantization {
            Some(library.clone())
        } else {
            None
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, &CheckpointEntry)> {
        self.entries.iter().map(|(name, entry)| (name.as_str(), entry))
    }

    /// Drops every tensor but those whose names are to be kept.
    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.entries.retain(|name, _| is_kept(name));
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.entries.get(name)?.tensor.shape)
    }

    /// A tensor's name as its file spells it.
    pub fn spelling(&self, name: &str) -> String {
        self.entries.get(name).map_or(name, |entry| &entry.name).to_owned()
    }

    /// Whether it is a conversion by MLX of a model with linear attention. That makes a convolution
    /// `[channels, taps, 1]`, and adds the 1 of `1 + w` to the norms' weights.
    pub fn has_shifted_norms(&self) -> bool {
        let mut convolutions = self.names().filter(|name| name.ends_with(".linear_attn.conv1d.weight"));
        convolutions.any(|name| matches!(self.shape(name), Some([_, _, 1])))
    }

    /// A norm's weight or a projection's bias, widened.
    pub fn vector(&mut self, name: &str, length: usize) -> Result<Arc<[f32]>> {
        self.floats(name, &[length])
    }

    /// A small tensor of any shape, widened and flattened.
    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Arc<[f32]>> {
        let entry = self.take(name)?;
        let (precision, bytes) = entry.floats(shape)?;
        let values = precision.decode(&bytes);
        let StoredOrder::Rows(rows) = &entry.order else { return Ok(values.into()) };
        let length = values.len() / rows.len();
        Ok(rows.iter().flat_map(|row| &values[row * length..][..length]).copied().collect())
    }

    /// The inputs that the stored columns of a projection take, if they are not in their order.
    pub fn column_order(&self, module: &str) -> Option<Arc<[usize]>> {
        let StoredOrder::Columns(columns) = &self.entries.get(&format!("{module}.weight"))?.order else {
            return None;
        };
        Some(columns.clone())
    }

    /// Files a tensor under another name, if it is there and that name is free.
    pub fn rename(&mut self, name: &str, new: String) {
        if !self.has(&new)
            && let Some(entry) = self.entries.remove(name)
        {
            self.entries.insert(new, entry);
        }
    }

    /// A list of 64-bit integers, each turned into what it stands for by `read`, which is also given its index.
    pub fn integers<T>(
        &mut self,
        name: &str,
        length: usize,
        read: impl Fn(usize, i64) -> Option<T>,
    ) -> Result<Vec<T>> {
        let entry = self.take(name)?;
        let bytes = entry.bytes_of_type(Dtype::I64, &[length])?;
        let read = |(index, &bytes)| {
            let out_of_range = || entry.mismatch(format!("is out of range at index {index}"));
            read(index, i64::from_le_bytes(bytes)).ok_or_else(out_of_range)
        };
        bytes.as_chunks().0.iter().enumerate().map(read).collect()
    }

    /// Drops the tensors of a module that the model does not run, and gives their names.
    pub fn discard(&mut self, module: &str) -> Vec<String> {
        let prefix = format!("{module}.");
        let dropped = self.entries.extract_if(.., |name, _| name.starts_with(&prefix));
        dropped.map(|(_, entry)| entry.name).collect()
    }

    /// Refuses a tensor of `module` that no op took, as it stands for arithmetic that the graph lacks.
    pub fn refuse_leftovers(&self, module: &str) -> Result<()> {
        let prefix = format!("{module}.");
        let mut leftovers =
            self.entries.range(prefix.clone()..).take_while(|(name, _)| name.starts_with(&prefix));
        // Older checkpoints store RoPE's frequencies, which every engine computes again.
        let is_table = |name: &str| name.ends_with(".rotary_emb.inv_freq");
        // AutoGPTQ gives every projection a bias, which is zero where the model has none.
        let is_gptq = matches!(self.quantization, Some(Quantization::Library(Library::GptqOrAwq(_))));
        let is_no_bias =
            |name: &str, entry: &CheckpointEntry| is_gptq && name.ends_with(".bias") && entry.is_all_zeros();
        match leftovers.find(|(name, entry)| !is_table(name) && !is_no_bias(name, entry)) {
            Some((_, entry)) => Err(entry.mismatch("has no place in this model")),
            None => Ok(()),
        }
    }

    fn take(&mut self, name: &str) -> Result<CheckpointEntry> {
        let missing = || ModelError::MissingTensor { folder: self.folder.clone(), name: name.to_owned() };
        self.entries.remove(name).ok_or_else(missing)
    }
}
