//! How much error a tap may have, given the taps before it.
//!
//! Healthy error grows from tap to tap until it is as large as many a fault's, so its level proves nothing.
//! But it grows by small factors. A fault is a jump.
//!
//! A twin is a second run of the trusted engine, in the precision of the run in question. If there is one, its distance
//! from the trusted run says what is healthy at each tap, in place of the earlier taps.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_model::{kind_of, layer_of, split_layer};

use super::TokenPair;
use super::measure::TapErrors;
use super::names::{is_layer_output, layer_of_possible_output};
use crate::Level;

/// The growth from one tap to the next that raises a doubt, and that which proves a fault. Healthy runs of SmolLM2
/// grow up to 4 times on the median token, and 10 times on the worst.
const GROWTH: [Level; 2] = [Level { median: 6.0, worst: 16.0 }, Level { median: 16.0, worst: 48.0 }];
/// The same for the distance in units of the twin's.
const TWIN_GROWTH: [Level; 2] = [Level { median: 2.0, worst: 6.0 }, Level { median: 3.0, worst: 12.0 }];
/// The errors at which one token raises a doubt and proves a fault, if it is far above its own usual error.
const OUTLIER: [f64; 2] = [0.1, 0.5];
/// From layer to layer, healthy error that is already several percent grows by less than this.
const SLOW_GROWTH: Level = Level { median: 2.0, worst: 3.0 };
/// However slowly it grew, a median error this large leaves room for any fault.
const TOO_FAR: f64 = 0.3;
/// The same for the error of one token.
const TOKEN_TOO_FAR: f64 = 0.4;
/// The six values that a text dump prints tell a token's error only roughly.
const ROUGH_MARGIN: f64 = 2.0;
/// The most that quantized weights do to an op, and the most that 8-bit activations do.
const QUANTIZED_WEIGHTS: f64 = 0.7;
const QUANTIZED_ACTIVATIONS: f64 = 0.03;
/// An error as large as the values leaves nothing of them.
pub(super) const UNRELATED: f64 = 1.0;
/// With fewer tokens, the median is just another token.
const MIN_FOR_MEDIAN: usize = 3;
/// The layers that are assumed before a head when nothing else was recorded.
const USUAL_DEPTH: usize = 32;

/// Why a divergence is no proof of a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// Rounding seldom grows this fast, but it can.
    Small,
    /// The runs are far apart with no one jump.
    Far,
    /// No op of this kind agreed before, so the runs may have other weights or roundings.
    FirstOfKind,
    /// A near tie between experts can do this.
    Routing,
    /// The runs may have had other tokens.
    UnknownTokens,
    /// The layer's output agrees, so the runs may only record different things under this name.
    NotCarried,
}

/// A tap's error that is past what the earlier taps explain.
#[derive(Clone, Copy, Debug)]
pub(super) struct Jump {
    /// Nothing, if the jump is a fault.
    pub doubt: Option<Doubt>,
    /// The limit that was passed.
    pub limit: f64,
}

/// What is known of two runs that can set them apart without a fault.
#[derive(Clone, Copy, Default)]
pub(super) struct Conditions {
    /// The error of a few roundings in the coarser run.
    pub floor: f64,
    /// Whether a near tie may have sent a token to other experts.
    pub may_reroute: bool,
    /// Whether the runs are known to have had the same tokens.
    pub has_ids: bool,
    /// Whether the runs may have different weights, as they cannot if one engine made both.
    pub may_be_quantized: bool,
}

