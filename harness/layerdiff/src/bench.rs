//! Times a backend's kernels, on a whole model, on one matrix or on attention. Nothing is judged.

use std::f64::consts::FRAC_1_SQRT_2;
use std::fmt;
use std::ops::Range;
use std::time::Instant;

use layerdiff_core::{
    Attention, Backend, BackendError, Call, Layout, Matmul, Op, Precision, View, ViewMut, Weight,
};
use layerdiff_model::Model;
use layerdiff_report::wording::{count, grouped, line};
use serde::Serialize;

use crate::Error;
use crate::executor::{Executor, Policy};
use crate::input::seeded_tokens;
use crate::random::splitmix;
use crate::suite::WeightRange;
use crate::weight_format::WeightFormat;

const MAX_TOKENS: usize = 1 << 16;
const MAX_RUNS: usize = 1000;
const MAX_SIDE: usize = 1 << 15;
/// In the input of one matmul.
const MAX_VALUES: usize = 1 << 26;

/// The heads of Llama 3 8B.
const ATTENTION: Attention = Attention {
    heads: 32,
    kv_heads: 8,
    head_dim: 128,
    scale: FRAC_1_SQRT_2 / 8.0,
    window: None,
    soft_cap: None,
};
/// A GPU may take longer to report back than to run one op, so it runs the op this often in each timing.
const GPU_REPEATS: usize = 32;

/// The positions of each step.
type Steps = [Range<usize>];

/// How much work to time.
///
/// ```
/// use layerdiff::{Bench, Cpu, Model};
///
/// let timing = Bench::default().model(&Model::builtin(), Cpu)?;
/// assert!(timing.speeds[0].decode > 0.0);
/// # Ok::<(), layerdiff::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Bench {
    /// Tokens in the one step of a prefill.
    pub prefill: usize,
    /// Steps of one token after it.
    pub decode: usize,
    /// Timed runs. One more comes first, to compile the kernels.
    pub runs: usize,
    /// The type that each op's result is rounded to.
    pub activations: Precision,
}

impl Default for Bench {
    fn default() -> Self {
        Self { prefill: 128, decode: 16, runs: 3, activations: Precision::F32 }
    }
}

/// What a [`Bench`] measured on one backend.
#[derive(Clone, Debug, Serialize)]
pub struct Timing {
    /// The backend's name.
    pub engine: String,
    /// Its hardware.
    pub device: String,
    /// The work.
    #[serde(flatten)]
    pub bench: Bench,
    /// One for a model or for attention, or one for each format.
    pub speeds: Vec<Speed>,
}

/// Tokens a second, each the median of the runs.
#[derive(Clone, Debug, Serialize)]
pub struct Speed {
    /// The model, the format, or `attention`.
    pub name: String,
    /// In the prefill.
    pub prefill: f64,
    /// In the steps of one token.
    pub decode: f64,
    /// The values in the matrix, if one was timed.
    pub weights: Option<usize>,
}

impl Bench {
    /// Times `model` with all of it on the device. A step ends with its last token's logits on the host.
    pub fn model(&self, model: &Model, backend: impl Backend) -> Result<Timing, Error> {
        let (mut timing, graph) = (self.start(&backend)?, model.graph());
        let tokens = seeded_tokens(self.prefill + self.decode, graph);
        let mut executor = Executor::new(graph, backend, self.activations, Policy::Benchmark, tokens.len());
        // The time of an op that the reference runs would pass for the backend's.
        let check_runs_all = |filled_in: Vec<&str>| match filled_in.first() {
            Some(op) => Err(Error::of_backend(timing.full_name(), op, BackendError::Unsupported)),
            None => Ok(()),
        };
        executor.load().and_then(|()| check_runs_all(executor.filled_in()))?;
        let speed = self.speed(model.name(), |steps| {
            for at in steps {
                executor.next_logits(&tokens[at.clone()], at.start)?;
            }
            check_runs_all(executor.filled_in())
        })?;
        timing.speeds.push(speed);
        Ok(timing)
    }

    /// Times a matmul with a random matrix of `side` by `side` values, in each of `formats`.
    pub fn formats(
        &self,
        formats: &[WeightFormat],
        side: usize,
        mut backend: impl Backend,
    ) -> Result<Timing, Error> {
        let mut timing = self.start(&backend)?;
        within("the side of the matrix", side, MAX_SIDE)?;
        within("the tokens of a prefill of this matrix", self.prefill, MAX_VALUES / side)?;
        let name = timing.full_name();
        for &format in formats {
            let weight = format.draw((side, side), format.usual_variant(), WeightRange::Moderate, 0);
            let speed =
                self.matmul(weight, &mut backend).map_err(|cause| Error::of_backend(&name, format, cause))?;
            timing.speeds.push(speed);
        }
        Ok(timing)
    }

    /// Times causal attention with the heads of Llama 3 8B: 32 of 128 values, which share 8 KV heads.
    pub fn attention(&self, mut backend: impl Backend) -> Result<Timing, Error> {
        let mut timing = self.start(&backend)?;
        let widths = [ATTENTION.heads * ATTENTION.head_dim, ATTENTION.kv_width(), ATTENTION.kv_width()];
        within("the tokens of a prefill of attention", self.prefill, MAX_VALUES / widths[0])?;
        let speed = self.op("attention", &Op::Attention(ATTENTION), (&widths, widths[0]), &mut backend);
        let speed = speed.map_err(|cause| Error::of_backend(timing.full_name(), "attention", cause))?;
        timing.speeds.push(speed);
        Ok(timing)
    }

