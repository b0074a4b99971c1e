//! Times a backend's kernels, on a whole model or on one matrix. Nothing is judged.

use std::fmt;
use std::ops::Range;
use std::time::Instant;

use layerdiff_core::{Backend, BackendError, Call, Layout, Matmul, Op, Precision, Step, View, ViewMut};
use layerdiff_model::Model;
use layerdiff_report::wording::{count, grouped, line};
use serde::Serialize;

use crate::Error;
use crate::executor::{Executor, Policy};
use crate::random::splitmix;
use crate::suite::WeightRange;
use crate::weight_format::WeightFormat;

const MAX_TOKENS: usize = 1 << 16;
const MAX_RUNS: usize = 1000;
const MAX_SIDE: usize = 1 << 15;
/// In the input of one matmul.
const MAX_VALUES: usize = 1 << 26;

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
    /// One for a model, or one for each format.
    pub speeds: Vec<Speed>,
}

/// Tokens a second, each the median of the runs.
#[derive(Clone, Debug, Serialize)]
pub struct Speed {
    /// The model, or the format.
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
        let ids = 0..self.prefill + self.decode;
        let tokens = Vec::from_iter(ids.map(|index| (splitmix(0, index) % graph.vocabulary as u64) as u32));
        let mut executor = Executor::new(graph, backend, self.activations, Policy::Benchmark, tokens.len());
        let mut step = |positions: Range<usize>| {
            executor.next_logits(Step { start: positions.start, tokens: tokens[positions].to_vec() })?;
            // The time of an op that the reference runs would pass for the backend's.
            executor
                .filled_in()
                .first()
                .map_or(Ok(()), |op| Err(timing.failure(op, BackendError::Unsupported)))
        };
        let speed = self.speed(model.name(), |is_prefill| {
            if is_prefill {
                step(0..self.prefill)
            } else {
                (self.prefill..tokens.len()).try_for_each(|at| step(at..at + 1))
            }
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
        for &format in formats {
            let speed = self.matmul(format, side, &mut backend);
            let speed = speed.map_err(|cause| timing.failure(&format.to_string(), cause))?;
            timing.speeds.push(speed);
        }
        Ok(timing)
    }

    fn matmul(
        &self,
        format: WeightFormat,
        side: usize,
        backend: &mut impl Backend,
    ) -> Result<Speed, BackendError> {
        let weight = format.draw((side, side), format.usual_variant(), WeightRange::Moderate, 0);
        let (rows, columns) = (weight.rows(), weight.columns());
        let kernel = backend.prepare(&Op::Matmul(Matmul { weight, bias: None }), self.activations)?;
        let x = backend.upload(&vec![0.5; self.prefill * columns], self.activations)?;
        let mut wide = backend.upload(&vec![0.0; self.prefill * rows], self.activations)?;
        let mut narrow = backend.upload(&vec![0.0; rows], self.activations)?;
        let tokens = vec![0; self.prefill];
        let speed = self.speed(&format.to_string(), |is_prefill| {
            let (y, width, steps) =
                if is_prefill { (&mut wide, self.prefill, 1) } else { (&mut narrow, 1, self.decode) };
            for _ in 0..steps {
                let inputs = vec![View { buffer: &x, layout: Layout::of_rows(0..width, columns) }];
                let output = ViewMut { buffer: &mut *y, layout: Layout::of_rows(0..width, rows) };
                backend.run(
                    &kernel,
                    Call { tokens: &tokens[..width], start: 0, inputs, state: vec![], output },
                )?;
            }
            backend.download(y).map(drop)
        })?;
        Ok(Speed { weights: Some(rows * columns), ..speed })
    }

    fn start(&self, backend: &impl Backend) -> Result<Timing, Error> {
        within("the tokens of the prefill", self.prefill, MAX_TOKENS)?;
        within("the steps of one token", self.decode, MAX_TOKENS)?;
        within("the runs", self.runs, MAX_RUNS)?;
        let description = backend.describe();
        Ok(Timing { engine: description.name, device: description.device, bench: *self, speeds: Vec::new() })
    }

    /// `work` does the prefill if it is given `true`, and else every step after it.
    fn speed<E>(&self, name: &str, mut work: impl FnMut(bool) -> Result<(), E>) -> Result<Speed, E> {
        let mut seconds = [Vec::new(), Vec::new()];
        for _ in 0..=self.runs {
            for (seconds, is_prefill) in seconds.iter_mut().zip([true, false]) {
                let start = Instant::now();
                work(is_prefill)?;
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
    fn failure(&self, work: &str, cause: BackendError) -> Error {
        Error::Backend { backend: format!("{} ({})", self.engine, self.device), tap: work.to_owned(), cause }
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Bench { prefill, decode, activations, .. } = self.bench;
        let (prefill, decode) = (grouped(prefill), count(decode, "step"));
        line(
            f,
            0,
            &format!(
                "{} ({}) in {activations}: a prefill of {prefill}, then {decode}",
                self.engine, self.device
            ),
        )?;
        for Speed { name, prefill, decode, weights } in &self.speeds {
            let text = match weights.map(|weights| 1e9 / weights as f64) {
                Some(unit) => format!(
                    "{name:10} prefill {:.4}, decode {:.4} ns a weight and token",
                    unit / prefill,
                    unit / decode
                ),
                None => format!("{name}: prefill {prefill:.1}, decode {decode:.1} tokens a second"),
            };
            line(f, 2, &text)?;
        }
        Ok(())
    }
}
