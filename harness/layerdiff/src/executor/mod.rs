//! The one loop that runs a graph on a backend. Checking, recording, the baseline for drift, whole engines and
//! benchmarks all use it, and differ only in their [`Policy`] and in what their callback does after each node.

mod batch;
mod device;
mod fill_in;
mod fusion;
mod slots;
mod state;
mod stream;

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Append, Backend, BackendError, Op, Precision, Schedule};
use layerdiff_cpu::Cpu;
use layerdiff_model::{Graph, NodeId};
use ndarray::ArcArray2;

pub(crate) use self::batch::Batch;
pub use self::device::run_op;
use self::device::{BackendState, InputTensor};
pub(crate) use self::device::{Policy, row_major};
pub(crate) use self::fill_in::{fill_in, offer};
#[cfg(feature = "kernels")]
pub(crate) use self::fusion::fused_name;
use self::slots::Pages;
pub(crate) use self::slots::{PlannedStep, appends, plan};
pub(crate) use self::stream::KernelRun;
use self::stream::Stream;
use crate::Error;

/// What computed a node's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// The backend computed all rows, or those that its [run](Executor::take_kernel_run) names.
    Backend,
    /// The backend computed none, so the reference filled in.
    Reference,
    /// The output exists only inside one of the backend's fused kernels, and cannot be read.
    Fused,
    /// The caller gave it, as the node is an [`Op::Input`].
    Caller,
}

/// How a node is run, where its kernel is kept from step to step.
enum NodeKernel<K> {
    /// `has_run` once it has computed a step.
    Backend {
        kernel: K,
        has_run: bool,
    },
    Reference(Box<<Cpu as Backend>::Kernel>),
    Input,
}

/// Is called after each node, while its output can still be [read](Executor::output) or [replaced](Executor::set).
pub(crate) type Callback<'c, E> = &'c mut dyn FnMut(&mut E, NodeId, Source) -> Result<(), Error>;

/// Runs the nodes of a graph in order, and holds each output until its last reader has run.
///
/// An output stays on the device that made it, and is copied to the host only when something asks for it.
///
/// If the backend declines an op, whether it is being prepared or run, the reference runs that op in its place. Under
/// [`Policy::Stream`] the backend may decline single steps. Where kernels are kept, one of the two runs all steps of a
/// node, as they differ in their last bits. There it is an error to decline a step after taking an earlier one.
pub(crate) struct Executor<'a, B: Backend> {
    pub graph: &'a Graph,
    device: BackendState<B>,
    fallback: BackendState<Cpu>,
    kernels: BTreeMap<NodeId, NodeKernel<B::Kernel>>,
    stream: Stream<B::Kernel>,
    /// The outputs that the host has a copy of.
    on_host: BTreeMap<NodeId, ArcArray2<f32>>,
    /// For each node, the row of the run at which its output starts, and the last node that needs that output.
    first_rows: Vec<usize>,
    last_uses: Vec<NodeId>,
    filled_in: BTreeSet<&'static str>,
    /// Those of the steps that are run one after another.
    pages: Pages,
    /// Whether the backend gets all rows of an op that reads no position at once, as the reference does when it fills
    /// in. That is faster, and changes their last bits.
    joins_rows: bool,
}

impl<'a, B: Backend> Executor<'a, B> {
    /// The caches start with room for `positions` positions, and grow if a step goes further.
    pub fn new(graph: &'a Graph, backend: B, precision: Precision, policy: Policy, positions: usize) -> Self {
        Self {
            graph,
            device: BackendState::new(backend, precision, policy, positions),
            fallback: BackendState::new(Cpu, precision, policy, positions),
            kernels: BTreeMap::new(),
            stream: Stream::default(),
            on_host: BTreeMap::new(),
            first_rows: vec![0; graph.nodes.len()],
            last_uses: (0..graph.nodes.len()).map(|id| graph.last_reader(id).unwrap_or(id)).collect(),
            filled_in: BTreeSet::new(),
            pages: Pages::default(),
            joins_rows: false,
        }
    }

    pub fn backend(&self) -> &B {
        &self.device.backend
    }

    pub fn backend_mut(&mut self) -> &mut B {
        &mut self.device.backend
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
        check_runnable(self.graph, 0)?;
        self.kernels.clear();
        for id in 0..self.graph.nodes.len() {
            let kernel = self.prepare(id).map_err(|cause| self.error(id, cause))?;
            self.kernels.insert(id, kernel);
        }
        Ok(())
    }

    /// Whether any of the kernels that are kept is the backend's own.
    pub fn has_own_kernel(&self) -> bool {
        self.kernels.values().any(|kernel| matches!(kernel, NodeKernel::Backend { .. }))
    }

