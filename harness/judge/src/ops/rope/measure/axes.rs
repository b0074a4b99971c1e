//! What M-RoPE did with an image: the position that each of its three axes took, and the pairs of each axis.

use layerdiff_core::{GeneralRope, Op, Row};
use layerdiff_cpu::reference::run_rows;
use layerdiff_report::Observed;

use crate::ops::shared::{Replay, WrongOp};

/// Gives the positions that an engine may have taken for a row.
type Positions = fn(&Row) -> [usize; 3];

const POSITIONS: [(&str, Positions); 5] = [
    (
        "an image's tokens are rotated by their place in the sequence, as text is, and not by their row and column",
        |row| [row.position + row.rope_offset; 3],
    ),
    ("an image's rows and columns are swapped in M-RoPE's positions", |row| {
        [0, 2, 1].map(|axis| row.rotary[axis])
    }),
    ("all of an image's tokens have one position, as only M-RoPE's first axis is used", |row| {
        [row.rotary[0]; 3]
    }),
    (
        "the text after an image goes on from the count of its tokens, and not from its highest position",
        |row| {
            if row.is_given { row.rotary } else { [row.position + row.rope_offset; 3] }
        },
    ),
    (
        "steps after the first go on from the count of tokens, and leave out what the images took off it",
        |row| {
            if row.step_start == 0 { row.rotary } else { [row.position + row.rope_offset; 3] }
        },
    ),
];

/// The finding, if other positions or another layout of the axes explain the op.
pub(super) fn measure(op: &GeneralRope, wrong: &WrongOp) -> Option<Observed> {
    op.axes.first()?;
    let confirm = |op: &GeneralRope, positions: Positions, text: &str| {
        let rows = Vec::from_iter(wrong.piece.rows.iter().map(|row| Row { rotary: positions(row), ..*row }));
        let values = run_rows(&Op::GeneralRope(op.clone()), &rows, &wrong.piece.views());
        wrong.confirm(&Replay::new(values, 1), Observed::new("rope-image-positions", text))
    };
    let sections = [0, 1, 2].map(|axis| op.axes.iter().filter(|&&own| own == axis).count());
    let layouts =
        [(false, "in three runs, and are not interleaved"), (true, "interleaved, and not in three runs")];
    POSITIONS.into_iter().find_map(|(text, positions)| confirm(op, positions, text)).or_else(|| {
        layouts.into_iter().find_map(|(is_interleaved, words)| {
            let other = op.with_sections(sections, is_interleaved);
            confirm(&other, |row| row.rotary, &format!("M-RoPE's pairs of the three axes lie {words}"))
        })
    })
}
