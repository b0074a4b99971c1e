//! The launches of the ops with a recurrent state.

use layerdiff_core::{BackendError, Conv, GatedDelta, Layout, Precision};

use super::{
    Function, Launcher, Operand, Parameters, Routine, Values, copy, elementwise, launch_rows, sum_products,
};

/// One step's operands.
pub(super) struct Step<'a, M> {
    pub start: usize,
    pub rounding: Precision,
    pub y: &'a Operand<'a, M>,
    pub inputs: &'a [Operand<'a, M>],
    /// The plan's vector, which both ops have.
    pub constants: Option<&'a Operand<'a, M>>,
}

impl<'a, M> Step<'a, M> {
    fn constants(&self, index: usize, length: usize) -> Operand<'a, M> {
        self.constants.expect("the plan holds the op's constants").columns(index * length, length)
    }

    /// Puts the state and the new rows in one buffer, so that each tap is that buffer shifted by a row.
    pub fn conv(
        &self,
        device: &mut impl Launcher<Memory = M>,
        op: &Conv,
        state: &Values<M>,
    ) -> Result<(), BackendError> {
        let (tokens, channels, kept) = (self.y.layout.rows, op.channels(), op.taps - 1);
        let state = state.view(Layout::of_rows(0..kept, channels));
        let zeros = Values::upload(device, &vec![0.0; (kept + tokens) * channels])?;
        let joined = zeros.view(Layout::of_rows(0..kept + tokens, channels));
        if self.start > 0 {
            copy(device, &joined.rows(&(0..kept)), &state)?;
        }
        copy(device, &joined.rows(&(kept..kept + tokens)), &self.inputs[0])?;
        copy(device, &state, &joined.rows(&(tokens..tokens + kept)))?;
        let term = |tap| [joined.rows(&(tap..tap + tokens)), self.constants(tap, channels)];
        sum_products(device, self.rounding, self.y, op.taps, term)
    }

    /// Computes the gates of all tokens, and then takes the tokens one by one.
    pub fn gated_delta(
        &self,
        device: &mut impl Launcher<Memory = M>,
        op: &GatedDelta,
        state: &Values<M>,
    ) -> Result<(), BackendError> {
        let (tokens, heads, [qkv, b, a]) =
            (self.y.layout.rows, op.heads(), [0, 1, 2].map(|i| &self.inputs[i]));
        let (of_gates, of_sums) = (device.reserve(8 * tokens * heads)?, device.reserve(4 * tokens * heads)?);
        let gates = Operand { memory: &of_gates, layout: Layout::of_rows(0..tokens, 2 * heads) };
        let biased = Operand { memory: &of_sums, layout: Layout::of_rows(0..tokens, heads) };
        let of = |function| Parameters { function, ..Parameters::default() };
        elementwise(device, of(Function::Sigmoid), &gates.columns(0, heads), b, None)?;
        elementwise(device, of(Function::Add), &biased, a, Some(&self.constants(0, heads)))?;
        elementwise(
            device,
            of(Function::Decay),
            &gates.columns(heads, heads),
            &biased,
            Some(&self.constants(1, heads)),
        )?;

        let state = state.view(Layout::of_rows(0..1, op.value_width() * op.key_dim));
        let p = Parameters {
            rounding: self.rounding,
            depth: op.key_dim,
            count: op.value_dim,
            heads,
            group: heads / op.key_heads,
            factor: GatedDelta::EPS as f32,
            ..Parameters::default()
        };
        (0..tokens).try_for_each(|token| {
            let (row, p) = (token..token + 1, Parameters { start: self.start + token, ..p });
            launch_rows(device, Routine::DeltaWrite, p, &[&state, &qkv.rows(&row), &gates.rows(&row)], &[])?;
            launch_rows(device, Routine::DeltaRead, p, &[&self.y.rows(&row), &qkv.rows(&row), &state], &[])
        })
    }
}
