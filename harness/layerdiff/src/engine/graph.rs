//! A backend and a model as one engine.

use layerdiff_core::{Append, Backend, Precision};
use layerdiff_model::{Model, NodeId};
use layerdiff_trace::logits::LOGITS;
use ndarray::s;

use super::{BatchRequest, Engine, EngineError, EngineInfo, StepPath, StepRequest, Tap};
use crate::Error;
use crate::executor::{Executor, Policy, row_major};
use crate::input::key_limits;

/// Caches start this small, and double as they fill.
pub(crate) const FIRST_CAPACITY: usize = 64;
/// The sequences that it holds at once.
const SLOTS: usize = 64;
const LOAD: &str = "load";
const WARM_UP: &str = "warm-up";
/// Past the first size of the caches, so that they grow.
const WARM_UP_TOKENS: usize = FIRST_CAPACITY + 1;

/// Runs a [`Model`] on a [`Backend`], with the whole model on the device.
///
/// Every path runs the same ops. Its set-up steps are `load`, which prepares every kernel again, and `warm-up`.
/// Its memory is that of its KV caches and recurrent states.
pub struct GraphEngine<'a, B: Backend> {
    executor: Executor<'a, B>,
    position: usize,
}

impl<'a, B: Backend> GraphEngine<'a, B> {
    /// Loads `model`, for activations of `precision`.
    pub fn new(model: &'a Model, backend: B, precision: Precision) -> Result<Self, EngineError> {
        let mut executor = Executor::new(model.graph(), backend, precision, Policy::Keep, FIRST_CAPACITY);
        executor.load().map_err(failed)?;
        let engine = Self { executor, position: 0 };
        engine.check_runs_anything().map(|()| engine)
    }

    /// Runs one step, and gives so many last rows of each tap and of the logits.
    fn run(
        &mut self,
        tokens: &[u32],
        appends: &[Append],
        [rows, logits]: [usize; 2],
    ) -> Result<Vec<Tap>, EngineError> {
        let mut taps = Vec::new();
        let result = self.executor.step((tokens, appends), tokens.len(), &mut |executor, id, _| {
            let rows = if id == executor.graph.output() { logits } else { rows };
            taps.extend((rows > 0).then(|| tap(executor, id, rows)).transpose()?);
            Ok(())
        });
        result.map_err(failed)?;
        self.check_runs_anything().map(|()| taps)
    }

    /// An engine in which the reference runs every op would pass any check.
    fn check_runs_anything(&self) -> Result<(), EngineError> {
        let idle = || {
            EngineError::Failed("the backend has a kernel for none of this model's ops, or declines them; an engine runs no fused kernel".to_owned())
        };
        self.executor.has_own_kernel().then_some(()).ok_or_else(idle)
    }
}

impl<B: Backend> Engine for GraphEngine<'_, B> {
    fn describe(&self) -> EngineInfo {
        EngineInfo {
            name: self.executor.backend().describe().to_string(),
            vocabulary: self.executor.graph.vocabulary,
            precision: self.executor.precision(),
            window: key_limits(self.executor.graph).map(|(length, ..)| length).max(),
            slots: SLOTS,
            actions: vec![LOAD.to_owned(), WARM_UP.to_owned()],
            allow: self.executor.backend().roundings(),
            filled_in: self.executor.filled_in(),
        }
    }

    fn is_gpu(&self) -> Option<bool> {
        self.executor.backend().is_gpu()
    }

    fn backend_name(&self) -> Option<String> {
        Some(self.executor.backend().describe().name)
    }

    fn step(&mut self, request: &StepRequest) -> Result<Vec<Tap>, EngineError> {
        let width = request.tokens.len();
        let logits = if request.path == StepPath::Prefill { request.taps.max(1) } else { width };
        let taps =
            self.run(request.tokens, &[Append::to(0, self.position, width)], [request.taps, logits])?;
        self.position += width;
        Ok(taps)
    }

    fn batch(&mut self, &BatchRequest { tokens, sequences }: &BatchRequest) -> Result<Vec<Tap>, EngineError> {
        if sequences.iter().map(|append| append.length).sum::<usize>() != tokens.len() {
            return Err(EngineError::Failed(
                "the sequences of a batch must take all of its tokens".to_owned(),
            ));
        }
        self.run(tokens, sequences, [tokens.len(); 2])
    }

    fn free(&mut self, slot: usize) -> Result<(), EngineError> {
        self.executor.free(slot);
        Ok(())
    }

    /// The old state stays in the buffers, where a backend must not read it.
    fn reset(&mut self) -> Result<(), EngineError> {
        self.position = 0;
        self.executor.free_all();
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
            LOAD => self.executor.load().map_err(failed),
            WARM_UP => {
                let tokens = &[0; WARM_UP_TOKENS];
                self.step(&StepRequest { tokens, start: self.position, path: StepPath::Prefill, taps: 0 })?;
                self.reset()
            }
            _ => Err(EngineError::Unsupported),
        }
    }

    fn memory(&mut self) -> Result<u64, EngineError> {
        let sizes = self.executor.graph.nodes.iter().map(|node| {
            let precision = node.op.state_precision(self.executor.precision());
            node.op.state_lengths(self.executor.capacity()).iter().sum::<usize>() * precision.size()
        });
        Ok(sizes.sum::<usize>() as u64)
    }
}

/// The last `rows` rows of a node that has just run. The graph's last node gives the logits.
pub(crate) fn tap<B: Backend>(executor: &mut Executor<B>, id: NodeId, rows: usize) -> Result<Tap, Error> {
    let (values, nodes) = (executor.output(id)?, &executor.graph.nodes);
    let last = values.slice(s![values.nrows().saturating_sub(rows).., ..]);
    let name = if id == executor.graph.output() { LOGITS } else { nodes[id].name() };
    let precision = nodes[id].op.output_precision(executor.precision());
    Ok(Tap::new(name, last.nrows(), precision, &row_major(&last)))
}

pub(crate) fn failed(error: Error) -> EngineError {
    EngineError::Failed(error.to_string())
}
