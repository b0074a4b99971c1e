//! Attention, as one kernel with an online softmax.
//!
//! A step of a few tokens would leave most of a GPU idle, so its keys are split among groups at fixed positions, and a
//! second kernel merges their partial results. Keys that do not fit one launch are taken in passes. Those end between
//! tiles and hand on the partial results, so they change no bit. A wider step in 16 bits runs on tensor cores, if there are any.

use std::ops::Range;

use layerdiff_core::{BackendError, GeneralAttention, Layout, Precision};

use crate::limits::{
    ATTENTION_COLUMNS, ATTENTION_KEYS, ATTENTION_QUERIES, MAX_GROUPS, MAX_ITERATIONS, MAX_TERMS,
    TENSOR_SPEEDUP,
};
use crate::lowering::{Lowering, StepTensors};
use crate::ops::cache::{append, consecutive};
use crate::parameters::{More, Operation, Parameters};
use crate::queue::{Operand, Queue, Queued, cut, usable_words};
use crate::routine::Routine;

/// The kernels' `MASKED`. As a sink it has no weight beside any key, and all of it if there is none.
const MASKED: f32 = -3e38;
/// The widest step whose keys are split. A token has the same bits at all widths up to this.
const MAX_SPLIT_TOKENS: usize = 8;
/// The kernels' `UNSPLIT`, which is past every position.
const UNSPLIT: usize = u32::MAX as usize;

pub fn attention<M>(op: GeneralAttention) -> Lowering<M> {
    let is_supported =
        [op.head_dim, op.heads, op.chosen_keys.unwrap_or(0)].iter().all(|&it| it <= MAX_ITERATIONS)
            && op.value_dim <= MAX_ITERATIONS
            && op.kv_heads.saturating_mul(op.value_dim.div_ceil(ATTENTION_COLUMNS)) <= MAX_GROUPS;
    let constants = is_supported.then(|| {
        let slopes = op.slopes.as_deref().map_or_else(|| vec![0.0; op.heads], Vec::from);
        let sinks = op.sinks.as_deref().map_or_else(|| vec![MASKED; op.heads], Vec::from);
        slopes.into_iter().chain(sinks.into_iter().map(|sink| sink.clamp(MASKED, f32::MAX))).collect()
    });
    let lowering = Lowering::new(move |queue, step| attend(queue, step, &op));
    Lowering { constants, ..lowering.supported_if(is_supported) }
}

