//! What a declared rounding does to an op's inputs and weights.
//!
//! Replaying the rounding keeps the verdict as sharp as without it. Allowing for it as noise is blunter,
//! and covers engines that round in a way that is not listed here.

use std::iter::repeat_n;
use std::ops::Range;

use layerdiff_core::{Allow, Op, Rounding, Row};
use layerdiff_cpu::simd::map;
use ndarray::s;

use crate::case::Case;
use crate::form::{Form, forms};
use crate::grid::{Bounds, Grid, Rounded};
use crate::rounded_weights::RoundedWeights;

/// How the judge takes the roundings that an engine declares.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reading {
    /// The engine left this op's operands as they are.
    Exact,
    /// It rounded them in this form.
    Replayed(Rounding, Form),
    /// It may have rounded them in any declared way.
    Allowed,
}

impl Reading {
    /// Each known way of doing each of `roundings` in `op`.
    pub fn replays(op: &Op, roundings: Allow) -> Vec<Self> {
        let each = |rounding| forms(rounding, op).into_iter().map(move |form| Self::Replayed(rounding, form));
        roundings.iter().flat_map(each).collect()
    }

    /// `case` with its operands rounded or made uncertain. A matmul must still have its whole matrix.
    pub fn apply(self, mut case: Case<'_>) -> Case<'_> {
        let declared = case.allow.iter().filter(|rounding| rounding.affects(case.op));
        let (on_operands, inside): (Vec<_>, Vec<_>) =
            declared.partition(|&rounding| !forms(rounding, case.op).is_empty());
        match self {
            Self::Exact => case.allow = inside.into_iter().collect(),
            Self::Replayed(rounding, form) => {
                // Attention and activations also round what they compute from their inputs.
                if matches!(case.op, Op::Matmul(_) | Op::ExpertMatmul(_)) {
                    case.allow = inside.into_iter().collect();
                }
                case.allow = case.allow.with(rounding);
                case.weights = form.weights.map(|grid| RoundedWeights::new(grid, true, case.op));
                let Some(grid) = form.inputs else { return case };
                for input in rounded_inputs(rounding, &case) {
                    let Rounded { values, doubt, .. } = round(grid, &case, input);
                    (case.inputs[input], case.noise[input]) = (values, Some(doubt));
                }
            }
            Self::Allowed => on_operands.into_iter().for_each(|rounding| add_noise(rounding, &mut case)),
        }
        case
    }
}

/// Adds the largest error that any form of `rounding` can make.
fn add_noise(rounding: Rounding, case: &mut Case) {
    let forms = forms(rounding, case.op);
    // A float's error is in proportion to it, so the scale allows for that without looking at each weight.
    let coarsest =
        forms.last().and_then(|form| form.weights).filter(|grid| !matches!(grid, Grid::Float { .. }));
    case.weights = coarsest.map(|grid| RoundedWeights::new(grid, false, case.op)).or(case.weights);
    for input in rounded_inputs(rounding, case) {
        let spreads = forms.iter().filter_map(|form| Some(round(form.inputs?, case, input).spread));
        if let Some(spread) = spreads.reduce(|a, b| map([&a, &b], |[a, b]| a.max(b))) {
            case.noise[input] = Some(case.noise[input].iter().fold(spread, |sum, earlier| sum + earlier));
        }
    }
}

fn rounded_inputs(rounding: Rounding, case: &Case) -> Range<usize> {
    // The second input of experts is their ids.
    let count = if matches!(case.op, Op::ExpertMatmul(_)) { 1 } else { case.inputs.len() };
    usize::from(rounding.is_of_cache())..count
}

fn round(grid: Grid, case: &Case, input: usize) -> Rounded {
    let mut bounds = Vec::new();
    if let Some(whole) = case.whole_input.as_ref().filter(|_| grid.spans_tensor()) {
        for rows in case.rows.chunk_by(|a, b| a.step == b.step) {
            // A long run is judged in batches of rows, which may hold only a part of the step.
            let Row { index, position, step_start, .. } = rows[0];
            let first = index.saturating_sub(position - step_start);
            let end = whole.nrows().min(index + rows[0].step_end() - position);
            bounds.extend(repeat_n(Bounds::of(whole.slice(s![first..end, ..])), rows.len()));
        }
    }
    grid.round(&case.inputs[input], case.precision, |row| bounds[row])
}
