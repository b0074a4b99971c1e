//! What holds for one node, gathered over the batches of rows in which it was judged.

use layerdiff_core::Op;
use layerdiff_report::{Fault, Gap};

use crate::finding::Findings;
use crate::tally::Tally;
use crate::verdict::describe;

#[derive(Default)]
pub(crate) struct Ruling {
    /// The engine's name for the node's output.
    pub tap: String,
    /// Two records of one of its tensors differ. That says more than a wrong result does.
    pub mismatch: Option<Fault>,
    pub fault: Option<Fault>,
    /// Of the rows that were judged.
    pub tally: Option<Tally>,
    pub gaps: Vec<Gap>,
}

impl Ruling {
    /// Takes in the ruling on the batch that starts at row `first` of the run.
    pub fn absorb(&mut self, later: Self, first: usize, op: &Op) {
        if let (Some(earlier), Some(later)) = (&mut self.mismatch, &later.mismatch) {
            let shares_a_step = later.step < earlier.step + earlier.steps;
            earlier.steps += later.steps - usize::from(shares_a_step);
        }
        self.mismatch = self.mismatch.take().or(later.mismatch);
        let faults = self.fault.take().into_iter().chain(later.fault);
        self.fault = faults.min_by_key(|fault| fault.causes.is_empty());
        self.gaps.extend(later.gaps);
        let Some(mut tally) = later.tally else { return };
        self.tap = later.tap;
        tally.rows.iter_mut().for_each(|sums| sums.row.index += first);
        let Some(earlier) = &mut self.tally else { return self.tally = Some(tally) };
        earlier.extend(tally);
        self.fault = self.fault.take().and_then(|fault| {
            let Fault { step, position, steps, worst, pattern, .. } =
                describe(&fault.tap, op, fault.precision, earlier, Vec::new())?;
            Some(Fault { step, position, steps, worst, pattern, ..fault })
        });
    }

    pub fn file(self, findings: &mut Findings) {
        findings.gaps.extend(self.gaps);
        findings.judged += self.tally.as_ref().map_or(0, |tally| tally.steps().count());
        if let Some(fault) = self.mismatch.or(self.fault) {
            findings.faults.push(fault);
        } else if let Some(slope) = self.tally.as_ref().and_then(Tally::slope) {
            let (tap, factor) = (self.tap, 1.0 + slope);
            findings.warnings.push(format!(
                "{tap} is {factor:.5} times its replay on the whole; that is within rounding, and no known mistake fits it"
            ));
        }
    }
}
