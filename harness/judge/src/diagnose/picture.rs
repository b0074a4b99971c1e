//! Draws the errors of a wrong op, in units of their scales.

use layerdiff_report::Picture;

use crate::ops::Effort;
use crate::replay::Assessment;
use crate::stats::Expectation;

pub(crate) fn picture(assessment: &Assessment) -> Picture {
    let Assessment { observed, tally, .. } = assessment;
    let mut picture = Picture { width: observed.operands.width, ..Picture::default() };
    let (all, wrong) = (&tally.rows, tally.wrong_rows());
    let first_wrong = wrong.first().and_then(|first| all.iter().position(|sums| sums.row == first.row));
    let chosen = Picture::choose(all.len(), first_wrong, |a, b| all[a].farthest.compare(&all[b].farthest));
    let worst = Vec::from_iter(chosen.into_iter().map(|index| all[index].row));
    let farthest = tally.farthest().map(|sums| (sums.row, sums.farthest.column));
    let mut around_farthest = None;
    for rows in worst.chunk_by(|a, b| assessment.assumption(a) == assessment.assumption(b)) {
        for piece in observed.operands.pieces(rows).map(|piece| assessment.assumption(&rows[0]).apply(piece))
        {
            let Expectation { value, variance, .. } = observed.expect(&piece, 0, Effort::Fast);
            for (index, row) in piece.rows.iter().enumerate() {
                let (got, y, variance) = (observed.got.row(row.index), value.row(index), variance.row(index));
                let element = |at: usize| (at, got[at], y[at] as f32, variance[at].sqrt());
                let elements = Vec::from_iter((0..picture.width).map(element));
                picture.add(row.position, &elements);
                if let Some((_, column)) = farthest.filter(|(own, _)| own == row) {
                    around_farthest = Some((row.position, column, elements));
                }
            }
        }
    }
    if let Some((position, column, elements)) = around_farthest {
        picture.show_around(position, column, &elements);
    }
    picture
}
