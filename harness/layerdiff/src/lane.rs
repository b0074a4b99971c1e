//! Runs ops on a backend, step by step, and keeps their tensors and state on its device.

use std::collections::BTreeMap;

use layerdiff_core::{Backend, BackendError, Call, Layout, Op, Precision, Schedule, View, ViewMut};
use layerdiff_judge::OpRun;
use layerdiff_model::{Node, NodeId};
use ndarray::ArcArray2;

use crate::history::History;

/// A tensor over a whole run, and the node whose output it is.
pub(crate) type Value<'a> = (NodeId, &'a ArcArray2<f32>);

pub(crate) struct Lane<B: Backend> {
    pub backend: B,
    precision: Precision,
    /// The positions that state buffers have room for.
    capacity: usize,
    buffers: BTreeMap<NodeId, B::Buffer>,
    state: BTreeMap<NodeId, Vec<B::Buffer>>,
    histories: BTreeMap<NodeId, History>,
}

impl<B: Backend> Lane<B> {
    pub fn new(backend: B, precision: Precision, capacity: usize) -> Self {
        Self {
            backend,
            precision,
            capacity,
            buffers: BTreeMap::new(),
            state: BTreeMap::new(),
            histories: BTreeMap::new(),
        }
    }

    /// Runs node `id` for every step, so that its weights are uploaded once and then dropped.
    pub fn run(
        &mut self,
        id: NodeId,
        op: &Op,
        schedule: &Schedule,
        inputs: &[Value],
    ) -> Result<ArcArray2<f32>, BackendError> {
        let widths: Vec<usize> = inputs.iter().map(|(_, values)| values.ncols()).collect();
        let unfit =
            || BackendError::InvalidCall(format!("{} cannot take inputs of widths {widths:?}", op.name()));
        let width = op.output_width(&widths).ok_or_else(unfit)?;
        // If the backend has a reordered weight copied, the copy goes with this clone.
        let kernel = self.backend.prepare(&op.clone(), self.precision)?;
        self.run_kernel(id, (op, &kernel, width), schedule, inputs)
    }

    /// Runs a kernel that ends with `op` and gives rows of `width` values.
    pub fn run_kernel(
        &mut self,
        id: NodeId,
        (op, kernel, width): (&Op, &B::Kernel, usize),
        schedule: &Schedule,
        inputs: &[Value],
    ) -> Result<ArcArray2<f32>, BackendError> {
        for (index, &(input, values)) in inputs.iter().enumerate() {
            if !self.buffers.contains_key(&input) {
                let values = values.as_standard_layout();
                let precision = op.input_precision(index, self.precision);
                let buffer = self.backend.upload(values.as_slice().unwrap_or_default(), precision)?;
                self.buffers.insert(input, buffer);
            }
        }
        let mut state = match self.state.remove(&id) {
            Some(state) => state,
            None => op
                .state_lengths(self.capacity)
                .into_iter()
                .map(|length| self.poisoned(length, op.state_precision(self.precision)))
                .collect::<Result<_, _>>()?,
        };
        let mut output = self.poisoned(schedule.rows() * width, op.output_precision(self.precision))?;
        for (step, rows) in schedule.spans() {
            if op.is_recurrent() {
                let history = self.histories.entry(id).or_default();
                history.rewind(step.start, &mut self.backend, (op, kernel, self.precision), &mut state)?;
                history.push(step, inputs, rows.clone());
            }
            let view = |&(input, values): &Value| View {
                buffer: &self.buffers[&input],
                layout: Layout::of_rows(rows.clone(), values.ncols()),
            };
            let call = Call {
                tokens: &step.tokens,
                start: step.start,
                inputs: inputs.iter().map(view).collect(),
                state: state.iter_mut().collect(),
                output: ViewMut { buffer: &mut output, layout: Layout::of_rows(rows.clone(), width) },
            };
            self.backend.run(kernel, call)?;
        }
        let values = self.backend.download(&output)?;
        self.state.insert(id, state);
        self.buffers.insert(id, output);
        let wrong_length =
            |_| BackendError::InvalidCall("download did not give back the whole buffer".to_owned());
        ArcArray2::from_shape_vec((schedule.rows(), width), values).map_err(wrong_length)
    }

    /// A buffer full of NaN, so that reading or leaving what nothing wrote shows.
    fn poisoned(&mut self, length: usize, precision: Precision) -> Result<B::Buffer, BackendError> {
        self.backend.upload(&vec![f32::NAN; length], precision)
    }

    /// Frees the device's copy of a node's output.
    pub fn forget(&mut self, id: NodeId) {
        self.buffers.remove(&id);
    }

    /// Frees a node's cache or recurrent state.
    pub fn forget_state(&mut self, id: NodeId) {
        self.state.remove(&id);
        self.histories.remove(&id);
    }

    /// Gives the KV caches of `nodes` room for `capacity` positions, and keeps what they hold.
    pub fn grow(&mut self, nodes: &[Node], capacity: usize) -> Result<(), BackendError> {
        for (&id, state) in self.state.iter_mut().filter(|(id, _)| !nodes[**id].op.is_recurrent()) {
            for (buffer, length) in state.iter_mut().zip(nodes[id].op.state_lengths(capacity)) {
                let mut values = self.backend.download(buffer)?;
                values.resize(length, f32::NAN);
                *buffer = self.backend.upload(&values, self.precision)?;
            }
        }
        self.capacity = capacity;
        Ok(())
    }
}

/// What `backend` gives for one op. [`OpRun::judge`] says whether that is right.
///
/// The run's precision must hold its inputs exactly.
pub fn run_op(backend: impl Backend, run: &OpRun) -> Result<ArcArray2<f32>, BackendError> {
    if run.schedule.rows() == 0 || run.inputs.iter().any(|input| input.nrows() != run.schedule.rows()) {
        return Err(BackendError::InvalidCall("each input needs one row a token".to_owned()));
    }
    let inputs: Vec<Value> = run.inputs.iter().enumerate().collect();
    Lane::new(backend, run.precision, run.schedule.positions()).run(
        inputs.len(),
        run.op,
        run.schedule,
        &inputs,
    )
}