/// The errors of the taps so far, from which the limits of the next one follow.
#[derive(Default)]
pub(super) struct Limits {
    pub conditions: Conditions,
    /// The highest error so far.
    level: Level,
    /// The highest error so far in a layer's output.
    between_layers: Level,
    /// The size and the error of each token in the latest layer's output, by its row in the other run.
    tokens: BTreeMap<usize, [f64; 2]>,
    /// How many times the twin's error it has been, at most.
    excess: Level,
    /// What printing hid in the previous tap.
    hidden: f64,
    /// The latest layer that had a tap.
    layer: Option<usize>,
    /// The names of the taps so far, and the same without their layers' numbers.
    seen: BTreeSet<String>,
    kinds: BTreeSet<String>,
    /// Whether a few tokens have jumped that may have gone to other experts. Attention then spreads their error.
    has_rerouted: bool,
    has_jumped: bool,
}

impl Limits {
    pub fn new(conditions: Conditions) -> Self {
        Self { conditions, excess: Level::flat(1.0), ..Self::default() }
    }

    /// Takes in the next tap. Gives the largest median error that passes in it, and its jump, if it has one.
    pub fn next_tap(
        &mut self,
        name: &str,
        measured: &TapErrors,
        twin: Option<&TapErrors>,
    ) -> (f64, Option<Jump>) {
        let layers = self.layers_up_to(name);
        let (worst, outlier) = match twin {
            Some(twin) => (measured.level.worst, self.outlier_against_twin(measured, twin)),
            None => self.follow_tokens(name, measured),
        };
        let (spread, error, twin) = ((layers as f64).sqrt(), measured.level, twin.map(|twin| twin.level));
        let least = Level::flat(self.conditions.floor);
        let twin = twin.map(|twin| twin.max(Level::flat(self.conditions.floor / 4.0)));
        let (expected, growth) = match twin {
            Some(twin) => (twin.times(self.excess).max(Level::flat(measured.resolution)), TWIN_GROWTH),
            None => (self.level.max(least).max(Level::flat(self.hidden)).times(Level::flat(spread)), GROWTH),
        };
        let margin = Level::flat(if measured.is_rough { ROUGH_MARGIN } else { 1.0 });
        let [doubtful, wrong] = growth.map(|growth| expected.times(growth).times(margin));

        let has_median = measured.errors.len() >= MIN_FOR_MEDIAN;
        let ceiling = spread * if twin.is_some() { QUANTIZED_ACTIVATIONS } else { QUANTIZED_WEIGHTS };
        let (before, after) = kind_of(name);
        let kind = format!("{before}{after}");
        let is_first = !self.kinds.contains(&kind) && !self.follows_compared_weights(name);
        let jump_of = |error: f64, doubtful: f64, wrong: f64, is_broad: bool| {
            // Other experts give a token unrelated values too.
            let may_be_rerouted = self.conditions.may_reroute && name.contains("mlp");
            let is_unrelated = error >= UNRELATED && (is_broad || !has_median && !may_be_rerouted);
            let doubt = match () {
                () if error.is_infinite() => None,
                () if self.seen.is_empty() && !self.conditions.has_ids => Some(Doubt::UnknownTokens),
                () if is_unrelated => None,
                () if error <= wrong => Some(Doubt::Small),
                () if is_first && self.conditions.may_be_quantized && error <= ceiling => {
                    Some(Doubt::FirstOfKind)
                }
                () if self.has_rerouted || (self.conditions.may_reroute && !is_broad) => Some(Doubt::Routing),
                () => None,
            };
            (error > doubtful || error.is_infinite()).then_some(Jump {
                doubt,
                limit: if doubt.is_none() { wrong.min(error / 2.0).max(doubtful) } else { doubtful },
            })
        };
        // A fault is broad if it moves the median token, and narrow if it moves only the worst.
        let broad = jump_of(error.median, doubtful.median, wrong.median, true).filter(|_| has_median);
        let narrow = jump_of(worst, doubtful.worst, wrong.worst, false);
        let jump = [broad, narrow, outlier].into_iter().flatten().min_by_key(|jump| jump.doubt.is_some());
        let is_between_layers = layer_of(name).is_none() || is_layer_output(name);
        let far = self.far(measured, worst, layers, is_between_layers, twin.is_some());
        let jump = jump.or(far.filter(|_| !self.has_jumped));
        self.has_jumped |= jump.is_some();
        if is_between_layers {
            self.between_layers = self.between_layers.max(error);
        }

        self.has_rerouted |= self.conditions.may_reroute && broad.is_none() && narrow.or(outlier).is_some();
        let reached = if has_median { error } else { Level { median: error.worst, ..error } };
        self.level = self.level.max(reached);
        // Only a jump is carried on, or else each chance excess would widen all later limits.
        if let (Some(twin), Some(_)) = (twin, jump) {
            let times = (reached.median / twin.median).max(1.0);
            self.excess =
                self.excess.max(Level { median: times, worst: times.max(reached.worst / twin.worst) });
        }
        self.hidden = measured.resolution;
        self.seen.insert(name.to_owned());
        self.kinds.insert(kind);
        (measured.resolution + if has_median { doubtful.median } else { doubtful.worst }, jump)
    }

