//! Solves for the keys that a query saw, among all that the engine had: those of every sequence, and of padding.
//!
//! The keys form owners, with one for each sequence and one for the padding beside each. From a few starts, the search turns
//! whichever run of a owner on or off brings the result nearest to the engine's, until none does.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use layerdiff_core::{GeneralAttention, Op, PAGE, Row};
use layerdiff_cpu::parallel;
use layerdiff_cpu::reference::soft_cap;
use layerdiff_report::wording::{count, list, numbered};
use layerdiff_report::{MapAxis, Observed, ValueMap};
use ndarray::{Array1, Array2, ArrayView1, Axis, aview1, s, stack};

use super::replay;
use crate::measure::Place;
use crate::ops::{Piece, WrongOp};
use crate::replay::{Operands, spread};

/// The most queries that are solved for, the most keys of others for each, and the most runs that are turned.
const MAX_QUERIES: usize = 6;
const MAX_KEYS: usize = 4096;
const MAX_MOVES: usize = 8;
/// The search takes about so many values of the result. What it finds is then held against all.
const SEARCHED_VALUES: usize = 256;

/// Whose a key is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Own,
    Sequence(usize),
    PaddingBeside(usize),
}

#[derive(Clone, Copy)]
struct Key<'a> {
    owner: Owner,
    /// Its row of the run. For padding, that of the token beside it.
    row: Row,
    key: ArrayView1<'a, f32>,
    value: ArrayView1<'a, f32>,
}

/// What one query saw.
struct Seen<'a> {
    query: Row,
    /// Every key, with whether it should be seen and whether it was.
    keys: Vec<(Key<'a>, bool, bool)>,
}

pub(super) fn measure(
    op: &GeneralAttention,
    operands: &Operands,
    wrong: &WrongOp,
    place: Option<Place>,
) -> Option<Observed> {
    // These depend on a key's position, which a key of another sequence does not have.
    (op.slopes.is_none() && op.distances.is_none() && op.chosen_keys.is_none()).then_some(())?;
    let padding = |input| place.and_then(|place| place.input(input)?.padding()).unwrap_or_default();
    let (padding, timeline) = ([padding(1), padding(2)], operands.timeline);
    (wrong.piece.rows[0].has_neighbours || !padding[0].is_empty()).then_some(())?;
    let padding = padding[0].iter().zip(&padding[1]).map(|((beside, key), (_, value))| {
        let row = timeline.rows[*beside];
        Key { owner: Owner::PaddingBeside(row.sequence), row, key: aview1(key), value: aview1(value) }
    });
    let tokens = timeline.rows.iter().map(|&row| {
        let [key, value] = [1, 2].map(|input| operands.inputs[input].row(row.index));
        Key { owner: Owner::Sequence(row.sequence), row, key, value }
    });
    let is_finite = |key: &Key| key.key.iter().chain(key.value).all(|x| x.is_finite());
    let all = Vec::from_iter(tokens.chain(padding).filter(is_finite));

    let queries = Vec::from_iter((0..wrong.is_wrong.len()).filter(|&row| wrong.is_wrong[row]));
    let solved = parallel::map(spread(&queries, MAX_QUERIES), |row| solve(op, &all, &wrong.on_rows(&[row])));
    let solved = Vec::from_iter(solved.into_iter().flatten());
    Some(Observed::new("leaked-keys", describe(&solved)?).with_map(map(&solved)))
}

