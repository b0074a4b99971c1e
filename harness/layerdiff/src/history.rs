//! Rollback for recurrent ops. Their state cannot be cut short as a KV cache can, so it is computed again.

use std::ops::Range;

use layerdiff_core::{Backend, BackendError, Call, Layout, Op, Precision, Step, View, ViewMut};
use ndarray::s;

use crate::lane::Value;

/// The inputs that a recurrent op's state sums up.
#[derive(Clone, Default)]
pub(crate) struct History {
    tokens: Vec<u32>,
    /// For each input, its width and one row a position.
    inputs: Vec<(usize, Vec<f32>)>,
}

impl History {
    /// Takes `state` back to just before `position`, if it has gone further.
    pub fn rewind<B: Backend>(
        &self,
        position: usize,
        backend: &mut B,
        (op, kernel, precision): (&Op, &B::Kernel, Precision),
        state: &mut [B::Buffer],
    ) -> Result<(), BackendError> {
        if position == 0 || position >= self.tokens.len() {
            return Ok(());
        }
        let widths = Vec::from_iter(self.inputs.iter().map(|(width, _)| *width));
        let buffers =
            self.inputs.iter().map(|(width, rows)| backend.upload(&rows[..position * width], precision));
        let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        let width = op.output_width(&widths).unwrap_or_default();
        let mut ignored = backend.upload(&vec![0.0; position * width], precision)?;
        let layout = |width: usize| Layout::of_rows(0..position, width);
        let call = Call {
            tokens: &self.tokens[..position],
            start: 0,
            inputs: buffers
                .iter()
                .zip(widths)
                .map(|(buffer, width)| View { buffer, layout: layout(width) })
                .collect(),
            state: state.iter_mut().collect(),
            output: ViewMut { buffer: &mut ignored, layout: layout(width) },
        };
        backend.run(kernel, call)
    }

    /// Notes a step, which has these `rows` of `inputs`.
    pub fn push(&mut self, step: &Step, inputs: &[Value], rows: Range<usize>) {
        self.tokens.truncate(step.start);
        self.tokens.extend(&step.tokens);
        self.inputs.resize(inputs.len(), Default::default());
        for ((width, kept), (_, values)) in self.inputs.iter_mut().zip(inputs) {
            *width = values.ncols();
            kept.truncate(step.start * *width);
            kept.extend(values.slice(s![rows.clone(), ..]));
        }
    }
}