    /// The doubt about a distance that has no jump, and still leaves room for a broken op. The tensors inside a layer are further apart
    /// than its output in healthy runs, and a twin says how far is healthy, so only the other taps must stay near.
    fn far(
        &self,
        measured: &TapErrors,
        worst: f64,
        layers: usize,
        is_between_layers: bool,
        has_twin: bool,
    ) -> Option<Jump> {
        let is_held_near = !has_twin && (is_between_layers || layers > 1);
        let (error, has_median) = (measured.level, measured.errors.len() >= MIN_FOR_MEDIAN);
        let far = if self.layer.is_none() && layers > 1 { Level::FAR_WITHOUT_LAYERS } else { Level::FAR };
        let near = far.times(Level::flat(if measured.is_rough { ROUGH_MARGIN } else { 1.0 }));
        let grown = self.between_layers.times(SLOW_GROWTH).max(near);
        let median = if is_held_near { grown.median.min(SLOW_GROWTH.median * near.median) } else { TOO_FAR };
        let limit = match () {
            () if error.median > median && (has_median || error.median > TOO_FAR) => median,
            () if is_held_near && layers > 1 && error.median > SLOW_GROWTH.median * near.median => median,
            () if is_held_near && (layers > 1 || !has_median) && worst > grown.worst => grown.worst,
            () if is_held_near && worst > grown.worst.max(TOKEN_TOO_FAR / 2.0) => {
                grown.worst.max(TOKEN_TOO_FAR / 2.0)
            }
            () if !has_twin && error.worst > TOKEN_TOO_FAR => TOKEN_TOO_FAR,
            () => return None,
        };
        Some(Jump { doubt: Some(Doubt::Far), limit })
    }

    /// The worst token's error, and the jump of any token that is far off where it was near in the layer before.
    ///
    /// In a layer's output an error is taken over the token's size in the layer before, if that was larger. A last
    /// layer may cancel a token's largest values, and their rounding errors stay.
    fn follow_tokens(&mut self, name: &str, measured: &TapErrors) -> (f64, Option<Jump>) {
        if layer_of_possible_output(name).is_none() || measured.is_rough {
            return (measured.level.worst, None);
        }
        let mut tokens = Vec::new();
        for (&(pair, error), &size) in measured.errors.iter().zip(&measured.sizes) {
            let [was, before] = self.tokens.insert(pair.rows[1], [size, error]).unwrap_or([size, error]);
            let error = if was > size && error < TOKEN_TOO_FAR { error * size / was } else { error };
            tokens.push((error, GROWTH[0].median * before.max(measured.level.median)));
        }
        (tokens.iter().map(|token| token.0).fold(0.0, f64::max), self.outlier(&tokens, false))
    }

