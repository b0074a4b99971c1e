//! The rotary position embedding.

use std::sync::OnceLock;

use layerdiff_core::{GeneralRope, Layout, Rope};

use crate::lowering::Lowering;
use crate::parameters::Parameters;
use crate::queue::Operand;
use crate::routine::Routine;

/// The positions in one table.
const TABLE_ROWS: usize = 256;

/// A row of a table has a position's cosines, then its sines. They are made in f64, as WGSL promises only 11 bits.
/// Tables stay on the device, where all ops with the same angles share them.
pub fn rope<M>(op: GeneralRope) -> Lowering<M> {
    let Rope { head_dim, rotary_dim, .. } = op.rope;
    let group = if op.adjacent { 1 } else { rotary_dim / 2 };
    let p =
        Parameters { depth: head_dim, first: op.first, count: rotary_dim, group, ..Parameters::default() };
    // The sizes are not checked before the first step.
    let frequencies = OnceLock::new();
    Lowering::new(move |queue, step| {
        let (start, end) = (step.call.start, step.call.start + step.tokens());
        let frequencies = frequencies.get_or_init(|| op.frequencies());
        let of = |position: usize| frequencies.at(position, end);
        let positions = Vec::from_iter(start..end);
        for run in positions.chunk_by(|&a, &b| a / TABLE_ROWS == b / TABLE_ROWS && std::ptr::eq(of(a), of(b)))
        {
            let (first, skipped, own) = (run[0] - run[0] % TABLE_ROWS, run[0] % TABLE_ROWS, of(run[0]));
            let numbers = [first as f64, op.offset, op.amplitude].into_iter().chain(own.iter().copied());
            let row = |position: usize| {
                let angles = own.iter().map(move |each| (position as f64 + op.offset) * each);
                angles
                    .clone()
                    .map(f64::cos)
                    .chain(angles.map(f64::sin))
                    .map(|wave| (op.amplitude * wave) as f32)
            };
            let make = || (first..first + TABLE_ROWS).flat_map(row).collect();
            let table = queue.device.table(&Vec::from_iter(numbers.map(f64::to_bits)), &make)?;
            let table = Operand {
                memory: &*table,
                layout: Layout::of_rows(skipped..skipped + run.len(), rotary_dim),
            };
            let tokens = run[0] - start..run[0] - start + run.len();
            let operands = [step.y.rows(&tokens), step.inputs[0].rows(&tokens), table];
            queue.launch_rows(Routine::Rope, step.rounded(p), &operands, &[])?;
        }
        Ok(())
    })
}
