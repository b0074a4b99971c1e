//! A model's run on a backend, in which every node's output is read back and a fault may be planted.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Backend, Schedule};
use layerdiff_judge::{Neighbour, OpRun};
use layerdiff_model::NodeId;
use ndarray::ArcArray2;

use super::Injection;
use super::kernel_faults::KernelFaults;
use super::usage::Usage;
use crate::Error;
use crate::executor::{Batch, Executor, Source};

/// What a node gave. The `values` of a [fused](Source::Fused) one are empty.
pub(crate) struct NodeOutput {
    pub source: Source,
    pub values: ArcArray2<f32>,
    /// Whether the backend computed each row.
    pub own_rows: Vec<bool>,
}

pub(crate) struct BackendRun<'a, B: Backend> {
    pub executor: Executor<'a, B>,
    pub usage: Usage,
    /// Only a run that is judged has these. Only there may the backend fuse ops, and is its fault no error.
    pub(super) kernel_faults: Option<KernelFaults<'a>>,
    /// The fault that is still to be planted.
    injection: Option<&'a Injection>,
    /// Until then, the outputs that a mistake may read, be they the op's inputs or not.
    earlier: BTreeMap<NodeId, ArcArray2<f32>>,
}

impl<'a, B: Backend> BackendRun<'a, B> {
    pub fn new(executor: Executor<'a, B>, injection: Option<&'a Injection>) -> Self {
        Self { executor, usage: Usage::default(), kernel_faults: None, injection, earlier: BTreeMap::new() }
    }

    /// The kinds of op for which the backend has no kernel, or one that declined every call.
    pub fn filled_in(&self) -> Vec<&'static str> {
        BTreeSet::from_iter(self.executor.filled_in().into_iter().chain(self.usage.idle_ops()))
            .into_iter()
            .collect()
    }

    /// The output of each node of `batch`.
    pub fn outputs(&mut self, batch: &Batch, schedule: &Schedule) -> Result<Vec<NodeOutput>, Error> {
        let Self { executor, usage, kernel_faults, injection, earlier } = self;
        let (graph, block, mut outputs) = (executor.graph, batch.block, Vec::new());
        // A fault is planted in one op, which must then run on its own.
        if kernel_faults.is_some() && !injection.is_some_and(|injection| injection.is_in(block)) {
            executor.fuse(block)?;
        }
        executor.run(batch, schedule, &mut |executor, id, mut source| {
            if source == Source::Fused {
                outputs.push(NodeOutput { source, values: ArcArray2::default((0, 0)), own_rows: Vec::new() });
                return Ok(());
            }
            let mut own_rows = vec![false; batch.rows.len()];
            if let Some(run) = executor.take_kernel_run() {
                usage.add(id, &run);
                if let Some(faults) =
                    kernel_faults.as_mut().filter(|_| run.fault.is_some() || run.second.is_some())
                {
                    faults.add(id, batch, &run, executor.rows_of(&run.inputs, &batch.rows)?);
                }
                own_rows = run.own_rows;
            }
            let (node, mut values) = (&graph.nodes[id], executor.output(id)?);
            if let Some(fault) = injection.filter(|injection| injection.may_change(node, block)) {
                let inputs = Vec::from_iter(node.inputs.iter().map(|input| earlier[input].clone()));
                let run = OpRun { op: &node.op, schedule, inputs: &inputs, precision: executor.precision() };
                let named = |(&id, values): (&NodeId, &ArcArray2<f32>)| Neighbour {
                    name: graph.nodes[id].name().to_owned(),
                    values: values.clone(),
                };
                let bias = Neighbour::router_bias(graph, id, values.nrows());
                let neighbours = Vec::from_iter(earlier.iter().map(named).chain(bias));
                if let Some(wrong) = run.with_mistake(fault.mistake(), &neighbours) {
                    (values, source, *injection) = (wrong.into_shared(), Source::Backend, None);
                    executor.set(id, values.clone());
                    own_rows.fill(true);
                }
            }
            earlier.extend(injection.map(|_| (id, values.clone())));
            outputs.push(NodeOutput { source, values, own_rows });
            Ok(())
        })?;
        earlier.retain(|&id, _| graph.is_kept_after(id, block));
        match injection.filter(|injection| injection.is_in(block)) {
            Some(injection) => Err(injection.without_effect()),
            None => Ok(outputs),
        }
    }
}
