//! The one loop that runs a graph on a backend. Checking, recording, the baseline for drift, whole engines and
//! benchmarks all use it, and differ only in their [`Policy`] and in what their callback does after each node.

mod batch;
mod device;
mod fusion;

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Backend, BackendError, Op, Precision, Schedule, Step};
use layerdiff_cpu::Cpu;
use layerdiff_model::{Block, Graph, NodeId};
use ndarray::ArcArray2;

pub(crate) use self::batch::Batch;
pub(crate) use self::device::Policy;
pub use self::device::run_op;
use self::device::{Device, Operand};
use crate::Error;

/// What computed a node's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Backend,
    /// The backend answered `Unsupported`, so the reference filled in.
    Reference,
    /// The output exists only inside one of the backend's fused kernels, and cannot be read.
    Fused,
    /// The caller gave it, as the node is an [`Op::Input`].
    Caller,
}

/// How a node is run.
enum Kernel<K> {
    /// With the nodes that it reads. Those of a fused kernel are not its last op's own inputs.
    Backend(K, Vec<NodeId>),
    Reference(Box<<Cpu as Backend>::Kernel>),
    Fused,
    Input,
}

/// Is called after each node, while its output can still be [read](Executor::output) or [replaced](Executor::set).
pub(crate) type Callback<'c, E> = &'c mut dyn FnMut(&mut E, NodeId, Source) -> Result<(), Error>;

/// Runs the nodes of a graph in order, and holds each output until its last reader has run.
///
/// An output stays on the device that made it, and is copied to the host only when something asks for it. If the
/// backend declines an op, whether it is being prepared or run, the reference runs that op in its place.
pub(crate) struct Executor<'a, B: Backend> {
    pub graph: &'a Graph,
    device: Device<B>,
    fallback: Device<Cpu>,
    kernels: BTreeMap<NodeId, Kernel<B::Kernel>>,
    /// The outputs that the host has a copy of.
    on_host: BTreeMap<NodeId, ArcArray2<f32>>,
    /// For each node, the row of the run at which its output starts, and the last node that needs that output.
    first_rows: Vec<usize>,
    last_uses: Vec<NodeId>,
    filled_in: BTreeSet<&'static str>,
}

impl<'a, B: Backend> Executor<'a, B> {
    /// The caches start with room for `positions` positions, and grow if a step goes further.
    pub fn new(graph: &'a Graph, backend: B, precision: Precision, policy: Policy, positions: usize) -> Self {
        Self {
            graph,
            device: Device::new(backend, precision, policy, positions),
            fallback: Device::new(Cpu, precision, policy, positions),
            kernels: BTreeMap::new(),
            on_host: BTreeMap::new(),
            first_rows: vec![0; graph.nodes.len()],
            last_uses: (0..graph.nodes.len()).map(|id| graph.last_reader(id).unwrap_or(id)).collect(),
            filled_in: BTreeSet::new(),
        }
    }

    pub fn backend(&self) -> &B {
        &self.device.backend
    }

    pub fn precision(&self) -> Precision {
        self.device.precision
    }

    /// The positions that the caches have room for.
    pub fn capacity(&self) -> usize {
        self.device.capacity
    }

