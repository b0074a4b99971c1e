//! The ops with a recurrent state. Each takes a step in one launch, which updates the state as its second output.

use layerdiff_core::{Conv, DeltaRule, GatedDelta, Layout, SelectiveScan};

use crate::limits::{MAX_GROUPS, THREADS};
use crate::lowering::{Lowering, StepTensors};
use crate::parameters::{More, Operation, Parameters};
use crate::queue::{Operand, Queue, Queued, cut};
use crate::routine::Routine;

/// One thread of a convolution loops over the square of the taps, which llvmpipe's limit on loops must allow.
const MAX_TAPS: usize = 128;
/// The tokens in one launch of a scan, for the same reason.
const MAX_TOKENS: usize = 256;
/// The values of a row of the state that one thread keeps.
const OWN_VALUES: usize = 16;

/// How a token changes the state. The kernel `scan` has the same numbers.
#[derive(Clone, Copy)]
enum Rule {
    Scan,
    Delta,
    NormalisedDelta,
    GatedDelta,
}

pub fn conv<M>(op: &Conv) -> Lowering<M> {
    let taps = op.taps;
    let lowering = Lowering::new(move |queue, step| {
        let (x, channels) = (step.inputs[0], step.y.layout.columns);
        let state = step.call.state[0].view(Layout::of_rows(0..taps - 1, channels));
        let weight = Operand { layout: Layout::of_rows(0..taps, channels), ..step.constants(0, channels) };
        queue.fits(weight.layout.end())?;
        cut(0..step.tokens(), queue.rows_at_once(&[step.y.layout, x.layout], taps * channels)?).try_for_each(
            |rows| {
                let p =
                    Parameters { depth: taps, start: step.call.start + rows.start, ..Parameters::default() };
                queue.launch(
                    Routine::Conv,
                    step.rounded(p),
                    &[step.y.rows(&rows), state, x.rows(&rows), weight],
                    &[],
                )
            },
        )
    });
    lowering.with_constants(op.weight.clone()).supported_if(taps <= MAX_TAPS)
}

pub fn gated_delta<M>(op: GatedDelta) -> Lowering<M> {
    let constants = [&*op.bias, &*op.rate].concat().into();
    let p = sizes(Rule::GatedDelta, [op.heads(), op.value_dim, op.key_dim], op.key_heads);
    let lowering = Lowering::new(move |queue, step| {
        let ([qkv, b, a], keys) = ([0, 1, 2].map(|input| step.inputs[input]), op.key_heads * op.key_dim);
        let [q, k, v] =
            [qkv.columns(0, keys), qkv.columns(keys, keys), qkv.columns(2 * keys, op.value_width())];
        scan(queue, step, p, [q, k, v, b, a, step.constants(0, 2 * p.heads)])
    });
    lowering.with_constants(constants).supported_if(is_supported(&p))
}

pub fn delta_rule<M>(op: DeltaRule) -> Lowering<M> {
    let rule = if op.normalise { Rule::NormalisedDelta } else { Rule::Delta };
    let p = sizes(rule, [op.heads, op.value_dim, op.key_dim], op.heads);
    let lowering = Lowering::new(move |queue, step| {
        let [q, k, v, g, beta] = [0, 1, 2, 3, 4].map(|input| step.inputs[input]);
        scan(queue, step, p, [q, k, v, beta, g, step.constants(0, 2 * p.heads)])
    });
    // It has no biases or rates, but the kernel loads them.
    let constants = is_supported(&p).then(|| vec![0.0; 2 * op.heads].into());
    Lowering { constants, ..lowering.supported_if(is_supported(&p)) }
}

pub fn selective_scan<M>(op: SelectiveScan) -> Lowering<M> {
    let limit = |limit: Option<f64>, otherwise: f32| limit.map_or(otherwise, |limit| limit as f32);
    let p = Parameters {
        operation: if op.softplus { Operation::SoftStep } else { Operation::Copy },
        more: More { least: limit(op.dt_min, f32::MIN), most: limit(op.dt_max, f32::MAX), ..More::default() },
        ..sizes(Rule::Scan, [op.heads, op.head_dim, op.state], op.groups)
    };
    let (heads, rates) = (0..op.heads, op.rate.len());
    let of_heads = heads.clone().map(|head| op.bias_of(head)).chain(heads.map(|head| op.skip_of(head)));
    let constants = is_supported(&p).then(|| of_heads.chain(op.rate.iter().copied()).collect());
    let lowering = Lowering::new(move |queue, step| {
        let ([x, dt, b, c], of_heads) =
            ([0, 1, 2, 3].map(|input| step.inputs[input]), step.constants(0, 2 * p.heads));
        scan(queue, step, p, [c, b, x, dt, of_heads.columns(2 * p.heads, rates), of_heads])
    });
    Lowering { constants, ..lowering.supported_if(is_supported(&p)) }
}

/// For a state of this shape, whose heads share `key_heads` queries and keys.
fn sizes(rule: Rule, [heads, count, depth]: [usize; 3], key_heads: usize) -> Parameters {
    Parameters {
        first: rule as usize,
        heads,
        count,
        depth,
        group: heads / key_heads.max(1),
        bits: depth.div_ceil(OWN_VALUES).next_power_of_two(),
        factor: GatedDelta::EPS as f32,
        ..Parameters::default()
    }
}

fn is_supported(p: &Parameters) -> bool {
    p.bits <= THREADS && p.heads.saturating_mul(p.count.max(1)).saturating_mul(p.bits) <= MAX_GROUPS * THREADS
}

/// The `inputs` are the queries, the keys, the values, the strengths, the decays and the constants of the heads.
fn scan<M>(queue: &mut Queue<M>, step: &StepTensors<M>, p: Parameters, inputs: [Operand<M>; 6]) -> Queued {
    let state = step.call.state[0].view(Layout::of_rows(0..1, p.heads * p.count * p.depth));
    queue.fits(state.layout.columns)?;
    let layouts = Vec::from_iter(inputs.iter().chain([&step.y]).map(|operand| operand.layout));
    let batch = queue.rows_at_once(&layouts, state.layout.columns)?.min(MAX_TOKENS);
    let p = step.rounded(Parameters { window: inputs[4].layout.columns / p.heads, ..p });
    cut(0..step.tokens(), batch).try_for_each(|rows| {
        let operands = [&[step.y.rows(&rows), state][..], &inputs.map(|input| input.rows(&rows))].concat();
        queue.launch(Routine::Scan, Parameters { start: step.call.start + rows.start, ..p }, &operands, &[])
    })
}
