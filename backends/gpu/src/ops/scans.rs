//! The selective scan and the plain delta rule, which share their two kernels.

use layerdiff_core::{Binary, DeltaRule, GatedDelta, Layout, SelectiveScan, Unary};

use crate::launcher::F32Buffer;
use crate::limits::MAX_ITERATIONS;
use crate::lowering::{Lowering, StepTensors};
use crate::parameters::{Operation, Parameters};
use crate::queue::{Operand, Queue, Queued};
use crate::routine::Routine::{self, RmsNorm, StateRead, StateWrite};

/// The kernel `state_write` takes one of these as `first`, which says how a token changes the state.
const SCAN: usize = 0;
const DELTA_RULE: usize = 1;

/// Computes the time steps of all tokens, takes the tokens one by one, and adds `skip · x` last.
pub fn selective_scan<M>(op: SelectiveScan) -> Lowering<M> {
    let (heads, width, is_supported) = (op.heads, op.width(), op.state <= MAX_ITERATIONS);
    let skips = (0..width).map(|column| op.skip_of(column / op.head_dim));
    let biases = (0..heads).map(|head| op.bias_of(head));
    let constants = op.rate.iter().copied().chain(biases).chain(skips).collect();
    let lowering = Lowering::new(move |queue, step| {
        let ([x, dt, b, c], tokens) = ([0, 1, 2, 3].map(|input| step.inputs[input]), step.tokens());
        let constants = step.constants(0, op.rate.len() + heads + width);
        let (rates, biases) = (constants.columns(0, op.rate.len()), constants.columns(op.rate.len(), heads));
        let mut times = queue.scratch(tokens, heads)?;
        let mut spare = queue.scratch(tokens, heads)?;
        queue.elementwise(Parameters::of(Operation::Add), &[times.view(), dt, biases])?;
        if op.softplus {
            let p = Parameters::of_function(Unary::Softplus as usize);
            queue.launch_rows(Routine::Unary, p, &[spare.view(), times.view()], &[])?;
            std::mem::swap(&mut times, &mut spare);
        }
        for (function, limit) in [(Binary::Max, op.dt_min), (Binary::Min, op.dt_max)] {
            let Some(limit) = limit else { continue };
            let limits = F32Buffer::upload(queue.device, &vec![limit as f32; heads])?;
            let operands = [spare.view(), times.view(), limits.repeated(tokens)];
            queue.launch_rows(Routine::Binary, Parameters::of_function(function as usize), &operands, &[])?;
            std::mem::swap(&mut times, &mut spare);
        }
        let sizes = Parameters {
            depth: op.state,
            count: op.head_dim,
            heads,
            group: heads / op.groups,
            first: SCAN,
            ..Parameters::default()
        };
        take_tokens(queue, step, sizes, c, [b, x, times.view()], rates)?;
        let skips = constants.columns(op.rate.len() + heads, width);
        queue.elementwise(step.rounded(Parameters::of(Operation::MulAdd)), &[step.y, x, skips])
    });
    lowering.with_constants(constants).supported_if(is_supported)
}

/// Scales the queries and keys of all tokens, and then takes the tokens one by one.
pub fn delta_rule<M>(op: DeltaRule) -> Lowering<M> {
    let (length, root) = (op.key_dim as f32, (op.key_dim as f32).sqrt());
    let lowering = Lowering::new(move |queue, step| {
        let [q, mut k, v, g, beta] = [0, 1, 2, 3, 4].map(|input| step.inputs[input]);
        let queries = queue.scratch(step.tokens(), op.key_width())?;
        let keys = queue.scratch(step.tokens(), op.key_width())?;
        if op.normalise {
            // A unit vector is an RMSNorm over the root of the length, with the eps shared out among the values.
            let p = Parameters {
                depth: op.key_dim,
                factor: GatedDelta::EPS as f32 / length,
                ..Parameters::default()
            };
            queue.launch_rows(RmsNorm, p, &[queries.view(), q, step.constants(0, op.key_dim)], &[])?;
            queue.launch_rows(RmsNorm, p, &[keys.view(), k, step.constants(1, op.key_dim)], &[])?;
            k = keys.view();
        } else {
            let p = Parameters { factor: 1.0 / root, ..Parameters::of(Operation::Scale) };
            queue.elementwise(p, &[queries.view(), q])?;
        }
        let sizes = Parameters {
            depth: op.key_dim,
            count: op.value_dim,
            heads: op.heads,
            group: 1,
            first: DELTA_RULE,
            ..Parameters::default()
        };
        take_tokens(queue, step, step.rounded(sizes), queries.view(), [k, v, beta], g)
    });
    // The sizes may be too large to make constants for.
    let is_supported = op.key_dim <= MAX_ITERATIONS;
    let constants = [1.0 / length, 1.0 / root].map(|weight| vec![weight; op.key_dim.min(MAX_ITERATIONS)]);
    lowering.with_constants(constants.concat().into()).supported_if(is_supported)
}

/// Writes each token to the state and reads its result. `written` has the keys, the values and the strengths.
fn take_tokens<M>(
    queue: &mut Queue<M>,
    step: &StepTensors<M>,
    sizes: Parameters,
    queries: Operand<M>,
    written: [Operand<M>; 3],
    decays: Operand<M>,
) -> Queued {
    // A kernel has only two inputs, so these three go side by side.
    let joined = queue.scratch(step.tokens(), written.iter().map(|part| part.layout.columns).sum())?;
    let mut first = 0;
    for part in written {
        queue.copy(joined.view().columns(first, part.layout.columns), part)?;
        first += part.layout.columns;
    }
    let state = step.call.state[0].view(Layout::of_rows(0..1, sizes.heads * sizes.count * sizes.depth));
    (0..step.tokens()).try_for_each(|token| {
        let (row, window) = (token..token + 1, decays.layout.columns / sizes.heads);
        let p = Parameters { start: step.call.start + token, window, ..sizes };
        queue.launch_rows(StateWrite, p, &[state, joined.view().rows(&row), decays.rows(&row)], &[])?;
        queue.launch_rows(StateRead, p, &[step.y.rows(&row), queries.rows(&row), state], &[])
    })
}
