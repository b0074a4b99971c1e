//! The ops that decode one matrix.

use std::collections::BTreeSet;

use layerdiff_core::{BackendError, Layout, Matmul, Weight, expert_index};

use crate::decoder::Decoder;
use crate::lowering::{Lowering, StepTensors};
use crate::matrix::{DeviceMatrix, MatrixPart};
use crate::parameters::{Operation, Parameters};
use crate::queue::{Operand, Queue};
use crate::routine::Routine;

pub fn embed<M>(table: Weight) -> Lowering<M> {
    rows_of(table, |_, step| Ok(step.call.tokens.iter().map(|&token| Some(token as usize)).collect()))
}

pub fn position_embed<M>(table: Weight, offset: usize) -> Lowering<M> {
    rows_of(table, move |_, step| Ok((step.call.start + offset..).take(step.tokens()).map(Some).collect()))
}

/// Reads the ids back. One that is no row's writes nothing.
pub fn lookup<M>(table: Weight) -> Lowering<M> {
    let rows = table.rows();
    rows_of(table, move |queue, step| {
        let ids = step.read_input(queue, 0)?;
        Ok(ids.into_iter().flatten().map(|id| expert_index(id.into(), rows)).collect())
    })
}

/// Writes rows of `table` side by side. `wanted` gives their indices, token after token.
///
/// A table may take gigabytes, so only the step's rows go to the device, still packed.
fn rows_of<M>(
    table: Weight,
    wanted: impl Fn(&mut Queue<M>, &StepTensors<M>) -> Result<Vec<Option<usize>>, BackendError>
    + Send
    + Sync
    + 'static,
) -> Lowering<M> {
    let (decoder, width) = (Decoder::of(&table).0, table.columns());
    let routine = Routine::Embed(decoder);
    let lowering = Lowering::new(move |queue, step| {
        let (wanted, slots) = (wanted(queue, step)?, step.y.layout.columns / width);
        let used = Vec::from_iter(BTreeSet::from_iter(wanted.iter().flatten().copied()));
        if used.is_empty() {
            return Ok(());
        }
        let rows = DeviceMatrix::new(table.gather(&used));
        let index =
            |row: &Option<usize>| row.map_or(used.len(), |row| used.partition_point(|&id| id < row)) as u32;
        let ids: Vec<u8> = wanted.iter().map(index).flat_map(u32::to_le_bytes).collect();
        let ids =
            Operand { memory: &queue.device.store(&ids)?, layout: Layout::of_rows(0..step.tokens(), slots) };
        for part in rows.parts(queue.device)? {
            for slot in 0..slots {
                let operands = [step.y.columns(slot * width, width), ids.columns(slot, 1)];
                queue.launch_rows(routine, step.rounded(part.parameters), &operands, &part.planes)?;
            }
        }
        Ok(())
    });
    lowering.supported_if(width <= decoder.max_columns())
}

pub fn matmul<M>(Matmul { weight, bias }: &Matmul) -> Lowering<M> {
    let operation = if bias.is_some() { Operation::Add } else { Operation::Copy };
    let lowering = Lowering::matmul(std::slice::from_ref(weight), move |queue, step| {
        for MatrixPart { decoder, parameters, planes } in step.matrices[0].parts(queue.device)? {
            let p = step.rounded(Parameters { operation, ..*parameters });
            let mut operands = vec![step.y.columns(p.first, p.count), step.inputs[0]];
            operands.extend(step.constants.map(|bias| bias.columns(p.first, p.count)));
            queue.launch_rows(Routine::Matmul(*decoder), p, &operands, planes)?;
        }
        Ok(())
    });
    Lowering { constants: bias.clone(), ..lowering }
}