    /// The kinds of op that the backend has declined so far.
    pub fn filled_in(&self) -> Vec<&'static str> {
        self.filled_in.iter().copied().collect()
    }

    /// Drops every kernel and prepares all of them again.
    pub fn load(&mut self) -> Result<(), Error> {
        self.kernels.clear();
        for id in 0..self.graph.nodes.len() {
            let kernel = self.prepare(id).map_err(|cause| self.error(id, cause))?;
            self.kernels.insert(id, kernel);
        }
        Ok(())
    }

    /// Whether any of the kernels that are kept is the backend's own.
    pub fn has_own_kernel(&self) -> bool {
        self.kernels.values().any(|kernel| matches!(kernel, Kernel::Backend(..)))
    }

    /// Lets the backend take runs of ops in `block` as fused kernels, for the next time that the block runs.
    pub fn fuse(&mut self, block: &Block) -> Result<(), Error> {
        let groups = fusion::prepare(self.graph, block, &mut self.device.backend, self.device.precision);
        for group in groups.map_err(|cause| self.error(block.output(), cause))? {
            self.kernels.extend(group.inner.into_iter().map(|id| (id, Kernel::Fused)));
            for (id, kernel, inputs) in group.kernels {
                inputs.iter().for_each(|&input| self.last_uses[input] = self.last_uses[input].max(id));
                self.kernels.insert(id, Kernel::Backend(kernel, inputs));
            }
        }
        Ok(())
    }

    /// Runs the whole graph on one step, and its head on the step's last `logits` tokens.
    pub fn step(&mut self, step: Step, logits: usize, callback: Callback<Self>) -> Result<(), Error> {
        let (graph, width, schedule) = (self.graph, step.tokens.len(), Schedule { steps: vec![step] });
        graph.blocks.iter().try_for_each(|block| {
            let first = if block.nodes.end == graph.nodes.len() { width.saturating_sub(logits) } else { 0 };
            self.run(&Batch { block, rows: first..width }, &schedule, callback)
        })
    }

    /// Runs the whole graph on one step, and reads back nothing but its last token's logits.
    pub fn next_logits(&mut self, step: Step) -> Result<ArcArray2<f32>, Error> {
        let mut logits = ArcArray2::default((0, 0));
        self.step(step, 1, &mut |executor, id, _| {
            if id + 1 == executor.graph.nodes.len() {
                logits = executor.output(id)?;
            }
            Ok(())
        })?;
        Ok(logits)
    }

    /// Runs the nodes of `batch`. The batches of a run must come in order, with the same schedule.
    pub fn run(&mut self, batch: &Batch, schedule: &Schedule, callback: Callback<Self>) -> Result<(), Error> {
        let (graph, steps) = (self.graph, batch.steps(schedule));
        for id in batch.block.nodes.clone() {
            self.first_rows[id] = batch.rows.start;
            let (source, inputs) = self.run_node(id, &steps).map_err(|cause| self.error(id, cause))?;
            callback(self, id, source)?;
            for &tensor in inputs.iter().chain(&graph.nodes[id].inputs).chain([&id]) {
                let has_later_batch = tensor < batch.block.nodes.start && batch.rows.end < schedule.rows();
                if self.last_uses[tensor] <= id && !has_later_batch {
                    self.release(tensor);
                }
            }
        }
        Ok(())
    }

    /// The output of node `id`, which a callback may ask for.
    pub fn output(&mut self, id: NodeId) -> Result<ArcArray2<f32>, Error> {
        self.download(id).map_err(|cause| self.error(id, cause))
    }

    /// Gives an [`Op::Input`] its rows, or replaces what a node has just computed.
    pub fn set(&mut self, id: NodeId, values: ArcArray2<f32>) {
        self.release(id);
        self.on_host.insert(id, values);
    }

    fn prepare(&mut self, id: NodeId) -> Result<Kernel<B::Kernel>, BackendError> {
        let node = &self.graph.nodes[id];
        if let Op::Input { .. } = node.op {
            return Ok(Kernel::Input);
        }
        match self.device.prepare(&node.op) {
            Err(BackendError::Unsupported) => self.fill_in(id),
            kernel => Ok(Kernel::Backend(kernel?, node.inputs.clone())),
        }
    }

    fn fill_in(&mut self, id: NodeId) -> Result<Kernel<B::Kernel>, BackendError> {
        let op = &self.graph.nodes[id].op;
        self.filled_in.insert(op.name());
        Ok(Kernel::Reference(self.fallback.prepare(op)?.into()))
    }

    /// Gives what computed the node, and the nodes that a fused kernel may have read for it.
    fn run_node(&mut self, id: NodeId, steps: &Schedule) -> Result<(Source, Vec<NodeId>), BackendError> {
        let node = &self.graph.nodes[id];
        let kernel = self.kernels.remove(&id).map_or_else(|| self.prepare(id), Ok)?;
        let (result, source, read) = match &kernel {
            Kernel::Input => (Ok(()), Source::Caller, Vec::new()),
            Kernel::Fused => (Ok(()), Source::Fused, Vec::new()),
            Kernel::Backend(kernel, inputs) => {
                let operands = self.operands(id, inputs, |it, input| it.device.needs(&node.op, input))?;
                // The reference can take over neither a fused kernel nor a cache that earlier steps have filled.
                let can_fill_in = *inputs == node.inputs && !self.device.has_state(id);
                match self.device.run(id, (&node.op, kernel, node.width), steps, &operands) {
                    Err(BackendError::Unsupported) if can_fill_in => {
                        let kernel = self.fill_in(id)?;
                        self.kernels.insert(id, kernel);
                        return self.run_node(id, steps);
                    }
                    result => (result, Source::Backend, inputs.clone()),
                }
            }
            Kernel::Reference(kernel) => {
                let operands =
                    self.operands(id, &node.inputs, |it, input| it.fallback.needs(&node.op, input))?;
                (
                    self.fallback.run(id, (&node.op, kernel, node.width), steps, &operands),
                    Source::Reference,
                    Vec::new(),
                )
            }
        };
        if self.device.policy != Policy::Stream {
            self.kernels.insert(id, kernel);
        }
        result.map(|()| (source, read))
    }

    /// The `inputs` of node `id`, each with its values if the device `needs` them from the host.
    fn operands(
        &mut self,
        id: NodeId,
        inputs: &[NodeId],
        needs: impl Fn(&Self, NodeId) -> bool,
    ) -> Result<Vec<Operand>, BackendError> {
        // An earlier step that failed part of the way may have left its output.
        self.release(id);
        let operand = |&input: &NodeId| {
            let values = needs(self, input).then(|| self.download(input)).transpose()?;
            Ok(Operand { id: input, first_row: self.first_rows[id] - self.first_rows[input], values })
        };
        inputs.iter().map(operand).collect()
    }

    fn download(&mut self, id: NodeId) -> Result<ArcArray2<f32>, BackendError> {
        if !self.on_host.contains_key(&id) {
            let values =
                if self.device.has(id) { self.device.download(id) } else { self.fallback.download(id) };
            self.on_host.insert(id, values?);
        }
        Ok(self.on_host[&id].clone())
    }

    fn release(&mut self, id: NodeId) {
        self.on_host.remove(&id);
        self.device.release(id);
        self.fallback.release(id);
    }

    fn error(&self, id: NodeId, cause: BackendError) -> Error {
        let (backend, tap) = (self.backend().describe().to_string(), self.graph.nodes[id].name().to_owned());
        Error::Backend { backend, tap, cause }
    }
}

