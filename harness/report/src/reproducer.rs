//! What a wrong op got and gave, kept so that the fault can be saved and judged again without the model.

use layerdiff_core::{Allow, Precision, Schedule, Stage};
use ndarray::ArcArray2;

/// The operands and the result of a wrong op, or of a wrong run of ops.
#[derive(Clone)]
pub struct Reproducer {
    /// The last of them gave the output.
    pub stages: Vec<Stage>,
    /// The tokens and their steps.
    pub schedule: Schedule,
    /// One row for each token. A row that nobody knows holds NaN.
    pub inputs: Vec<ArcArray2<f32>>,
    /// What the engine gave.
    pub output: ArcArray2<f32>,
    /// Whether each of its rows was judged.
    pub judged: Vec<bool>,
    /// The type that it was held to.
    pub precision: Precision,
    /// The roundings that were declared.
    pub allow: Allow,
    /// The row and the column of a wrong element: the worst one in the first wrong step.
    pub spot: (usize, usize),
}

impl std::fmt::Debug for Reproducer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reproducer").field("spot", &self.spot).finish_non_exhaustive()
    }
}

/// The rest of a fault says what is wrong, so any two reproducers of equal faults count as equal.
impl PartialEq for Reproducer {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
