//! What is wrong with a backend's run of one case.

use layerdiff_report::{Cause, Fault};

use super::Case;

/// Fewer output values than this fit too many mistakes to name one.
const TELLING_VALUES: usize = 8;

impl Case {
    /// What the judge found in an output, as a fault of this case.
    pub(super) fn wrong_values(&self, fault: Fault) -> Fault {
        let Fault { step, position, steps, worst, pattern, mut causes, .. } = fault;
        if (self.schedule.rows() - self.cached) * self.width() < TELLING_VALUES {
            causes.clear();
        }
        Fault { step, position, steps, worst, causes, ..self.fault(pattern) }
    }

    /// A fault that is not in the output's values.
    pub(super) fn wrong_memory(&self, id: &str, text: &str, pattern: String) -> Fault {
        caused_by(self.fault(pattern), id, text)
    }

    fn fault(&self, pattern: String) -> Fault {
        Fault {
            tap: self.name.clone(),
            op: self.op_name(),
            precision: self.precision(),
            found_in: Some(self.to_string()),
            position: self.schedule.steps[0].start,
            pattern,
            ..Fault::default()
        }
    }
}

/// `fault` with a cause that was observed, in place of those that merely fit.
pub(super) fn caused_by(fault: Fault, id: &str, text: &str) -> Fault {
    Fault { causes: vec![Cause::new(id, text)], ..fault }
}
