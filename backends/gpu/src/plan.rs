//! An op that is ready to run on a device.

use layerdiff_core::{BackendError, Call, Op, Precision};

use crate::launcher::{F32Buffer, Launcher};
use crate::lowering::{Lowering, StepTensors};
use crate::ops::lower;
use crate::queue::Queue;

/// An op with its weights on the device.
pub struct Plan<M> {
    op: Op,
    precision: Precision,
    lowering: Lowering<M>,
    constants: Option<F32Buffer<M>>,
}

impl<M> Plan<M> {
    /// Copies the weights of `op` to the device. Its results will be rounded to `precision`.
    pub fn new(
        device: &mut dyn Launcher<Memory = M>,
        op: &Op,
        precision: Precision,
    ) -> Result<Self, BackendError> {
        let lowering = lower(op);
        if !lowering.is_supported {
            return Err(BackendError::Unsupported);
        }
        // Of several matrices, a step may need only some.
        if let [matrix] = &lowering.matrices[..] {
            matrix.parts(device)?;
        }
        let constants = lowering.constants.as_ref().map(|row| F32Buffer::upload(device, row)).transpose()?;
        Ok(Self { op: op.clone(), precision, lowering, constants })
    }

    /// Validates one step and queues its launches, which all stay inside their bindings.
    pub fn run(
        &self,
        device: &mut dyn Launcher<Memory = M>,
        call: Call<'_, F32Buffer<M>>,
    ) -> Result<(), BackendError> {
        call.validate(&self.op, |buffer| buffer.length)?;
        let Lowering { routines, operation, matrices, launches, .. } = &self.lowering;
        let step = StepTensors {
            call: &call,
            precision: self.precision,
            y: call.output.buffer.view(call.output.layout),
            inputs: call.inputs.iter().map(|view| view.buffer.view(view.layout)).collect(),
            matrices,
            constants: self.constants.as_ref().map(|row| row.repeated(call.tokens.len())),
        };
        launches(&mut Queue { device, routines, operation: *operation }, &step)
    }
}
