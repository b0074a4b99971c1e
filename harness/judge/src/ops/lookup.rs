//! Looking a position or an expert up in a table, and the mistakes of any op that reads the position.

use layerdiff_core::{Op, Row, Weight, expert_index};
use layerdiff_cpu::reference;
use ndarray::Array2;

use crate::ops::embed;
use crate::ops::shared::{Guess, Mistake, OpRules, Piece, Site, values};
use crate::stats::Expectation;

pub(super) fn rules(table: &Weight) -> OpRules<'_> {
    OpRules { expect: Box::new(|piece, _| expect(table, piece)), ..embed::rules(table) }
}

/// Each row that is read has the scale that it would have in an embedding.
fn expect(table: &Weight, piece: &Piece) -> Expectation {
    let ids = match piece.op {
        Op::PositionEmbed { offset, .. } => column(piece, |row| (row.position + offset) as f64),
        _ => piece.inputs[0].clone(),
    };
    let indices = Vec::from_iter(ids.iter().map(|&id| expert_index(id, table.rows())));
    let rows = indices.iter().map(|index| Row { token: index.unwrap_or(0) as u32, ..piece.rows[0] });
    let as_tokens = Piece { op: &Op::Embed(table.clone()), rows: rows.collect(), ..piece.clone() };
    let Expectation { mut value, variance, bias, shared } = embed::expect(table, &as_tokens);
    value
        .outer_iter_mut()
        .zip(indices)
        .filter(|(_, index)| index.is_none())
        .for_each(|(mut y, _)| y.fill(f64::NAN));
    let shape = (ids.nrows(), ids.ncols() * table.columns());
    let [value, variance] =
        [value, variance].map(|all| all.to_shape(shape).expect("one row an id").into_owned());
    Expectation { value, variance, bias, shared }
}

fn column(piece: &Piece, value: impl Fn(&Row) -> f64) -> Array2<f64> {
    Array2::from_shape_fn((piece.rows.len(), 1), |(row, _)| value(&piece.rows[row]))
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("position-offset", "positions are off by {}")
        .with_values(offsets)
        .gives(|site, offset| at_positions(site, |row| row.position as f64 + offset.value)),
    Mistake::new(
        "position-restarts",
        "positions start from 0 in each step, not from the length of the cache",
    )
    .gives(|site, _| at_positions(site, |row| (row.position - row.step_start) as f64)),
    Mistake::new("lookup-expert-0", "every token gets the bias of expert 0")
        .gives(|site, _| with_ids(site, |_, _, _| 0.0)),
    Mistake::new(
        "lookup-first-choice",
        "the bias of a token's first expert stands in for those of its others",
    )
    .gives(|site, _| with_ids(site, |ids, row, _| ids[[row, 0]])),
    Mistake::new(
        "lookup-by-rank",
        "a token's i-th choice gets the bias of expert i, not that of the chosen expert",
    )
    .gives(|site, _| with_ids(site, |_, _, slot| slot as f64)),
    Mistake::new("lookup-offset", "each expert gets the bias of the expert whose index is off by {}")
        .with_values(|_| values([1.0, -1.0]))
        .gives(|site, offset| with_ids(site, |ids, row, slot| ids[[row, slot]] + offset.value)),
];

/// The small offsets, and the one that undoes the table's own.
fn offsets(site: &Site) -> Vec<Guess> {
    let own = match site.piece.op {
        Op::PositionEmbed { offset, .. } => *offset as f64,
        Op::Position(_) => 0.0,
        _ => return Vec::new(),
    };
    let small = (1..=16).map(f64::from).flat_map(|offset| [offset, -offset]);
    values(small.chain((own > 16.0).then_some(-own)))
}

fn at_positions(site: &Site, position: impl Fn(&Row) -> f64) -> Option<Array2<f64>> {
    let positions = || column(&site.piece, &position);
    match site.piece.op {
        Op::Position(formula) => Some(positions().mapv(|position| formula.apply(position))),
        Op::PositionEmbed { table, offset } => Some(wrapped(table, positions() + *offset as f64)),
        _ => None,
    }
}

/// `id` takes the right ids, a row and a slot.
fn with_ids(site: &Site, id: impl Fn(&Array2<f64>, usize, usize) -> f64) -> Option<Array2<f64>> {
    let Op::Lookup(table) = site.piece.op else { return None };
    Some(wrapped(table, Array2::from_shape_fn(site.x().dim(), |(row, slot)| id(site.x(), row, slot))))
}

/// A negative index counts from the end of the table, as in NumPy and torch.
fn wrapped(table: &Weight, ids: Array2<f64>) -> Array2<f64> {
    reference::lookup(table, ids.mapv(|id| id.rem_euclid(table.rows() as f64)).view())
}
