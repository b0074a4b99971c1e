//! Runs a node over all of its steps at once, as [`Policy::Stream`](super::Policy::Stream) does.
//!
//! Only here may the backend fuse ops, decline some of an op's steps, or fault without ending the run.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use layerdiff_core::{Backend, BackendError, Call, Layout, Op, Stage, View, ViewMut};
use layerdiff_cpu::Cpu;
use layerdiff_model::{Block, NodeId};
use ndarray::{ArcArray2, s};

use super::fusion::{self, FusedKernel, fused_name};
use super::state::Calls;
use super::{Executor, PlannedStep, Source, fill_in, row_major};
use crate::Error;
use crate::weight_format::trial_name;

/// What came of a node for which the backend has a kernel.
#[derive(Clone, Default)]
pub(crate) struct KernelRun {
    /// The kernel's trial in the op suite, such as `matmul::q4_k` or `fused::gate`.
    pub name: String,
    /// Its ops, and the nodes that it reads.
    pub stages: Vec<Stage>,
    pub inputs: Vec<NodeId>,
    /// Whether the backend computed each row of the node's output. The reference computed the others.
    pub own_rows: Vec<bool>,
    pub calls: Calls,
    /// The [`BackendError::Faulted`] that ended it.
    pub fault: Option<BackendError>,
    /// If it also gives a later node, that node and both results side by side.
    pub second: Option<(NodeId, ArcArray2<f32>)>,
}

/// What the executor keeps from one node to the next.
pub(super) struct Stream<K> {
    /// The fused kernels that are ready to run, by the node that they give. `None` stands for a node inside one.
    fused: BTreeMap<NodeId, Option<FusedKernel<K>>>,
    /// The nodes that were computed along with an earlier one.
    ahead: BTreeMap<NodeId, SecondResult>,
    /// If the run goes on after a fault, the names of the kernels that have faulted.
    faulted: Option<BTreeSet<String>>,
    latest: Option<KernelRun>,
}

struct SecondResult {
    kernel: String,
    /// The rows of the run that it holds.
    rows: Range<usize>,
    values: ArcArray2<f32>,
    own_rows: Vec<bool>,
}

impl<K> Default for Stream<K> {
    fn default() -> Self {
        Self { fused: BTreeMap::new(), ahead: BTreeMap::new(), faulted: None, latest: None }
    }
}