fn attend<M>(queue: &mut Queue<M>, step: &StepTensors<M>, op: &GeneralAttention) -> Queued {
    let (caches, start) = (append::<M, 2>(queue, step)?, step.call.start);
    let keys_of = |tokens: &Range<usize>| op.visible(start + tokens.start).start..start + tokens.end;
    let all_keys = keys_of(&(0..step.tokens()));
    let split = if step.tokens() <= MAX_SPLIT_TOKENS { split_size(op) } else { UNSPLIT };
    if all_keys.len() > MAX_TERMS {
        return Err(BackendError::Unsupported);
    }
    let p = step.rounded(parameters(op, split));
    let of_heads = step.constants(0, 2 * op.heads);
    // An input that the op lacks is not read, so anything may stand for it.
    let [bias, chosen] =
        [op.bias_input(), op.keys_input()].map(|input| input.map_or(of_heads, |it| step.inputs[it]));
    let splits = (all_keys.end - 1) / split + 1 - all_keys.start / split;
    let partial = op.value_dim + 2 * op.value_dim.div_ceil(ATTENTION_COLUMNS);
    let partials = Layout::of_rows(0..step.tokens(), op.heads * splits * partial);

    let suits_tensor_cores =
        step.precision != Precision::F32 && split == UNSPLIT && queue.device.has_tensor_cores();
    let padded = padded_head(op).filter(|_| suits_tensor_cores);
    let pass = pass_size(queue, op, split, padded)?;
    let work = all_keys.len().min(pass) * op.heads * op.head_dim.max(op.value_dim);
    let work = if padded.is_some() { work / TENSOR_SPEEDUP } else { work };
    let layouts = [step.y.layout, step.inputs[0].layout, bias.layout, chosen.layout, partials];
    let batch = queue.rows_at_once(&layouts, work)?.min(MAX_GROUPS * ATTENTION_QUERIES / op.group());
    let partials = queue.scratch(batch, partials.columns)?;
    for tokens in cut(0..step.tokens(), batch) {
        let (p, keys) = (Parameters { start: start + tokens.start, ..p }, keys_of(&tokens));
        let [y, q, of_heads, bias, chosen] =
            [step.y, step.inputs[0], of_heads, bias, chosen].map(|it| it.rows(&tokens));
        let partials = partials.view().rows(&(0..tokens.len()));
        for run in cut(keys.start - keys.start % ATTENTION_KEYS..keys.end, pass) {
            let run = run.start.max(keys.start)..run.end;
            let p = Parameters { first: run.start, count: run.len(), ..p };
            consecutive(queue, step.segment, caches, run, |queue, [k, v]: [Operand<M>; 2]| {
                let Some(head) = padded else {
                    return queue.launch(
                        Routine::Attention,
                        p,
                        &[y, partials, q, k, v, of_heads, bias, chosen],
                        &[],
                    );
                };
                let tiles = (p.first % ATTENTION_KEYS + p.count).div_ceil(ATTENTION_KEYS);
                let packed = queue.scratch(tiles, op.kv_heads * ATTENTION_KEYS * head)?;
                let packing = Parameters { heads: op.kv_heads, group: op.value_dim, bits: head, ..p };
                queue.launch(Routine::PackKeys, packing, &[packed.view(), k, v], &[])?;
                let routine = Routine::TensorAttention(step.precision, head);
                queue.launch(routine, p, &[y, partials, q, packed.view(), of_heads], &[])
            })?;
        }
        if split != UNSPLIT {
            queue.launch(Routine::Merge, p, &[y, partials, of_heads], &[])?;
        }
    }
    Ok(())
}

fn parameters(op: &GeneralAttention, split: usize) -> Parameters {
    let length = |length: Option<usize>| length.map_or(UNSPLIT, |length| length.min(UNSPLIT));
    Parameters {
        depth: op.head_dim,
        heads: op.heads,
        group: op.group(),
        window: length(op.window),
        operation: if op.soft_cap.is_some() { Operation::SoftCap } else { Operation::Copy },
        factor: op.soft_cap.unwrap_or(1.0) as f32,
        more: More {
            chunk: length(op.chunk),
            split,
            distances: op.distances.unwrap_or(0),
            chosen: op.chosen_keys.unwrap_or(0),
            scale: op.scale as f32,
            ..More::default()
        },
        ..Parameters::default()
    }
}

/// The length that tensor cores pad its heads to, if their kernel takes the op. A short head would be mostly padding.
fn padded_head(op: &GeneralAttention) -> Option<usize> {
    let longest = op.head_dim.max(op.value_dim);
    let is_plain = op.distances.or(op.chosen_keys).is_none();
    (is_plain && (32..=128).contains(&longest)).then(|| longest.next_multiple_of(64))
}

/// The positions in a split. Where many heads share the keys it is longer, or the partial results would outgrow those.
fn split_size(op: &GeneralAttention) -> usize {
    (op.group() * op.value_dim / 16).next_power_of_two().clamp(ATTENTION_KEYS, 1024)
}

/// The most keys of a pass, in whole tiles. They must fit a binding, and a group's share llvmpipe's limit on loops.
fn pass_size<M>(
    queue: &Queue<M>,
    op: &GeneralAttention,
    split: usize,
    padded_head: Option<usize>,
) -> Result<usize, BackendError> {
    let [keys, values] = op.cache_widths();
    let tile = ATTENTION_KEYS * keys.max(values).max(op.kv_heads * padded_head.unwrap_or(0));
    queue.fits(tile)?;
    let iterations = 96 + op.head_dim + op.chosen_keys.unwrap_or(0) / 8;
    let of_group = 3 * MAX_ITERATIONS / iterations * ATTENTION_KEYS;
    let bound = usable_words(queue.device.binding_limit()) / tile * ATTENTION_KEYS;
    Ok(bound.min(if split > of_group { of_group } else { MAX_TERMS }))
}
