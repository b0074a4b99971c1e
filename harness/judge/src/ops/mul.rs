//! The product of two tensors, element by element.

use layerdiff_core::{Activation, Op};
use layerdiff_cpu::reference::activation;
use ndarray::Zip;

use crate::ops::shared::{
    Mistake, Neighbour, OpRules, OutputKind, Site, UNBIASED, expect_binary, forms, stored,
};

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
            let gate = gate_before(site, KINDS[guess.form])?;
            let (gate, up) = (site.piece.rows_of(&gate.values), &site.piece.inputs[1]);
            let swapped = |&gate: &f64, &up: &f64| gate * activation(KINDS[guess.form], up);
            (gate.dim() == up.dim()).then(|| Zip::from(&gate).and(up).map_collect(swapped))
        })];

/// The tensor that the activation should have been applied to.
///
/// Models call it many things, so it is the one whose activation is the first operand. Only where the activation was
/// recorded, and may itself have been given the other tensor, does the usual name say more.
fn gate_before<'a>(site: &'a Site, kind: Activation) -> Option<&'a Neighbour> {
    /// The share of a row's squares by which a rounded activation may differ. Any other tensor differs by about 1.
    const NEAR: f64 = 1e-3;
    let (row, activated) = (site.piece.rows.first()?.index, site.x().row(0));
    let is_source = |gate: &&Neighbour| {
        let pairs = gate.values.row(row).into_iter().zip(activated);
        let error: f64 = pairs.map(|(&gate, y)| (activation(kind, gate.into()) - y).powi(2)).sum();
        error < NEAR * activated.dot(&activated)
    };
    let mut candidates = site.neighbours.iter().filter(|gate| gate.values.ncols() == activated.len());
    candidates.clone().find(|gate| gate.name.ends_with("gate_proj")).or_else(|| candidates.find(is_source))
}
