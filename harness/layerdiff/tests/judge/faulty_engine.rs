//! The cpu backend as an engine, with one fault that no single forward pass shows.

use std::cell::Cell;
use std::rc::Rc;

use layerdiff::{
    Backend, BackendError, BatchRequest, Call, Cpu, Description, Engine, EngineError, EngineInfo, Error,
    GraphEngine, Model, Op, Precision, StepPath, StepRequest, Tap, View, ViewMut,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plant {
    Nothing,
    /// From width 2, the second `down_proj` is one ulp off.
    Ulp,
    /// In a wide step past position 0, it is 3% too large.
    Scaled,
    /// The verify path rotates for the next position.
    VerifyPath,
    /// The decode path does.
    DecodePath,
    /// A wide step past position 0 sees only its own keys.
    Mask,
    /// Attention gives NaN there.
    Nan,
    /// It does so from width 12.
    WideNan,
    /// A rollback leaves recurrent state as it is.
    Recurrent,
    /// `warm-up` leaves its tokens in the cache.
    DirtyCache,
    /// The head's weights are lost once both `pack` and `tune` have run.
    TwoSteps,
    /// One element of a matmul changes on every run.
    Race,
    NoRollback,
    /// After a snapshot, the second `down_proj` is twice as large.
    Snapshot,
    /// It is not ready before `load` and `pack`, and `tune` loses the head's weights.
    NeedsTwo,
    /// It gives only logits, with token 0 at −1e9. Those of a verify step are 10% too large.
    MaskedLogits,
    /// Tokens 0 and 1 lead by one ulp in turn: the latter once its own loop has run.
    Tie,
    /// Its own loop takes the token after the best one.
    Generate,
    /// RoPE is one position off in a batch of several sequences.
    Beside,
    /// It is in a late slot.
    Slot,
    /// It is in a batch in which a sequence forks.
    Fork,
    /// It is once the first slot has been freed.
    Freed,
}

/// What the engine tells its backend.
#[derive(Default)]
struct Signals {
    path: Cell<Option<StepPath>>,
    has_snapshot: Cell<bool>,
    has_generated: Cell<bool>,
    loaded: Cell<bool>,
    has_rolled_back: Cell<bool>,
    packed: Cell<bool>,
    tuned: Cell<bool>,
    has_freed: Cell<bool>,
    is_batch_wrong: Cell<bool>,
    runs: Cell<u32>,
}

struct Faulty(Plant, Rc<Signals>);

impl Backend for Faulty {
    type Buffer = Vec<f32>;
    type Kernel = (Op, Precision, <Cpu as Backend>::Kernel);

    fn describe(&self) -> Description {
        Cpu.describe()
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        Ok((op.clone(), precision, Cpu.prepare(op, precision)?))
    }

    fn upload(&mut self, values: &[f32], precision: Precision) -> Result<Vec<f32>, BackendError> {
        Cpu.upload(values, precision)
    }

    fn run(
        &mut self,
        (op, precision, kernel): &Self::Kernel,
        call: Call<'_, Vec<f32>>,
    ) -> Result<(), BackendError> {
        let (Self(plant, signals), Call { tokens, start, segments, inputs, state, output }) = (&*self, call);
        let ViewMut { buffer, layout } = output;
        let mut run = |start, state| {
            let inputs =
                inputs.iter().map(|view| View { buffer: view.buffer, layout: view.layout }).collect();
            Cpu.run(
                kernel,
                Call {
                    tokens,
                    start,
                    segments,
                    inputs,
                    state,
                    output: ViewMut { buffer: &mut *buffer, layout },
                },
            )
        };
        let is_wide_and_late = matches!(op, Op::Attention(_)) && tokens.len() > 1 && start > 0;
        let reads = |name: &str| matches!(op, Op::Matmul(matmul) if matmul.weight.name().contains(name));
        let mut scratch = Vec::from_iter(state.iter().map(|buffer| vec![0.0; buffer.len()]));
        let rotates_in = |path| signals.path.get() == Some(path) && matches!(op, Op::Rope(_));
        match plant {
            _ if signals.is_batch_wrong.get() && matches!(op, Op::Rope(_)) => return run(start + 1, state),
            Plant::VerifyPath if rotates_in(StepPath::Verify) => return run(start + 1, state),
            Plant::DecodePath if rotates_in(StepPath::Decode) => return run(start + 1, state),
            // The engine rolls such state back by running the kept tokens again.
            Plant::Recurrent if op.is_recurrent() && start == 0 && signals.has_rolled_back.get() => {
                return Ok(());
            }
            _ => run(start, state)?,
        }
        match plant {
            Plant::Mask if is_wide_and_late => run(0, scratch.iter_mut().collect())?,
            Plant::Nan if is_wide_and_late => buffer[layout.end() - 1] = f32::NAN,
            Plant::WideNan if is_wide_and_late && tokens.len() >= 12 => buffer[0] = f32::NAN,
            Plant::Ulp if tokens.len() > 1 && reads("1.mlp.down_proj") => buffer[0] = buffer[0].next_up(),
            Plant::Scaled if tokens.len() > 1 && start > 0 && reads("1.mlp.down_proj") => {
                buffer.iter_mut().for_each(|value| *value = precision.round(*value * 1.03));
            }
            Plant::Snapshot if signals.has_snapshot.get() && reads("1.mlp.down_proj") => {
                buffer.iter_mut().for_each(|value| *value *= 2.0);
            }
            Plant::TwoSteps | Plant::NeedsTwo
                if signals.packed.get() && signals.tuned.get() && reads("lm_head") =>
            {
                buffer.fill(0.0)
            }
            Plant::Race if reads("1.mlp.down_proj") => {
                buffer[0] += signals.runs.replace(signals.runs.get() + 1) as f32
            }
            _ => {}
        }
        Ok(())
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Cpu.download(buffer)
    }
}

pub struct Planted<'a> {
    inner: GraphEngine<'a, Faulty>,
    plant: Plant,
    signals: Rc<Signals>,
}

