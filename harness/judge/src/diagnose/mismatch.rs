//! The fault when two records of one tensor differ.

use layerdiff_core::{Op, Precision, Rounding, Row, Timeline};
use layerdiff_report::{Cause, Fault};
use layerdiff_trace::Recorded;

use crate::arrays::{standard, widen_rows};
use crate::diagnose::pattern::locate;
use crate::ops::Neighbour;
use crate::stats::{Expectation, Tally};
use crate::taps::{CopyKind, Mismatch, is_cast};

impl Mismatch {
    /// The fault that this mismatch is in `op`, whose own output is `output`.
    pub fn fault(
        &self,
        output: Option<&Recorded>,
        op: &Op,
        timeline: &Timeline,
        neighbours: &[Neighbour],
    ) -> Option<Fault> {
        let (original, copy) = (&self.original, &self.copy);
        let precision = original.precision.max(copy.precision);
        let is_shared = |row: &&Row| original.present[row.index] && copy.present[row.index];
        let rows: Vec<Row> = timeline.rows.iter().filter(is_shared).copied().collect();
        let value = widen_rows(&original.values, &rows);
        let variance = value.mapv(|value| precision.half_ulp(value).powi(2));
        let (width, exact) = (value.ncols(), Expectation { value, variance, bias: 0.0, shared: 0.0 });
        let tally = Tally::of(&rows, &standard(&copy.values), &exact, width);

        let tap = &output.filter(|_| self.kind == CopyKind::Input).unwrap_or(copy).name;
        // The columns are those of the copy, so they have no heads of the op's.
        let fault =
            Fault { precision, causes: vec![self.cause(op, neighbours)], ..locate(tap, &tally, None)? };
        Some(match self.kind {
            CopyKind::Cache { step } => Fault { op: "cache".into(), step, steps: 1, ..fault },
            CopyKind::State { step } => Fault { op: "state".into(), step, steps: 1, ..fault },
            _ => Fault { op: op.name().into(), ..fault },
        })
    }

    /// The one of `neighbours` that the copy holds instead.
    pub fn source<'a>(&self, neighbours: &'a [Neighbour]) -> Option<&'a Neighbour> {
        neighbours.iter().rev().find(|other| {
            let values = other.values.clone();
            values.dim() == self.copy.values.dim()
                && is_cast(&Recorded { values, ..self.copy.clone() }, &self.copy)
        })
    }

    fn cause(&self, op: &Op, neighbours: &[Neighbour]) -> Cause {
        let (original, copy) = (&self.original.name, &self.copy.name);
        let (id, text) = match (self.kind, self.source(neighbours).map(|other| &other.name)) {
            (CopyKind::Input, Some(other))
                if matches!(op, Op::Activation(_)) && other.ends_with("up_proj") =>
            {
                ("gate-up-swapped", format!("the activation is fed {other}, in place of {original}"))
            }
            (CopyKind::Input, Some(other)) => {
                ("wrong-input", format!("the op is fed {other}, in place of {original}"))
            }
            (CopyKind::Input, None) => {
                ("wrong-input", format!("{copy} is not {original}, which the op should be fed"))
            }
            (CopyKind::Output, _) => {
                ("changed-output", format!("{copy} is not {original}, which the module should return"))
            }
            (CopyKind::State { .. }, _) => {
                ("conv-state-changed", "the state does not hold the convolution's latest inputs".to_owned())
            }
            (CopyKind::Cache { .. }, Some(other)) => {
                ("cache-wrong-tensor", format!("the cache holds {other}, in place of {original}"))
            }
            (CopyKind::Cache { .. }, None) => {
                let narrowed = [(Precision::F16, Rounding::F16Cache), (Precision::Bf16, Rounding::Bf16Cache)];
                let fits = |&(precision, _): &(_, _)| {
                    is_cast(&self.original, &Recorded { precision, ..self.copy.clone() })
                };
                if let Some((_, rounding)) = narrowed.into_iter().find(fits) {
                    return Cause::undeclared(rounding);
                }
                ("cache-changed", "the cache does not hold what was written to those positions".to_owned())
            }
        };
        Cause::new(id, text)
    }
}
