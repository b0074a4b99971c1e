//! The forms in which a tap may hold the reference's tensor.

use std::sync::Arc;

use ndarray::{ArcArray2, Array1, Axis};

/// How to get the reference's tensor from the one that an engine recorded: pick its columns, then rescale them.
#[derive(Clone, Debug, Default)]
pub struct Form {
    /// For each of the reference's columns, the engine's. `None` if they are the same.
    pub columns: Option<Arc<[usize]>>,
    /// `None` if the values are the same.
    pub rescaling: Option<Arc<Rescaling>>,
}

/// A factor and then an offset for each column.
#[derive(Clone, Debug)]
pub struct Rescaling {
    /// What each column is multiplied by.
    pub factors: Array1<f64>,
    /// What is then added to it.
    pub offsets: Array1<f64>,
}

impl Form {
    /// The reference's tensor, from rows of the engine's.
    pub fn undo(&self, recorded: &ArcArray2<f32>) -> ArcArray2<f32> {
        let picked = |columns: &[usize]| recorded.select(Axis(1), columns).as_standard_layout().to_shared();
        let mut values = self.columns.as_deref().map_or_else(|| recorded.clone(), picked);
        self.rescaling.iter().for_each(|rescaling| rescaling.apply(&mut values));
        values
    }
}

impl Rescaling {
    /// Rescales each row of `values`.
    pub fn apply(&self, values: &mut ArcArray2<f32>) {
        let all = ndarray::Zip::from(values).and_broadcast(&self.factors).and_broadcast(&self.offsets);
        all.for_each(|value, factor, offset| *value = (f64::from(*value) * factor + offset) as f32);
    }

    /// Whether it changes no digit of a value, as a power of two does not.
    pub fn is_exact(&self) -> bool {
        self.offsets.iter().all(|&offset| offset == 0.0)
            && self.factors.iter().all(|factor| factor.abs().log2().fract() == 0.0)
    }
}
