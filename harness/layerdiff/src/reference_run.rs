//! The reference's own run in f32, from the tokens alone. Drift is measured against it, and it generates tokens.

use std::collections::BTreeMap;

use layerdiff_core::{Backend, BackendError, Precision, Schedule};
use layerdiff_cpu::Cpu;
use layerdiff_model::{Graph, NodeId};
use ndarray::{ArcArray2, Array2, s};

use crate::Error;
use crate::batch::Batch;
use crate::lane::Lane;

pub(crate) struct ReferenceRun<'a> {
    graph: &'a Graph,
    /// For the ops that have state. The others need no buffers, which would cost several copies of each tensor.
    lane: Lane<Cpu>,
    /// The outputs that later nodes read.
    values: BTreeMap<NodeId, ArcArray2<f32>>,
    is_resumable: bool,
}

impl<'a> ReferenceRun<'a> {
    /// A run whose caches have room for `positions` positions.
    pub fn new(graph: &'a Graph, positions: usize) -> Self {
        let lane = Lane::new(Cpu, Precision::F32, positions);
        Self { graph, lane, values: BTreeMap::new(), is_resumable: false }
    }

    /// Keeps caches and recurrent states, so that the graph can run again on later steps.
    pub fn resumable(self) -> Self {
        Self { is_resumable: true, ..self }
    }

    /// The output of the batch's block. Batches must run in order, with the same schedule.
    pub fn block(&mut self, batch: &Batch, schedule: &Schedule) -> Result<ArcArray2<f32>, Error> {
        let (steps, mut output) = (batch.steps(schedule), ArcArray2::default((0, 0)));
        for id in batch.block.nodes.clone() {
            let node = &self.graph.nodes[id];
            let result = if node.op.has_history() {
                self.with_state(id, &steps)
            } else {
                Ok(self.plain(id, batch, &steps))
            };
            let failed = |cause| Error::Backend {
                backend: Cpu.describe().to_string(),
                tap: node.name().to_owned(),
                cause,
            };
            output = result.map_err(failed)?;
            self.values.insert(id, output.clone());

            let is_read_again = |input: NodeId| {
                let has_more_rows = input < batch.block.nodes.start && batch.rows.end < schedule.rows();
                has_more_rows || self.graph.last_reader(input) > Some(id)
            };
            for input in node.inputs.iter().chain([&id]).filter(|&&input| !is_read_again(input)) {
                self.values.remove(input);
            }
        }
        Ok(output)
    }

    fn with_state(&mut self, id: NodeId, steps: &Schedule) -> Result<ArcArray2<f32>, BackendError> {
        let node = &self.graph.nodes[id];
        let inputs = Vec::from_iter(node.inputs.iter().map(|&input| (input, &self.values[&input])));
        let output = self.lane.run(id, &node.op, steps, &inputs);
        node.inputs.iter().chain([&id]).for_each(|&tensor| self.lane.forget(tensor));
        if !self.is_resumable {
            self.lane.forget_state(id);
        }
        output
    }

    fn plain(&self, id: NodeId, batch: &Batch, steps: &Schedule) -> ArcArray2<f32> {
        let node = &self.graph.nodes[id];
        let mut output = Array2::zeros((steps.rows(), node.width));
        for (step, rows) in steps.spans() {
            let input = |input: &NodeId| {
                // Earlier blocks ran on all rows.
                let first = if *input < batch.block.nodes.start { batch.rows.start } else { 0 };
                self.values[input].slice(s![first + rows.start..first + rows.end, ..])
            };
            let inputs = Vec::from_iter(node.inputs.iter().map(input));
            layerdiff_cpu::fast::apply(
                &node.op,
                &step.tokens,
                step.start,
                &inputs,
                output.slice_mut(s![rows, ..]),
            );
        }
        output.into_shared()
    }
}
