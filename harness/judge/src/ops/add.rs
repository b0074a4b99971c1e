//! The sum of the residual and a branch.

use layerdiff_core::Op;
use ndarray::Array2;

use crate::ops::shared::{Mistake, OpRules, OutputKind, Site, UNBIASED, expect_binary, stored, values};

/// A fused kernel adds its operands before the rounding that the trace shows, so the scale allows for theirs.
pub(super) fn rules() -> OpRules<'static> {
    OpRules::new(OutputKind::Elementwise, &[], UNBIASED, |piece, effort| {
        expect_binary(piece, effort.replay(piece), |precision, a, b| {
            stored(precision, a) + stored(precision, b)
        })
    })
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("residual-dropped", "the residual is not added").gives(|site, _| added(site, 0.0, 1.0)),
    Mistake::new("branch-scaled", "the branch is multiplied by {} before it is added")
        .fitted_from(|_| values([0.5, 0.0, 2.0, -1.0]))
        .gives(|site, factor| added(site, 1.0, factor.value)),
];

fn added(site: &Site, residual: f64, branch: f64) -> Option<Array2<f64>> {
    matches!(site.piece.op, Op::Add).then(|| site.x() * residual + &site.piece.inputs[1] * branch)
}
