//! Causal attention.

pub(crate) mod mistakes;
mod scale;
mod screen;
mod sharpness;

use layerdiff_core::{Attention, Rounding};

use crate::ops::shared::{Effort, OpRules, OutputKind, Piece, UNBIASED};
use crate::stats::Expectation;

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
];

pub(super) fn rules(op: &Attention) -> OpRules<'_> {
    let expect = |piece: &Piece, effort| match effort {
        Effort::Screen if piece.is_consecutive() => screen::expect(op, piece),
        Effort::Plain => Expectation { value: piece.replay(), ..scale::expect(op, piece) },
        _ => scale::expect(op, piece),
    };
    OpRules {
        has_screen: true,
        head_width: Some(op.head_dim),
        own_check: Some(Box::new(|finest, sample| sharpness::check(op, finest, sample))),
        ..OpRules::new(OutputKind::Mixed, ROUNDINGS, UNBIASED, expect)
    }
}
