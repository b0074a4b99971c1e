//! A backend with the tensors and the state that it holds, which runs one op at a time.

use std::borrow::Cow;
use std::collections::BTreeMap;

use layerdiff_core::{Backend, BackendError, Layout, Op, Precision, View};
use layerdiff_cpu::Cpu;
use layerdiff_judge::OpRun;
use layerdiff_model::NodeId;
use ndarray::{ArcArray2, ArrayRef2};

use super::slots::{PlannedStep, plan};
use super::state::{Calls, OpState, Runner};

/// What stays on a device once a node has run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Policy {
    /// Only its output. All tokens are known ahead, so an op runs for every step before the next op starts, and a
    /// model's weights pass through the device once.
    Stream,
    /// Also its kernel, with the weights, and its cache, so that the graph can run one step after another.
    Keep,
    /// The same, as an engine that is built for speed would do it: buffers are used again without being filled with
    /// NaN, and nothing is read back to prepare for a rollback.
    Benchmark,
}

/// An input of an op.
pub(super) struct InputTensor {
    /// The node whose output it is.
    pub id: NodeId,
    /// The row of it that the op's first token reads.
    pub first_row: usize,
    /// All of its rows, if the device [needs](BackendState::needs) them.
    pub values: Option<ArcArray2<f32>>,
}

/// An op, its kernel and the width of its output.
type Prepared<'a, B> = (&'a Op, &'a <B as Backend>::Kernel, usize);

/// A buffer that holds `[rows, width]` values of one type.
struct DeviceTensor<B: Backend> {
    buffer: B::Buffer,
    shape: (usize, usize),
    precision: Precision,
}

pub(super) struct BackendState<B: Backend> {
    pub backend: B,
    pub precision: Precision,
    pub policy: Policy,
    pub capacity: usize,
    tensors: BTreeMap<NodeId, DeviceTensor<B>>,
    states: BTreeMap<NodeId, OpState<B>>,
    /// Under [`Policy::Benchmark`], the tensors that nothing reads any more.
    unused: Vec<DeviceTensor<B>>,
}

impl<B: Backend> BackendState<B> {
    pub fn new(backend: B, precision: Precision, policy: Policy, capacity: usize) -> Self {
        let (tensors, states) = (BTreeMap::new(), BTreeMap::new());
        Self { backend, precision, policy, capacity, tensors, states, unused: Vec::new() }
    }

    pub fn prepare(&mut self, op: &Op) -> Result<B::Kernel, BackendError> {
        // A weight with reordered rows keeps the copy that a backend may ask for. This clone does, and not the graph.
        self.backend.prepare(&op.clone(), self.precision)
    }

    pub fn has(&self, id: NodeId) -> bool {
        self.tensors.contains_key(&id)
    }

    /// Whether running `op` takes the host's copy of `input`.
    pub fn needs(&self, op: &Op, input: NodeId) -> bool {
        !self.has(input) || self.keeps_inputs_of(op)
    }

    fn keeps_inputs_of(&self, op: &Op) -> bool {
        op.is_recurrent() && self.policy != Policy::Benchmark
    }

    /// Runs a kernel for each of `steps`, and keeps the result as the output of node `id`.
    ///
    /// If there are `calls` to note it in, the backend may decline some. Their rows of the output are then not written.
    pub fn run(
        &mut self,
        id: NodeId,
        (op, kernel, width): Prepared<B>,
        steps: &[PlannedStep],
        inputs: &[InputTensor],
        calls: Option<&mut Calls>,
    ) -> Result<(), BackendError> {
        for (index, input) in inputs.iter().enumerate() {
            if let Some(values) = input.values.as_ref().filter(|_| !self.has(input.id)) {
                let precision = op.input_precision(index, self.precision);
                let buffer = self.backend.upload(&row_major(values), precision)?;
                self.tensors.insert(input.id, DeviceTensor { buffer, shape: values.dim(), precision });
            }
        }
        let needed = steps.iter().map(PlannedStep::cache_length).max().filter(|_| op.has_history());
        if let Some(needed) = needed.filter(|&needed| needed > self.capacity) {
            self.capacity = needed.next_power_of_two();
        }
        let rows = steps.iter().map(|step| step.tokens.len()).sum();
        let mut output = self.new_tensor((rows, width), op.output_precision(self.precision))?;
        let (mut state, mut first) = (self.states.remove(&id).unwrap_or_default(), 0);
        let kept = inputs.iter().flat_map(|input| input.values.clone()).filter(|_| self.keeps_inputs_of(op));
        let (host_inputs, precision, capacity) = (kept.collect(), self.precision, self.capacity);
        let mut runner =
            Runner { backend: &mut self.backend, op, kernel, width, precision, capacity, host_inputs, calls };
        let views = Vec::from_iter(inputs.iter().map(|input| {
            let DeviceTensor { buffer, shape, .. } = &self.tensors[&input.id];
            View { buffer, layout: Layout::of_rows(input.first_row..shape.0, shape.1) }
        }));
        for step in steps {
            runner.run(&mut state, (step, first), &views, &mut output.buffer)?;
            first += step.tokens.len();
        }
        if op.has_history() && self.policy != Policy::Stream {
            self.states.insert(id, state);
        }
        self.tensors.insert(id, output);
        Ok(())
    }

