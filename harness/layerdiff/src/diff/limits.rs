//! How much error a tap may have, given the taps before it.
//!
//! Healthy error grows from tap to tap until it is as large as many a fault's, so its level proves nothing.
//! But it grows by small factors. A fault is a jump.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_model::{kind_of, layer_of, split_layer};
use layerdiff_trace::Level;

use super::align::Pair;
use super::measure::Measured;

/// Growth from one tap to the next that is odd, and growth that rounding does not cause. Healthy runs of
/// SmolLM2 grow up to 4 times on the median token, and 10 times on the worst.
const GROWTH: [Level; 2] = [Level { median: 6.0, worst: 16.0 }, Level { median: 16.0, worst: 48.0 }];
/// The same for the distance in units of the twin's.
const TWIN_GROWTH: [Level; 2] = [Level { median: 2.0, worst: 6.0 }, Level { median: 3.0, worst: 12.0 }];
/// A token that is this far off, and `TWIN_GROWTH[0].worst` times as far as the same token of the twin, is odd or
/// wrong, however far the twin's worst token is.
const LOST_TOKEN: [f64; 2] = [0.1, 0.5];
/// From layer to layer, healthy error that is already several percent grows by less than this.
const SLOW_GROWTH: Level = Level { median: 2.0, worst: 3.0 };
/// However slowly it grew, a median error this large leaves room for any fault.
const TOO_FAR: f64 = 0.3;
/// The same for the error of one token.
const LOST: f64 = 0.4;
/// Six values tell a token's error only roughly.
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

/// Why a jump is no proof of a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Doubt {
    Small,
    Far,
    FirstOfKind,
    Routing,
    UnknownTokens,
    NotCarried,
}