    /// Runs the whole graph on one step, whose `appends` take its `tokens` in order. The head runs on the last `logits`
    /// tokens.
    pub fn step(
        &mut self,
        (tokens, appends): (&[u32], &[Append]),
        logits: usize,
        callback: Callback<Self>,
    ) -> Result<(), Error> {
        if tokens.is_empty() {
            return Err(Error::NoTokens);
        }
        let (graph, width, whole) = (self.graph, tokens.len(), [self.pages.plan(tokens, appends)]);
        graph.blocks.iter().try_for_each(|block| {
            let first = if block.output() == graph.output() { width.saturating_sub(logits) } else { 0 };
            let last = Append::to(0, whole[0].positions().saturating_sub(width - first), width - first);
            let cut = (first > 0).then(|| [Pages::default().plan(&tokens[first..], &[last])]);
            self.run_steps(
                &Batch { block, rows: first..width },
                cut.as_ref().unwrap_or(&whole),
                width,
                callback,
            )
        })
    }

    /// Runs the whole graph on `tokens` from position `start`, and reads back nothing but the last one's logits.
    pub fn next_logits(&mut self, tokens: &[u32], start: usize) -> Result<ArcArray2<f32>, Error> {
        let mut logits = None;
        self.step((tokens, &[Append::to(0, start, tokens.len())]), 1, &mut |executor, id, _| {
            logits = (id == executor.graph.output()).then(|| executor.output(id)).transpose()?;
            Ok(())
        })?;
        Ok(logits.expect("the last node gives the logits"))
    }

    /// Lets other slots have the pages of `slot`. What they hold stays in them, where a backend must not read it.
    pub fn free(&mut self, slot: usize) {
        self.pages.free(slot);
    }

    /// Frees every slot.
    pub fn free_all(&mut self) {
        self.pages = Pages::default();
    }

    /// Runs the nodes of `batch`. The batches of a run must come in order, with the same schedule.
    pub fn run(&mut self, batch: &Batch, schedule: &Schedule, callback: Callback<Self>) -> Result<(), Error> {
        if schedule.has_options() {
            return Err(Error::RowOptions);
        }
        let steps = plan(&schedule.select(&Vec::from_iter(batch.rows.clone())), true);
        self.run_steps(batch, &steps, schedule.rows(), callback)
    }