    /// The jump of a token that is far off where the twin's is not. The twin's worst token may be another one.
    fn outlier_against_twin(&self, measured: &TapErrors, twin: &TapErrors) -> Option<Jump> {
        let in_twin = BTreeMap::from_iter(twin.errors.iter().map(|(pair, error)| (pair.rows[0], *error)));
        let with_limit = |&(pair, error): &(TokenPair, f64)| {
            let usual = in_twin.get(&pair.rows[0]).map_or(twin.level.worst, |own| own.max(twin.level.median));
            (error, usual * self.excess.worst * TWIN_GROWTH[0].worst)
        };
        self.outlier(&Vec::from_iter(measured.errors.iter().map(with_limit)), true)
            .filter(|_| !measured.is_rough)
    }

    /// The jump of the worst token that is past its own limit. `tokens` has each one's error and limit.
    fn outlier(&self, tokens: &[(f64, f64)], can_prove: bool) -> Option<Jump> {
        let worst =
            tokens.iter().filter(|(error, limit)| error > limit).map(|token| token.0).fold(0.0, f64::max);
        let [doubtful, wrong] = OUTLIER;
        match () {
            () if worst <= doubtful => None,
            () if self.conditions.may_reroute => Some(Jump { doubt: Some(Doubt::Routing), limit: doubtful }),
            () if worst <= wrong || !can_prove => Some(Jump { doubt: Some(Doubt::Small), limit: doubtful }),
            () => Some(Jump { doubt: None, limit: wrong }),
        }
    }

    /// The layers that the error has passed through since the previous tap, and at least one.
    fn layers_up_to(&mut self, name: &str) -> usize {
        let is_past_layers = self.seen.contains("model.norm") || self.seen.contains("lm_head");
        let passed = match (layer_of(name), self.layer) {
            (Some(layer), before) => {
                self.layer = Some(layer);
                before.map_or(layer + 1, |before| layer.saturating_sub(before))
            }
            (None, _) if name.contains("embed") || is_past_layers => 1,
            (None, before) => USUAL_DEPTH.saturating_sub(before.unwrap_or(0)),
        };
        passed.max(1)
    }

    /// Whether every matrix and cache on the way to this tap lies before one that was compared, so that quantizing
    /// them cannot be what sets this one apart.
    fn follows_compared_weights(&self, name: &str) -> bool {
        const ATTENTION: &[&str] =
            &[".self_attn.o_proj", ".self_attn", ".linear_attn.out_proj", ".linear_attn"];
        const MLP: &[&str] = &[".mlp.down_proj", ".mlp"];
        let Some((before, layer, module)) = split_layer(name) else {
            return name.ends_with("norm") && self.seen.contains(&format!("{name}:in"));
        };
        let has = |modules: &[&str]| {
            modules.iter().any(|module| self.seen.contains(&format!("{before}{layer}{module}")))
        };
        let has_no_matrix = module.ends_with("norm") || module.ends_with("act_fn");
        match module {
            _ if has_no_matrix && has(&[&format!("{module}:in")]) => true,
            ":in" | ".input_layernorm:in" | ".input_layernorm" | ".self_attn:in" => {
                match layer.checked_sub(1) {
                    Some(previous) => self.seen.contains(&format!("{before}{previous}")),
                    None => self.seen.contains("model.embed_tokens"),
                }
            }
            ".self_attn.q_norm" | ".self_attn.q_rope" => has(&[".self_attn.q_proj", ".self_attn.q_norm"]),
            ".self_attn.k_norm" | ".self_attn.k_rope" => has(&[".self_attn.k_proj", ".self_attn.k_norm"]),
            ".self_attn" | ".post_attention_layernorm:in" | ".post_attention_layernorm" | ".mlp:in" => {
                has(ATTENTION)
            }
            ".mlp.act_fn" => has(&[".mlp.gate_proj"]),
            ".mlp.down_proj:in" => has(&[".mlp.up_proj"]) && has(&[".mlp.gate_proj", ".mlp.act_fn"]),
            ".mlp" => has(MLP),
            "" => has(MLP) && has(ATTENTION),
            _ => false,
        }
    }
}
