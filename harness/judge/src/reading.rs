//! What a declared rounding does to an op's inputs.
//!
//! Replaying the rounding keeps the verdict as sharp as without it. Allowing for it as noise is blunter,
//! and covers engines that round in a way that is not listed here.

use layerdiff_core::Op;

use crate::case::Case;
use crate::grid::{Grid, grids};
use crate::rounding::{Allow, Rounding};

/// How the judge takes the roundings that an engine declares.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reading {
    /// The engine left this op's inputs as they are.
    Exact,
    /// It rounded them to this grid.
    Replayed(Rounding, Grid),
    /// It may have rounded them in any declared way.
    Allowed,
}

impl Reading {
    /// Each known way of doing each of `roundings` in `op`.
    pub fn replays(op: &Op, roundings: Allow) -> Vec<Self> {
        let each = |rounding| grids(rounding).into_iter().map(move |grid| Self::Replayed(rounding, grid));
        roundings.iter().filter(|rounding| rounding.affects(op)).flat_map(each).collect()
    }

    /// `case` with its inputs rounded or made uncertain.
    pub fn apply(self, mut case: Case<'_>) -> Case<'_> {
        let declared = case.allow.iter().filter(|rounding| rounding.affects(case.op));
        let (on_inputs, inside): (Vec<_>, Vec<_>) =
            declared.partition(|&rounding| !grids(rounding).is_empty());
        let mut roundings = Vec::new();
        match self {
            Self::Exact => case.allow = inside.into_iter().collect(),
            Self::Replayed(rounding, grid) => {
                // Attention and activations also round what they compute from their inputs.
                if matches!(case.op, Op::Matmul(_) | Op::ExpertMatmul(_)) {
                    case.allow = inside.into_iter().collect();
                }
                case.allow = case.allow.with(rounding);
                roundings.push((rounding, grid));
            }
            Self::Allowed => {
                roundings.extend(on_inputs.iter().filter_map(|&each| Some((each, *grids(each).last()?))))
            }
        }
        for (rounding, grid) in roundings {
            let everywhere = !rounding.is_of_cache();
            // The second input of experts is their ids.
            let count = if matches!(case.op, Op::ExpertMatmul(_)) { 1 } else { case.inputs.len() };
            for (x, noise) in
                case.inputs[..count].iter_mut().zip(&mut case.noise).skip(usize::from(!everywhere))
            {
                let (rounded, spread, doubt) = grid.round(x);
                if self == Self::Allowed {
                    *noise = Some(noise.take().into_iter().fold(spread, |sum, earlier| sum + earlier));
                } else {
                    (*x, *noise) = (rounded, Some(doubt));
                }
            }
        }
        case
    }
}
