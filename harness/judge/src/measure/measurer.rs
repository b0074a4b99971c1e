//! Decides which faults of a run are measured, and runs the measurements.

use std::collections::BTreeMap;

use layerdiff_report::{CauseKind, Fault};

use crate::measure::sample::wrong_op;
use crate::ops::{self, Neighbour};
use crate::replay::{Assessment, Status};

/// A broken kernel is wrong in every layer, so only this many faults of each kind of op are measured.
const MAX_PER_KIND: usize = 4;

/// Adds what can be observed to the faults of one run.
#[derive(Default)]
pub(crate) struct Measurer {
    /// The faults that were measured, by the name of their op.
    measured: BTreeMap<&'static str, usize>,
}

impl Measurer {
    /// Fills in what was observed of `fault`, which `assessment` has shown.
    pub fn observe(&mut self, fault: &mut Fault, assessment: &Assessment, neighbours: &[Neighbour]) {
        let op = assessment.observed.operands.op;
        let measured = self.measured.entry(op.name()).or_default();
        if assessment.status != Status::Wrong || *measured >= MAX_PER_KIND {
            return;
        }
        *measured += 1;
        let has_cause = fault.causes.iter().any(|cause| matches!(cause.kind, CauseKind::Mistake(_)));
        let Some(measure) = ops::rules(op).measure else { return };
        let Some(wrong) = wrong_op(assessment, neighbours, has_cause) else { return };
        fault.observed.extend(measure(&wrong).into_iter().map(|finding| finding.observed));
    }
}
