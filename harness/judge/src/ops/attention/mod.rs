//! Causal attention.

mod measure;
pub(crate) mod mistakes;
pub(crate) mod option_mistakes;
mod scale;
mod screen;
mod sharpness;

use layerdiff_core::{GeneralAttention, Rounding};

use crate::ops::shared::{Effort, OpRules, OutputKind, Piece, UNBIASED};
use crate::stats::Expectation;

/// The last two affect only an op that has sinks or slopes.
const ROUNDINGS: &[Rounding] = &[
    Rounding::F16Cache,
    Rounding::Bf16Cache,
    Rounding::Int8Cache,
    Rounding::Fp8Cache,
    Rounding::Int4Cache,
    Rounding::F16Attention,
    Rounding::F16AttentionSums,
    Rounding::F16Activations,
    Rounding::Tf32,
    Rounding::F16Accumulation,
    Rounding::Bf16Accumulation,
    Rounding::F16Weights,
    Rounding::Bf16Weights,
];

pub(super) fn rules(op: GeneralAttention) -> OpRules<'static> {
    let has_weights = op.sinks.is_some() || op.slopes.is_some();
    let roundings = if has_weights { ROUNDINGS } else { &ROUNDINGS[..ROUNDINGS.len() - 2] };
    let (head_width, checked, measured) = (Some(op.value_dim), op.clone(), op.clone());
    let expect = move |piece: &Piece, effort| match effort {
        Effort::Screen if piece.is_consecutive() => screen::expect(&op, piece),
        Effort::Plain => Expectation { value: piece.replay(), ..scale::expect(&op, piece) },
        _ => scale::expect(&op, piece),
    };
    OpRules {
        has_screen: true,
        head_width,
        own_check: Some(Box::new(move |finest, sample| sharpness::check(&checked, finest, sample))),
        measure: Some(Box::new(move |wrong| measure::measure(&measured, wrong))),
        ..OpRules::new(OutputKind::Mixed, roundings, UNBIASED, expect)
    }
}
