//! The tensors that hold one quantized weight.

use std::collections::BTreeMap;

use crate::Result;
use crate::checkpoint::CheckpointEntry;

/// A module's codes, and its other tensors that have not been read yet. Its bias is not among them.
#[derive(Clone)]
pub struct ModuleTensors {
    pub codes: CheckpointEntry,
    /// By their names within the module.
    others: BTreeMap<String, CheckpointEntry>,
}

impl ModuleTensors {
    /// Takes the tensors of `module`, whose `codes` have been taken already, out of `entries`.
    pub fn extract(
        module: &str,
        codes: CheckpointEntry,
        entries: &mut BTreeMap<String, CheckpointEntry>,
    ) -> Self {
        let prefix = format!("{module}.");
        let names = entries.range(prefix.clone()..).map_while(|(name, _)| name.strip_prefix(&prefix));
        // bitsandbytes names its tensors as children of the weight.
        let is_own = |name: &&str| *name != "bias" && (!name.contains('.') || name.starts_with("weight."));
        let names = Vec::from_iter(names.filter(is_own).map(str::to_owned));
        let take = |name: String| entries.remove(&format!("{prefix}{name}")).map(|entry| (name, entry));
        Self { codes, others: names.into_iter().filter_map(take).collect() }
    }

    pub fn get(&self, name: &str) -> Option<&CheckpointEntry> {
        self.others.get(name)
    }

    pub fn shape_of(&self, name: &str) -> Option<&[usize]> {
        Some(&self.get(name)?.tensor.shape)
    }

    pub fn optional(&mut self, name: &str) -> Option<CheckpointEntry> {
        self.others.remove(name)
    }

    pub fn take(&mut self, name: &str) -> Result<CheckpointEntry> {
        self.optional(name).ok_or_else(|| self.missing(name))
    }

    pub fn missing(&self, name: &str) -> crate::ModelError {
        self.codes.error(format!("has no {name} beside it; download or convert the model again"))
    }

    /// Refuses a tensor that was not read, as it stands for arithmetic that the decoders lack.
    pub fn refuse_leftovers(&self) -> Result<()> {
        let problem = "is no part of a supported format; quantize the model without it";
        self.others.values().next().map_or(Ok(()), |entry| Err(entry.error(problem)))
    }

    /// The tensors of each of the `count` matrices of a stack. A tensor with one value belongs to all of them.
    pub fn split(mut self, count: usize) -> Result<Vec<Self>> {
        // compressed-tensors repeats the shape, which the caller knows.
        self.others.remove("weight_shape");
        let part = |entry: &CheckpointEntry, index: usize| {
            let (mut part, length) = (entry.clone(), entry.tensor.bytes.len() / count);
            match &entry.tensor.shape[..] {
                [first, rest @ ..] if *first == count && length > 0 => {
                    part.tensor.shape = rest.to_vec();
                    part.tensor.bytes = entry.tensor.bytes.slice(index * length..(index + 1) * length);
                }
                [] | [1] if entry.name != self.codes.name => {}
                shape => return Err(entry.mismatch(format!("has shape {shape:?}, not {count} matrices"))),
            }
            Ok(part)
        };
        let matrix = |index: usize| {
            let others = self.others.iter().map(|(name, entry)| Ok((name.clone(), part(entry, index)?)));
            Ok(Self { codes: part(&self.codes, index)?, others: others.collect::<Result<_>>()? })
        };
        (0..count).map(matrix).collect()
    }
}

/// `shape`, if each element of its last axis stands for this many `values`.
pub fn widened(shape: &[usize], values: usize) -> Option<Vec<usize>> {
    let (last, outer) = shape.split_last()?;
    Some([outer, &[last.checked_mul(values)?]].concat())
}
