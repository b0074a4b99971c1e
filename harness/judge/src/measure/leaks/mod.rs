//! What one sequence took from another, or from padding.

mod keys;

use layerdiff_core::Row;
use layerdiff_report::Observed;

use crate::arrays::widen_rows;
use crate::measure::Place;
use crate::ops::{self, Effort, Piece, Replay, WrongOp};
use crate::replay::Operands;

/// The leak that explains an op with a history, if there is one.
pub(super) fn measure(operands: &Operands, wrong: &WrongOp, place: Option<Place>) -> Option<Observed> {
    let found = match operands.op.as_attention() {
        Some(op) => keys::measure(&op, operands, wrong, place),
        None => operands.op.is_recurrent().then(|| other_state(operands, wrong)).flatten(),
    };
    Some(Observed { rules_out_rounding: true, ..found? })
}

/// Whether the first wrong segment goes on from the state of another sequence, as that was before or after this step.
fn other_state(operands: &Operands, wrong: &WrongOp) -> Option<Observed> {
    const MAX_TRIED: usize = 64;
    let (rows, timeline) = (&wrong.piece.rows, operands.timeline);
    let first = rows[wrong.is_wrong.iter().position(|&is_wrong| is_wrong)?];
    let own = |row: &usize| (rows[*row].step, rows[*row].step_start) == (first.step, first.step_start);
    let wrong = wrong.on_rows(&Vec::from_iter((0..rows.len()).filter(own)));
    let is_last = |row: &&Row| row.position + 1 == row.step_end() && row.sequence != first.sequence;
    let ends = timeline.rows[..first.index].iter().rev().filter(is_last);
    ends.filter(|_| first.has_neighbours).take(MAX_TRIED).find_map(|end| {
        let before = timeline.history_of(end)?;
        let all = before.iter().chain(&timeline.history_of(&first)?[first.step_start..]);
        let moved = |row: &Row| Row {
            position: row.position - first.step_start + before.len(),
            step_start: before.len(),
            ..*row
        };
        let history = Vec::from_iter(all.enumerate().map(|(at, &row)| match at < before.len() {
            true => timeline.rows[row],
            false => moved(&timeline.rows[row]),
        }));
        let inputs = operands.inputs.iter().map(|values| widen_rows(values, &history)).collect();
        let piece = Piece {
            rows: wrong.piece.rows.iter().map(moved).collect(),
            history,
            inputs,
            ..wrong.piece.clone()
        };
        let text = format!(
            "in step {}, sequence {} goes on from the state that sequence {} had after step {}",
            first.step, first.sequence, end.sequence, end.step
        );
        wrong.confirm(&replay(piece, 1), Observed::new("leaked-state", text))
    })
}

/// The result of `piece` with its own error scale, after `free` choices.
fn replay(piece: Piece, free: usize) -> Replay {
    let piece = Piece { noise: vec![None; piece.inputs.len()], ..piece };
    let expected = (ops::rules(piece.op).expect)(&piece, Effort::Fast);
    Replay { values: expected.value, free, variance: Some(expected.variance) }
}
