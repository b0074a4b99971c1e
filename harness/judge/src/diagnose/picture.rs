//! Draws the errors of a wrong op, in units of their scales.

use layerdiff_core::Row;
use layerdiff_report::Picture;

use crate::ops::Effort;
use crate::replay::{Assessment, ObservedOp};
use crate::stats::Expectation;

pub(crate) fn picture(observed: &ObservedOp, assessment: &Assessment) -> Picture {
    let mut picture = Picture { width: observed.operands.width, ..Picture::default() };
    // The worst row of each part of the run is drawn, so that a lone wrong one is among them.
    let parts = assessment.tally.rows.chunks(assessment.tally.rows.len().div_ceil(Picture::ROWS).max(1));
    let worst = parts.filter_map(|rows| rows.iter().rev().max_by(|a, b| a.worst.z.total_cmp(&b.worst.z)));
    let assumption = |row: &Row| assessment.assumptions[&row.step_width];
    for rows in Vec::from_iter(worst.map(|sums| sums.row)).chunk_by(|a, b| assumption(a) == assumption(b)) {
        for piece in observed.operands.pieces(rows).map(|piece| assumption(&rows[0]).apply(piece)) {
            let Expectation { value, variance, .. } = observed.expect(&piece, 0, Effort::Fast);
            for (index, row) in piece.rows.iter().enumerate() {
                let element = |at| {
                    (
                        at,
                        observed.got[[row.index, at]],
                        value[[index, at]] as f32,
                        variance[[index, at]].sqrt(),
                    )
                };
                picture.add(row.position, &Vec::from_iter((0..picture.width).map(element)));
            }
        }
    }
    picture
}
