//! The ops with a recurrent state.

use layerdiff_core::{Conv, GatedDelta, Layout};

use crate::launcher::F32Buffer;
use crate::limits::MAX_ITERATIONS;
use crate::lowering::Lowering;
use crate::parameters::{Operation, Parameters};
use crate::routine::Routine::{DeltaRead, DeltaWrite};

/// Puts the state and the new rows in one buffer, so that each tap is that buffer shifted by a row.
pub fn conv<M>(op: &Conv) -> Lowering<M> {
    let taps = op.taps;
    let lowering = Lowering::new(move |queue, step| {
        let (tokens, channels, kept) = (step.tokens(), step.y.layout.columns, taps - 1);
        let state = step.call.state[0].view(Layout::of_rows(0..kept, channels));
        let zeros = F32Buffer::upload(queue.device, &vec![0.0; (kept + tokens) * channels])?;
        let joined = zeros.view(Layout::of_rows(0..kept + tokens, channels));
        if step.call.start > 0 {
            queue.copy(joined.rows(&(0..kept)), state)?;
        }
        queue.copy(joined.rows(&(kept..kept + tokens)), step.inputs[0])?;
        queue.copy(state, joined.rows(&(tokens..tokens + kept)))?;
        let terms = (0..taps).map(|tap| [joined.rows(&(tap..tap + tokens)), step.constants(tap, channels)]);
        queue.sum_products(step.precision, step.y, &Vec::from_iter(terms))
    });
    lowering.with_constants(op.weight.clone())
}

/// Computes the gates of all tokens, and then takes the tokens one by one.
pub fn gated_delta<M>(op: GatedDelta) -> Lowering<M> {
    let (constants, is_supported) = ([&*op.bias, &*op.rate].concat(), op.key_dim <= MAX_ITERATIONS);
    let lowering = Lowering::new(move |queue, step| {
        let (tokens, heads, [qkv, b, a]) = (step.tokens(), op.heads(), [0, 1, 2].map(|i| step.inputs[i]));
        let (bias, rate) = (step.constants(0, heads), step.constants(1, heads));
        let (gates, biased) = (queue.scratch(tokens, 2 * heads)?, queue.scratch(tokens, heads)?);
        let (gates, biased) = (gates.view(), biased.view());
        queue.elementwise(Parameters::of(Operation::Sigmoid), &[gates.columns(0, heads), b])?;
        queue.elementwise(Parameters::of(Operation::Add), &[biased, a, bias])?;
        queue.elementwise(Parameters::of(Operation::Decay), &[gates.columns(heads, heads), biased, rate])?;

        let state = step.call.state[0].view(Layout::of_rows(0..1, op.value_width() * op.key_dim));
        let (depth, count, group) = (op.key_dim, op.value_dim, heads / op.key_heads);
        let p = Parameters {
            depth,
            count,
            heads,
            group,
            factor: GatedDelta::EPS as f32,
            ..Parameters::default()
        };
        (0..tokens).try_for_each(|token| {
            let (row, p) =
                (token..token + 1, step.rounded(Parameters { start: step.call.start + token, ..p }));
            queue.launch_rows(DeltaWrite, p, &[state, qkv.rows(&row), gates.rows(&row)], &[])?;
            queue.launch_rows(DeltaRead, p, &[step.y.rows(&row), qkv.rows(&row), state], &[])
        })
    });
    lowering.with_constants(constants.into()).supported_if(is_supported)
}