    fn matmul(&self, weight: Weight, backend: &mut impl Backend) -> Result<Speed, BackendError> {
        let (format, rows, columns) = (WeightFormat::of(&weight), weight.rows(), weight.columns());
        let op = Op::Matmul(Matmul { weight, bias: None });
        let speed = self.op(&format.to_string(), &op, (&[columns], rows), backend)?;
        Ok(Speed { weights: Some(rows * columns), ..speed })
    }

    /// Times one op, whose inputs have these `widths` and whose output has this `width`.
    fn op<B: Backend>(
        &self,
        name: &str,
        op: &Op,
        (widths, width): (&[usize], usize),
        backend: &mut B,
    ) -> Result<Speed, BackendError> {
        let precision = self.activations;
        let kernel = backend.prepare(op, precision)?;
        // Every type holds these values exactly.
        let mut buffers = |lengths: Vec<usize>| {
            let draw =
                |length| Vec::from_iter((0..length).map(|index| f32::from(splitmix(0, index) as i8) / 128.0));
            lengths
                .into_iter()
                .map(|length| backend.upload(&draw(length), precision))
                .collect::<Result<Vec<_>, _>>()
        };
        let xs = buffers(widths.iter().map(|columns| self.prefill * columns).collect())?;
        let mut state = buffers(op.state_lengths(self.prefill + self.decode))?;
        let mut y = backend.allocate(self.prefill * width, precision)?;
        // Reading the result back would take longer than computing it, so a timing ends with one value of it.
        let (select, mut sample) =
            (backend.prepare(&Op::Select([0].into()), precision), backend.allocate(1, precision)?);
        let (ids, repeats) =
            (vec![0; self.prefill], if backend.is_gpu() == Some(true) { GPU_REPEATS } else { 1 });
        let speed = self.speed(name, |steps| {
            for positions in steps.iter().cycle().take(repeats * steps.len()) {
                let (tokens, rows) =
                    (&ids[..positions.len()], |columns| Layout::of_rows(0..positions.len(), columns));
                let inputs = xs
                    .iter()
                    .zip(widths)
                    .map(|(buffer, &columns)| View { buffer, layout: rows(columns) })
                    .collect();
                let (state, output) =
                    (state.iter_mut().collect(), ViewMut { buffer: &mut y, layout: rows(width) });
                backend.run(
                    &kernel,
                    Call { tokens, start: positions.start, segments: &[], inputs, state, output },
                )?;
            }
            let Ok(select) = &select else { return backend.download(&y).map(drop) };
            let inputs = vec![View { buffer: &y, layout: Layout::of_rows(0..1, width) }];
            let output = ViewMut { buffer: &mut sample, layout: Layout::of_rows(0..1, 1) };
            backend
                .run(select, Call { tokens: &[0], start: 0, segments: &[], inputs, state: vec![], output })?;
            backend.download(&sample).map(drop)
        })?;
        Ok(Speed { prefill: speed.prefill * repeats as f64, decode: speed.decode * repeats as f64, ..speed })
    }

    fn start(&self, backend: &impl Backend) -> Result<Timing, Error> {
        within("the tokens of the prefill", self.prefill, MAX_TOKENS)?;
        within("the steps of one token", self.decode, MAX_TOKENS)?;
        within("the runs", self.runs, MAX_RUNS)?;
        let description = backend.describe();
        Ok(Timing { engine: description.name, device: description.device, bench: *self, speeds: Vec::new() })
    }

    /// Times `work` on the prefill, and then on the steps after it.
    fn speed<E>(&self, name: &str, mut work: impl FnMut(&Steps) -> Result<(), E>) -> Result<Speed, E> {
        let singles = Vec::from_iter((self.prefill..).take(self.decode).map(|at| at..at + 1));
        let (prefill, mut seconds) = (0..self.prefill, [Vec::new(), Vec::new()]);
        for _ in 0..=self.runs {
            for (seconds, steps) in seconds.iter_mut().zip([std::slice::from_ref(&prefill), &singles]) {
                let start = Instant::now();
                work(steps)?;
                seconds.push(start.elapsed().as_secs_f64());
            }
        }
        let [prefill, decode] =
            seconds.map(|mut all| *all[1..].select_nth_unstable_by(self.runs / 2, f64::total_cmp).1);
        let (prefill, decode) = (self.prefill as f64 / prefill, self.decode as f64 / decode);
        Ok(Speed { name: name.to_owned(), prefill, decode, weights: None })
    }
}

fn within(what: &'static str, value: usize, most: usize) -> Result<(), Error> {
    if (1..=most).contains(&value) { Ok(()) } else { Err(Error::OutOfRange { what, least: 1, most }) }
}

impl Timing {
    fn full_name(&self) -> String {
        format!("{} ({})", self.engine, self.device)
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Bench { prefill, decode, activations, .. } = self.bench;
        let (prefill, decode) = (grouped(prefill), count(decode, "step"));
        let engine = self.full_name();
        line(f, 0, &format!("{engine} in {activations}: a prefill of {prefill}, then {decode}"))?;
        for Speed { name, prefill, decode, weights } in &self.speeds {
            let text = if let Some(weights) = weights {
                let [prefill, decode] = [prefill, decode].map(|speed| 1e9 / *weights as f64 / speed);
                format!("{name:12} prefill {prefill:.4}, decode {decode:.4} ns a weight and token")
            } else {
                format!("{name}: prefill {prefill:.1}, decode {decode:.1} tokens a second")
            };
            line(f, 2, &text)?;
        }
        Ok(())
    }
}
