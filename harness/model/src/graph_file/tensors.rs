//! A checkpoint's tensors under the names and shapes that a graph file gives them. Each may be used any number of times.

use std::collections::BTreeMap;
use std::sync::Arc;

use layerdiff_core::Weight;
use serde_json::Value;

use super::fused::{alternating_projections, projection_of};
use super::json::Parsed;
use super::places::{Place, Places};
use crate::checkpoint::{Checkpoint, CheckpointEntry};
use crate::error::CHECK_CONFIG;
use crate::{ModelError, canonical_path};

/// The ends of the names of the norms' weights to which mlx-lm adds 1, in the models in which it does so.
const SHIFTED_NORMS: [&str; 5] = [
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    "model.norm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
];

pub struct Tensors {
    /// The tensors that no matrix has taken yet.
    pub checkpoint: Checkpoint,
    pub places: Places,
    /// Every tensor that holds plain floats.
    floats: BTreeMap<String, CheckpointEntry>,
    /// The matrices of each tensor, as the checkpoint has them.
    taken: BTreeMap<String, Arc<[Weight]>>,
    /// The matrices that have been given, by the name, the shape and whether they are transposed.
    given: BTreeMap<(String, Vec<usize>, bool), Arc<[Weight]>>,
    /// For each stored tensor that the graph has used, the graph's name for it. Experts share that of the first.
    pub used: BTreeMap<String, String>,
    has_shifted_norms: bool,
    alternating: BTreeMap<String, bool>,
}

impl Tensors {
    /// For the graph that has these `blocks`.
    pub fn new(checkpoint: Checkpoint, blocks: &[Value]) -> Self {
        let floats = checkpoint.entries().filter(|(_, entry)| entry.tensor.precision().is_some());
        Self {
            floats: floats.map(|(name, entry)| (name.to_owned(), entry.clone())).collect(),
            places: Places::new(&checkpoint),
            taken: BTreeMap::new(),
            given: BTreeMap::new(),
            used: BTreeMap::new(),
            has_shifted_norms: checkpoint.has_shifted_norms(),
            alternating: if checkpoint.is_from_mlx {
                alternating_projections(blocks)
            } else {
                BTreeMap::new()
            },
            checkpoint,
        }
    }

    /// Whether the checkpoint holds `1 + w` in place of this weight `w`.
    pub fn has_one_added(&self, name: &str) -> bool {
        self.has_shifted_norms && SHIFTED_NORMS.iter().any(|end| canonical_path(name).ends_with(end))
    }

