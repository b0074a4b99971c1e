//! A tensor of the trace, as far as it can be read without knowing what it is.

use layerdiff_trace::{StepTensor, Trace};
use ndarray::{ArcArray2, aview1};

/// The index of a tap in the list of those that are being matched.
pub(super) type TapId = usize;

/// A whole tap that has the same width in every step.
pub(super) struct Tap<'a> {
    /// Its canonical name.
    pub name: &'a str,
    /// The name that the file gives it.
    pub own_name: &'a str,
    pub width: usize,
    /// Whether it is stored as integers, so that it can only be a choice of experts or keys.
    pub holds_integers: bool,
    /// Whether its importer knows that it only moves another tap's values, so that the other is the better name.
    pub is_move: bool,
    tensors: Vec<StepTensor>,
}

impl<'a> Tap<'a> {
    pub fn of(trace: &Trace, (name, own_name): (&'a str, &'a str)) -> Option<Self> {
        let mut tensors = trace.tensors(name);
        tensors.retain(|tensor| !tensor.values.is_printed());
        let width = tensors.first()?.width;
        let holds_integers = trace.holds_no_activations(name) || name.ends_with("topk_ids");
        let is_even = tensors.iter().all(|tensor| tensor.width == width);
        let is_move = trace.import_info().moving_nodes.contains(name);
        is_even.then_some(Self { name, own_name, width, holds_integers, is_move, tensors })
    }

    /// The rows of the run that it has, in order.
    pub fn recorded_rows(&self) -> impl Iterator<Item = usize> {
        // A cache holds the earlier rows again in each step.
        self.tensors
            .iter()
            .scan(0, |end, tensor| {
                Some(std::mem::replace(end, tensor.rows.end).max(tensor.rows.start)..tensor.rows.end)
            })
            .flatten()
    }

    /// These rows of the run. Those that it lacks hold NaN.
    pub fn read(&self, rows: &[usize]) -> ArcArray2<f32> {
        let mut values = ArcArray2::from_elem((rows.len(), self.width), f32::NAN);
        for (mut into, row) in values.outer_iter_mut().zip(rows) {
            let first = self.tensors.partition_point(|tensor| tensor.rows.end <= *row);
            if let Some(tensor) = self.tensors.get(first).filter(|tensor| tensor.rows.contains(row)) {
                into.assign(&aview1(&tensor.row(*row).values));
            }
        }
        values
    }
}
