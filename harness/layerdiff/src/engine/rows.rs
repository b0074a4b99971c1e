//! What an engine computed for the tokens that are in its cache.

use std::collections::HashMap;

use layerdiff_trace::logits::{LOGITS, with_infinite_masks};
use layerdiff_trace::{StepTensor, Values};

use super::Tap;

/// One token of one tap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    pub tap: String,
    /// Counted from the last reset.
    pub step: usize,
    pub position: usize,
}

/// Every tap, in tensors whose rows are positions.
#[derive(Clone, Default)]
pub(crate) struct Rows {
    /// In the order in which they ran.
    pub names: Vec<String>,
    tensors: HashMap<String, Vec<StepTensor>>,
}

impl Rows {
    /// Adds the taps of a step that ends before the position `end`.
    pub fn push(&mut self, step: usize, end: usize, taps: &[Tap]) {
        let mut previous: Option<&String> = None;
        for tap in taps {
            if !self.tensors.contains_key(&tap.name) {
                let after =
                    previous.and_then(|previous| self.names.iter().rposition(|name| name == previous));
                self.names.insert(after.map_or(0, |index| index + 1), tap.name.clone());
            }
            let values = Values::Whole(tap.precision, tap.bytes.clone());
            let tensor = StepTensor { step, rows: end - tap.rows..end, width: tap.width(), values };
            self.tensors.entry(tap.name.clone()).or_default().push(with_infinite_masks(&tap.name, tensor));
            previous = Some(&tap.name);
        }
    }

    /// Drops the rows from `position` on.
    pub fn truncate(&mut self, position: usize) {
        for tensors in self.tensors.values_mut() {
            tensors.retain(|tensor| tensor.rows.start < position);
            tensors.iter_mut().for_each(|tensor| tensor.rows.end = tensor.rows.end.min(position));
        }
    }

    pub fn tensors(&self, name: &str) -> &[StepTensor] {
        self.tensors.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn tensor(&self, name: &str, position: usize) -> Option<&StepTensor> {
        let tensors = self.tensors(name);
        let tensor = tensors.get(tensors.partition_point(|tensor| tensor.rows.end <= position))?;
        tensor.rows.contains(&position).then_some(tensor)
    }

    pub fn row(&self, name: &str, position: usize) -> Option<Vec<f32>> {
        Some(self.tensor(name, position)?.row(position).values)
    }
}

/// If a token has no usable logits, the first value of the step that is not finite, with its tap and its token's
/// distance from the step's end.
///
/// Other taps do not decide, as masks and routers hold infinity on purpose. Logits may hold −∞ too.
pub(crate) fn first_non_finite(taps: &[Tap]) -> Option<(&str, usize, f32)> {
    let is_ruinous = |value: &f32| value.is_nan() || *value == f32::INFINITY;
    let logits = taps.iter().find(|tap| tap.name == LOGITS)?;
    let is_usable = |row: &[f32]| !row.iter().any(is_ruinous) && row.iter().any(|value| value.is_finite());
    let spoiled = logits.values().chunks(logits.width().max(1)).position(|row| !is_usable(row))?;
    let found = taps.iter().find_map(|tap| {
        let (index, value) = tap.values().into_iter().enumerate().find(|(_, value)| is_ruinous(value))?;
        Some((tap.name(), tap.rows - index / tap.width().max(1), value))
    });
    found.or(Some((LOGITS, logits.rows - spoiled, f32::NEG_INFINITY)))
}
