//! What a comparison of two runs gives.

use serde::Serialize;

use super::names::{is_layer_output, layer_of_possible_output};
use super::{Doubt, TokenPair};

/// An error this large does not vanish before the end of its layer.
const CARRIED: f64 = 0.5;

/// How two runs differ. Taps have their canonical names, and every list is in the order in which they ran.
#[derive(Clone, Debug, Default)]
pub struct Differences {
    /// Each tap whose values were compared.
    pub taps: Vec<TapDistance>,
    /// The names of those, and of the taps whose chosen experts were compared.
    pub compared: Vec<String>,
    /// The values that were compared.
    pub values_compared: usize,
    /// All values of the compared tokens, of which a text dump has few.
    pub values: usize,
    /// They end with the first that has no doubt, as every later tap inherits its error.
    pub divergences: Vec<Divergence>,
    /// The taps that could not be compared in full, each with the reason.
    pub caveats: Vec<(String, Caveat)>,
    /// The first value whose bits differ. It is looked for only in runs of one engine.
    pub first_other_bits: Option<TapToken>,
}

impl Differences {
    /// The divergence that proves a fault, or else the first that has a doubt.
    pub fn main_divergence(&self) -> Option<&Divergence> {
        self.divergences.last().filter(|last| last.doubt.is_none()).or(self.divergences.first())
    }

    /// The layer whose output is furthest off, and the relative error of its worst token.
    pub fn worst_layer(&self) -> Option<(usize, f64)> {
        let differing = self.taps.iter().rev().filter(|tap| tap.worst > 0.0);
        let outputs = differing.filter_map(|tap| Some((layer_of_possible_output(&tap.tap)?, tap.worst)));
        outputs.max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Whether a tap has a large error that its layer's output does not show. A real error would reach it, so the
    /// runs only order or scale this tensor differently.
    pub(super) fn is_not_carried(&self, name: &str) -> bool {
        let Some(index) = self.taps.iter().position(|tap| tap.tap == name) else { return false };
        let (own, output) =
            (&self.taps[index], self.taps[index..].iter().find(|tap| is_layer_output(&tap.tap)));
        let before = self.taps[..index].iter().map(|tap| tap.worst).fold(0.0, f64::max);
        (CARRIED..f64::INFINITY).contains(&own.median)
            && output.is_some_and(|output| output.worst < own.limit.max(before).min(own.median / 16.0))
    }
}

/// How far one tap is from the trusted run's. Errors are relative, each token against its own size.
#[derive(Clone, Debug, Serialize)]
pub struct TapDistance {
    /// The tap. In a report it has the name that the run in question gives it.
    pub tap: String,
    /// Tokens compared.
    pub tokens: usize,
    /// The median token's error.
    pub median: f64,
    /// The worst token's.
    pub worst: f64,
    /// The largest median that passes.
    pub limit: f64,
    /// The twin's median.
    pub twin: Option<f64>,
    /// Whether the median or the worst token is past its limit.
    pub jumps: bool,
    /// The error of each token that the runs share, or NaN where this tap was not compared.
    #[serde(skip)]
    pub by_token: Vec<f32>,
}

/// One token of one tap, in the run in question.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TapToken {
    /// The tap's name.
    pub tap: String,
    /// The token's step.
    pub step: usize,
    /// The token's position.
    pub position: usize,
}

impl TapToken {
    pub(super) fn new(tap: &str, pair: TokenPair) -> Self {
        Self { tap: tap.to_owned(), step: pair.step, position: pair.position }
    }
}

/// A tap at which a run leaves the trusted one by more than rounding usually does.
#[derive(Clone, Debug)]
pub struct Divergence {
    /// The first token that does.
    pub at: TapToken,
    /// How it leaves it.
    pub kind: DivergenceKind,
    /// Why this is no proof of a fault, if it is none.
    pub doubt: Option<Doubt>,
}

/// What sets two runs apart at a [`Divergence`].
#[derive(Clone, Debug)]
pub enum DivergenceKind {
    /// The values do.
    Jump {
        /// The relative error of the first token that is past the limit.
        error: f64,
        /// The relative error that the earlier taps explain.
        limit: f64,
        /// The error of every token that was compared.
        errors: Vec<(TokenPair, f64)>,
    },
    /// A router chooses other experts, and its scores show no tie.
    OtherExperts,
    /// One engine gives logits of two widths.
    OtherVocabulary,
}

/// Why a tap could not be compared in full.
#[derive(Clone, Debug)]
pub enum Caveat {
    /// No value is known in both runs.
    NoSharedValues,
    /// It has these widths in the two runs.
    OtherWidths([usize; 2]),
    /// One engine lays it out in two ways, as its large error does not reach the layer's output.
    OtherLayout,
    /// Its columns follow the order of the chosen experts, and a run lacks their ids.
    UnknownExpertOrder,
    /// It is an embedding that only one run has multiplied by the root of its width, as Gemma does.
    ScaledEmbedding,
    /// It holds the ids of experts, and the runs choose others in what may be a near tie.
    Tie {
        /// The first token that has other experts.
        position: usize,
        /// Whether both runs have the router's scores, which then show the tie.
        has_scores: bool,
    },
    /// It is attention's result, which is far apart at this position although each run's follows from its inputs.
    Magnified(usize),
}
