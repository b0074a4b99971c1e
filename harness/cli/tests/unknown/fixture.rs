//! A copy of a fixture, whose config, weights, trace and graph a test may change.

use std::collections::BTreeMap;
use std::fs;

use layerdiff::{Model, Precision};
use layerdiff_model::{StoredTensor, TensorFile};
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::program::{assert_refused, fixture, json, path_in};

pub const TRACE: &str = "f32.trace.safetensors";

pub type Tensors = BTreeMap<String, StoredTensor>;

pub struct Unknown {
    pub folder: TempDir,
    pub model: String,
    pub trace: String,
    pub graph: String,
}

impl Unknown {
    pub fn new(name: &str, trace: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let [model, graph] = ["it's a model", "graph.json"].map(|name| path_in(&folder, name));
        fs::create_dir(&model).unwrap();
        for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), format!("{model}/{}", file.file_name().display())).unwrap();
        }
        fs::write(&graph, Model::open(&fixture(name)).unwrap().graph_file().unwrap()).unwrap();
        let unknown = Self { trace: format!("{model}/{trace}"), folder, model, graph };
        unknown.edit_graph(|graph| graph["config"]["model_type"] = json!("unheard_of"));
        unknown.set("model_type", json!("unheard_of"));
        unknown
    }

    pub fn set(&self, key: &str, value: Value) {
        edit_json(&format!("{}/config.json", self.model), |config| config[key] = value);
    }

    pub fn edit_graph(&self, edit: impl FnOnce(&mut Value)) {
        edit_json(&self.graph, edit);
    }

    pub fn edit_nodes(&self, mut edit: impl FnMut(&mut Value)) {
        self.edit_graph(|graph| {
            let blocks = graph["blocks"].as_array_mut().unwrap().iter_mut();
            blocks.flat_map(|block| block["nodes"].as_array_mut().unwrap()).for_each(&mut edit);
        });
    }

    /// Sets some keys of one node. A null removes one.
    pub fn edit_node(&self, name: &str, keys: &Value) {
        let mut found = 0;
        self.edit_nodes(|node| {
            if node["name"] == name {
                node.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
                found += 1;
            }
        });
        assert_eq!(found, 1, "{name}");
    }

    /// Replaces a part of the names in the graph's text.
    pub fn respell(&self, old: &str, new: &str) {
        fs::write(&self.graph, fs::read_to_string(&self.graph).unwrap().replace(old, new)).unwrap();
    }

    pub fn edit_weights(&self, edit: impl FnOnce(&mut TensorFile)) {
        edit_tensors(&format!("{}/model.safetensors", self.model), edit);
    }

    pub fn edit_trace(&self, edit: impl FnOnce(&mut Tensors)) {
        edit_tensors(&self.trace, |file| edit(&mut file.tensors));
    }

    /// Changes each value of the recorded tensors whose keys end in `suffix`.
    pub fn alter(&self, suffix: &str, change: impl Fn(f32) -> f32) {
        self.edit_trace(|tensors| alter(tensors, suffix, change));
    }

    pub fn arguments(&self) -> [&str; 6] {
        ["verify", &self.model, &self.trace, "--graph", &self.graph, "--no-save"]
    }

    #[track_caller]
    pub fn verify(&self, code: i32) -> Value {
        self.verify_with(&[], code)
    }

    #[track_caller]
    pub fn verify_with(&self, options: &[&str], code: i32) -> Value {
        json(&[&self.arguments(), options].concat(), code)["runs"][0].take()
    }

    #[track_caller]
    pub fn assert_refused(&self, words: &[&str]) {
        assert_refused(&self.arguments(), words);
    }
}

fn edit_json(path: &str, edit: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

fn edit_tensors(path: &str, edit: impl FnOnce(&mut TensorFile)) {
    let mut file = TensorFile::open(path.as_ref()).unwrap();
    edit(&mut file);
    let views = file.tensors.iter();
    let views = views
        .map(|(name, each)| (name, TensorView::new(each.dtype, each.shape.clone(), &each.bytes).unwrap()));
    let bytes = safetensors::serialize(views, Some(file.metadata.clone().into_iter().collect())).unwrap();
    // The old file must be unmapped before it is written.
    drop(file);
    fs::write(path, bytes).unwrap();
}

pub fn alter(tensors: &mut Tensors, suffix: &str, change: impl Fn(f32) -> f32) {
    for (_, tensor) in tensors.iter_mut().filter(|(key, _)| key.ends_with(suffix)) {
        let precision: Precision = tensor.precision().unwrap();
        let values = Vec::from_iter(precision.decode(&tensor.bytes).into_iter().map(&change));
        tensor.bytes = precision.encode(&values).into();
    }
}

pub fn rename(tensors: &mut Tensors, new: impl Fn(&str) -> String) {
    *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (new(&name), tensor)).collect();
}

/// A tensor of this `shape`, whose element `i` is element `source(i)` of the `parts`, laid one after the other.
pub fn gathered(parts: &[&StoredTensor], shape: &[usize], source: impl Fn(usize) -> usize) -> StoredTensor {
    let (all, size) =
        (Vec::from_iter(parts.iter().flat_map(|part| &part.bytes[..])), parts[0].dtype.bitsize() / 8);
    let bytes =
        (0..shape.iter().product()).flat_map(|index| &all[source(index) * size..][..size]).map(|&&byte| byte);
    StoredTensor { dtype: parts[0].dtype, shape: shape.to_vec(), bytes: bytes.collect() }
}

/// With its last two axes swapped.
pub fn transposed(tensor: &StoredTensor) -> StoredTensor {
    let (outer, &[rows, columns]) = tensor.shape.split_last_chunk().unwrap();
    let source = |i: usize| i - i % (rows * columns) + i % rows * columns + i / rows % columns;
    gathered(&[tensor], &[outer, &[columns, rows]].concat(), source)
}

pub fn faults(run: &Value) -> Vec<&str> {
    run["faults"].as_array().unwrap().iter().map(|fault| fault["tap"].as_str().unwrap()).collect()
}
