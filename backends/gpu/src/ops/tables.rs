//! The ops whose numbers the host works out in f64.

use layerdiff_core::{Factors, Formula, Layout};

use super::router::of_experts;
use crate::launcher::F32Buffer;
use crate::lowering::Lowering;
use crate::parameters::{Operation, Parameters};

pub fn rescale<M>(factors: Factors) -> Lowering<M> {
    match factors {
        Factors::Columns(factors) => Lowering::elementwise(Operation::Mul, 0.0).with_constants(factors),
        Factors::Experts(factors) => {
            let count = factors.len();
            let lowering = Lowering::new(move |queue, step| {
                let (x, ids) = (step.inputs[0], step.inputs[1]);
                let chosen = of_experts(queue, step.constants(0, count), ids)?;
                let p = Parameters {
                    group: x.layout.columns / ids.layout.columns,
                    ..Parameters::of(Operation::MulRuns)
                };
                queue.elementwise(step.rounded(p), &[step.y, x, chosen.view()])
            });
            lowering.with_constants(factors)
        }
        Factors::Positions { period, .. } => Lowering::new(move |queue, step| {
            let (tokens, start) = (Vec::from_iter(0..step.tokens()), step.call.start);
            tokens.chunk_by(|a, b| (start + a) / period == (start + b) / period).try_for_each(|run| {
                let factor = factors.of_row(1, start + run[0], std::iter::empty())[0] as f32;
                let operands = [step.y, step.inputs[0]].map(|it| it.rows(&(run[0]..run[0] + run.len())));
                queue.elementwise(
                    step.rounded(Parameters { factor, ..Parameters::of(Operation::Scale) }),
                    &operands,
                )
            })
        }),
    }
}

/// The table has the result itself, as the formula is defined in f64.
pub fn position<M>(formula: Formula) -> Lowering<M> {
    Lowering::new(move |queue, step| {
        let positions = step.call.start..step.call.start + step.tokens();
        let table = Vec::from_iter(positions.map(|position| formula.apply(position as f64) as f32));
        let table = F32Buffer::upload(queue.device, &table)?;
        let table = table.view(Layout::of_rows(0..step.tokens(), 1));
        queue.elementwise(step.rounded(Parameters::of(Operation::Copy)), &[step.y, table])
    })
}
