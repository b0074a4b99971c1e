//! The ops that decode one matrix.

use std::collections::BTreeSet;
use std::ops::Range;

use layerdiff_core::{BackendError, Layout, Matmul, Precision, Segment, Weight, expert_index};

use crate::decoder::Decoder;
use crate::launcher::F32Buffer;
use crate::limits::{CHUNK, TENSOR_SPEEDUP, TENSOR_TILE, TILE_TOKENS};
use crate::lowering::{Lowering, StepTensors};
use crate::matrix::{DeviceMatrix, MatrixPart};
use crate::parameters::{Operation, Parameters};
use crate::queue::{Operand, Queue, Queued, cut};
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
    /// Fewer rows would not fill one warp of the kernel for tensor cores.
    const MIN_ROWS: usize = 32;
    let is_tall = weight.rows() >= MIN_ROWS;
    let lowering = Lowering::matmul(std::slice::from_ref(weight), move |queue, step| {
        let parts = step.matrices[0].parts(queue.device)?;
        let may_narrow = is_tall && step.precision != Precision::F32 && queue.device.has_tensor_cores();
        // A token's own sequence chooses its kernel, so neither the others in a batch nor a cut can change its bits.
        let is_wide = |segment: &Segment| may_narrow && segment.rows.len() > TILE_TOKENS;
        let segments =
            if step.segments.is_empty() { std::slice::from_ref(step.segment) } else { step.segments };
        segments.chunk_by(|a, b| is_wide(a) == is_wide(b)).try_for_each(|run| {
            let multiply = if is_wide(&run[0]) { on_tensor_cores } else { in_f32 };
            multiply(queue, step, parts, run[0].rows.start..run[run.len() - 1].rows.end)
        })
    });
    Lowering { constants: bias.clone(), ..lowering }
}

fn in_f32<M>(
    queue: &mut Queue<M>,
    step: &StepTensors<M>,
    parts: &[MatrixPart<M>],
    tokens: Range<usize>,
) -> Queued {
    let routine = if tokens.len() == 1 { Routine::Matvec } else { Routine::Matmul };
    with_whole_chunks(queue, step.inputs[0].rows(&tokens), parts[0].parameters.depth, |queue, x| {
        parts.iter().try_for_each(|part| {
            let (p, operands) = of_part(step, part, x, &tokens);
            queue.launch_rows(routine(part.decoder), p, &operands, &part.planes)
        })
    })
}

fn on_tensor_cores<M>(
    queue: &mut Queue<M>,
    step: &StepTensors<M>,
    parts: &[MatrixPart<M>],
    tokens: Range<usize>,
) -> Queued {
    let (x, p @ Parameters { depth, count, .. }) = (step.inputs[0], parts[0].parameters);
    let most =
        queue.rows_at_once(&[step.y.columns(0, count).layout, x.layout], count * depth / TENSOR_SPEEDUP)?;
    let whole_tiles =
        if (TENSOR_TILE..tokens.len()).contains(&most) { most - most % TENSOR_TILE } else { most };
    cut(tokens, whole_tiles).try_for_each(|tokens| {
        let narrowed = queue.scratch(tokens.len(), depth.next_multiple_of(CHUNK) / 2)?;
        queue.launch(Routine::Narrow, step.rounded(p), &[narrowed.view(), x.rows(&tokens)], &[])?;
        parts.iter().try_for_each(|part| {
            let (p, operands) = of_part(step, part, narrowed.view(), &tokens);
            queue.launch(Routine::TensorMatmul(part.decoder, step.precision), p, &operands, &part.planes)
        })
    })
}

/// The parameters and the operands of one part's product with `x`, which holds the inputs of these `tokens`.
fn of_part<'a, M>(
    step: &StepTensors<'a, M>,
    part: &MatrixPart<M>,
    x: Operand<'a, M>,
    tokens: &Range<usize>,
) -> (Parameters, Vec<Operand<'a, M>>) {
    let Parameters { first, count, .. } = part.parameters;
    let share = |tensor: Operand<'a, M>| tensor.columns(first, count).rows(tokens);
    let operation = if step.constants.is_some() { Operation::Add } else { Operation::Copy };
    let operands = [share(step.y), x].into_iter().chain(step.constants.map(share)).collect();
    (step.rounded(Parameters { operation, ..part.for_matmul(count) }), operands)
}

/// Gives `launches` the inputs as the matmul reads them: each run of `depth` is aligned to 16 bytes, and padded with
/// zeros to whole chunks. That takes a copy only for sizes and layouts that no usual model has.
pub fn with_whole_chunks<M>(
    queue: &mut Queue<M>,
    x: Operand<M>,
    depth: usize,
    launches: impl FnOnce(&mut Queue<M>, Operand<M>) -> Queued,
) -> Queued {
    let Layout { offset, rows, columns, stride } = x.layout;
    let (runs, padded) = (columns / depth, depth.next_multiple_of(CHUNK));
    if padded == depth && offset % 4 == 0 && stride % 4 == 0 {
        return launches(queue, x);
    }
    let zeros = F32Buffer::upload(queue.device, &vec![0.0; rows * runs * padded])?;
    let copy = zeros.view(Layout::of_rows(0..rows, runs * padded));
    (0..runs)
        .try_for_each(|run| queue.copy(copy.columns(run * padded, depth), x.columns(run * depth, depth)))?;
    launches(queue, copy)
}