    /// The values of a small tensor, widened and flattened.
    pub fn values(&mut self, name: &str, shape: &[usize]) -> Parsed<Vec<f32>> {
        let name = canonical_path(name);
        let place = self.places.find(&name, None)?;
        let entry = if let Place::Whole(stored) = &place { self.floats.get(stored) } else { None };
        let Some(entry) = entry else {
            // A quantizer may have packed a small matrix, and a conversion may have split one.
            return match shape.len() {
                2 | 3 => Ok(self.matrices(&name, shape, false)?.iter().flat_map(Weight::decode).collect()),
                _ => self.checkpoint.floats(&name, shape).map(|values| values.to_vec()).map_err(unfit),
            };
        };
        // MLX holds a convolution's weight as [channels, taps, 1], which is the order of [channels, 1, taps].
        let long_axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&axis| axis != 1));
        let stored =
            if long_axes(&entry.tensor.shape) == long_axes(shape) { &entry.tensor.shape } else { shape };
        let (precision, bytes) = entry.floats(stored).map_err(unfit)?;
        self.note_use(&name, &place)?;
        Ok(precision.decode(&bytes))
    }

    /// The matrix of a tensor of two axes, or each of a stack of three, as `[outputs, inputs]`.
    pub fn matrices(&mut self, name: &str, shape: &[usize], is_transposed: bool) -> Parsed<Arc<[Weight]>> {
        let key = (canonical_path(name), shape.to_vec(), is_transposed);
        if let Some(known) = self.given.get(&key) {
            return Ok(known.clone());
        }
        let place = self.places.find(&key.0, Some(shape.len()))?;
        let mut shape = shape.to_vec();
        let (last, is_swapped) = (shape.len() - 1, is_transposed && self.lies_by_outputs(&place, &shape));
        if is_swapped {
            shape.swap(last - 1, last);
        }
        let mut all = self.assemble(&key.0, &place, &shape)?;
        if is_transposed && !is_swapped {
            all = all.iter().map(Weight::transposed).collect();
        }
        self.note_use(&key.0, &place)?;
        self.given.insert(key, all.clone());
        Ok(all)
    }

    /// Whether a tensor that holds a row for each input in a float checkpoint holds one for each output here.
    ///
    /// Every quantizer packs the inputs of one output together, and every module of MLX holds its weight that way.
    fn lies_by_outputs(&self, place: &Place, shape: &[usize]) -> bool {
        let (&[.., rows, columns], stored) = (shape, &place.names()[0]) else { return false };
        match (place, self.places.shapes.get(stored).map(Vec::as_slice)) {
            (Place::Latent(_), _) => false,
            (Place::GateAndUp(_), _) => stored.ends_with(".weight"),
            (_, Some(&[.., stored_rows, _])) if self.checkpoint.is_from_mlx => {
                stored.ends_with(".weight") && (rows == columns || stored_rows != rows)
            }
            _ => !self.floats.contains_key(stored),
        }
    }

    /// The matrices of the tensor `name`, which has this `shape`, from those that are stored.
    fn assemble(&mut self, name: &str, place: &Place, shape: &[usize]) -> Parsed<Arc<[Weight]>> {
        let unfit = || format!("{name} cannot be made of {}", place.names().join(" and "));
        let stored_shape = self.places.shapes.get(place.names().last().unwrap_or(&String::new())).cloned();
        match (place, shape, stored_shape.as_deref()) {
            (Place::Whole(stored), ..) => self.stored(stored, shape),
            (Place::Expert(stack, index), &[rows, columns], Some(&[count, ..])) if *index < count => {
                Ok([self.stored(stack, &[count, rows, columns])?[*index].clone()].into())
            }
            (Place::GateAndUp(parts), ..) => self.gate_and_up(name, parts, shape)?.ok_or_else(unfit),
            (Place::Latent([keys, values]), &[rows, rank], Some(&[heads @ (1..), value_dim, _]))
                if rows % heads == 0 && rows / heads > value_dim =>
            {
                let keys = self.stored(keys, &[heads, rank, rows / heads - value_dim])?;
                let values = self.stored(values, &[heads, value_dim, rank])?;
                let heads =
                    keys.iter().zip(&*values).flat_map(|(keys, values)| [keys.transposed(), values.clone()]);
                Ok([Weight::joined(&Vec::from_iter(heads)).map_err(|_| unfit())?].into())
            }
            _ => Err(unfit()),
        }
    }

    /// The fused tensor `name` from its two `parts`, if its shape can be halved.
    fn gate_and_up(
        &mut self,
        name: &str,
        parts: &[String; 2],
        shape: &[usize],
    ) -> Parsed<Option<Arc<[Weight]>>> {
        let Some(&alternates) = self.alternating.get(projection_of(name)) else {
            return Err(format!("no node shows which outputs of {name} are those of {}", parts[0]));
        };
        // The outputs of a table of experts' biases are its columns.
        let (is_bias, mut half) = (parts[0].ends_with(".bias"), shape.to_vec());
        let axis = shape.len() - if is_bias { 1 } else { 2 };
        half[axis] /= 2;
        let (gates, ups) = (self.stored(&parts[0], &half)?, self.stored(&parts[1], &half)?);
        let place = |output: usize| if alternates { output % 2 * half[axis] + output / 2 } else { output };
        let order: Arc<[usize]> = (0..shape[axis]).map(place).collect();
        let by_outputs = |matrix: &Weight| if is_bias { matrix.transposed() } else { matrix.clone() };
        let fuse = |(gate, up)| {
            Some(by_outputs(&Weight::joined(&[gate, up].map(by_outputs)).ok()?.picked(&order).ok()?))
        };
        Ok(gates.iter().zip(&*ups).map(fuse).collect::<Option<_>>().filter(|_| shape[axis].is_multiple_of(2)))
    }

    /// Refuses a stored tensor that is taken for two different ones of the graph.
    fn note_use(&mut self, name: &str, place: &Place) -> Parsed<()> {
        let name = match place {
            Place::Expert(_, index) => name.replace(&format!(".experts.{index}."), ".experts.0."),
            _ => name.to_owned(),
        };
        for stored in place.names() {
            if let Some(other) = self.used.insert(stored.clone(), name.clone()).filter(|other| *other != name)
            {
                return Err(format!("the checkpoint has only {stored} for both {other} and {name}"));
            }
        }
        Ok(())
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
    text.strip_suffix(&format!("; {CHECK_CONFIG}")).unwrap_or(&text).to_owned()
}
