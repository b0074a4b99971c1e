//! What `check`, `verify` and snapshots add to a report: each layer's error, and what the model predicts.

use layerdiff_core::{Precision, Schedule};
use serde::Serialize;

/// The model and the tokens that it was fed.
#[derive(Clone, Debug, Serialize)]
pub struct ModelInput {
    /// The model's name.
    pub model: String,
    /// Tokens in all steps.
    pub tokens: usize,
    /// The width of each step.
    pub steps: Vec<usize>,
    /// The step and the position of each token.
    #[serde(skip)]
    pub places: Vec<(usize, usize)>,
}

impl ModelInput {
    /// The input of `model` when it runs `schedule`.
    pub fn new(model: &str, schedule: &Schedule) -> Self {
        let steps = schedule.steps.iter().enumerate();
        let places = steps.flat_map(|(index, step)| step.positions().map(move |position| (index, position)));
        let steps = schedule.steps.iter().map(|step| step.tokens.len()).collect();
        Self { model: model.to_owned(), tokens: schedule.rows(), steps, places: places.collect() }
    }
}

/// The figures of one run of a model.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ModelRun {
    /// Kinds of op that the backend lacks. The reference ran them, and they do not count as judged.
    pub filled_in: Vec<&'static str>,
    /// The embedding, each layer and the head, as far as they were recorded.
    pub layers: Vec<LayerError>,
    /// What the last token predicts, if there are logits.
    pub prediction: Option<Prediction>,
    /// The indices of the graph's nodes whose outputs were judged.
    #[serde(skip)]
    pub judged_nodes: Vec<usize>,
    /// The tap that was found from its values to hold the logits.
    #[serde(skip)]
    pub logits_tap: Option<String>,
    /// What was judged of the generated tokens, if they were said to be greedy.
    pub greedy: Option<GreedyTokens>,
    /// The names that were found from the values, as arguments for `--map`.
    pub names: Vec<String>,
    /// The ways in which the engine's tensors differ from the reference's, and that were undone before judging them.
    pub forms: Vec<FoundForm>,
}

/// One way in which some taps hold the reference's tensors.
#[derive(Clone, Debug, Serialize)]
pub struct FoundForm {
    /// The engine's names for them.
    pub taps: Vec<String>,
    /// The form in words.
    pub text: String,
}

/// The generated tokens that were held against the logits before them.
#[derive(Clone, Debug, Serialize)]
pub struct GreedyTokens {
    /// The position of each.
    pub positions: Vec<usize>,
    /// How many were held against the engine's own logits. The others were held against the reference's.
    pub by_own_logits: usize,
    /// At how many no other token would have passed, or the chosen one is wrong.
    pub without_rival: usize,
    /// How many are not the reference's best, and within a near tie of it.
    pub near_ties: usize,
    /// The widest near tie, as a distance of logits, if the reference's were used.
    pub near_tie: Option<f64>,
    /// The type whose rounding gives that.
    pub precision: Option<Precision>,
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

impl LayerError {
    /// `own`, which counts only finite values, or infinity if an op gave a NaN or an infinity.
    pub(crate) fn own_or_infinity(&self) -> Option<f64> {
        if self.own_by_token.contains(&f32::INFINITY) { Some(f64::INFINITY) } else { self.own }
    }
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
    /// Its text, once `Report::name_tokens` has been called.
    pub text: Option<String>,
    /// Its logit.
    pub logit: f32,
}
