//! The rotary position embedding.

use layerdiff_core::{GeneralRope, Layout, Rope};

use crate::launcher::F32Buffer;
use crate::lowering::{Lowering, StepTensors};
use crate::parameters::{Operation, Parameters};
use crate::queue::{Operand, Queue, Queued};
use crate::routine::Routine;

/// The kernel knows one layout of the pairs. For any other, the columns are put in that order before it, and back after.
pub fn rope<M>(op: GeneralRope) -> Lowering<M> {
    Lowering::new(move |queue, step| {
        let layout = Layout::of_rows(0..step.tokens(), step.y.layout.columns);
        let Some([forward, back]) = op.reordering(layout.columns) else {
            return rotate(queue, step, &op, [step.y, step.inputs[0]]);
        };
        let scratch = [queue.device.reserve(4 * layout.end())?, queue.device.reserve(4 * layout.end())?];
        let [x, y] = scratch.each_ref().map(|memory| Operand { memory, layout });
        select(queue, &forward, [x, step.inputs[0]])?;
        rotate(queue, step, &op, [y, x])?;
        select(queue, &back, [step.y, y])
    })
}

/// A row of the table has a position's cosines, then its sines. They are made in f64, as WGSL promises only 11 bits.
fn rotate<M>(
    queue: &mut Queue<M>,
    step: &StepTensors<M>,
    op: &GeneralRope,
    [y, x]: [Operand<M>; 2],
) -> Queued {
    let (Rope { head_dim, rotary_dim, .. }, end) = (op.rope.clone(), step.call.start + step.tokens());
    let (frequencies, mut table) = (op.frequencies(), Vec::with_capacity(step.tokens() * rotary_dim));
    for position in step.call.start..end {
        let angles = frequencies.at(position, end).iter().map(|each| (position as f64 + op.offset) * each);
        for wave in [f64::cos, f64::sin] {
            table.extend(angles.clone().map(|angle| (op.amplitude * wave(angle)) as f32));
        }
    }
    let table = F32Buffer::upload(queue.device, &table)?;
    let table = table.view(Layout::of_rows(0..step.tokens(), rotary_dim));
    let p = Parameters { depth: head_dim, count: rotary_dim, ..Parameters::default() };
    queue.launch_rows(Routine::Rope, step.rounded(p), &[y, x, table], &[])
}

fn select<M>(queue: &mut Queue<M>, columns: &[usize], [y, x]: [Operand<M>; 2]) -> Queued {
    let columns =
        F32Buffer::upload(queue.device, &Vec::from_iter(columns.iter().map(|&column| column as f32)))?;
    queue.elementwise(Parameters::of(Operation::Select), &[y, x, columns.repeated(y.layout.rows)])
}
