//! What the judge assumes that an engine did with the roundings that it declares.
//!
//! Replaying a rounding keeps the verdict as sharp as without it. Taking it as noise is blunter, and covers engines that
//! round in a way that is not listed.

use std::iter::repeat_n;

use layerdiff_core::{Allow, Op, Precision, Rounding, Row};
use layerdiff_cpu::simd::map;
use ndarray::s;

use crate::ops::{self, Piece};
use crate::rounding::{Bounds, Grid, Rounded, RoundedWeights, Scheme};

/// One way in which an engine may have treated an op's operands. Declaring a rounding does not promise to do it in
/// every op, or in any particular scheme, so the judge has to find out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Assumption {
    /// The engine left this op's operands as they are.
    Unrounded,
    /// It rounded them in this scheme, and the replay does the same.
    Replayed(Rounding, Scheme),
    /// It may have rounded them in any declared way, and the scale is widened by that noise.
    Noise,
}

impl Assumption {
    /// Each known way of doing each of `roundings` in `op`.
    pub fn candidates(op: &Op, roundings: Allow) -> Vec<Self> {
        let rules = ops::rules(op);
        let each = |rounding| {
            rules.schemes(rounding).into_iter().map(move |scheme| Self::Replayed(rounding, scheme))
        };
        roundings.iter().flat_map(each).collect()
    }

    /// `piece` with its operands rounded or made uncertain. A matmul must still have its whole matrix.
    pub fn apply(self, mut piece: Piece<'_>) -> Piece<'_> {
        let rules = ops::rules(piece.op);
        let declared = piece.allow.iter().filter(|rounding| rules.roundings.contains(rounding));
        let (on_operands, inside): (Vec<_>, Vec<_>) =
            declared.partition(|&rounding| !rules.schemes(rounding).is_empty());
        match self {
            Self::Unrounded => piece.allow = inside.into_iter().collect(),
            Self::Replayed(rounding, scheme) => {
                // Attention and activations also round what they compute from their inputs.
                if piece.op.is_matmul() {
                    piece.allow = inside.into_iter().collect();
                }
                piece.allow = piece.allow.with(rounding);
                piece.weights = scheme.weights.map(|grid| RoundedWeights::new(grid, true, piece.op));
                let Some(grid) = scheme.inputs else { return piece };
                for input in rounded_inputs(rounding, &piece) {
                    let Rounded { values, ambiguity, .. } = round(grid, &piece, input);
                    (piece.inputs[input], piece.noise[input]) = (values, Some(ambiguity));
                }
            }
            Self::Noise => on_operands.into_iter().for_each(|rounding| add_noise(rounding, &mut piece)),
        }
        piece
    }
}

/// Adds the largest error that any scheme of `rounding` can make.
fn add_noise(rounding: Rounding, piece: &mut Piece) {
    let schemes = ops::rules(piece.op).schemes(rounding);
    // A float's error is in proportion to it, so the scale allows for that without looking at each weight.
    let coarsest =
        schemes.last().and_then(|scheme| scheme.weights).filter(|grid| !matches!(grid, Grid::Float { .. }));
    piece.weights = coarsest.map(|grid| RoundedWeights::new(grid, false, piece.op)).or(piece.weights);
    for input in rounded_inputs(rounding, piece) {
        let spreads = schemes.iter().filter_map(|scheme| Some(round(scheme.inputs?, piece, input).spread));
        if let Some(spread) = spreads.reduce(|a, b| map([&a, &b], |[a, b]| a.max(b))) {
            piece.noise[input] = Some(piece.noise[input].iter().fold(spread, |sum, earlier| sum + earlier));
        }
    }
}

/// The inputs that `rounding` changes. That of a cache changes only what is cached, and none touches ids.
fn rounded_inputs(rounding: Rounding, piece: &Piece) -> Vec<usize> {
    let is_rounded = |&input: &usize| piece.op.input_precision(input, Precision::F16) == Precision::F16;
    let is_reached = |&input: &usize| !rounding.is_of_cache() || piece.op.looks_back_at(input);
    (0..piece.inputs.len()).filter(is_reached).filter(is_rounded).collect()
}

fn round(grid: Grid, piece: &Piece, input: usize) -> Rounded {
    let mut bounds = Vec::new();
    if let Some(whole) = piece.whole_input.as_ref().filter(|_| grid.spans_tensor()) {
        for rows in piece.rows.chunk_by(|a, b| a.step == b.step) {
            // A long run is judged in batches of rows, which may hold only a part of the step.
            let Row { index, in_step, step_width, .. } = rows[0];
            let (first, end) =
                (index.saturating_sub(in_step), whole.nrows().min(index + step_width - in_step));
            bounds.extend(repeat_n(Bounds::of(whole.slice(s![first..end, ..])), rows.len()));
        }
    }
    grid.round(&piece.inputs[input], piece.precision, |row| bounds[row])
}
