//! An op in terms of routines: what it keeps on the device, and what one step of it launches.

use std::sync::{Arc, OnceLock};

use layerdiff_core::{BackendError, Call, Precision, Segment, Weight};

use crate::launcher::F32Buffer;
use crate::matrix::DeviceMatrix;
use crate::parameters::{Operation, Parameters};
use crate::queue::{Operand, Queue, Queued};
use crate::routine::Routine;

type Launches<M> = dyn Fn(&mut Queue<M>, &StepTensors<M>) -> Queued + Send + Sync;

/// All that the GPU backends know of one op. Making it needs no device.
pub(crate) struct Lowering<M> {
    pub matrices: Vec<DeviceMatrix<M>>,
    /// All of those as one, once a step has asked whether they can be joined.
    pub stack: OnceLock<Option<DeviceMatrix<M>>>,
    /// Its small weights in one row, such as a matmul's bias or a norm's weight.
    pub constants: Option<Arc<[f32]>>,
    /// Whether its sizes are within the kernels' limits.
    pub is_supported: bool,
    pub launches: Box<Launches<M>>,
}

impl<M> Lowering<M> {
    pub fn new(launches: impl Fn(&mut Queue<M>, &StepTensors<M>) -> Queued + Send + Sync + 'static) -> Self {
        Self {
            matrices: Vec::new(),
            stack: OnceLock::new(),
            constants: None,
            is_supported: true,
            launches: Box::new(launches),
        }
    }

    /// An op that is one routine, whose `a` and `b` are the op's inputs and then its constants.
    pub fn single(routine: Routine, p: Parameters) -> Self {
        Self::new(move |queue, step| queue.launch_rows(routine, step.rounded(p), &step.operands(), &[]))
    }

    /// The same for one operation of [`Routine::Elementwise`].
    pub fn elementwise(operation: Operation, factor: f64) -> Self {
        let p = Parameters { factor: factor as f32, ..Parameters::of(operation) };
        Self::new(move |queue, step| queue.elementwise(step.rounded(p), &step.operands()))
    }

    /// An op that multiplies by some of these `matrices`.
    pub fn matmul(
        matrices: &[Weight],
        launches: impl Fn(&mut Queue<M>, &StepTensors<M>) -> Queued + Send + Sync + 'static,
    ) -> Self {
        Self { matrices: matrices.iter().cloned().map(DeviceMatrix::new).collect(), ..Self::new(launches) }
    }

    pub fn with_constants(self, constants: Arc<[f32]>) -> Self {
        Self { constants: Some(constants), ..self }
    }

    pub fn supported_if(self, is_supported: bool) -> Self {
        Self { is_supported, ..self }
    }
}

/// The tensors of one step of an op. They have been checked against the op, so it may index them.
pub(crate) struct StepTensors<'a, M> {
    /// The part of a call that has one sequence, if the op tells those apart.
    pub call: &'a Call<'a, F32Buffer<M>>,
    /// Where that sequence lies in the caches.
    pub segment: &'a Segment,
    /// The sequences of the whole call, as [`Call::segments`] gives them.
    pub segments: &'a [Segment],
    /// The type that the op's result is rounded to.
    pub precision: Precision,
    pub y: Operand<'a, M>,
    pub inputs: Vec<Operand<'a, M>>,
    pub matrices: &'a [DeviceMatrix<M>],
    pub stack: &'a OnceLock<Option<DeviceMatrix<M>>>,
    pub constants: Option<Operand<'a, M>>,
}

impl<'a, M> StepTensors<'a, M> {
    pub fn tokens(&self) -> usize {
        self.y.layout.rows
    }

    /// `p` for a launch that writes the op's result.
    pub fn rounded(&self, p: Parameters) -> Parameters {
        Parameters { rounding: self.precision, ..p }
    }

    /// The output, the inputs and the constants.
    pub fn operands(&self) -> Vec<Operand<'a, M>> {
        [&[self.y], &self.inputs[..], self.constants.as_slice()].concat()
    }

    /// One of several small weights that lie side by side in the constants, each `length` long.
    pub fn constants(&self, index: usize, length: usize) -> Operand<'a, M> {
        self.constants.expect("the op's lowering has constants").columns(index * length, length)
    }

    /// Reads back each token's row of an input.
    pub fn read_input(&self, queue: &mut Queue<M>, input: usize) -> Result<Vec<Vec<f32>>, BackendError> {
        let view = &self.call.inputs[input];
        let ids = queue.device.read(view.buffer)?;
        Ok((0..self.tokens()).map(|token| ids[view.layout.row(token)].to_vec()).collect())
    }
}