    pub fn download(&mut self, id: NodeId) -> Result<ArcArray2<f32>, BackendError> {
        let invalid = |problem: &str| BackendError::InvalidCall(problem.to_owned());
        let tensor =
            self.tensors.get(&id).ok_or_else(|| invalid("an op reads a tensor that nothing gave"))?;
        ArcArray2::from_shape_vec(tensor.shape, self.backend.download(&tensor.buffer)?)
            .map_err(|_| invalid("download did not give back the whole buffer"))
    }

    pub fn release(&mut self, id: NodeId) {
        self.unused.extend(self.tensors.remove(&id).filter(|_| self.policy == Policy::Benchmark));
    }

    fn new_tensor(
        &mut self,
        shape: (usize, usize),
        precision: Precision,
    ) -> Result<DeviceTensor<B>, BackendError> {
        match self.unused.iter().position(|tensor| (tensor.shape, tensor.precision) == (shape, precision)) {
            Some(index) => Ok(self.unused.swap_remove(index)),
            None => Ok(DeviceTensor {
                buffer: self.backend.allocate(shape.0 * shape.1, precision)?,
                shape,
                precision,
            }),
        }
    }
}

impl BackendState<Cpu> {
    /// Moves an output out of the device, whose buffers are the host's memory.
    pub fn take(&mut self, id: NodeId) -> ArcArray2<f32> {
        let tensor = self.tensors.remove(&id).expect("the cpu backend has just run this node");
        ArcArray2::from_shape_vec(tensor.shape, tensor.buffer)
            .expect("the buffer was allocated for this shape")
    }
}

/// What `backend` gives for one op. [`OpRun::judge`] says whether that is right.
///
/// The run's precision must hold its inputs exactly.
pub fn run_op(backend: impl Backend, run: &OpRun) -> Result<ArcArray2<f32>, BackendError> {
    let OpRun { op, schedule, inputs, precision } = *run;
    if schedule.rows() == 0 || inputs.iter().any(|input| input.nrows() != schedule.rows()) {
        return Err(BackendError::InvalidCall("each input needs one row a token".to_owned()));
    }
    if schedule.has_options() {
        return Err(BackendError::Unsupported);
    }
    let widths = Vec::from_iter(inputs.iter().map(|input| input.ncols()));
    let unfit =
        || BackendError::InvalidCall(format!("{} cannot take inputs of widths {widths:?}", op.name()));
    let width = op.output_width(&widths).ok_or_else(unfit)?;
    let operand =
        |(id, values): (_, &ArcArray2<f32>)| InputTensor { id, first_row: 0, values: Some(values.clone()) };
    let operands = Vec::from_iter(inputs.iter().enumerate().map(operand));
    let mut device = BackendState::new(backend, precision, Policy::Stream, schedule.positions());
    let kernel = device.prepare(op)?;
    device.run(inputs.len(), (op, &kernel, width), &plan(schedule, op.has_history()), &operands, None)?;
    device.download(inputs.len())
}

/// All values, row after row. They are copied only if they do not lie in memory like that.
pub(crate) fn row_major(values: &ArrayRef2<f32>) -> Cow<'_, [f32]> {
    values.as_slice().map_or_else(|| values.iter().copied().collect(), Cow::Borrowed)
}
