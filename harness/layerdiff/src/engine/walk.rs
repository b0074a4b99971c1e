//! Runs a graph one step at a time. Unlike the runner, it keeps every kernel, and so every weight, on the device.

use std::ops::Range;

use layerdiff_core::{Backend, BackendError, Precision, Schedule, Step};
use layerdiff_cpu::Cpu;
use layerdiff_model::{Graph, NodeId};
use ndarray::{ArcArray2, s};

use super::{EngineError, Tap};
use crate::lane::{Lane, Value};

/// Caches start this small, and double as they fill.
const FIRST_CAPACITY: usize = 64;

enum Kernel<B: Backend> {
    Own(B::Kernel),
    Reference(Box<<Cpu as Backend>::Kernel>),
}

pub(crate) struct Walk<'a, B: Backend> {
    pub graph: &'a Graph,
    pub precision: Precision,
    lane: Lane<B>,
    fallback: Lane<Cpu>,
    capacity: usize,
    /// For each node, unless its value is given.
    kernels: Vec<Option<Kernel<B>>>,
    /// Each node's latest output.
    pub values: Vec<ArcArray2<f32>>,
}

impl<'a, B: Backend> Walk<'a, B> {
    pub fn new(graph: &'a Graph, backend: B, precision: Precision) -> Result<Self, EngineError> {
        let mut walk = Self {
            graph,
            precision,
            lane: Lane::new(backend, precision, FIRST_CAPACITY),
            fallback: Lane::new(Cpu, precision, FIRST_CAPACITY),
            capacity: FIRST_CAPACITY,
            kernels: Vec::new(),
            values: vec![ArcArray2::default((0, 0)); graph.nodes.len()],
        };
        walk.load()?;
        Ok(walk)
    }

    pub fn backend(&self) -> &B {
        &self.lane.backend
    }

    /// Drops every kernel, and prepares it again.
    pub fn load(&mut self) -> Result<(), EngineError> {
        self.kernels.clear();
        for node in &self.graph.nodes {
            let prepare = || match self.lane.backend.prepare(&node.op.clone(), self.precision) {
                Err(BackendError::Unsupported) => {
                    Cpu.prepare(&node.op, self.precision).map(|kernel| Kernel::Reference(kernel.into()))
                }
                prepared => prepared.map(Kernel::Own),
            };
            let kernel = (!matches!(node.op, layerdiff_core::Op::Input { .. })).then(prepare).transpose();
            let kernel = kernel.map_err(|cause| self.failed(node.name(), &cause))?;
            self.kernels.push(kernel);
        }
        Ok(())
    }

    /// Whether the backend runs any op itself.
    pub fn has_own_kernel(&self) -> bool {
        self.kernels.iter().any(|kernel| matches!(kernel, Some(Kernel::Own(_))))
    }

    /// The kinds of op that the reference runs, because the backend has no kernel for them.
    pub fn filled_in(&self) -> Vec<&'static str> {
        let nodes = self.graph.nodes.iter().zip(&self.kernels);
        let lacking = nodes.filter(|(_, kernel)| matches!(kernel, Some(Kernel::Reference(_))));
        let mut names = Vec::from_iter(lacking.map(|(node, _)| node.op.name()));
        names.sort_unstable();
        names.dedup();
        names
    }

    /// The bytes of the KV caches and recurrent states.
    pub fn state_size(&self) -> usize {
        let sizes = self.graph.nodes.iter().map(|node| {
            let precision = node.op.state_precision(self.precision);
            node.op.state_lengths(self.capacity).iter().sum::<usize>() * precision.size()
        });
        sizes.sum()
    }

    /// Sets the value of a node that the graph does not compute.
    pub fn give(&mut self, id: NodeId, values: ArcArray2<f32>) {
        self.values[id] = values.mapv_into(|value| self.precision.round(value));
    }

    /// Runs `nodes` on `step`, which may start before the end of an earlier one.
    pub fn run(&mut self, nodes: Range<NodeId>, step: &Step) -> Result<(), EngineError> {
        if step.positions().end > self.capacity {
            self.capacity = step.positions().end.next_power_of_two();
            let grown = self.lane.grow(&self.graph.nodes, self.capacity);
            let grown = grown.and_then(|()| self.fallback.grow(&self.graph.nodes, self.capacity));
            grown.map_err(|cause| self.failed("the KV cache", &cause))?;
        }
        let schedule = Schedule { steps: vec![step.clone()] };
        for id in nodes {
            // Either lane may hold a copy from the step before.
            self.lane.forget(id);
            self.fallback.forget(id);
            let node = &self.graph.nodes[id];
            let inputs: Vec<Value> = node.inputs.iter().map(|&input| (input, &self.values[input])).collect();
            let output = match self.kernels.get(id) {
                Some(Some(Kernel::Own(kernel))) => {
                    self.lane.run_kernel(id, (&node.op, kernel, node.width), &schedule, &inputs)
                }
                Some(Some(Kernel::Reference(kernel))) => {
                    self.fallback.run_kernel(id, (&node.op, kernel, node.width), &schedule, &inputs)
                }
                Some(None) => continue,
                None => return Err(EngineError::NotReady),
            };
            self.values[id] = output.map_err(|cause| self.failed(node.name(), &cause))?;
        }
        Ok(())
    }

    /// Frees the inputs of a node that no later one reads. A long prefill would otherwise hold every layer's.
    pub fn release_inputs(&mut self, id: NodeId) {
        for &input in
            self.graph.nodes[id].inputs.iter().filter(|&&input| self.graph.last_reader(input) == Some(id))
        {
            self.values[input] = ArcArray2::default((0, 0));
            self.lane.forget(input);
            self.fallback.forget(input);
        }
    }

    /// The last `rows` rows of a node's output.
    pub fn tap(&self, id: NodeId, name: &str, rows: usize) -> Tap {
        let values = &self.values[id];
        let last = values.slice(s![values.nrows().saturating_sub(rows).., ..]);
        let precision = self.graph.nodes[id].op.output_precision(self.precision);
        Tap::new(name, last.nrows(), precision, last.as_standard_layout().as_slice().unwrap_or_default())
    }

    fn failed(&self, place: &str, cause: &BackendError) -> EngineError {
        EngineError::Failed(format!("{} at {place}: {cause}", self.backend().describe()))
    }
}
