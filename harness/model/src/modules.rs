//! A checkpoint as loose modules, for a family that has no graph.

use std::collections::BTreeMap;
use std::sync::Arc;

use layerdiff_core::Weight;

use crate::checkpoint::{Checkpoint, Quantization};
use crate::config::as_positive;
use crate::source::CheckpointSource;
use crate::{ModelError, folder};

/// The tensors that a checkpoint holds for one module.
#[derive(Clone, Debug)]
pub enum Module {
    /// A projection or a table, with its bias.
    Matrix(Weight, Option<Arc<[f32]>>),
    /// A norm's weight and bias.
    Vector(Arc<[f32]>, Option<Arc<[f32]>>),
    /// A weight quantized in a format that cannot be read.
    Unreadable,
    /// Anything else.
    Other,
}

/// The modules of a checkpoint of any family, found from its tensors.
#[derive(Clone, Debug)]
pub struct Modules {
    name: String,
    modules: BTreeMap<String, Module>,
    /// The values in the config, by their keys. Those of nested objects are joined by dots.
    settings: BTreeMap<String, serde_json::Value>,
}

impl Modules {
    /// Takes what [`Model::open`](crate::Model::open) takes.
    pub fn open(spec: &str) -> Result<Self, ModelError> {
        let source = CheckpointSource::find(spec)?;
        let config = folder::config(source.folder())?;
        let mut checkpoint = source.map_weights(match Quantization::read(&config) {
            // Another library's quantization leaves the norms, at least, as they were.
            Err(ModelError::Unsupported { .. }) => None,
            other => other?,
        })?;

        let mut tensors = BTreeMap::<String, Vec<String>>::new();
        for (module, tensor) in checkpoint.names().filter_map(|name| name.rsplit_once('.')) {
            tensors.entry(module.to_owned()).or_default().push(tensor.to_owned());
        }
        let mut modules = BTreeMap::new();
        for (path, tensors) in tensors {
            let is_plain = tensors
                .iter()
                .all(|name| ["weight", "bias", "scales", "biases", "weight_scale_inv"].contains(&&**name));
            let has = |word: &str| tensors.iter().any(|name| name.contains(word));
            let other = if has("weight") && has("scale") { Module::Unreadable } else { Module::Other };
            let module = is_plain.then(|| read(&mut checkpoint, &path)).flatten().unwrap_or(other);
            modules.insert(path, module);
        }
        Ok(Self { name: spec.to_owned(), modules, settings: config.flattened() })
    }

    /// The name under which it was opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The module that an engine knows under the canonical `path`, if it has tensors of its own.
    pub fn get(&self, path: &str) -> Option<&Module> {
        // GPT-2's first layer is `h.0` in its file, `transformer.h.0` in transformers and `model.h.0` in MLX.
        fn inner(path: &str) -> &str {
            path.split_once('.').map_or(path, |(_, inner)| inner)
        }
        // GPT-NeoX's files keep an older name for the head.
        let renamed = || self.modules.get("embed_out").filter(|_| path == "lm_head");
        self.modules.get(path).or_else(renamed).or_else(|| {
            let mut alike = self.modules.iter().filter(|(own, _)| [own, inner(own)].contains(&inner(path)));
            alike.next().filter(|_| alike.next().is_none()).map(|(_, module)| module)
        })
    }

    /// Every module with its canonical path.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Module)> {
        self.modules.iter().map(|(path, module)| (path.as_str(), module))
    }

    /// The distinct positive settings, at any depth of the config, whose keys `is_wanted` accepts.
    pub fn settings(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<f64> {
        let mut values = Vec::new();
        let wanted = self.settings.iter().filter(|(path, _)| path.rsplit('.').next().is_some_and(&is_wanted));
        for value in wanted.filter_map(|(_, value)| as_positive(value)) {
            if !values.contains(&value) {
                values.push(value);
            }
        }
        values
    }
}

fn read(checkpoint: &mut Checkpoint, module: &str) -> Option<Module> {
    let name = format!("{module}.bias");
    let bias = match checkpoint.shape(&name) {
        None => None,
        Some(&[length]) => Some(checkpoint.vector(&name, length).ok()?),
        Some(_) => return None,
    };
    let name = format!("{module}.weight");
    match *checkpoint.shape(&name)? {
        [length] => Some(Module::Vector(checkpoint.vector(&name, length).ok()?, bias)),
        [rows, stored] => {
            let columns = checkpoint.unpacked_columns(module).unwrap_or(stored);
            Some(Module::Matrix(checkpoint.matrix(module, rows, columns).ok()?, bias))
        }
        _ => None,
    }
}
