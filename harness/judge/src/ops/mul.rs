//! The product of two tensors, element by element.

use layerdiff_core::{Activation, Op};
use layerdiff_cpu::reference::activation;
use ndarray::Zip;

use crate::ops::shared::{Mistake, OpRules, OutputKind, UNBIASED, expect_binary, forms, stored};

/// A fused kernel multiplies its operands before the rounding that the trace shows, so the scale allows for theirs.
pub(super) fn rules() -> OpRules<'static> {
    OpRules::new(OutputKind::Elementwise, &[], UNBIASED, |piece, effort| {
        expect_binary(piece, effort.replay(piece), |precision, gate, up| {
            stored(precision, gate) * up * up + stored(precision, up) * gate * gate
        })
    })
}

const KINDS: [Activation; 3] = [Activation::Silu, Activation::Gelu, Activation::GeluTanh];

pub(crate) static MISTAKES: &[Mistake] =
    &[Mistake::new("gate-up-swapped", "the activation is applied to up_proj, and multiplied by gate_proj")
        .with_forms(|_| forms(KINDS.len()))
        .gives(|site, guess| {
            let Op::Mul = site.piece.op else { return None };
            let gate = site.neighbours.iter().find(|neighbour| neighbour.name.ends_with("gate_proj"))?;
            let (gate, up) = (site.piece.rows_of(&gate.values), &site.piece.inputs[1]);
            let swapped = |&gate: &f64, &up: &f64| gate * activation(KINDS[guess.form], up);
            (gate.dim() == up.dim()).then(|| Zip::from(&gate).and(up).map_collect(swapped))
        })];
