//! What is wrong with a backend's run of one case.

use layerdiff_core::Precision;
use layerdiff_judge::{Cause, Fault, WorstElement};
use serde::Serialize;

use super::Case;

/// Fewer output values than this fit too many mistakes to name one.
const TELLING_VALUES: usize = 8;

/// A case that a backend got wrong.
#[derive(Clone, Debug, Serialize)]
pub struct OpFault {
    /// The trial, or the tap that a replayed case comes from.
    pub tap: String,
    /// The kind of op. Those of a fused kernel are joined by `+`.
    pub op: String,
    /// The type of the activations.
    pub precision: Precision,
    /// The case in words.
    pub found_in: String,
    /// The first step that is wrong.
    pub step: usize,
    /// The first wrong position in that step.
    pub position: usize,
    /// The largest error, unless the fault is one of memory.
    pub worst: Option<WorstElement>,
    /// What is wrong, and where.
    pub pattern: String,
    /// What fits, best first. May be empty.
    pub causes: Vec<Cause>,
    /// The smallest case that still fails, in words.
    pub shrunk_to: Option<String>,
    /// The file that holds it.
    pub case: Option<String>,
    /// What runs that file again.
    pub reproduce: Option<String>,
}

impl OpFault {
    pub(super) fn of_values(case: &Case, fault: Fault) -> Self {
        let Fault { step, position, worst, pattern, mut causes, .. } = fault;
        if (case.schedule.rows() - case.cached) * case.width() < TELLING_VALUES {
            causes.clear();
        }
        Self { step, position, worst: Some(worst), causes, ..Self::new(case, pattern) }
    }

    /// A fault that is not in the output's values.
    pub(super) fn of_memory(case: &Case, id: &str, text: &str, pattern: String) -> Self {
        Self::new(case, pattern).caused_by(id, text)
    }

    fn new(case: &Case, pattern: String) -> Self {
        Self {
            tap: case.name.clone(),
            op: case.op_name(),
            precision: case.precision(),
            found_in: case.to_string(),
            step: 0,
            position: case.schedule.steps[0].start,
            worst: None,
            pattern,
            causes: Vec::new(),
            shrunk_to: None,
            case: None,
            reproduce: None,
        }
    }

    /// With a cause that was observed, in place of those that merely fit.
    pub(super) fn caused_by(self, id: &str, text: &str) -> Self {
        Self { causes: vec![Cause { id: id.to_owned(), text: text.to_owned(), value: None }], ..self }
    }

    /// One line for a saved case to keep.
    pub(crate) fn summary(&self) -> String {
        self.causes.first().map_or(&self.pattern, |cause| &cause.text).clone()
    }
}
