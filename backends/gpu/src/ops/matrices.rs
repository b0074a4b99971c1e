//! The ops that decode one matrix.

use std::collections::BTreeSet;

use layerdiff_core::{Layout, Matmul, Weight};

use crate::decoder::Decoder;
use crate::limits::MAX_TERMS;
use crate::lowering::Lowering;
use crate::matrix::{DeviceMatrix, MatrixPart};
use crate::parameters::{Operation, Parameters};
use crate::queue::Operand;
use crate::routine::Routine;

/// A table may take gigabytes, so only the step's rows go to the device, still packed.
pub fn embed<M>(table: Weight) -> Lowering<M> {
    let (routine, is_supported) = (Routine::Embed(Decoder::of(&table).0), table.columns() <= MAX_TERMS);
    let lowering = Lowering::new(&[routine], move |queue, step| {
        let tokens = step.call.tokens;
        let used = Vec::from_iter(BTreeSet::from_iter(tokens.iter().map(|&id| id as usize)));
        let rows = DeviceMatrix::new(table.gather(&used));
        let index = |&token: &u32| used.partition_point(|&id| id < token as usize) as u32;
        let ids: Vec<u8> = tokens.iter().map(index).flat_map(u32::to_le_bytes).collect();
        let ids = Operand { memory: &queue.device.store(&ids)?, layout: Layout::of_rows(0..tokens.len(), 1) };
        rows.parts(queue.device)?.iter().try_for_each(|part| {
            queue.launch_rows(routine, step.rounded(part.parameters), &[step.y, ids], &part.planes)
        })
    });
    lowering.supported_if(is_supported)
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
