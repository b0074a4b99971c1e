//! The result of a check, as data. Its JSON form is what `--json` prints.

mod builder;
mod summary;
mod text;

pub(crate) use builder::RunBuilder;
use layerdiff_core::{Precision, Schedule};
use layerdiff_judge::Fault;
use layerdiff_model::Model;
use serde::Serialize;

/// The answer for one run, or for all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The backend did not run. Only a run has this verdict.
    Skipped,
    /// Every judged op is right.
    Pass,
    /// It ran, but the evidence proves nothing.
    Inconclusive,
    /// An op is wrong.
    Fail,
}

impl Verdict {
    /// The word that a report leads with.
    pub fn word(self) -> &'static str {
        match self {
            Self::Skipped => "SKIPPED",
            Self::Pass => "PASS",
            Self::Inconclusive => "INCONCLUSIVE",
            Self::Fail => "FAIL",
        }
    }
}

/// What a check found. It prints as the report that the `layerdiff` program shows.
#[derive(Clone, Debug, Serialize)]
#[must_use = "a report holds the verdict; call `assert_passed` or read it"]
pub struct Report {
    /// The worst verdict of any run.
    pub verdict: Verdict,
    /// The model's name.
    pub model: String,
    /// Tokens in all steps.
    pub tokens: usize,
    /// The width of each step.
    pub steps: Vec<usize>,
    /// What the input could not expose, and other things that bear on every run.
    pub warnings: Vec<String>,
    /// One for each backend, or one for a trace.
    pub runs: Vec<Run>,
    /// The step and the position of each token.
    #[serde(skip)]
    pub places: Vec<(usize, usize)>,
}

/// What was found in one engine's run.
#[derive(Clone, Debug, Serialize)]
pub struct Run {
    /// The backend's name, or what a trace calls its engine.
    pub engine: String,
    /// The hardware that a backend ran on.
    pub device: Option<String>,
    /// The answer.
    pub verdict: Verdict,
    /// Why the run was skipped or is inconclusive.
    pub reason: Option<String>,
    /// The type of the engine's activations.
    pub precision: Option<Precision>,
    /// The roundings that were declared.
    pub allow: Vec<&'static str>,
    /// Ops judged, counting each step's.
    pub judged: usize,
    /// Tensors that the trace holds and that could not be judged, in whole or in part.
    pub unjudged: Vec<String>,
    /// Kinds of op that the backend lacks. The reference ran them, and they do not count as judged.
    pub filled_in: Vec<&'static str>,
    /// In graph order.
    pub faults: Vec<Fault>,
    /// Things that look odd but prove no fault.
    pub warnings: Vec<String>,
    /// The embedding, each layer and the head, as far as they were recorded.
    pub layers: Vec<LayerError>,
    /// What the last token predicts, if there are logits.
    pub prediction: Option<Prediction>,
}

/// A layer's own error beside the drift around it. Each is a relative RMS, on the worst token.
#[derive(Clone, Debug, Serialize)]
pub struct LayerError {
    /// The tap of the layer's output.
    pub name: String,
    /// Whether an op in it is wrong.
    pub failed: bool,
    /// The largest error of one of its ops, against that op's replay from the engine's own inputs.
    pub own: Option<f64>,
    /// The op that has it.
    pub own_tap: Option<String>,
    /// How far the layer's input is from the reference's own f32 run. It does not decide the verdict.
    pub inherited: Option<f64>,
    /// The same for the layer's output.
    pub drift: Option<f64>,
    /// `own` on each token: infinite for a NaN, and NaN or missing where it is not known.
    #[serde(skip)]
    pub own_by_token: Vec<f32>,
    /// The same for `drift`.
    #[serde(skip)]
    pub drift_by_token: Vec<f32>,
}

/// The most likely next tokens.
#[derive(Clone, Debug, Serialize)]
pub struct Prediction {
    /// The position whose logits these are.
    pub position: usize,
    /// Best first.
    pub top: Vec<Token>,
    /// The best logit less the second.
    pub margin: f32,
    /// The reference's best token.
    pub reference: Option<Token>,
    /// The reference's best few, best first.
    pub reference_top: Vec<Token>,
    /// KL(reference ‖ engine), in nats.
    pub kl: Option<f64>,
    /// Of the positions with logits, how many have the reference's best token, and how many there are.
    pub agreement: Option<(usize, usize)>,
}

/// A token and its logit.
#[derive(Clone, Debug, Serialize)]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Its text, once [`Report::name_tokens`] has been called.
    pub text: Option<String>,
    /// Its logit.
    pub logit: f32,
}

impl Report {
    pub(crate) fn new(model: &Model, schedule: &Schedule, runs: Vec<Run>, warnings: Vec<String>) -> Self {
        Self::named(model.name(), schedule, runs, warnings)
    }

    pub(crate) fn named(model: &str, schedule: &Schedule, runs: Vec<Run>, warnings: Vec<String>) -> Self {
        let verdict = runs.iter().map(|run| run.verdict).max().unwrap_or(Verdict::Inconclusive);
        let steps = schedule.steps.iter().map(|step| step.tokens.len()).collect();
        let places = schedule
            .steps
            .iter()
            .enumerate()
            .flat_map(|(index, step)| step.positions().map(move |position| (index, position)));
        Self {
            verdict,
            model: model.to_owned(),
            tokens: schedule.rows(),
            steps,
            warnings,
            runs,
            places: places.collect(),
        }
    }

    /// Lists a backend that did not run. It never counts as passed.
    pub fn add_skipped(&mut self, engine: &str, reason: &str) {
        self.runs
            .push(Run { reason: Some(reason.to_owned()), ..Run::new(engine.to_owned(), Verdict::Skipped) });
    }

    /// Gives each predicted token the text that `text` has for its id.
    pub fn name_tokens(&mut self, text: impl Fn(u32) -> Option<String>) {
        for prediction in self.runs.iter_mut().filter_map(|run| run.prediction.as_mut()) {
            for token in prediction
                .top
                .iter_mut()
                .chain(&mut prediction.reference)
                .chain(&mut prediction.reference_top)
            {
                token.text = text(token.id);
            }
        }
    }

    /// # Panics
    /// With the whole report, unless the verdict is a pass.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.verdict == Verdict::Pass, "\n{self}");
    }
}

impl Run {
    pub(crate) fn new(engine: String, verdict: Verdict) -> Self {
        Self {
            engine,
            device: None,
            verdict,
            reason: None,
            precision: None,
            allow: Vec::new(),
            judged: 0,
            unjudged: Vec::new(),
            filled_in: Vec::new(),
            faults: Vec::new(),
            warnings: Vec::new(),
            layers: Vec::new(),
            prediction: None,
        }
    }
}
