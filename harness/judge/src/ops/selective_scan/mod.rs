//! Mamba's selective scan.

pub(super) mod mistakes;
mod scale;

use layerdiff_core::SelectiveScan;

use crate::ops::shared::{OpRules, OutputKind, WEIGHT_CASTS};

pub(super) fn rules(op: &SelectiveScan) -> OpRules<'_> {
    let rules = OpRules::new(
        OutputKind::Mixed,
        WEIGHT_CASTS,
        |precision| scale::usual_step_error(op, precision) / 4.0,
        |piece, effort| scale::expect(op, piece, effort),
    );
    OpRules { head_width: (op.head_dim > 1).then_some(op.head_dim), ..rules }
}
