//! Where the tensors of a built-in graph come from, as a graph file says it. The ops hold only their values.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// What writing a built-in graph to a file takes, besides the graph.
#[derive(Clone, Debug, Default)]
pub struct Origins {
    /// By the name of a node and the key of one of its op's fields.
    fields: BTreeMap<(String, &'static str), Value>,
    /// The tensors in the model's layers that it does not read.
    pub unused: Vec<String>,
}

impl Origins {
    pub fn set(&mut self, node: &str, key: &'static str, origin: Value) {
        self.fields.insert((node.to_owned(), key), origin);
    }

    /// Says that the field holds what `change` makes of its origin so far.
    pub fn change(&mut self, node: &str, key: &'static str, change: impl FnOnce(Value) -> Value) {
        self.fields.entry((node.to_owned(), key)).and_modify(|origin| *origin = change(origin.take()));
    }

    pub fn get(&self, node: &str, key: &'static str) -> Option<&Value> {
        self.fields.get(&(node.to_owned(), key))
    }
}

/// A whole tensor of the checkpoint.
pub fn tensor(name: &str, shape: &[usize]) -> Value {
    json!({ "tensor": name, "shape": shape })
}

/// The indices `start + Σ strides[i] · index[i]`, for each index of this `shape` in row-major order.
pub fn run(start: usize, shape: &[usize], strides: &[usize]) -> Value {
    json!([{ "start": start, "shape": shape, "strides": strides }])
}

/// The name that a float checkpoint has for the matrix whose codes or values are stored as `stored`.
pub fn float_name(stored: &str) -> String {
    match stored.rsplit_once('.') {
        // transformers' stacks of experts are parameters, and no modules with a weight.
        Some((module, own)) if own.contains("weight") => format!("{module}.weight"),
        _ => stored.to_owned(),
    }
}
