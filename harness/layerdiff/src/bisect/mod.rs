//! Holds an engine against itself. That needs no reference, so it works for any architecture.
//!
//! Each of `width`, `batch`, `speculative`, `lifecycle` and `history` runs the same tokens in several ways, which are its cases.
//! The `checker` compares and lists them. A `sweep` holds the cases of one engine against the plainest way: `judge`
//! replays the ops of those that differ, and `explain` retries a failed one to find what its fault depends on.

mod batch;
mod case_diff;
mod checker;
mod chunks;
mod explain;
mod generation;
mod history;
mod judge;
mod lifecycle;
mod moves;
mod report;
mod speculative;
mod sweep;
mod text;
mod tree;
mod width;

use layerdiff_core::{Allow, Rounding};
use layerdiff_model::Model;
use layerdiff_report::Ignore;

pub use self::lifecycle::Lifecycle;
pub use self::report::{Agreement, BisectCase, BisectInput, BisectReport, BisectRun};
pub use self::speculative::Speculation;
pub use self::width::Widths;
use crate::input::{MAX_COVERED_WINDOW, MAX_TOKENS};
use crate::random::splitmix;
use crate::{EngineInfo, Error, Progress};

/// The most tokens in a verify step, and the most that are generated.
const MAX_WIDTH: usize = 4096;

/// Checks for the faults that depend on a step's width, on a cache's history or on the order of set-up.
///
/// ```
/// use layerdiff::{Bisect, Cpu, GraphEngine, Model, Precision, Speculation};
///
/// let model = Model::builtin();
/// let mut engine = GraphEngine::new(&model, Cpu, Precision::F32)?;
/// Bisect::default().exact().speculative(&mut engine, Speculation::default())?.assert_passed();
/// # Ok::<(), layerdiff::Error>(())
/// ```
///
/// If the engine fails part of the way, the report has the results so far, and [`Run::error`](crate::Run::error).
#[derive(Clone, Default)]
#[must_use]
pub struct Bisect<'a> {
    model: Option<&'a Model>,
    prompt: Option<Vec<u32>>,
    exact: bool,
    allow: Allow,
    ignore: Ignore,
    watched: Vec<u32>,
    progress: Option<Progress<'a>>,
}

impl<'a> Bisect<'a> {
    /// Gives the model that the engine runs. The judge then names the cause of a wrong op, decides doubts, and finds
    /// faults that are too small to stand out from f16 or bf16 rounding.
    pub fn model(self, model: &'a Model) -> Self {
        Self { model: Some(model), ..self }
    }

    /// Starts from these tokens, and not from seeded ones that reach the engine's sliding window.
    pub fn prompt(self, tokens: Vec<u32>) -> Self {
        Self { prompt: Some(tokens), ..self }
    }

    /// Fails on any bit that differs.
    pub fn exact(self) -> Self {
        Self { exact: true, ..self }
    }

    /// Declares a rounding that the engine does on purpose.
    pub fn allow(self, rounding: Rounding) -> Self {
        Self { allow: self.allow.with(rounding), ..self }
    }

    /// Leaves out the taps that match `pattern`, if they cannot be compared: see [`Verify::ignore`](crate::Verify::ignore).
    pub fn ignore(self, pattern: &str) -> Self {
        Self { ignore: self.ignore.with(pattern), ..self }
    }

    /// Gives this token's logit in each case.
    pub fn watch(mut self, token: u32) -> Self {
        self.watched.push(token);
        self
    }

    /// Tells `progress` how far the work has come.
    pub fn progress(self, progress: Progress<'a>) -> Self {
        Self { progress: Some(progress), ..self }
    }

    /// The given prompt, or else seeded tokens: as many as `length` says for the engine's window, if it has one.
    fn checked_prompt(
        &self,
        info: &EngineInfo,
        length: impl Fn(Option<usize>) -> usize,
    ) -> Result<Vec<u32>, Error> {
        let window = info.window.filter(|&window| window <= MAX_COVERED_WINDOW);
        let prompt = self.prompt.clone().unwrap_or_else(|| seeded(0, length(window), info));
        if prompt.is_empty() {
            return Err(Error::NoTokens);
        } else if prompt.len() > MAX_TOKENS {
            return Err(Error::TooManyTokens);
        }
        check_tokens(prompt.iter().chain(&self.watched), info).map(|()| prompt)
    }
}

fn seeded(seed: u64, count: usize, info: &EngineInfo) -> Vec<u32> {
    (0..count).map(|index| (splitmix(seed, index) % info.vocabulary.max(1) as u64) as u32).collect()
}

fn check_tokens<'t>(tokens: impl IntoIterator<Item = &'t u32>, info: &EngineInfo) -> Result<(), Error> {
    match tokens.into_iter().find(|&&token| token as usize >= info.vocabulary) {
        Some(&token) => Err(Error::TokenPastVocabulary { token, vocabulary: info.vocabulary }),
        None => Ok(()),
    }
}

fn check_size(what: &'static str, size: usize) -> Result<(), Error> {
    (1..=MAX_WIDTH).contains(&size).then_some(()).ok_or(Error::OutOfRange { what, least: 1, most: MAX_WIDTH })
}