/// What the one query of `wrong` saw, if a replay bears that out.
fn solve<'a>(op: &GeneralAttention, all: &[Key<'a>], wrong: &WrongOp) -> Option<Seen<'a>> {
    let (query, history) = (wrong.piece.rows[0], &wrong.piece.history);
    let is_own = |key: &Key| {
        matches!(key.owner, Owner::Sequence(_))
            && history.get(key.row.position).is_some_and(|own| *own == key.row)
    };
    let (own, mut others): (Vec<Key>, Vec<Key>) =
        all.iter().filter(|key| key.row.step <= query.step).partition(|key| is_own(key));
    others.sort_by_key(|key| key.row.index.abs_diff(query.index));
    others.truncate(MAX_KEYS);
    let mut keys = Vec::from_iter(own.into_iter().map(|key| Key { owner: Owner::Own, ..key }).chain(others));
    keys.sort_by_key(|key| (key.owner, key.row.index));

    let visible = op.visible_to(&query);
    let is_right = |key: &Key| key.owner == Owner::Own && visible.contains(&key.row.position);
    let starts: [&dyn Fn(&Key) -> bool; 5] = [
        &is_right,
        &|_| false,
        &|key| {
            is_right(key) || key.owner == Owner::PaddingBeside(query.sequence) && key.row.index <= query.index
        },
        &|key| is_right(key) || matches!(key.owner, Owner::Sequence(_)) && key.row.index < query.index,
        &|key| key.owner == Owner::Own && key.row.step == query.step && is_right(key),
    ];
    let search = Search::new(op, &keys, wrong);
    starts.into_iter().find_map(|start| {
        let (seen, moves) = search.descend(keys.iter().map(start).collect());
        let chosen =
            Vec::from_iter(keys.iter().zip(&seen).filter(|(_, is_seen)| **is_seen).map(|(key, _)| *key));
        chosen.iter().any(|key| key.owner != Owner::Own).then_some(())?;
        let (plain, last) =
            (GeneralAttention { window: None, chunk: None, two_way: false, ..op.clone() }, chosen.len() - 1);
        let row = Row { position: last, step_start: last, own_width: 1, image_end: last + 1, ..query };
        let cache = |of: fn(&Key<'a>) -> ArrayView1<'a, f32>| {
            Some(stack(Axis(0), &Vec::from_iter(chosen.iter().map(of))).ok()?.mapv(f64::from))
        };
        let inputs = vec![wrong.piece.inputs[0].clone(), cache(|key| key.key)?, cache(|key| key.value)?];
        let (op, history) = (&Op::GeneralAttention(plain), chosen.iter().map(|key| key.row).collect());
        wrong.explains(&replay(
            Piece { op, rows: vec![row], history, inputs, ..wrong.piece.clone() },
            1 + moves,
        ))?;
        Some(Seen {
            query,
            keys: keys.iter().zip(seen).map(|(key, is_seen)| (*key, is_right(key), is_seen)).collect(),
        })
    })
}

/// The terms of one query's softmax in some heads. Each head has a column for each value, and then one for the weight.
struct Search {
    /// A row for each key.
    terms: Array2<f64>,
    /// What the sinks add.
    base: Array1<f64>,
    /// The engine's result, and the reciprocal of each squared scale.
    got: Vec<[f64; 2]>,
    dim: usize,
    runs: Vec<Range<usize>>,
}

impl Search {
    fn new(op: &GeneralAttention, keys: &[Key], wrong: &WrongOp) -> Self {
        let dim = op.value_dim;
        let heads = spread(&Vec::from_iter(0..op.heads), SEARCHED_VALUES.div_ceil(dim));
        let mut terms = Array2::zeros((keys.len(), heads.len() * (dim + 1)));
        let (mut base, mut got) = (Array1::zeros(terms.ncols()), Vec::new());
        for (first, &head) in (0..).step_by(dim + 1).zip(&heads) {
            let columns = |head: usize, dim: usize| s![head * dim..(head + 1) * dim];
            let (q, own) =
                (wrong.piece.inputs[0].row(0).slice_move(columns(head, op.head_dim)), head / op.group());
            let scores = Vec::from_iter(keys.iter().map(|key| {
                let product = op.scale * q.dot(&key.key.slice(columns(own, op.head_dim)).mapv(f64::from));
                op.soft_cap.map_or(product, |cap| soft_cap(cap, product))
            }));
            let largest = scores.iter().copied().fold(f64::MIN, f64::max);
            for ((mut row, key), score) in terms.outer_iter_mut().zip(keys).zip(scores) {
                let (weight, value) = ((score - largest).exp(), key.value.slice(columns(own, dim)));
                row.slice_mut(s![first..first + dim]).assign(&value.mapv(|value| weight * f64::from(value)));
                row[first + dim] = weight;
            }
            base[first + dim] =
                op.sinks.as_ref().map_or(0.0, |sinks| (f64::from(sinks[head]) - largest).exp());
            let scale = wrong.variance.row(0).slice(columns(head, dim)).mean().unwrap_or(1.0);
            got.extend(wrong.got.row(0).slice(columns(head, dim)).iter().map(|&y| [y, scale.recip()]));
        }
        Self { terms, base, got, dim, runs: runs(keys) }
    }

