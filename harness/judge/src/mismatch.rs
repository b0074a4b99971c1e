//! The fault when two records of one tensor differ.

use layerdiff_core::Op;
use layerdiff_trace::Recorded;
use ndarray::Zip;

use crate::case::widen_rows;
use crate::finding::{Cause, Fault};
use crate::mistakes::Neighbour;
use crate::scale::Expectation;
use crate::tally::Tally;
use crate::timeline::{Row, Timeline};
use crate::verdict::describe;

/// Two records of one tensor that differ by more than a cast.
#[derive(Clone, Debug)]
pub(crate) struct Mismatch {
    pub original: Recorded,
    pub copy: Recorded,
    /// Whether the copy is an op's input, and not a module's output.
    pub is_input: bool,
}

impl Mismatch {
    /// The fault of the op that gives `tap`.
    pub fn fault(&self, tap: &str, op: &Op, timeline: &Timeline, neighbours: &[Neighbour]) -> Option<Fault> {
        let (original, copy) = (&self.original, &self.copy);
        let precision = original.precision.max(copy.precision);
        let is_shared = |row: &&Row| original.present[row.index] && copy.present[row.index];
        let rows: Vec<Row> = timeline.rows.iter().filter(is_shared).copied().collect();
        let value = widen_rows(&original.values, &Vec::from_iter(rows.iter().map(|row| row.index)));
        let variance = value.mapv(|value| precision.half_ulp(value).powi(2));
        let mut tally = Tally::new(value.ncols());
        tally.add(&rows, &copy.values, &Expectation { value, variance, bias: 0.0, shared: 0.0 });

        let is_source = |other: &&Neighbour| {
            let values = other.values.clone();
            values.dim() == copy.values.dim() && is_cast(&Recorded { values, ..copy.clone() }, copy)
        };
        let (id, text) = match (self.is_input, neighbours.iter().rev().find(is_source)) {
            (true, Some(other)) => {
                ("wrong-input", format!("the op is fed {}, in place of {}", other.name, original.name))
            }
            (true, None) => {
                ("wrong-input", format!("{} is not {}, which the op should be fed", copy.name, original.name))
            }
            (false, _) => (
                "changed-output",
                format!("{} is not {}, which the module should return", copy.name, original.name),
            ),
        };
        // The columns are those of the copy, so they have no heads of the op's.
        let fault =
            describe(tap, &Op::Add, precision, &tally, vec![Cause { id: id.to_owned(), text, value: None }])?;
        Some(Fault { op: op.name(), ..fault })
    }
}

/// Whether the rows that both hold are equal, once rounded to the coarser of their types.
pub(crate) fn is_cast(original: &Recorded, copy: &Recorded) -> bool {
    let precision = original.precision.max(copy.precision);
    let same = |&a: &f32, &b: &f32| precision.round(a) == precision.round(b) || a.is_nan() && b.is_nan();
    let mut shared = (0..copy.present.len()).filter(|&row| original.present[row] && copy.present[row]);
    shared.all(|row| Zip::from(original.values.row(row)).and(copy.values.row(row)).all(same))
}
