//! Runs a graph on a backend, block by block.
//!
//! The tokens are known ahead, so each op runs for all steps before the next op starts. A model's weights
//! then pass through the device once, and only one block's activations are held.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Backend, BackendError, Description, Precision, Schedule};
use layerdiff_cpu::Cpu;
use layerdiff_judge::{Neighbour, OpRun};
use layerdiff_model::{Block, Graph, NodeId};
use ndarray::{ArcArray2, s};

use crate::batch::Batch;
use crate::fusion::{Claim, claims};
use crate::lane::{Lane, Value};
use crate::{Error, Injection};

/// A node's output over all steps.
pub(crate) struct Output {
    pub values: ArcArray2<f32>,
    /// Whether the reference gave it, because the backend has no kernel for the op.
    pub is_filled_in: bool,
    /// Whether it stayed inside a fused kernel. Then there are no values.
    pub is_fused: bool,
}

pub(crate) struct Runner<'a, B: Backend> {
    graph: &'a Graph,
    precision: Precision,
    lane: Lane<B>,
    fallback: Lane<Cpu>,
    values: BTreeMap<NodeId, ArcArray2<f32>>,
    may_fuse: bool,
    /// The fault that is still to be planted.
    injection: Option<&'a Injection>,
    /// The kinds of op that the reference has filled in.
    pub filled_in: BTreeSet<&'static str>,
}

impl<'a, B: Backend> Runner<'a, B> {
    /// A runner whose caches have room for `positions` positions.
    pub fn new(
        graph: &'a Graph,
        backend: B,
        precision: Precision,
        positions: usize,
        injection: Option<&'a Injection>,
    ) -> Self {
        let (lane, fallback) =
            (Lane::new(backend, precision, positions), Lane::new(Cpu, precision, positions));
        Self {
            graph,
            precision,
            lane,
            fallback,
            values: BTreeMap::new(),
            may_fuse: false,
            injection,
            filled_in: BTreeSet::new(),
        }
    }

    pub fn describe(&self) -> Description {
        self.lane.backend.describe()
    }

    /// Lets the backend claim runs of ops as fused kernels, whose inner nodes then have no output.
    pub fn fusing(self) -> Self {
        Self { may_fuse: true, ..self }
    }

    /// The output of each node of `batch`. Batches must run in order, with the same schedule.
    pub fn block(&mut self, batch: &Batch, schedule: &Schedule) -> Result<Vec<Output>, Error> {
        let (block, steps) = (batch.block, batch.steps(schedule));
        let whole = (batch.rows.len() < schedule.rows()).then(|| self.values.clone());
        if whole.is_some() {
            for (&id, values) in &mut self.values {
                *values = values.slice(s![batch.rows.clone(), ..]).to_shared();
                self.lane.forget(id);
                self.fallback.forget(id);
            }
        }
        let mut fused = BTreeMap::new();
        // A fault is planted in one op, which must then run on its own.
        if self.may_fuse && !self.injection.is_some_and(|injection| injection.is_due(block)) {
            let found = claims(self.graph, block, &mut self.lane.backend, self.precision);
            fused = found.map_err(|cause| self.failure(block.output(), cause))?;
        }
        let run = |id| match fused.remove(&id) {
            Some(claim) => self.fused_node(id, claim, &steps),
            None => self.node(block, id, &steps),
        };
        let outputs = block.nodes.clone().map(run).collect::<Result<_, _>>()?;
        if let Some(injection) = self.injection.filter(|injection| injection.is_due(block)) {
            return Err(injection.without_effect());
        }
        self.values.retain(|&id, _| {
            let is_needed = self.graph.is_kept_after(id, block);
            if !is_needed {
                self.lane.forget(id);
                self.fallback.forget(id);
            }
            is_needed
        });
        self.values.extend(whole.filter(|_| batch.rows.end < schedule.rows()).unwrap_or_default());
        Ok(outputs)
    }

    /// Frees what the devices hold for node `id` alone.
    fn release(&mut self, id: NodeId) {
        for &tensor in self.graph.nodes[id].inputs.iter().chain([&id]) {
            if self.graph.last_reader(tensor) <= Some(id) {
                self.lane.forget(tensor);
                self.fallback.forget(tensor);
            }
        }
        self.lane.forget_state(id);
        self.fallback.forget_state(id);
    }

    fn failure(&self, id: NodeId, cause: BackendError) -> Error {
        Error::Backend {
            backend: self.describe().to_string(),
            tap: self.graph.nodes[id].name().to_owned(),
            cause,
        }
    }

    fn fused_node(
        &mut self,
        id: NodeId,
        claim: Claim<B::Kernel>,
        schedule: &Schedule,
    ) -> Result<Output, Error> {
        let Claim::Output(kernel, inputs) = claim else {
            return Ok(Output { values: ArcArray2::default((0, 0)), is_filled_in: false, is_fused: true });
        };
        let node = &self.graph.nodes[id];
        let inputs: Vec<Value> = inputs.iter().map(|&input| (input, &self.values[&input])).collect();
        let result = self.lane.run_kernel(id, (&node.op, &kernel, node.width), schedule, &inputs);
        let values = result.map_err(|cause| self.failure(id, cause))?;
        self.values.insert(id, values.clone());
        Ok(Output { values, is_filled_in: false, is_fused: false })
    }

    fn node(&mut self, block: &Block, id: NodeId, schedule: &Schedule) -> Result<Output, Error> {
        let node = &self.graph.nodes[id];
        let inputs: Vec<Value> = node.inputs.iter().map(|&input| (input, &self.values[&input])).collect();
        let mut result = self.lane.run(id, &node.op, schedule, &inputs);
        let mut is_filled_in = result == Err(BackendError::Unsupported);
        if is_filled_in {
            self.filled_in.insert(node.op.name());
            result = self.fallback.run(id, &node.op, schedule, &inputs);
        }
        let mut values = result.map_err(|cause| self.failure(id, cause))?;

        if let Some(injection) = self.injection.filter(|injection| injection.may_strike(node, block)) {
            let inputs: Vec<_> = inputs.iter().map(|(_, values)| (*values).clone()).collect();
            let run = OpRun { op: &node.op, schedule, inputs: &inputs, precision: self.precision };
            let named = |(&id, values): (&NodeId, &ArcArray2<f32>)| Neighbour {
                name: self.graph.nodes[id].name().to_owned(),
                values: values.clone(),
            };
            if let Some(wrong) =
                run.with_mistake(injection.mistake(), &Vec::from_iter(self.values.iter().map(named)))
            {
                (values, is_filled_in, self.injection) = (wrong.into_shared(), false, None);
                self.lane.forget(id);
                self.fallback.forget(id);
            }
        }
        self.release(id);
        self.values.insert(id, values.clone());
        Ok(Output { values, is_filled_in, is_fused: false })
    }
}