    /// How far the result for these `sums` is from the engine's.
    fn misfit(&self, sums: &Array1<f64>) -> f64 {
        let heads = sums.as_slice().unwrap_or_default().chunks(self.dim + 1).zip(self.got.chunks(self.dim));
        let of_head = |(sums, got): (&[f64], &[[f64; 2]])| {
            let factor = sums[self.dim].recip();
            sums.iter().zip(got).map(|(sum, [y, weight])| (sum * factor - y).powi(2) * weight).sum::<f64>()
        };
        Some(heads.map(of_head).sum::<f64>()).filter(|misfit| misfit.is_finite()).unwrap_or(f64::INFINITY)
    }

    /// Turns runs on and off for as long as that helps clearly. Gives the keys that are then seen, and the runs turned.
    fn descend(&self, mut seen: Vec<bool>) -> (Vec<bool>, usize) {
        /// A move must leave at most this share of the misfit, which rounding alone does not bring about.
        const LEFT: f64 = 0.8;
        for moves in 0..MAX_MOVES {
            // For the hidden keys and for the seen ones, the sums over all those before each key.
            let before = [false, true].map(|side| {
                let mut sums = Array2::zeros((seen.len() + 1, self.terms.ncols()));
                for (key, _) in seen.iter().enumerate().filter(|(_, is_seen)| **is_seen == side) {
                    sums.row_mut(key + 1).assign(&self.terms.row(key));
                }
                sums.accumulate_axis_inplace(Axis(0), |earlier, sum| *sum += earlier);
                sums
            });
            let now = &self.base + &before[1].row(seen.len());
            let after = |run: &Range<usize>, turns_on: bool| {
                let side = &before[usize::from(!turns_on)];
                self.misfit(
                    &(&now + (&side.row(run.end) - &side.row(run.start)) * if turns_on { 1.0 } else { -1.0 }),
                )
            };
            let all = self.runs.iter().flat_map(|run| [true, false].map(|on| (after(run, on), run, on)));
            match all.min_by(|a, b| a.0.total_cmp(&b.0)).filter(|best| best.0 < LEFT * self.misfit(&now)) {
                Some((_, run, turns_on)) => seen[run.clone()].fill(turns_on),
                None => return (seen, moves),
            }
        }
        (seen, MAX_MOVES)
    }
}

/// The runs of `keys` that a move may turn: within a owner, any of a short one, and else its starts, ends, pages and single keys.
fn runs(keys: &[Key]) -> Vec<Range<usize>> {
    const SHORT: usize = 48;
    let (mut runs, mut first) = (Vec::new(), 0);
    for length in keys.chunk_by(|a, b| a.owner == b.owner).map(<[Key]>::len) {
        for start in 0..length {
            let is_tried = |&end: &usize| {
                let is_paged = start % PAGE == 0 && end % PAGE == 0 && end - start <= 16 * PAGE;
                length <= SHORT || start == 0 || end == length || end == start + 1 || is_paged
            };
            runs.extend((start + 1..=length).filter(is_tried).map(|end| first + start..first + end));
        }
        first += length;
    }
    runs
}

