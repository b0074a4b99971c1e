//! The ops for which the host makes a table at each step.

use layerdiff_core::{Factors, Formula, Layout};

use crate::launcher::F32Buffer;
use crate::lowering::Lowering;
use crate::parameters::{Operation, Parameters};

/// The table has a factor for each element of the result.
pub fn rescale<M>(factors: Factors) -> Lowering<M> {
    Lowering::new(move |queue, step| {
        let (columns, mut table) = (step.y.layout.columns, Vec::new());
        for (ids, position) in step.expert_ids(queue)?.iter().zip(step.call.start..) {
            let row = factors.of_row(columns, position, ids.iter().map(|&id| id.into()));
            table.extend(row.into_iter().map(|factor| factor as f32));
        }
        let table = F32Buffer::upload(queue.device, &table)?;
        let table = table.view(Layout::of_rows(0..step.tokens(), columns));
        queue.elementwise(step.rounded(Parameters::of(Operation::Mul)), &[step.y, step.inputs[0], table])
    })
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
