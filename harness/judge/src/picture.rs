//! Draws the errors of a wrong op, in units of their scales.

use layerdiff_core::Row;
use layerdiff_report::Picture;
use ndarray::ArrayRef2;

use crate::scale::Expectation;
use crate::tally::Tally;

/// Adds `rows` of the engine's output `got`, with errors in units of their scales.
pub(crate) fn add_judged(
    picture: &mut Picture,
    rows: &[Row],
    got: &ArrayRef2<f32>,
    expectation: &Expectation,
) {
    for (index, row) in rows.iter().enumerate() {
        let element = |column| {
            let at = [index, column];
            (column, got[[row.index, column]], expectation.value[at] as f32, expectation.variance[at].sqrt())
        };
        picture.add(row.position, &Vec::from_iter((0..picture.width).map(element)));
    }
}

/// The rows to draw: the worst of each stretch of the run, so that a lone wrong one is among them.
pub(crate) fn telling_rows(tally: &Tally) -> Vec<Row> {
    let stretches = tally.rows.chunks(tally.rows.len().div_ceil(Picture::ROWS).max(1));
    let worst = stretches.filter_map(|rows| rows.iter().rev().max_by(|a, b| a.worst.z.total_cmp(&b.worst.z)));
    worst.map(|sums| sums.row).collect()
}
