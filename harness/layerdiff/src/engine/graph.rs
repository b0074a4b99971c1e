//! A backend and a model as one engine.

use layerdiff_core::{Backend, Precision, Step};
use layerdiff_model::Model;
use layerdiff_trace::logits::LOGITS;

use super::{Engine, EngineError, EngineInfo, StepPath, StepRequest, Tap, Walk};
use crate::input::windows;

const LOAD: &str = "load";
const WARM_UP: &str = "warm-up";
/// Past the first size of the caches, so that they grow.
const WARM_UP_TOKENS: usize = 65;

/// Runs a [`Model`] on a [`Backend`], with the whole model on the device.
///
/// Every path runs the same ops. Its set-up steps are `load`, which prepares every kernel again, and `warm-up`.
/// Its memory is that of its KV caches and recurrent states.
pub struct GraphEngine<'a, B: Backend> {
    walk: Walk<'a, B>,
    position: usize,
}

impl<'a, B: Backend> GraphEngine<'a, B> {
    /// Loads `model`, for activations of `precision`.
    pub fn new(model: &'a Model, backend: B, precision: Precision) -> Result<Self, EngineError> {
        let walk = Walk::new(model.graph(), backend, precision)?;
        if !walk.has_own_kernel() {
            return Err(EngineError::Failed(
                "the backend has a kernel for none of this model's ops".to_owned(),
            ));
        }
        Ok(Self { walk, position: 0 })
    }
}

impl<B: Backend> Engine for GraphEngine<'_, B> {
    fn describe(&self) -> EngineInfo {
        EngineInfo {
            name: self.walk.backend().describe().to_string(),
            vocabulary: self.walk.graph.vocabulary,
            precision: self.walk.precision,
            window: windows(self.walk.graph).max(),
            actions: vec![LOAD.to_owned(), WARM_UP.to_owned()],
            filled_in: self.walk.filled_in(),
            ..EngineInfo::default()
        }
    }

    fn is_gpu(&self) -> Option<bool> {
        self.walk.backend().is_gpu()
    }

    fn step(&mut self, request: &StepRequest) -> Result<Vec<Tap>, EngineError> {
        let (nodes, width) = (&self.walk.graph.nodes, request.tokens.len());
        let (step, mut taps) = (Step { tokens: request.tokens.to_vec(), start: self.position }, Vec::new());
        for (id, node) in nodes.iter().enumerate() {
            self.walk.run(id..id + 1, &step)?;
            self.walk.release_inputs(id);
            if id + 1 == nodes.len() {
                let rows = if request.path == StepPath::Prefill { request.taps.max(1) } else { width };
                taps.push(self.walk.tap(id, LOGITS, rows));
            } else if request.taps > 0 {
                taps.push(self.walk.tap(id, node.name(), request.taps));
            }
        }
        self.position += width;
        Ok(taps)
    }

    /// The old state stays in the buffers, where a backend must not read it.
    fn reset(&mut self) -> Result<(), EngineError> {
        self.position = 0;
        Ok(())
    }

    /// Nothing needs saving: a KV cache is cut short, and recurrent state is computed again.
    fn snapshot(&mut self) -> Result<(), EngineError> {
        Ok(())
    }

    fn rollback(&mut self, position: usize) -> Result<usize, EngineError> {
        self.position = self.position.min(position);
        Ok(self.position)
    }

    fn action(&mut self, name: &str) -> Result<(), EngineError> {
        match name {
            LOAD => self.walk.load(),
            WARM_UP => {
                let tokens = &[0; WARM_UP_TOKENS];
                self.step(&StepRequest { tokens, start: self.position, path: StepPath::Prefill, taps: 0 })?;
                self.reset()
            }
            _ => Err(EngineError::Unsupported),
        }
    }

    fn memory(&mut self) -> Result<u64, EngineError> {
        Ok(self.walk.state_size() as u64)
    }
}
