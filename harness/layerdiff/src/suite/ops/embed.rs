//! The cases of looking tokens up in a table.

use layerdiff_core::Op;

use crate::Case;
use crate::suite::WeightRange;
use crate::suite::fill::{Fill, LARGE, ORDINARY};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use crate::weight_format::WeightFormat;

#[derive(Clone, Copy, Debug)]
pub(super) struct EmbedShape {
    format: WeightFormat,
    columns: usize,
    /// Tokens in the table.
    rows: usize,
}

impl EmbedShape {
    pub fn new(format: WeightFormat) -> Self {
        Self { format, columns: 1, rows: 1 }
    }
}

impl CaseShape for EmbedShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![(&mut self.columns, 1..=600), (&mut self.rows, 1..=40)]
    }

    fn fit(&mut self, variant: usize) {
        self.columns = self.columns.next_multiple_of(self.format.block_values(variant));
    }

    /// The op has no inputs, so these only choose the range of the table's values.
    fn fills(&self) -> Vec<&'static Fill> {
        vec![&ORDINARY, &LARGE]
    }

    fn listed(&self) -> Vec<CaseSpec> {
        let ordinary = case(Self { columns: 544, rows: 7, ..*self }).widths(&[9, 1]);
        let mut cases = Vec::from_iter(ordinary.each_variant(self.format.variants()));
        cases.push(case(Self { columns: 1, rows: 1, ..*self }));
        cases.push(case(Self { columns: 1040, rows: 9, ..*self }).widths(&[9]).fill(&LARGE).variant(7));
        cases
    }

    fn build(&self, draw: &Draw) -> Computation {
        let is_large = draw.spec.fill == &LARGE && !draw.must_fit_f16;
        let range = if is_large { WeightRange::Finite } else { WeightRange::Moderate };
        Computation::of(Op::Embed(draw.matrix(0, self.format, (self.rows, self.columns), range)), &[])
    }

    /// The first token is the table's last row, and the next two are equal.
    fn adjust(&self, case: &mut Case, spec: &CaseSpec) {
        let rows = case.last_op().matrices()[0].rows();
        for (index, token) in case.tokens_mut().enumerate() {
            *token = if index == 0 { rows - 1 } else { spec.seed.at(8).at(index.max(2)).below(rows) } as u32;
        }
    }
}