impl Doubt {
    pub fn text(self) -> &'static str {
        match self {
            Self::Small => "rounding seldom grows this fast, but it can; give --twin, or use `verify`",
            Self::Far => {
                "the runs are far apart with no one jump, which may be rounding or a fault; record every op, give --twin, \
                 or use `verify`"
            }
            Self::FirstOfKind => {
                "no such op agreed before, so quantized weights or an undeclared rounding may explain it; \
                 give --allow or --twin, or use `verify`"
            }
            Self::Routing => {
                "a near tie between experts can do this to a token; use `verify`, or record in f32"
            }
            Self::UnknownTokens => "the runs may have had other tokens; give their ids with --tokens",
            Self::NotCarried => {
                "the layer's output agrees, so the engines may only record different things here"
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Jump {
    /// Nothing, if the jump is a fault.
    pub doubt: Option<Doubt>,
    /// The limit that was passed.
    pub limit: f64,
}

/// What the two runs are, as far as it bears on their distance.
#[derive(Clone, Copy)]
pub(super) struct Noise {
    /// The error of a few roundings in the coarser run.
    pub floor: f64,
    /// Whether a router may have chosen other experts for good reasons.
    pub may_reroute: bool,
    pub has_tokens: bool,
    /// Whether the runs may have different weights, as they cannot if one engine made both.
    pub may_be_quantized: bool,
}

/// Follows the error through the taps, in graph order.
pub(super) struct Limits {
    noise: Noise,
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
    layer: Option<usize>,
    seen: BTreeSet<String>,
    kinds: BTreeSet<String>,
    has_rerouted: bool,
    has_jumped: bool,
}

impl Limits {
    pub fn new(noise: Noise) -> Self {
        let (seen, kinds) = Default::default();
        let (level, excess) = (Level::default(), Level::flat(1.0));
        let (has_rerouted, has_jumped) = (false, false);
        Self {
            noise,
            level,
            between_layers: level,
            tokens: BTreeMap::new(),
            excess,
            hidden: 0.0,
            layer: None,
            seen,
            kinds,
            has_rerouted,
            has_jumped,
        }
    }

    /// Notes that a near tie may have sent a token to other experts.
    pub fn expect_rerouting(&mut self) {
        self.noise.may_reroute = true;
    }

    /// The largest median error that passes in this tap, and its jump, if it has one.
    pub fn judge(&mut self, name: &str, measured: &Measured, twin: Option<&Measured>) -> (f64, Option<Jump>) {
        let (layers, lost) = (self.layers_up_to(name), twin.and_then(|twin| self.lost_token(measured, twin)));
        let (spread, error, twin) = ((layers as f64).sqrt(), measured.level, twin.map(|twin| twin.level));
        let least = Level::flat(self.noise.floor);
        let twin = twin.map(|twin| twin.max(Level::flat(self.noise.floor / 4.0)));
        let (expected, growth) = match twin {
            Some(twin) => (twin.times(self.excess).max(Level::flat(measured.resolution)), TWIN_GROWTH),
            None => (self.level.max(least).max(Level::flat(self.hidden)).times(Level::flat(spread)), GROWTH),
        };
        let margin = Level::flat(if measured.is_rough { ROUGH_MARGIN } else { 1.0 });
        let [odd, wrong] = growth.map(|growth| expected.times(growth).times(margin));

        let has_median = measured.errors.len() >= MIN_FOR_MEDIAN;
        let ceiling = spread * if twin.is_some() { QUANTIZED_ACTIVATIONS } else { QUANTIZED_WEIGHTS };
        let (before, after) = kind_of(name);
        let kind = format!("{before}{after}");
        let is_first = !self.kinds.contains(&kind) && !self.is_weightless_step(name);
        let (worst, lost) =
            if twin.is_none() { self.follow_tokens(name, measured) } else { (error.worst, lost) };
        let weigh = |error: f64, odd: f64, wrong: f64, is_broad: bool| {
            // Other experts give a token unrelated values too.
            let may_be_rerouted = self.noise.may_reroute && name.contains("mlp");
            let is_unrelated = error >= UNRELATED && (is_broad || !has_median && !may_be_rerouted);
            let doubt = match () {
                () if error.is_infinite() => None,
                () if self.seen.is_empty() && !self.noise.has_tokens => Some(Doubt::UnknownTokens),
                () if is_unrelated => None,
                () if error <= wrong => Some(Doubt::Small),
                () if is_first && self.noise.may_be_quantized && error <= ceiling => Some(Doubt::FirstOfKind),
                () if self.has_rerouted || (self.noise.may_reroute && !is_broad) => Some(Doubt::Routing),
                () => None,
            };
            (error > odd || error.is_infinite()).then_some(Jump {
                doubt,
                limit: if doubt.is_none() { wrong.min(error / 2.0).max(odd) } else { odd },
            })
        };
        let broad = weigh(error.median, odd.median, wrong.median, true).filter(|_| has_median);
        let narrow = weigh(worst, odd.worst, wrong.worst, false);
        let narrow = narrow.into_iter().chain(lost).min_by_key(|jump| jump.doubt.is_some());
        let jump = broad.into_iter().chain(narrow).min_by_key(|jump| jump.doubt.is_some());
        let is_between_layers =
            split_layer(name).is_none_or(|(before, _, after)| before.ends_with('.') && after.is_empty());
        let far = self.far(measured, worst, layers, is_between_layers, twin.is_some());
        let jump = jump.or(far.filter(|_| !self.has_jumped));
        self.has_jumped |= jump.is_some();
        if is_between_layers {
            self.between_layers = self.between_layers.max(error);
        }

        self.has_rerouted |= self.noise.may_reroute && broad.is_none() && narrow.is_some();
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
        (measured.resolution + if has_median { odd.median } else { odd.worst }, jump)
    }

    /// A distance with no jump that still leaves room for a broken op. The tensors inside a layer are further apart
    /// than its output in healthy runs, and a twin says how far is healthy, so only the other taps must stay near.
    fn far(
        &self,
        measured: &Measured,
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
            () if is_held_near && worst > grown.worst.max(LOST / 2.0) => grown.worst.max(LOST / 2.0),
            () if !has_twin && error.worst > LOST => LOST,
            () => return None,
        };
        Some(Jump { doubt: Some(Doubt::Far), limit })
    }

    /// The worst token's error, and the jump of any token that is far off where it was near in the layer before.
    ///
    /// In a layer's output an error is taken over the token's size in the layer before, if that was larger. A last
    /// layer may cancel a token's largest values, and their rounding errors stay.
    fn follow_tokens(&mut self, name: &str, measured: &Measured) -> (f64, Option<Jump>) {
        if !matches!(split_layer(name), Some((_, _, ""))) || measured.is_rough {
            return (measured.level.worst, None);
        }
        let (mut worst, mut is_lost, limit) = (0.0_f64, false, LOST_TOKEN[0]);
        for (&(pair, error), &size) in measured.errors.iter().zip(&measured.sizes) {
            let [was, before] = self.tokens.insert(pair.rows[1], [size, error]).unwrap_or([size, error]);
            let error = if was > size && error < LOST { error * size / was } else { error };
            is_lost |= error > limit.max(GROWTH[0].median * before.max(measured.level.median));
            worst = worst.max(error);
        }
        let doubt = Some(if self.noise.may_reroute { Doubt::Routing } else { Doubt::Small });
        (worst, is_lost.then_some(Jump { doubt, limit }))
    }

    /// The jump of a token that is far off where the twin's is not. The twin's worst token may be another one.
    fn lost_token(&self, measured: &Measured, twin: &Measured) -> Option<Jump> {
        let in_twin = BTreeMap::from_iter(twin.errors.iter().map(|(pair, error)| (pair.rows[0], *error)));
        let is_lost = |&(pair, error): &(Pair, f64)| {
            let usual = in_twin.get(&pair.rows[0]).map_or(twin.level.worst, |own| own.max(twin.level.median));
            (error > usual * self.excess.worst * TWIN_GROWTH[0].worst).then_some(error)
        };
        let worst = measured.errors.iter().filter_map(is_lost).fold(0.0, f64::max);
        let ([odd, wrong], may_reroute) = (LOST_TOKEN, self.noise.may_reroute);
        match () {
            () if worst <= odd || measured.is_rough => None,
            () if may_reroute => Some(Jump { doubt: Some(Doubt::Routing), limit: odd }),
            () if worst <= wrong => Some(Jump { doubt: Some(Doubt::Small), limit: odd }),
            () => Some(Jump { doubt: None, limit: wrong }),
        }
    }

    /// The layers that the error has passed through since the previous tap, and at least one.
    fn layers_up_to(&mut self, name: &str) -> usize {
        let passed = match (layer_of(name), self.layer) {
            (Some(layer), before) => {
                self.layer = Some(layer);
                before.map_or(layer + 1, |before| layer.saturating_sub(before))
            }
            (None, _)
                if name.contains("embed")
                    || self.seen.contains("model.norm")
                    || self.seen.contains("lm_head") =>
            {
                1
            }
            (None, before) => USUAL_DEPTH.saturating_sub(before.unwrap_or(0)),
        };
        passed.max(1)
    }

    /// Whether every matrix and cache on the way to this tap lies before one that was compared, so that quantizing
    /// them cannot be what sets this one apart.
    fn is_weightless_step(&self, name: &str) -> bool {
        const ATTENTION: &[&str] =
            &[".self_attn.o_proj", ".self_attn", ".linear_attn.out_proj", ".linear_attn"];
        const MLP: &[&str] = &[".mlp.down_proj", ".mlp"];
        let Some((before, layer, module)) = split_layer(name) else {
            return name.ends_with("norm") && self.seen.contains(&format!("{name}:in"));
        };
        let has = |modules: &[&str]| {
            modules.iter().any(|module| self.seen.contains(&format!("{before}{layer}{module}")))
        };
        match module {
            _ if has(&[&format!("{module}:in")])
                && (module.ends_with("norm") || module.ends_with("act_fn")) =>
            {
                true
            }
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
