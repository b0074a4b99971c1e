//! How much error a tap may have, given the taps before it.
//!
//! Healthy error grows from tap to tap until it is as large as many a fault's, so its level proves nothing.
//! But it grows by small factors. A fault is a jump.

use std::collections::BTreeSet;

use layerdiff_trace::split_layer;

use super::layer_of;
use super::measure::{Level, Measured};

/// Growth from one tap to the next that is odd, and growth that rounding does not cause. Healthy runs of
/// SmolLM2 grow up to 4 times on the median token, and 10 times on the worst.
const GROWTH: [Level; 2] = [Level { median: 6.0, worst: 16.0 }, Level { median: 16.0, worst: 48.0 }];
/// The same for the distance in units of the twin's.
const TWIN_GROWTH: [Level; 2] = [Level { median: 2.0, worst: 6.0 }, Level { median: 3.0, worst: 12.0 }];
/// Six values tell a token's error only roughly.
const ROUGH_MARGIN: f64 = 2.0;
/// The most that quantized weights do to an op, and the most that 8-bit activations do.
const QUANTIZED_WEIGHTS: f64 = 0.7;
const QUANTIZED_ACTIVATIONS: f64 = 0.03;
/// An error as large as the values leaves nothing of them.
pub(super) const UNRELATED: f64 = 1.0;
/// With fewer tokens, the median is just another token.
const FEWEST_FOR_MEDIAN: usize = 3;
/// The layers that are assumed before a head when nothing else was recorded.
const USUAL_DEPTH: usize = 32;

/// Why a jump is no proof of a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Doubt {
    Small,
    FirstOfKind,
    Routing,
    UnknownTokens,
    NotCarried,
}

impl Doubt {
    pub fn text(self) -> &'static str {
        match self {
            Self::Small => "rounding seldom grows this fast, but it can; give --twin, or use `verify`",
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
    /// How many times the twin's error it has been, at most.
    excess: Level,
    /// What printing hid in the previous tap.
    hidden: f64,
    layer: Option<usize>,
    seen: BTreeSet<String>,
    kinds: BTreeSet<String>,
    has_rerouted: bool,
}

impl Limits {
    pub fn new(noise: Noise) -> Self {
        let (seen, kinds) = Default::default();
        let (level, excess) = (Level::default(), Level::flat(1.0));
        Self { noise, level, excess, hidden: 0.0, layer: None, seen, kinds, has_rerouted: false }
    }

    /// The largest median error that passes in this tap, and its jump, if it has one.
    pub fn judge(&mut self, name: &str, measured: &Measured, twin: Option<Level>) -> (f64, Option<Jump>) {
        let (spread, error) = ((self.layers_up_to(name) as f64).sqrt(), measured.level);
        let least = Level::flat(self.noise.floor);
        let twin = twin.map(|twin| twin.max(Level::flat(self.noise.floor / 4.0)));
        let (expected, growth) = match twin {
            Some(twin) => (twin.times(self.excess).max(Level::flat(measured.resolution)), TWIN_GROWTH),
            None => (self.level.max(least).max(Level::flat(self.hidden)).times(Level::flat(spread)), GROWTH),
        };
        let margin = Level::flat(if measured.is_rough { ROUGH_MARGIN } else { 1.0 });
        let [odd, wrong] = growth.map(|growth| expected.times(growth).times(margin));

        let has_median = measured.errors.len() >= FEWEST_FOR_MEDIAN;
        let ceiling = spread * if twin.is_some() { QUANTIZED_ACTIVATIONS } else { QUANTIZED_WEIGHTS };
        let kind = split_layer(name).map_or(name.to_owned(), |(before, _, after)| format!("{before}{after}"));
        let is_first = !self.kinds.contains(&kind) && !self.is_weightless_step(name);
        let weigh = |error: f64, odd: f64, wrong: f64, is_broad: bool| {
            let is_unrelated = error >= UNRELATED && (is_broad || !has_median);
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
        let narrow = weigh(error.worst, odd.worst, wrong.worst, false);
        let jump = broad.into_iter().chain(narrow).min_by_key(|jump| jump.doubt.is_some());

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

    /// Whether one op made this tap from one that was compared, with no matrix or cache to be quantized.
    fn is_weightless_step(&self, name: &str) -> bool {
        let input = match name.strip_suffix("_rope") {
            Some(side) if name.ends_with("q_rope") || name.ends_with("k_rope") => format!("{side}_proj"),
            _ if name.ends_with("norm") || name.ends_with("act_fn") => format!("{name}:in"),
            _ => return false,
        };
        self.seen.contains(&input)
    }
}
