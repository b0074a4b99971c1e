//! A checkpoint's tensors under the names and shapes that a graph file gives them. Each may be used any number of times.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use layerdiff_core::Weight;

use super::json::Parsed;
use crate::checkpoint::{Checkpoint, CheckpointEntry};
use crate::{ModelError, canonical_path};

pub struct Tensors {
    /// The tensors that no matrix has taken yet.
    pub checkpoint: Checkpoint,
    /// Every tensor that holds plain floats.
    floats: BTreeMap<String, CheckpointEntry>,
    /// The matrices of each tensor, as the checkpoint has them.
    taken: BTreeMap<String, Arc<[Weight]>>,
    /// The names in the checkpoint of what the graph has used.
    pub used: BTreeSet<String>,
}

impl Tensors {
    pub fn new(checkpoint: Checkpoint) -> Self {
        let floats = checkpoint.entries().filter(|(_, entry)| entry.tensor.precision().is_some());
        let floats = floats.map(|(name, entry)| (name.to_owned(), entry.clone())).collect();
        Self { checkpoint, floats, taken: BTreeMap::new(), used: BTreeSet::new() }
    }

    /// The values of a small tensor, widened and flattened.
    pub fn values(&mut self, name: &str, shape: &[usize]) -> Parsed<Vec<f32>> {
        let own = canonical_path(name);
        let Some(entry) = self.floats.get(&own) else {
            // A quantizer may have packed a small matrix.
            return match shape.len() {
                2 | 3 => Ok(self.matrices(name, shape, false)?.iter().flat_map(Weight::decode).collect()),
                _ => self.checkpoint.floats(&own, shape).map(|values| values.to_vec()).map_err(unfit),
            };
        };
        // MLX holds a convolution's weight as [channels, taps, 1], which is the order of [channels, 1, taps].
        let long_axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&axis| axis != 1));
        let stored =
            if long_axes(&entry.tensor.shape) == long_axes(shape) { &entry.tensor.shape } else { shape };
        let (precision, bytes) = entry.floats(stored).map_err(unfit)?;
        self.used.insert(own);
        Ok(precision.decode(&bytes))
    }

    /// The matrix of a tensor of two axes, or each of a stack of three, as `[outputs, inputs]`.
    pub fn matrices(&mut self, name: &str, shape: &[usize], is_transposed: bool) -> Parsed<Arc<[Weight]>> {
        let name = canonical_path(name);
        // Every quantizer packs the inputs of one output together, whichever way the float tensor lies.
        let is_swapped = is_transposed && !self.floats.contains_key(&name);
        let mut shape = shape.to_vec();
        let last = shape.len() - 1;
        if is_swapped {
            shape.swap(last - 1, last);
        }
        let stored = self.stored(&name, &shape)?;
        Ok(if is_transposed && !is_swapped {
            stored.iter().map(Weight::transposed).collect()
        } else {
            stored
        })
    }

    fn stored(&mut self, name: &str, shape: &[usize]) -> Parsed<Arc<[Weight]>> {
        let (count, [rows, columns]) = match *shape {
            [count, rows, columns] => (Some(count), [rows, columns]),
            [rows, columns] => (None, [rows, columns]),
            _ => return Err(format!("{name} cannot be a matrix of the shape {shape:?}")),
        };
        if let Some(all) = self.taken.get(name) {
            let fits = (all.len(), all[0].rows(), all[0].columns()) == (count.unwrap_or(1), rows, columns);
            return fits
                .then(|| all.clone())
                .ok_or_else(|| format!("{name} has another shape in an earlier node"));
        }
        // The checkpoint finds the tensors of a module, and this one may be a parameter with a name of its own.
        let module = name.strip_suffix(".weight").unwrap_or(name);
        self.checkpoint.rename(name, format!("{module}.weight"));
        // A stack's biases have another shape than its other tensors.
        self.checkpoint.rename(&format!("{module}.bias"), format!("{module}:bias"));
        let all = match count {
            Some(count) => self.checkpoint.stack(module, count, rows, columns),
            None => self.checkpoint.matrix(module, rows, columns).map(|matrix| vec![matrix]),
        };
        self.checkpoint.rename(&format!("{module}:bias"), format!("{module}.bias"));
        let all: Arc<[Weight]> = all.map_err(|error| unfit(as_named(error, module, name)))?.into();
        self.used.insert(name.to_owned());
        self.taken.insert(name.to_owned(), all.clone());
        Ok(all)
    }
}

/// An error for the missing weight of `module` gets the tensor's `own` name back.
fn as_named(error: ModelError, module: &str, own: &str) -> ModelError {
    match error {
        ModelError::MissingTensor { folder, name } if name.strip_suffix(".weight") == Some(module) => {
            ModelError::MissingTensor { folder, name: own.to_owned() }
        }
        other => other,
    }
}

/// What is wrong with a tensor, without the remedy for a built-in family.
fn unfit(error: ModelError) -> String {
    let text = error.to_string();
    text.strip_suffix("; check that config.json belongs to these weights").unwrap_or(&text).to_owned()
}
