//! The cases of looking tokens up in a table.

use layerdiff_core::Op;

use super::matmul::is_common;
use crate::Case;
use crate::suite::WeightRange;
use crate::suite::fill::{LARGE, ORDINARY};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use crate::suite::trial::Trial;
use crate::weight_format::WeightFormat;

#[derive(Clone, Copy, Debug)]
struct EmbedShape {
    format: WeightFormat,
    columns: usize,
    /// Tokens in the table.
    rows: usize,
}

/// The op has no inputs, so the fills only choose the range of the table's values.
pub(super) fn trial(format: WeightFormat) -> Trial {
    let ordinary = case(EmbedShape { format, columns: 544, rows: 7 }).widths(&[9, 1]);
    let mut cases = Vec::from_iter(ordinary.each_variant(format.variants()));
    cases.push(case(EmbedShape { format, columns: 1, rows: 1 }));
    cases.push(case(EmbedShape { format, columns: 1040, rows: 9 }).widths(&[9]).fill(&LARGE).variant(7));
    cases.push(case(EmbedShape { format, columns: 14_336, rows: 1 }).variant(format.usual_variant()));
    // A table is found in the same way in every format.
    if is_common(format) {
        cases.push(case(EmbedShape { format, columns: 32, rows: 73_448 }).widths(&[513]));
    }
    Trial { adjust, ..Trial::new(&[&ORDINARY, &LARGE], cases) }
}

impl CaseShape for EmbedShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("columns", &mut self.columns, 1..=600), ("rows", &mut self.rows, 1..=40)]
    }

    fn fit(&mut self, variant: usize) {
        self.columns = self.columns.next_multiple_of(self.format.block_values(variant));
    }

    fn build(&self, draw: &Draw) -> Computation {
        let is_large = draw.spec.fill == &LARGE && !draw.must_fit_f16;
        let range = if is_large { WeightRange::Finite } else { WeightRange::Moderate };
        Computation::of(
            Op::Embed(Draw { range, ..*draw }.matrix(0, self.format, (self.rows, self.columns))),
            &[],
        )
    }
}

/// The first token is the table's last row, and the next two are equal.
fn adjust(case: &mut Case, spec: &CaseSpec) {
    let rows = case.last_op().matrices()[0].rows();
    for (index, token) in case.tokens_mut().enumerate() {
        *token = if index == 0 { rows - 1 } else { spec.seed.at(8).at(index.max(2)).below(rows) } as u32;
    }
}
