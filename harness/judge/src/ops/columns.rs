//! The ops that only move values between columns: concatenation, gather, scatter and the choice by a condition.

use layerdiff_core::Op;
use layerdiff_cpu::reference;

use crate::ops::shared::{Edge, Mistake, OpRules, OutputKind};

pub(super) fn rules() -> OpRules<'static> {
    OpRules::exact(OutputKind::Scaled)
}

pub(super) fn where_rules() -> OpRules<'static> {
    OpRules { edge: Some(Edge::Zero), ..rules() }
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("concat-reversed", "the parts are joined in reverse order")
        .gives(|site, _| matches!(site.piece.op, Op::Concat).then(|| site.with_inputs(<[_]>::reverse))),
    Mistake::new("where-inverted", "the condition is inverted").gives(|site, _| {
        matches!(site.piece.op, Op::Where).then(|| site.with_inputs(|inputs| inputs.swap(1, 2)))
    }),
    Mistake::new("ids-ignored", "the first columns are used in place of those that the ids name").gives(
        |site, _| {
            matches!(site.piece.op, Op::Gather | Op::Scatter).then(|| site.with_slots(|_, slot| slot as f64))
        },
    ),
    Mistake::new("scatter-adds", "the values are added to their columns, and do not replace them").gives(
        |site, _| {
            let earlier =
                |inputs: &[ndarray::Array2<f64>]| reference::gather(inputs[0].view(), inputs[1].view());
            matches!(site.piece.op, Op::Scatter)
                .then(|| site.with_inputs(|inputs| inputs[2] = earlier(inputs) + &inputs[2]))
        },
    ),
];