    /// `steps` have the rows of `batch`, out of this many in `all`.
    fn run_steps(
        &mut self,
        batch: &Batch,
        steps: &[PlannedStep],
        all: usize,
        callback: Callback<Self>,
    ) -> Result<(), Error> {
        let graph = self.graph;
        check_runnable(graph, steps.iter().map(PlannedStep::positions).max().unwrap_or(0))?;
        let joined = (self.device.policy == Policy::Stream).then(|| {
            let tokens = Vec::from_iter(steps.iter().flat_map(|step| &step.tokens).copied());
            [Pages::default().plan(&tokens, &[Append::to(0, 0, tokens.len())])]
        });
        for id in batch.block.nodes.clone() {
            self.first_rows[id] = batch.rows.start;
            let (inputs, reads_position) = (self.inputs_of(id), graph.nodes[id].op.reads_position());
            let source = match &joined {
                Some(joined) => {
                    let joined = if reads_position { steps } else { joined };
                    self.stream_node(id, &batch.rows, [if self.joins_rows { joined } else { steps }, joined])
                }
                None => self.run_node(id, steps),
            };
            let source = source.map_err(|cause| self.error(id, cause))?;
            callback(self, id, source)?;
            for tensor in inputs.into_iter().chain([id]) {
                let has_later_batch = tensor < batch.block.nodes.start && batch.rows.end < all;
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

    fn prepare(&mut self, id: NodeId) -> Result<NodeKernel<B::Kernel>, BackendError> {
        let node = &self.graph.nodes[id];
        if let Op::Input { .. } = node.op {
            return Ok(NodeKernel::Input);
        }
        match self.device.prepare(&node.op) {
            Err(BackendError::Unsupported) => self.prepare_reference(id),
            kernel => Ok(NodeKernel::Backend { kernel: kernel?, has_run: false }),
        }
    }

    fn prepare_reference(&mut self, id: NodeId) -> Result<NodeKernel<B::Kernel>, BackendError> {
        let op = &self.graph.nodes[id].op;
        self.filled_in.insert(op.name());
        Ok(NodeKernel::Reference(self.fallback.prepare(op)?.into()))
    }

    /// Runs a node whose kernel is kept, and gives what computed it.
    fn run_node(&mut self, id: NodeId, steps: &[PlannedStep]) -> Result<Source, BackendError> {
        let mut kernel = self.kernels.remove(&id).map_or_else(|| self.prepare(id), Ok)?;
        let result = match &mut kernel {
            NodeKernel::Input => Ok(Source::Caller),
            NodeKernel::Reference(kernel) => self.run_on_reference(id, kernel, steps),
            NodeKernel::Backend { kernel, has_run } => match self.run_on_backend(id, kernel, steps) {
                Err(BackendError::Unsupported) if !*has_run => {
                    let kernel = self.prepare_reference(id)?;
                    self.kernels.insert(id, kernel);
                    return self.run_node(id, steps);
                }
                result => result.inspect(|_| *has_run = true),
            },
        };
        self.kernels.insert(id, kernel);
        result
    }

    fn run_on_backend(
        &mut self,
        id: NodeId,
        kernel: &B::Kernel,
        steps: &[PlannedStep],
    ) -> Result<Source, BackendError> {
        let node = &self.graph.nodes[id];
        let inputs = self.node_inputs(id, &node.inputs, |it, input| it.device.needs(&node.op, input))?;
        self.device.run(id, (&node.op, kernel, node.width), steps, &inputs, None).map(|()| Source::Backend)
    }

    fn run_on_reference(
        &mut self,
        id: NodeId,
        kernel: &<Cpu as Backend>::Kernel,
        steps: &[PlannedStep],
    ) -> Result<Source, BackendError> {
        let node = &self.graph.nodes[id];
        let inputs = self.node_inputs(id, &node.inputs, |it, input| it.fallback.needs(&node.op, input))?;
        self.fallback
            .run(id, (&node.op, kernel, node.width), steps, &inputs, None)
            .map(|()| Source::Reference)
    }

    /// The `inputs` of node `id`, each with its values if the device `needs` them from the host.
    fn node_inputs(
        &mut self,
        id: NodeId,
        inputs: &[NodeId],
        needs: impl Fn(&Self, NodeId) -> bool,
    ) -> Result<Vec<InputTensor>, BackendError> {
        // An earlier step that failed part of the way may have left its output.
        self.release(id);
        let node_input = |&input: &NodeId| {
            let values = needs(self, input).then(|| self.download(input)).transpose()?;
            Ok(InputTensor { id: input, first_row: self.first_rows[id] - self.first_rows[input], values })
        };
        inputs.iter().map(node_input).collect()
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

/// Refuses a run of more `positions` than the graph holds for.
pub(crate) fn check_positions(graph: &Graph, positions: usize) -> Result<(), Error> {
    let limit = graph.positions.filter(|&limit| positions > limit);
    limit.map_or(Ok(()), |limit| Err(Error::PastPositions { positions, limit }))
}

/// Also refuses a graph with a gap, which nothing can compute.
fn check_runnable(graph: &Graph, positions: usize) -> Result<(), Error> {
    if let Some((&id, reason)) = graph.gaps.first_key_value() {
        return Err(Error::GapInGraph { tap: graph.nodes[id].name().to_owned(), reason: reason.clone() });
    }
    check_positions(graph, positions)
}

impl<'a> Executor<'a, Cpu> {
    /// The cpu backend's run in f32, from the tokens alone. Drift is measured against it, and reports call it the
    /// reference's own run.
    pub fn baseline(graph: &'a Graph, schedule: &Schedule) -> Self {
        Self {
            joins_rows: true,
            ..Self::new(graph, Cpu, Precision::F32, Policy::Stream, schedule.positions())
        }
    }

    /// Takes the outputs that later blocks need of these first `batches` from `known`. If any is missing, it runs them.
    pub fn skip(
        &mut self,
        batches: &[Batch],
        schedule: &Schedule,
        known: impl Fn(NodeId) -> Option<ArcArray2<f32>>,
    ) -> Result<(), Error> {
        let end = batches.last().map_or(0, |batch| batch.block.nodes.end);
        let needed = (0..end).filter(|&id| self.last_uses[id] >= end);
        match needed.map(|id| Some((id, known(id)?))).collect::<Option<Vec<_>>>() {
            Some(outputs) => outputs.into_iter().for_each(|(id, values)| self.set(id, values)),
            None => batches.iter().try_for_each(|batch| self.block_output(batch, schedule).map(drop))?,
        }
        Ok(())
    }

    /// Runs `batch`, and gives the output of its block.
    pub fn block_output(&mut self, batch: &Batch, schedule: &Schedule) -> Result<ArcArray2<f32>, Error> {
        let mut output = None;
        self.run(batch, schedule, &mut |executor, id, _| {
            if id == batch.block.output() {
                // The logits are the largest tensor by far, and no node reads them, so they are not copied.
                let is_logits = id == executor.graph.output();
                output = Some(if is_logits { executor.device.take(id) } else { executor.output(id)? });
            }
            Ok(())
        })?;
        Ok(output.expect("a block has a last node"))
    }
}

#[cfg(test)]
mod tests {
    use layerdiff_core::Precision;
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
                    timed.next_logits(tokens, start).unwrap().row(0).to_vec(),
                    judged.step(&request).unwrap()[0].values(),
                    "{family}"
                );
            }
        }
    }
}
