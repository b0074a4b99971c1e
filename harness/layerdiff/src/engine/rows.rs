//! What an engine computed for the tokens that are in its cache.

use std::collections::HashMap;

use layerdiff_trace::{Slab, Values};

use super::Tap;
use crate::diff::with_infinite_masks;

pub(crate) const LOGITS: &str = "logits";

/// One token of one tap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    pub tap: String,
    /// Counted from the last reset.
    pub step: usize,
    pub position: usize,
}

/// Every tap, in slabs whose rows are positions.
#[derive(Clone, Default)]
pub(crate) struct Rows {
    /// In the order in which they ran.
    pub names: Vec<String>,
    slabs: HashMap<String, Vec<Slab>>,
}

impl Rows {
    /// Adds the taps of a step that ends before the position `end`.
    pub fn push(&mut self, step: usize, end: usize, taps: &[Tap]) {
        let mut previous: Option<&String> = None;
        for tap in taps {
            if !self.slabs.contains_key(&tap.name) {
                let after =
                    previous.and_then(|previous| self.names.iter().rposition(|name| name == previous));
                self.names.insert(after.map_or(0, |index| index + 1), tap.name.clone());
            }
            let values = Values::Whole(tap.precision, tap.bytes.clone());
            let slab = Slab { step, rows: end - tap.rows..end, width: tap.width(), values };
            self.slabs.entry(tap.name.clone()).or_default().push(with_infinite_masks(&tap.name, slab));
            previous = Some(&tap.name);
        }
    }

    /// Drops the rows from `position` on.
    pub fn truncate(&mut self, position: usize) {
        for slabs in self.slabs.values_mut() {
            slabs.retain(|slab| slab.rows.start < position);
            slabs.iter_mut().for_each(|slab| slab.rows.end = slab.rows.end.min(position));
        }
    }

    pub fn slabs(&self, name: &str) -> &[Slab] {
        self.slabs.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn slab(&self, name: &str, position: usize) -> Option<&Slab> {
        let slabs = self.slabs(name);
        let slab = slabs.get(slabs.partition_point(|slab| slab.rows.end <= position))?;
        slab.rows.contains(&position).then_some(slab)
    }

    pub fn row(&self, name: &str, position: usize) -> Option<Vec<f32>> {
        Some(self.slab(name, position)?.row(position).values)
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