impl<'a> Executor<'a, Cpu> {
    /// The cpu backend's run in f32, from the tokens alone. Drift is measured against it, and reports call it the
    /// reference's own run.
    pub fn baseline(graph: &'a Graph, schedule: &Schedule) -> Self {
        Self::new(graph, Cpu, Precision::F32, Policy::Stream, schedule.positions())
    }

    /// Runs `batch`, and gives the output of its block.
    pub fn block_output(&mut self, batch: &Batch, schedule: &Schedule) -> Result<ArcArray2<f32>, Error> {
        let mut output = None;
        self.run(batch, schedule, &mut |executor, id, _| {
            if id == batch.block.output() {
                // The logits are the largest tensor by far, and no node reads them, so they are not copied.
                let taken = (executor.last_uses[id] == id).then(|| executor.device.take(id)).flatten();
                output = Some(taken.map_or_else(|| executor.output(id), Ok)?);
            }
            Ok(())
        })?;
        Ok(output.expect("a block has a last node"))
    }
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{Precision, Step};
    use layerdiff_cpu::Cpu;
    use layerdiff_model::Model;

    use super::{Executor, Policy};
    use crate::{Engine, GraphEngine, StepPath, StepRequest};

    #[test]
    fn what_is_timed_gives_the_logits_of_the_engine_that_is_judged() {
        for family in ["llama", "gemma4", "qwen3_next"] {
            let model =
                Model::open(&format!("{}/../../fixtures/models/{family}", env!("CARGO_MANIFEST_DIR")))
                    .unwrap();
            let mut timed = Executor::new(model.graph(), Cpu, Precision::F32, Policy::Benchmark, 7);
            let mut judged = GraphEngine::new(&model, Cpu, Precision::F32).unwrap();
            for (tokens, start) in [(&[3, 1, 4, 1, 5][..], 0), (&[9], 5), (&[2], 6)] {
                let request = StepRequest { tokens, start, path: StepPath::Prefill, taps: 0 };
                assert_eq!(
                    timed.next_logits(Step { tokens: tokens.to_vec(), start }).unwrap().row(0).to_vec(),
                    judged.step(&request).unwrap()[0].values(),
                    "{family}"
                );
            }
        }
    }
}
