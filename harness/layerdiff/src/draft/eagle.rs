//! Runs an EAGLE-3 head on a backend.

use layerdiff_core::{Backend, Precision, Schedule, Step};
use layerdiff_model::{Eagle3, NodeId};
use ndarray::{ArcArray2, ArrayView2, Axis, concatenate, s};

use super::{Draft, Drafter, common_start};
use crate::engine::graph::{FIRST_CAPACITY, failed, tap};
use crate::executor::{Batch, Executor, Policy};
use crate::{EngineError, Error, Tap};

/// Drafts with an [`Eagle3`] head. Its position `p` takes the target's features at `p` and the token at `p + 1`.
pub struct EagleDrafter<'a, B: Backend> {
    head: &'a Eagle3,
    executor: Executor<'a, B>,
    /// Each node's latest output.
    outputs: Vec<ArcArray2<f32>>,
    /// Those of the step that is under way.
    taps: Vec<Tap>,
    /// The tokens of the last call. The cache's rows past theirs came from guessed features.
    seen: Vec<u32>,
}

impl<'a, B: Backend> EagleDrafter<'a, B> {
    /// Loads `head`, for activations of `precision`.
    pub fn new(head: &'a Eagle3, backend: B, precision: Precision) -> Result<Self, EngineError> {
        let mut executor = Executor::new(&head.graph, backend, precision, Policy::Keep, FIRST_CAPACITY);
        executor.load().map_err(failed)?;
        let outputs = vec![ArcArray2::default((0, 0)); head.graph.nodes.len()];
        Ok(Self { head, executor, outputs, taps: Vec::new(), seen: Vec::new() })
    }

    /// Runs one of the head's blocks on its `input`, and adds a tap for each node.
    fn block(&mut self, index: usize, input: ArcArray2<f32>, step: &Step) -> Result<NodeId, Error> {
        let (block, schedule) = (&self.head.graph.blocks[index], Schedule { steps: vec![step.clone()] });
        let precision = self.executor.precision();
        self.executor.set(block.nodes.start, input.mapv_into(|value| precision.round(value)));
        self.executor.run(&Batch::whole(block, &schedule), &schedule, &mut |executor, id, _| {
            self.outputs[id] = executor.output(id)?;
            self.taps.push(tap(executor, id, step.tokens.len())?);
            Ok(())
        })?;
        Ok(block.output())
    }

    /// Runs the layer and the head on the output of node `state`, and gives all taps of the step.
    fn layer(&mut self, state: NodeId, step: &Step) -> Result<Vec<Tap>, Error> {
        let last_rows = self.outputs[state].slice(s![-(step.tokens.len() as isize).., ..]).to_shared();
        self.block(1, last_rows, step)?;
        let halves = self.head.halves.map(|half| self.outputs[half].view());
        let joined = concatenate(Axis(1), &halves).expect("both have a row for each token");
        self.block(2, joined.into_shared(), step)?;
        Ok(std::mem::take(&mut self.taps))
    }
}

impl<B: Backend> Drafter for EagleDrafter<'_, B> {
    fn name(&self) -> String {
        "EAGLE-3".to_owned()
    }

    fn captures(&self) -> &[String] {
        &self.head.captures
    }

    fn draft(&mut self, tokens: &[u32], features: ArrayView2<f32>, count: usize) -> Result<Draft, Error> {
        let (head, mut draft) = (self.head, Draft::default());
        let expected = (tokens.len().saturating_sub(1), head.graph.nodes[0].width);
        if features.dim() != expected || expected.0 == 0 {
            let problem = format!("its features have the shape {:?}, and not {expected:?}", features.dim());
            return Err(Error::UnfitDrafter { drafter: self.name(), problem });
        }
        let start = common_start(&self.seen, &tokens[..expected.0]).saturating_sub(1);
        self.seen = tokens.to_vec();
        let mut step = Schedule::starting_at([(start, &tokens[start + 1..])]).steps.remove(0);
        self.taps.clear();
        let fused = self.block(0, features.slice(s![start.., ..]).to_shared(), &step)?;
        let mut taps = self.layer(fused, &step)?;

        while let Some(token) = draft.advance(taps, count, |index| head.target_ids[index as usize]) {
            step = Schedule::starting_at([(step.end(), [token])]).steps.remove(0);
            taps = self.layer(head.output, &step)?;
        }
        Ok(draft)
    }
}
