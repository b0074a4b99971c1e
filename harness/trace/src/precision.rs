//! Reads the type that an engine computes in off its values.
//!
//! The type that a tensor is stored in says little: many dumps widen their values to f32, and some save a bf16 run
//! as f16. So the type is the coarsest that holds the values exactly.

use std::collections::BTreeMap;

use layerdiff_core::Precision;
use layerdiff_model::StoredTensor;

use crate::Trace;

/// Enough values that they do not all fit a coarser type by chance.
const SAMPLE: usize = 512;
const MIN_SAMPLE: usize = 8;

/// The coarsest type that a quarter of some tensors have, so that an engine which mixes types is held to the coarser.
pub fn usual(mut types: Vec<Precision>) -> Option<Precision> {
    types.sort_unstable();
    types.get(types.len() * 3 / 4).copied()
}

/// The coarsest type that holds a tensor's values, if they tell.
pub fn shown_by(tensor: &StoredTensor) -> Option<Precision> {
    let stored = tensor.precision()?;
    if stored == Precision::Bf16 {
        return Some(stored);
    }
    let mut sample =
        stored.decode(&tensor.bytes[tensor.bytes.len().saturating_sub(SAMPLE * stored.size())..]);
    // A number such as 0, 1 or 9.5 fits any type, and equal values count once.
    sample.retain(|value| value.is_normal() && value.to_bits().trailing_zeros() < 19);
    // Near zero f16 has as few bits as bf16, so such a number does not tell them apart.
    sample.retain(|&value| {
        f64::from(value.abs()) >= Precision::F16.tiny() || Precision::F16.round(value) != value
    });
    sample.dedup();
    let holds = |precision: &Precision| sample.iter().all(|&value| precision.round(value) == value);
    match (stored, Precision::ALL.into_iter().rfind(holds)?) {
        // One f16 in eight is a bf16 by chance.
        (Precision::F16, Precision::Bf16) if sample.len() < MIN_SAMPLE => None,
        (_, shown) => (!sample.is_empty()).then_some(shown),
    }
}

/// The coarsest type that any step of an engine gave its `computed` taps in. It needs no graph.
pub fn precision_of<'a>(trace: &Trace, computed: impl IntoIterator<Item = &'a str>) -> Precision {
    let mut by_step = BTreeMap::<usize, Vec<Precision>>::new();
    for (step, tensor) in computed.into_iter().flat_map(|tap| trace.stored(tap)) {
        by_step.entry(step).or_default().extend(shown_by(tensor));
    }
    by_step.into_values().filter_map(usual).max().unwrap_or_default()
}
