//! A model's run on a backend, in which every node's output is read back and a fault may be planted.

use std::collections::BTreeMap;

use layerdiff_core::{Backend, Schedule};
use layerdiff_judge::{Neighbour, OpRun};
use layerdiff_model::NodeId;
use ndarray::ArcArray2;

use super::Injection;
use crate::Error;
use crate::executor::{Batch, Executor, Source};

pub(crate) struct BackendRun<'a, B: Backend> {
    pub executor: Executor<'a, B>,
    /// Whether the backend may fuse ops, whose inner results can then not be read.
    pub may_fuse: bool,
    /// The fault that is still to be planted.
    injection: Option<&'a Injection>,
    /// Until then, the outputs that a mistake may read, be they the op's inputs or not.
    earlier: BTreeMap<NodeId, ArcArray2<f32>>,
}

impl<'a, B: Backend> BackendRun<'a, B> {
    pub fn new(executor: Executor<'a, B>, injection: Option<&'a Injection>) -> Self {
        Self { executor, may_fuse: false, injection, earlier: BTreeMap::new() }
    }

    /// The source and the output of each node of `batch`. A [fused](Source::Fused) node's output is empty.
    pub fn outputs(
        &mut self,
        batch: &Batch,
        schedule: &Schedule,
    ) -> Result<Vec<(Source, ArcArray2<f32>)>, Error> {
        let Self { executor, may_fuse, injection, earlier } = self;
        let (graph, block, mut outputs) = (executor.graph, batch.block, Vec::new());
        // A fault is planted in one op, which must then run on its own.
        if *may_fuse && !injection.is_some_and(|injection| injection.is_in(block)) {
            executor.fuse(block)?;
        }
        executor.run(batch, schedule, &mut |executor, id, mut source| {
            if source == Source::Fused {
                outputs.push((source, ArcArray2::default((0, 0))));
                return Ok(());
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
                }
            }
            earlier.extend(injection.map(|_| (id, values.clone())));
            outputs.push((source, values));
            Ok(())
        })?;
        earlier.retain(|&id, _| graph.is_kept_after(id, block));
        match injection.filter(|injection| injection.is_in(block)) {
            Some(injection) => Err(injection.without_effect()),
            None => Ok(outputs),
        }
    }
}
