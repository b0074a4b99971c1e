//! Runs an EAGLE-3 head on a backend.

use std::ops::Range;

use layerdiff_core::{Backend, Precision, Step};
use layerdiff_model::{Eagle3, NodeId};
use layerdiff_trace::logits::LOGITS;
use ndarray::{ArcArray2, ArrayView2, Axis, concatenate, s};

use super::{Draft, Drafter, common_start};
use crate::engine::Walk;
use crate::{EngineError, Error, Tap};

/// Drafts with an [`Eagle3`] head. Its position `p` takes the target's features at `p` and the token at `p + 1`.
pub struct EagleDrafter<'a, B: Backend> {
    head: &'a Eagle3,
    walk: Walk<'a, B>,
    /// The tokens of the last call. The cache's rows past theirs came from guessed features.
    seen: Vec<u32>,
}

impl<'a, B: Backend> EagleDrafter<'a, B> {
    /// Loads `head`, for activations of `precision`.
    pub fn new(head: &'a Eagle3, backend: B, precision: Precision) -> Result<Self, EngineError> {
        Ok(Self { head, walk: Walk::new(&head.graph, backend, precision)?, seen: Vec::new() })
    }

    fn block(
        &mut self,
        index: usize,
        given: ArcArray2<f32>,
        step: &Step,
    ) -> Result<Range<NodeId>, EngineError> {
        let nodes = self.head.graph.blocks[index].nodes.clone();
        self.walk.give(nodes.start, given);
        self.walk.run(nodes.clone(), step).map(|()| nodes)
    }

    /// Runs the layer and the head on a hidden state, and gives the taps from the node `first` on.
    fn layer(&mut self, state: ArcArray2<f32>, step: &Step, first: NodeId) -> Result<Vec<Tap>, EngineError> {
        self.block(1, state, step)?;
        let halves = self.head.halves.map(|half| self.walk.values[half].view());
        let joined = concatenate(Axis(1), &halves).expect("both have a row for each token");
        let last = self.block(2, joined.into_shared(), step)?.end - 1;
        let name = |id: NodeId| if id == last { LOGITS } else { self.head.graph.nodes[id].name() };
        Ok((first..=last).map(|id| self.walk.tap(id, name(id), step.tokens.len())).collect())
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
        let mut step = Step { tokens: tokens[start + 1..].to_vec(), start };
        let fused = self.block(0, features.slice(s![start.., ..]).to_shared(), &step)?;
        let mut taps = self.layer(self.walk.values[fused.end - 1].clone(), &step, 0)?;

        while let Some(index) = draft.best(taps).filter(|_| count > 0) {
            draft.tokens.push(head.target_ids[index as usize]);
            if draft.tokens.len() == count {
                break;
            }
            step = Step { tokens: vec![head.target_ids[index as usize]], start: step.positions().end };
            let state = self.walk.values[head.output].slice(s![-1.., ..]).to_shared();
            taps = self.layer(state, &step, fused.end)?;
        }
        Ok(draft)
    }
}
