//! The fault when two records of one tensor differ.

use layerdiff_core::{Op, Precision, Rounding, Row, Timeline};
use layerdiff_report::{Cause, Fault};
use layerdiff_trace::Recorded;
use ndarray::Zip;

use crate::case::widen_rows;
use crate::mistakes::Neighbour;
use crate::scale::Expectation;
use crate::tally::Tally;
use crate::verdict::describe;

/// Two records of one tensor that differ by more than a cast.
#[derive(Clone, Debug)]
pub(crate) struct Mismatch {
    pub original: Recorded,
    pub copy: Recorded,
    pub place: Place,
}

/// What the copy is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// An op's input.
    Input,
    /// The output of an enclosing module.
    Output,
    /// A KV cache after this step.
    Cache { step: usize },
    /// A convolution's state after this step.
    State { step: usize },
}

impl Mismatch {
    /// `None` if `copy` is a cast of `original`.
    pub fn between(original: Recorded, copy: Recorded, place: Place) -> Option<Self> {
        (!is_cast(&original, &copy)).then_some(Self { original, copy, place })
    }

    /// The fault of `op`, whose own output is `output`.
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
        let value = widen_rows(&original.values, &Vec::from_iter(rows.iter().map(|row| row.index)));
        let variance = value.mapv(|value| precision.half_ulp(value).powi(2));
        let mut tally = Tally::new(value.ncols(), value.ncols());
        tally.add(&rows, &copy.values, &Expectation { value, variance, bias: 0.0, shared: 0.0 });

        let tap = &output.filter(|_| self.place == Place::Input).unwrap_or(copy).name;
        // The columns are those of the copy, so they have no heads of the op's.
        let fault = describe(tap, &Op::Add, precision, &tally, vec![self.cause(op, neighbours)])?;
        Some(match self.place {
            Place::Cache { step } => Fault { op: "cache".into(), step, steps: 1, ..fault },
            Place::State { step } => Fault { op: "state".into(), step, steps: 1, ..fault },
            _ => Fault { op: op.name().into(), ..fault },
        })
    }

    fn cause(&self, op: &Op, neighbours: &[Neighbour]) -> Cause {
        let (original, copy) = (&self.original.name, &self.copy.name);
        let is_source = |other: &&Neighbour| {
            let values = other.values.clone();
            values.dim() == self.copy.values.dim()
                && is_cast(&Recorded { values, ..self.copy.clone() }, &self.copy)
        };
        let (id, text) = match (self.place, neighbours.iter().rev().find(is_source).map(|other| &other.name))
        {
            (Place::Input, Some(other)) if matches!(op, Op::Activation(_)) && other.ends_with("up_proj") => {
                ("gate-up-swapped", format!("the activation is fed {other}, in place of {original}"))
            }
            (Place::Input, Some(other)) => {
                ("wrong-input", format!("the op is fed {other}, in place of {original}"))
            }
            (Place::Input, None) => {
                ("wrong-input", format!("{copy} is not {original}, which the op should be fed"))
            }
            (Place::Output, _) => {
                ("changed-output", format!("{copy} is not {original}, which the module should return"))
            }
            (Place::State { .. }, _) => {
                ("conv-state-changed", "the state does not hold the convolution's latest inputs".to_owned())
            }
            (Place::Cache { .. }, Some(other)) => {
                ("cache-wrong-tensor", format!("the cache holds {other}, in place of {original}"))
            }
            (Place::Cache { .. }, None) => {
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

/// Whether the rows that both hold are equal, once rounded to the coarser of their types.
pub(crate) fn is_cast(original: &Recorded, copy: &Recorded) -> bool {
    let precision = original.precision.max(copy.precision);
    // A run that mixes the two 16-bit types may have cast through either.
    let same = |&a: &f32, &b: &f32| {
        let agree_in = |precision: Precision| precision.round(a) == precision.round(b);
        agree_in(precision) || agree_in(precision.min(Precision::F16)) || a.is_nan() && b.is_nan()
    };
    let mut shared = (0..copy.present.len()).filter(|&row| original.present[row] && copy.present[row]);
    shared.all(|row| Zip::from(original.values.row(row)).and(copy.values.row(row)).all(same))
}
