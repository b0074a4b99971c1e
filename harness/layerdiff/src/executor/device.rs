//! A backend with the tensors and the state that it holds, which runs one op at a time.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use layerdiff_core::{Backend, BackendError, Call, Layout, Op, Precision, Schedule, Step, View, ViewMut};
use layerdiff_cpu::Cpu;
use layerdiff_judge::OpRun;
use layerdiff_model::NodeId;
use ndarray::{ArcArray2, ArrayRef2, s};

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

/// An op's KV cache or recurrent state.
struct OpState<B: Backend> {
    buffers: Vec<B::Buffer>,
    /// The positions that the buffers have room for.
    capacity: usize,
    /// A recurrent state cannot be cut short as a KV cache can. So these keep the token and each input's row at every
    /// position, from which a rollback computes the state again.
    tokens: Vec<u32>,
    inputs: Vec<Vec<f32>>,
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
    pub fn run(
        &mut self,
        id: NodeId,
        prepared @ (op, kernel, width): Prepared<B>,
        steps: &Schedule,
        inputs: &[InputTensor],
    ) -> Result<(), BackendError> {
        for (index, input) in inputs.iter().enumerate() {
            if let Some(values) = input.values.as_ref().filter(|_| !self.has(input.id)) {
                let precision = op.input_precision(index, self.precision);
                let buffer = self.backend.upload(&row_major(values), precision)?;
                self.tensors.insert(input.id, DeviceTensor { buffer, shape: values.dim(), precision });
            }
        }
        let mut state = self.state(id, op, steps.positions())?;
        let mut output = self.new_tensor((steps.rows(), width), op.output_precision(self.precision))?;
        for (step, rows) in steps.spans() {
            if self.keeps_inputs_of(op) {
                self.roll_back(&mut state, step.start, prepared)?;
                state.remember(step, inputs, rows.clone());
            }
            let view = |input: &InputTensor| {
                let DeviceTensor { buffer, shape, .. } = &self.tensors[&input.id];
                let rows = input.first_row + rows.start..input.first_row + rows.end;
                View { buffer, layout: Layout::of_rows(rows, shape.1) }
            };
            let call = Call {
                tokens: &step.tokens,
                start: step.start,
                inputs: inputs.iter().map(view).collect(),
                state: state.buffers.iter_mut().collect(),
                output: ViewMut { buffer: &mut output.buffer, layout: Layout::of_rows(rows.clone(), width) },
            };
            self.backend.run(kernel, call)?;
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

    /// The state of node `id`, with room for `positions` positions. A cache that grows keeps what it holds.
    fn state(&mut self, id: NodeId, op: &Op, positions: usize) -> Result<OpState<B>, BackendError> {
        if positions > self.capacity {
            self.capacity = positions.next_power_of_two();
        }
        let (lengths, precision) = (op.state_lengths(self.capacity), op.state_precision(self.precision));
        let Some(mut state) = self.states.remove(&id) else {
            let buffers = lengths.into_iter().map(|length| self.backend.allocate(length, precision));
            let buffers = buffers.collect::<Result<_, _>>()?;
            return Ok(OpState { buffers, capacity: self.capacity, tokens: Vec::new(), inputs: Vec::new() });
        };
        if op.cache_width().is_some() && state.capacity < self.capacity {
            state.capacity = self.capacity;
            for (buffer, length) in state.buffers.iter_mut().zip(lengths) {
                let mut values = self.backend.download(buffer)?;
                values.resize(length, f32::NAN);
                *buffer = self.backend.upload(&values, precision)?;
            }
        }
        Ok(state)
    }

    /// Takes a recurrent state back to just before `position`, if it has gone further.
    fn roll_back(
        &mut self,
        state: &mut OpState<B>,
        position: usize,
        (_, kernel, width): Prepared<B>,
    ) -> Result<(), BackendError> {
        if position == 0 || position >= state.tokens.len() {
            return Ok(());
        }
        let mut inputs = Vec::new();
        for rows in &state.inputs {
            let layout = Layout::of_rows(0..position, rows.len() / state.tokens.len());
            inputs.push((self.backend.upload(&rows[..layout.end()], self.precision)?, layout));
        }
        let mut ignored = self.backend.allocate(position * width, self.precision)?;
        let call = Call {
            tokens: &state.tokens[..position],
            start: 0,
            inputs: inputs.iter().map(|(buffer, layout)| View { buffer, layout: *layout }).collect(),
            state: state.buffers.iter_mut().collect(),
            output: ViewMut { buffer: &mut ignored, layout: Layout::of_rows(0..position, width) },
        };
        self.backend.run(kernel, call)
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

impl<B: Backend> OpState<B> {
    /// Notes a step, which has these `rows` of `inputs`, in place of whatever was at its positions and after them.
    fn remember(&mut self, step: &Step, inputs: &[InputTensor], rows: Range<usize>) {
        self.tokens.truncate(step.start);
        self.tokens.extend(&step.tokens);
        self.inputs.resize(inputs.len(), Vec::new());
        for (kept, values) in self.inputs.iter_mut().zip(inputs.iter().flat_map(|input| &input.values)) {
            kept.truncate(step.start * values.ncols());
            kept.extend(values.slice(s![rows.clone(), ..]));
        }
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
    let widths = Vec::from_iter(inputs.iter().map(|input| input.ncols()));
    let unfit =
        || BackendError::InvalidCall(format!("{} cannot take inputs of widths {widths:?}", op.name()));
    let width = op.output_width(&widths).ok_or_else(unfit)?;
    let operand =
        |(id, values): (_, &ArcArray2<f32>)| InputTensor { id, first_row: 0, values: Some(values.clone()) };
    let operands = Vec::from_iter(inputs.iter().enumerate().map(operand));
    let mut device = BackendState::new(backend, precision, Policy::Stream, schedule.positions());
    let kernel = device.prepare(op)?;
    device.run(inputs.len(), (op, &kernel, width), schedule, &operands)?;
    device.download(inputs.len())
}

/// All values, row after row. They are copied only if they do not lie in memory like that.
pub(crate) fn row_major(values: &ArrayRef2<f32>) -> Cow<'_, [f32]> {
    values.as_slice().map_or_else(|| values.iter().copied().collect(), Cow::Borrowed)
}
