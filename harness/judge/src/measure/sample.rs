//! Chooses the rows of a wrong op that are measured.

use std::collections::BTreeSet;

use layerdiff_core::Row;

use crate::ops::{Effort, Neighbour, WrongOp};
use crate::replay::{Assessment, spread};
use crate::stats::Expectation;

/// The most rows that are measured. A very wide op gets fewer, so that it has about [`MAX_VALUES`] values.
const MAX_ROWS: usize = 96;
const MIN_ROWS: usize = 8;
const MAX_VALUES: usize = 1 << 20;

/// The op on its earliest wrong rows, some later ones, and right rows as far as there is room.
pub(super) fn wrong_op<'a>(
    assessment: &Assessment<'a>,
    neighbours: &'a [Neighbour],
    has_cause: bool,
) -> Option<WrongOp<'a>> {
    let (observed, tally) = (&assessment.observed, &assessment.tally);
    let wrong_rows = tally.wrong_rows();
    let assumption = assessment.assumption(&wrong_rows.first()?.row);
    let wrong = BTreeSet::from_iter(wrong_rows.iter().map(|sums| sums.row.index));
    let is_wrong = |row: &Row| wrong.contains(&row.index);
    let alike = tally.rows.iter().map(|sums| sums.row).filter(|row| assessment.assumption(row) == assumption);
    let (mut rows, right): (Vec<Row>, Vec<Row>) = alike.partition(is_wrong);

    let room = (MAX_VALUES / observed.operands.width).clamp(MIN_ROWS, MAX_ROWS);
    let for_wrong = room - right.len().min(room / 4);
    let later = rows.split_off(rows.len().min(for_wrong / 2));
    rows.extend(spread(&later, for_wrong - for_wrong / 2));
    rows.extend(spread(&right, (room - rows.len()).max(1)));
    rows.sort_by_key(|row| row.index);
    // Rows of another type, or with another history, cannot be in one piece.
    let runs = observed.operands.split(&rows);
    // The fault names the first wrong row's sequence, so that is the one to measure.
    let is_named =
        |rows: &&Vec<Row>| rows.iter().any(|row| row.named_sequence() == wrong_rows[0].row.named_sequence());
    let rows = runs
        .iter()
        .filter(is_named)
        .rev()
        .max_by_key(|rows| rows.iter().filter(|row| is_wrong(row)).count())?;

    let piece = assumption.apply(observed.operands.piece(rows));
    let Expectation { value, variance, .. } = observed.expect(&piece, 0, Effort::Fast);
    Some(WrongOp {
        got: piece.rows_of(&observed.got),
        right: value,
        variance,
        is_wrong: rows.iter().map(is_wrong).collect(),
        piece,
        neighbours,
        has_cause,
        rope: None,
        is_in_span: observed.span.is_some() || observed.inherited.is_some(),
    })
}
