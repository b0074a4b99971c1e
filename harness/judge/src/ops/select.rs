//! A selection of columns.

use layerdiff_core::Op;

use crate::ops::shared::{Mistake, OpRules, OutputKind, UNBIASED, expect_copy};

pub(super) fn rules() -> OpRules<'static> {
    OpRules { copies_until: Some(usize::MAX), ..OpRules::new(OutputKind::Scaled, &[], UNBIASED, expect_copy) }
}

pub(crate) static MISTAKES: &[Mistake] = &[Mistake::new(
    "split-ignores-heads",
    "a fused projection is cut into whole blocks, where this model interleaves its parts head by head",
)
.gives(|site, _| {
    let Op::Select(columns) = site.piece.op else { return None };
    let is_interleaved = !columns.windows(2).all(|pair| pair[0] + 1 == pair[1]);
    let width = Some(site.x().ncols()).filter(|&width| is_interleaved && columns.len() < width)?;
    let first = if columns[0] == 0 { 0 } else { width - columns.len() };
    site.as_op(Op::Select((first..first + columns.len()).collect()))
})];