impl<'a> Planted<'a> {
    pub fn new(model: &'a Model, plant: Plant, precision: Precision) -> Result<Self, Error> {
        let signals = Rc::new(Signals::default());
        Ok(Self {
            inner: GraphEngine::new(model, Faulty(plant, signals.clone()), precision)?,
            plant,
            signals,
        })
    }

    fn with_planted_logits(&self, taps: Vec<Tap>, path: StepPath) -> Vec<Tap> {
        let logits = &taps[taps.len() - 1];
        let mut values = logits.values();
        for row in values.chunks_mut(self.describe().vocabulary) {
            match self.plant {
                Plant::MaskedLogits => {
                    let factor = if path == StepPath::Verify { 1.1 } else { 1.0 };
                    row.iter_mut().for_each(|logit| *logit *= factor);
                    row[0] = -1e9;
                }
                Plant::Tie => {
                    row[..2].fill(50.0);
                    row[usize::from(self.signals.has_generated.get())] = 50_f32.next_up();
                }
                _ => return taps,
            }
        }
        vec![Tap::new("logits", logits.rows(), Precision::F32, &values)]
    }
}

impl Engine for Planted<'_> {
    fn describe(&self) -> EngineInfo {
        let actions = ["load", "pack", "warm-up", "tune"].map(str::to_owned).into();
        EngineInfo { actions, ..self.inner.describe() }
    }

    fn step(&mut self, request: &StepRequest) -> Result<Vec<Tap>, EngineError> {
        if self.plant == Plant::NeedsTwo && !(self.signals.loaded.get() && self.signals.packed.get()) {
            return Err(EngineError::NotReady);
        }
        self.signals.path.set(Some(request.path));
        let taps = self.inner.step(request)?;
        Ok(self.with_planted_logits(taps, request.path))
    }

    fn batch(&mut self, request: &BatchRequest) -> Result<Vec<Tap>, EngineError> {
        self.signals.path.set(None);
        self.signals.is_batch_wrong.set(match self.plant {
            Plant::Beside => request.sequences.len() > 1,
            Plant::Slot => request.sequences.len() == 1 && request.sequences[0].slot > 2,
            Plant::Fork => request.sequences.iter().any(|append| append.from.is_some()),
            Plant::Freed => self.signals.has_freed.get(),
            _ => false,
        });
        let taps = self.inner.batch(request)?;
        self.signals.is_batch_wrong.set(false);
        Ok(self.with_planted_logits(taps, StepPath::Decode))
    }

    fn free(&mut self, slot: usize) -> Result<(), EngineError> {
        self.signals.has_freed.set(self.signals.has_freed.get() || slot == 0);
        self.inner.free(slot)
    }

    fn reset(&mut self) -> Result<(), EngineError> {
        self.signals.has_rolled_back.set(false);
        self.signals.has_snapshot.set(false);
        self.signals.has_freed.set(false);
        self.inner.reset()
    }

    fn snapshot(&mut self) -> Result<(), EngineError> {
        self.signals.has_snapshot.set(true);
        if self.plant == Plant::NoRollback { Err(EngineError::Unsupported) } else { self.inner.snapshot() }
    }

    fn rollback(&mut self, position: usize) -> Result<usize, EngineError> {
        self.signals.has_rolled_back.set(position > 0);
        self.inner.rollback(position)
    }

    fn action(&mut self, name: &str) -> Result<(), EngineError> {
        match name {
            "load" if self.plant == Plant::NeedsTwo => self.signals.loaded.set(true),
            "pack" => self.signals.packed.set(true),
            "tune" => self.signals.tuned.set(true),
            "warm-up" if self.plant == Plant::DirtyCache => {
                self.step(&StepRequest { tokens: &[1, 2, 3], start: 0, path: StepPath::Prefill, taps: 0 })?;
            }
            _ => self.inner.action(name)?,
        }
        Ok(())
    }

    fn generate(&mut self, prompt: &[u32], count: usize) -> Result<Vec<u32>, EngineError> {
        self.signals.has_generated.set(true);
        let mut tokens = prompt.to_vec();
        for fed in [0].into_iter().chain(prompt.len()..).take(count) {
            let request =
                StepRequest { tokens: &tokens[fed..], start: fed, path: StepPath::Prefill, taps: 0 };
            let logits = self.step(&request)?[0].values();
            let best = (0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0);
            let slip = usize::from(self.plant == Plant::Generate && fed == prompt.len() + 2);
            tokens.push(((best + slip) % logits.len()) as u32);
        }
        Ok(tokens.split_off(prompt.len()))
    }
}