impl<B: Backend> Executor<'_, B> {
    /// Has the reference stand in for a kernel that faults, from then on. A hang would cost its wait in every layer.
    pub fn go_on_after_faults(&mut self) {
        self.stream.faulted.get_or_insert_default();
    }

    /// Lets the backend take runs of ops in `block` as fused kernels, for the next time that the block runs.
    pub fn fuse(&mut self, block: &Block) -> Result<(), Error> {
        let (taken, device) = (self.stream.ahead.keys().copied().collect(), &mut self.device);
        let groups = fusion::prepare(self.graph, block, taken, &mut device.backend, device.precision);
        for group in groups.map_err(|cause| self.error(block.output(), cause))? {
            self.stream.fused.extend(group.inner.into_iter().map(|id| (id, None)));
            for kernel @ FusedKernel { output: id, .. } in group.kernels {
                kernel.inputs.iter().for_each(|&input| self.last_uses[input] = self.last_uses[input].max(id));
                self.stream.fused.insert(id, Some(kernel));
            }
        }
        Ok(())
    }

    /// What the backend did for the node that has just run, if it has a kernel for it. A callback may ask for this.
    pub fn take_kernel_run(&mut self) -> Option<KernelRun> {
        self.stream.latest.take()
    }

    /// The values of `inputs` on these `rows` of the run.
    pub fn rows_of(&mut self, inputs: &[NodeId], rows: &Range<usize>) -> Result<Vec<ArcArray2<f32>>, Error> {
        let cut = |&input: &NodeId| self.cut(input, rows).map_err(|cause| self.error(input, cause));
        inputs.iter().map(cut).collect()
    }

    fn cut(&mut self, id: NodeId, rows: &Range<usize>) -> Result<ArcArray2<f32>, BackendError> {
        let first = rows.start - self.first_rows[id];
        Ok(self.download(id)?.slice_move(s![first..first + rows.len(), ..]))
    }

    /// The nodes that running node `id` reads.
    pub(super) fn inputs_of(&self, id: NodeId) -> Vec<NodeId> {
        let fused = self.stream.fused.get(&id).and_then(Option::as_ref);
        fused.map_or(&self.graph.nodes[id].inputs, |fused| &fused.inputs).clone()
    }

    /// Runs node `id` on `rows` of the run. The backend gets them as `steps`, and the reference as `joined`.
    pub(super) fn stream_node(
        &mut self,
        id: NodeId,
        rows: &Range<usize>,
        [steps, joined]: [&[PlannedStep]; 2],
    ) -> Result<Source, BackendError> {
        let (op, inputs) = (&self.graph.nodes[id].op, self.inputs_of(id));
        self.stream.latest = None;
        if let Some(result) = self.stream.ahead.remove(&id) {
            return Ok(self.hand_over(id, rows, result));
        }
        let (name, stages, kernel, second) = match self.stream.fused.remove(&id) {
            Some(None) => return Ok(Source::Fused),
            Some(Some(FusedKernel { fused, kernel, second, .. })) => {
                (fused_name(&fused).to_owned(), fused.stages(), Some(kernel), second)
            }
            None if matches!(op, Op::Input { .. }) => return Ok(Source::Caller),
            None => {
                let stage = Stage { op: op.clone(), inputs: (0..inputs.len()).collect() };
                (trial_name(op), vec![stage], None, None)
            }
        };
        let width = self.graph.nodes[id].width + second.map_or(0, |second| self.graph.nodes[second].width);
        let mut run =
            KernelRun { name, stages, inputs, own_rows: vec![false; rows.len()], ..KernelRun::default() };
        let has_kernel = self.try_backend(id, kernel, width, steps, &mut run)?;
        if run.own_rows.contains(&false) {
            self.complete(id, rows, joined, &run)?;
        }
        if let Some(second) = second {
            let (both, width) = (self.download(id)?, self.graph.nodes[id].width);
            self.set(id, both.slice(s![.., ..width]).to_shared());
            let (values, own_rows) = (both.slice(s![.., width..]).to_shared(), run.own_rows.clone());
            let result = SecondResult { kernel: run.name.clone(), rows: rows.clone(), values, own_rows };
            self.stream.ahead.insert(second, result);
            run.second = Some((second, both));
        }
        let source = source_of(&run.own_rows);
        self.stream.latest = has_kernel.then_some(run);
        Ok(source)
    }

    /// Offers the backend each step, and notes in `run` what it did. Says whether it has a kernel at all.
    fn try_backend(
        &mut self,
        id: NodeId,
        fused: Option<B::Kernel>,
        width: usize,
        steps: &[PlannedStep],
        run: &mut KernelRun,
    ) -> Result<bool, BackendError> {
        if self.stream.faulted.as_ref().is_some_and(|names| names.contains(&run.name)) {
            return Ok(true);
        }
        let op = &run.stages[run.stages.len() - 1].op;
        let kernel = fused.map_or_else(|| self.device.prepare(op), Ok);
        if matches!(kernel, Err(BackendError::Unsupported)) {
            self.filled_in.insert(op.name());
            return Ok(false);
        }
        let result = kernel.and_then(|kernel| {
            let inputs = self.node_inputs(id, &run.inputs, |it, input| it.device.needs(op, input))?;
            self.device.run(id, (op, &kernel, width), steps, &inputs, Some(&mut run.calls))?;
            // A backend that queues its work finds a fault only when it waits for the result.
            let is_watched = self.stream.faulted.is_some() && !run.calls.taken.is_empty();
            is_watched.then(|| self.download(id)).transpose()
        });
        match (result, &mut self.stream.faulted) {
            (Ok(_), _) => run.calls.taken.iter().for_each(|rows| run.own_rows[rows.clone()].fill(true)),
            // It cannot hold the op's tensors.
            (Err(BackendError::Unsupported), _) => {
                let declined = std::iter::once(0..run.own_rows.len()).collect();
                run.calls = Calls { declined, ..Calls::default() };
            }
            (Err(fault @ BackendError::Faulted { .. }), Some(names)) => {
                names.insert(run.name.clone());
                run.fault = Some(fault);
            }
            (Err(error), _) => return Err(error),
        }
        Ok(true)
    }

    /// Has the reference compute the rows of node `id` that the backend has not.
    ///
    /// It runs every step with a state of its own, so that nothing which the backend left can spoil its rows.
    fn complete(
        &mut self,
        id: NodeId,
        rows: &Range<usize>,
        steps: &[PlannedStep],
        run: &KernelRun,
    ) -> Result<(), BackendError> {
        let own = run.own_rows.contains(&true).then(|| self.download(id)).transpose()?;
        if let [Stage { op, .. }] = &run.stages[..] {
            let kernel = self.fallback.prepare(op)?;
            self.run_on_reference(id, &kernel, steps)?;
        } else {
            let values = self.run_stages(run, rows)?;
            self.set(id, values);
        }
        if let Some(own) = own {
            let mut values = self.download(id)?;
            for row in (0..rows.len()).filter(|&row| run.own_rows[row]) {
                values.row_mut(row).assign(&own.row(row));
            }
            self.set(id, values);
        }
        Ok(())
    }

    /// The reference's result for a fused kernel. No op of one reads a token or a position, so all rows make one call.
    fn run_stages(&mut self, run: &KernelRun, rows: &Range<usize>) -> Result<ArcArray2<f32>, BackendError> {
        let mut inputs = Vec::new();
        for &input in &run.inputs {
            let values = self.cut(input, rows)?;
            inputs.push((row_major(&values).into_owned(), Layout::of_rows(0..rows.len(), values.ncols())));
        }
        let call = Call {
            tokens: &vec![0; rows.len()],
            start: 0,
            segments: &[],
            inputs: inputs.iter().map(|(buffer, layout)| View { buffer, layout: *layout }).collect(),
            state: Vec::new(),
            output: ViewMut { buffer: &mut Vec::new(), layout: Layout::of_rows(0..0, 0) },
        };
        fill_in(&mut Cpu, &run.stages, self.precision(), call)
    }

    /// Gives node `id` its `rows` of a `result` that an earlier node's kernel computed.
    fn hand_over(&mut self, id: NodeId, rows: &Range<usize>, result: SecondResult) -> Source {
        let part = rows.start - result.rows.start..rows.end - result.rows.start;
        self.set(id, result.values.slice(s![part.clone(), ..]).to_shared());
        let (name, own_rows) = (result.kernel.clone(), result.own_rows[part].to_vec());
        let source = source_of(&own_rows);
        self.stream.latest = Some(KernelRun { name, own_rows, ..KernelRun::default() });
        // The head takes its rows in batches.
        self.stream.ahead.extend((rows.end < result.rows.end).then_some((id, result)));
        source
    }
}

fn source_of(own_rows: &[bool]) -> Source {
    if own_rows.contains(&true) { Source::Backend } else { Source::Reference }
}
