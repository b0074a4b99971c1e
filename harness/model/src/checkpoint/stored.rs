//! Every tensor of a checkpoint under its stored name, whatever its family.

use std::collections::BTreeMap;

use layerdiff_core::Weight;

use super::Checkpoint;
use super::entry::as_matrix;
use crate::Result;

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

impl Checkpoint {
    /// Whether any tensor holds codes whose width may take a graph to tell.
    pub fn is_packed(&self) -> bool {
        self.library().is_none() && self.entries.values().any(|entry| entry.is_packed())
    }

    /// Every tensor, with packed ones joined to their scales. `known_columns` has the widths that a graph gives.
    pub fn into_stored(mut self, known_columns: &BTreeMap<String, usize>) -> Result<Stored> {
        let mut stored = Stored { weights: self.take_quantized()?, ..Stored::default() };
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
                    return Err(self.take(&name)?.error(problem));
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
            match entry.weight().and_then(|weight| weight.ok()) {
                Some(weight) => stored.weights.push(StoredWeight { weight, shape: entry.tensor.shape }),
                None => stored.others.push(entry.name),
            }
        }
        Ok(stored)
    }

    /// The weights that a library has quantized.
    fn take_quantized(&mut self) -> Result<Vec<StoredWeight>> {
        let Some(marker) = self.library().map(|library| library.marker()) else { return Ok(Vec::new()) };
        let modules =
            Vec::from_iter(self.names().filter_map(|name| name.strip_suffix(marker)).map(str::to_owned));
        let mut weights = Vec::new();
        for module in modules {
            let Some((library, tensors)) = self.quantized(&module)? else { continue };
            let shape = library.shape(&tensors)?;
            let weight = match shape[..] {
                [count, rows, columns] => {
                    let parts =
                        tensors.split(count)?.into_iter().map(|each| library.matrix(each, [rows, columns]));
                    Weight::joined(&parts.collect::<Result<Vec<_>>>()?).expect("the parts have one width")
                }
                _ => library.matrix(tensors, as_matrix(&shape))?,
            };
            weights.push(StoredWeight { weight, shape });
        }
        Ok(weights)
    }
}
