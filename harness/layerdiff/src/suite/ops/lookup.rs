//! The cases of looking positions or experts up in a table.

use layerdiff_core::{Ggml, Op, Precision, Schedule};

use super::expert_matmul::choose_experts;
use crate::Case;
use crate::suite::fill::ORDINARY;
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use crate::suite::trial::Trial;
use crate::weight_format::WeightFormat;

/// These ops decode as `embed` does, whose trials have every format.
const FORMATS: [WeightFormat; 5] = [
    WeightFormat::Dense(Precision::F32),
    WeightFormat::Dense(Precision::F16),
    WeightFormat::Dense(Precision::Bf16),
    WeightFormat::Affine { bits: 4 },
    WeightFormat::Ggml(Ggml::Q8_0),
];

#[derive(Clone, Copy, Debug)]
struct LookupShape {
    format: WeightFormat,
    columns: usize,
    rows: usize,
    /// Experts that each token uses, or `None` for a table of positions.
    chosen: Option<usize>,
}

/// bf16 cannot hold every index of 300 rows. The last step of each listed case reads the last position of its table.
pub(super) fn trials() -> impl Iterator<Item = Trial> {
    FORMATS.into_iter().flat_map(|format| {
        let sized = |columns, rows, chosen| case(LookupShape { format, columns, rows, chosen });
        let positions = sized(67, 10, None).widths(&[9, 1]).each_variant(2);
        let positions =
            positions.chain([sized(1, 1, None), sized(1, 300, None).steps(&[(255, 3), (299, 1)])]);
        let experts = [sized(67, 6, Some(3)), sized(1, 1, Some(1)), sized(1, 300, Some(8))];
        let experts = experts.map(|spec| spec.widths(&[9, 1]));
        [Trial::new(&[&ORDINARY], positions), Trial::new(&[&ORDINARY], experts)]
            .map(|trial| Trial { adjust, ..trial })
    })
}

impl CaseShape for LookupShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        let sizes = [("columns", &mut self.columns, 1..=300), ("rows", &mut self.rows, 1..=80)];
        sizes.into_iter().chain(self.chosen.as_mut().map(|chosen| ("chosen", chosen, 1..=5))).collect()
    }

    fn fit(&mut self, variant: usize) {
        self.columns = self.columns.next_multiple_of(self.format.block_values(variant));
    }

    fn build(&self, draw: &Draw) -> Computation {
        let table = |rows| draw.matrix(0, self.format, (rows, self.columns));
        match (self.chosen, draw.pick(&[0, 2])) {
            (Some(chosen), _) => Computation::of(Op::Lookup(table(self.rows)), &[chosen]),
            (None, offset) => {
                Computation::of(Op::PositionEmbed { table: table(self.rows + offset), offset }, &[])
            }
        }
    }
}

/// Gives ids that the table has, or moves and cuts the steps so that they stay within it.
fn adjust(case: &mut Case, spec: &CaseSpec) {
    let Some(end) = case.last_op().positions() else {
        return choose_experts(case, spec, case.last_op().matrices()[0].rows());
    };
    case.schedule = Schedule::starting_at(case.schedule.steps.iter().map(|step| {
        let tokens = &step.tokens[..step.tokens.len().min(end)];
        (step.start() % (end - tokens.len() + 1), tokens)
    }));
    case.judged.truncate(case.schedule.rows());
}
