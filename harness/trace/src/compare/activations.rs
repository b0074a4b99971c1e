//! The tensors of one run, as a comparison reads them.

use std::collections::HashMap;

use crate::logits::with_infinite_masks;
use crate::step_tensor::tensor_with_row;
use crate::{StepTensor, Trace};

/// The taps of a run by their canonical names, from a trace or from a running engine.
///
/// A finite mask in the logits, such as −1e9, is held as −∞.
#[derive(Clone, Default)]
pub struct Activations {
    names: Vec<String>,
    tensors: HashMap<String, Vec<StepTensor>>,
}

impl Activations {
    /// The taps of `trace` that have these names, which must be in graph order.
    pub fn of_trace(trace: &Trace, names: &[&str]) -> Self {
        let mut all = Self { names: names.iter().map(|&name| name.to_owned()).collect(), ..Self::default() };
        for name in names {
            trace.tensors(name).into_iter().for_each(|tensor| all.push(name, tensor));
        }
        all
    }

    /// Adds one step's taps, in the order in which they ran. A new tap is listed after the one before it.
    pub fn add_step<'a>(&mut self, taps: impl IntoIterator<Item = (&'a str, StepTensor)>) {
        let mut previous = None;
        for (name, tensor) in taps {
            if !self.tensors.contains_key(name) {
                let after = self.names.iter().rposition(|other| Some(&**other) == previous);
                self.names.insert(after.map_or(0, |index| index + 1), name.to_owned());
            }
            self.push(name, tensor);
            previous = Some(name);
        }
    }

    fn push(&mut self, name: &str, tensor: StepTensor) {
        self.tensors.entry(name.to_owned()).or_default().push(with_infinite_masks(name, tensor));
    }

    /// Drops `row` and all later rows.
    pub fn truncate(&mut self, row: usize) {
        for tensors in self.tensors.values_mut() {
            tensors.retain(|tensor| tensor.rows.start < row);
            tensors.iter_mut().for_each(|tensor| tensor.rows.end = tensor.rows.end.min(row));
        }
    }

    /// The names of the taps, in the order in which they ran.
    pub fn names(&self) -> Vec<&str> {
        self.names.iter().map(String::as_str).collect()
    }

    /// A tap's tensors, in the order of their steps.
    pub fn tensors(&self, name: &str) -> &[StepTensor] {
        self.tensors.get(name).map_or(&[], Vec::as_slice)
    }

    /// One token's values in a tap, if they were recorded.
    pub fn row(&self, name: &str, row: usize) -> Option<Vec<f32>> {
        Some(tensor_with_row(self.tensors(name), row)?.row(row).values)
    }
}
