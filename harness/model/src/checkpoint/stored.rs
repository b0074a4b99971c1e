//! Every tensor of a checkpoint under its stored name, whatever its family.

use std::collections::BTreeMap;

use layerdiff_core::{Encoding, Op, Weight};

use super::Checkpoint;
use crate::source::Location;
use crate::{Model, ModelError, canonical_path, folder, gguf};

/// A tensor as a matrix of its last axis. A packed one has taken in its scales and biases.
#[derive(Clone, Debug)]
pub struct StoredWeight {
    /// Its values, still mapped and packed, under the name in the file.
    pub weight: Weight,
    /// Outermost axis first, counted in values.
    pub shape: Vec<usize>,
}

/// The tensors of a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    /// Those that hold floating-point values, packed or not.
    pub weights: Vec<StoredWeight>,
    /// The names of those that hold integers or nothing.
    pub others: Vec<String>,
    /// The values in its config or metadata, by their keys. Those of nested objects are joined by dots.
    pub settings: BTreeMap<String, serde_json::Value>,
}

impl Stored {
    /// Takes what [`Model::open`](crate::Model::open) takes.
    pub fn open(spec: &str) -> Result<Self, ModelError> {
        let source = match Location::find(spec)? {
            Location::Checkpoint(source) => source,
            Location::Gguf(shard) => return gguf::stored(&shard),
        };
        let config = folder::config(source.folder())?;
        let mut checkpoint = Checkpoint::new(source.folder(), &config)?;
        source.map_weights(&mut checkpoint)?;
        let is_packed = checkpoint.entries.values().any(|entry| entry.is_packed());
        let model = is_packed.then(|| Model::open(spec).ok()).flatten();
        let stored = checkpoint.into_stored(&model.as_ref().map(columns_by_name).unwrap_or_default())?;
        Ok(Stored { settings: config.flattened(), ..stored })
    }
}

/// The width of each matrix of a graph, by canonical name. The shapes of a packed one do not always tell it.
fn columns_by_name(model: &Model) -> BTreeMap<String, usize> {
    let weights = model.graph().nodes.iter().filter_map(|node| match &node.op {
        Op::Embed(table) => Some(table),
        Op::Matmul(matmul) => Some(&matmul.weight),
        Op::ExpertMatmul(experts) => experts.first(),
        _ => None,
    });
    weights.map(|weight| (canonical_path(weight.name()), weight.columns())).collect()
}

impl Checkpoint {
    /// Every tensor, with packed ones joined to their scales. `known_columns` has the widths that a graph gives.
    fn into_stored(mut self, known_columns: &BTreeMap<String, usize>) -> Result<Stored, ModelError> {
        let mut stored = Stored::default();
        let packed = self.entries.iter().filter(|(_, entry)| entry.is_packed());
        let modules = packed.filter_map(|(name, entry)| {
            Some((name.strip_suffix(".weight")?.to_owned(), entry.tensor.shape.clone()))
        });
        for (module, mut shape) in Vec::from_iter(modules) {
            let last = shape.pop().unwrap_or(1);
            let name = format!("{module}.weight");
            let columns = match known_columns.get(&name).copied().or_else(|| self.unpacked_columns(&module)) {
                Some(columns) => columns,
                None if self.has(&format!("{module}.scales"))
                    && let Some(quantization) = &self.quantization =>
                {
                    quantization.packing(&module)?;
                    let problem = "is not packed as config.json says, and its shapes do not settle how; add its bits and \
                                   group_size to `quantization`, under its module's path";
                    return Err(self.take(&name)?.error(problem.to_owned()));
                }
                None => last,
            };
            for part in ["weight", "scales", "biases"] {
                if let Some(entry) = self.entries.get_mut(&format!("{module}.{part}")) {
                    entry.tensor.shape = as_matrix(&entry.tensor.shape).to_vec();
                }
            }
            let weight = self.matrix(&module, shape.iter().product(), columns)?;
            stored.weights.push(StoredWeight { weight, shape: [shape, vec![columns]].concat() });
        }
        for entry in self.entries.into_values() {
            let ([rows, columns], bytes) = (as_matrix(&entry.tensor.shape), entry.tensor.bytes.clone());
            let dense = entry.tensor.precision().map(|precision| Encoding::Dense(precision, bytes));
            match dense.and_then(|encoding| Weight::new(&entry.name, rows, columns, encoding).ok()) {
                Some(weight) => stored.weights.push(StoredWeight { weight, shape: entry.tensor.shape }),
                None => stored.others.push(entry.name),
            }
        }
        Ok(stored)
    }
}

/// All axes but the last as one, and the last.
fn as_matrix(shape: &[usize]) -> [usize; 2] {
    shape.split_last().map_or([1, 1], |(&columns, outer)| [outer.iter().product(), columns])
}