/// What leaked, and in full for the query that saw the most of it.
fn describe(solved: &[Seen]) -> Option<String> {
    let leaked = |seen: &Seen| {
        let mut owners = BTreeMap::<Owner, Vec<usize>>::new();
        let keys = seen.keys.iter().filter(|&&(key, _, is_seen)| is_seen && key.owner != Owner::Own);
        keys.for_each(|(key, ..)| owners.entry(key.owner).or_default().push(key.row.position));
        owners
    };
    let example = solved.iter().rev().max_by_key(|seen| leaked(seen).len())?;
    let (owners, Row { sequence, position, step, .. }) = (leaked(example), example.query);
    let (mut others, mut parts, mut padding) = (BTreeSet::new(), Vec::new(), 0);
    for (owner, positions) in owners {
        if let Owner::Sequence(other) = owner {
            others.insert(other);
            parts.push(format!(
                "{} of sequence {other}",
                numbered("position", positions.into_iter().collect())
            ));
        } else {
            padding += positions.len();
        }
    }
    if parts.len() > 3 {
        parts = vec![format!("keys of {} sequences", parts.len())];
    }
    parts.extend((padding > 0).then(|| format!("{} of padding", count(padding, "row"))));
    let missed = example.keys.iter().filter(|&&(_, is_right, is_seen)| is_right && !is_seen);
    let missed = BTreeSet::from_iter(missed.map(|(key, ..)| key.row.position));
    let instead = if missed.is_empty() {
        String::new()
    } else {
        format!(", and not its own {}", numbered("position", missed))
    };
    let (head, whose) = match others.is_empty() {
        true => ("padding was seen".to_owned(), format!("position {position} of sequence {sequence}")),
        false => (
            format!("sequence {sequence} saw the keys of {}", numbered("sequence", others)),
            format!("its position {position}"),
        ),
    };
    Some(format!("{head}: in step {step}, {whose} saw {}{instead}", list(&parts)))
}

/// A column for each key that some query saw or should have seen.
fn map(solved: &[Seen]) -> ValueMap {
    let cells = |seen: &Seen| {
        let mut counted = BTreeMap::<Owner, usize>::new();
        BTreeMap::from_iter(seen.keys.iter().map(|&(key, is_right, is_seen)| {
            let index = *counted.entry(key.owner).and_modify(|count| *count += 1).or_default();
            let place = if let Owner::PaddingBeside(_) = key.owner { index } else { key.row.position };
            ((key.owner, place), (is_right || is_seen).then(|| f32::from(is_seen) - f32::from(is_right)))
        }))
    };
    let rows = Vec::from_iter(solved.iter().map(cells));
    let columns =
        BTreeSet::from_iter(rows.iter().flatten().filter(|(_, cell)| cell.is_some()).map(|(at, _)| *at));
    let columns = spread(&Vec::from_iter(columns), ValueMap::MAX_COLUMNS);
    let label = |&(owner, place): &(Owner, usize)| match owner {
        Owner::Own => format!("{place} of its own"),
        Owner::Sequence(other) => format!("{place} of sequence {other}"),
        Owner::PaddingBeside(other) => format!("{place} of the padding beside sequence {other}"),
    };
    let values = |row: &BTreeMap<_, Option<f32>>| {
        columns.iter().map(|at| row.get(at).copied().flatten().unwrap_or(f32::NAN)).collect()
    };
    ValueMap {
        title: "The keys that each query saw: 1 is one too many, and −1 one that it missed".to_owned(),
        rows: MapAxis::new("position", solved.iter().map(|seen| seen.query.position)),
        columns: MapAxis::new("key", columns.iter().map(label)),
        unit: "excess".to_owned(),
        values: rows.iter().map(values).collect(),
        right: 0.0,
    }
}
