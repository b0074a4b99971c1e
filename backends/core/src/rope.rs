//! Rotary position embedding: its settings and the frequencies that they imply.

use std::f64::consts::TAU;
use std::sync::Arc;

use crate::{Field, FieldSource};

/// Rotates the pairs `(i, i + rotary_dim / 2)` of each head by position × frequency.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Values in a head.
    pub head_dim: usize,
    /// The first values of a head, which are rotated. Even. The others are left as they are.
    pub rotary_dim: usize,
    /// The base of the frequencies.
    pub theta: f64,
    /// How the frequencies are stretched for long contexts.
    pub scaling: RopeScaling,
}

/// The `rope_type` of a transformers config, with its settings.
#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    /// Frequencies as they are.
    Default,
    /// Every frequency divided by `factor`.
    Linear {
        /// The divisor.
        factor: f64,
    },
    /// As `Linear` for the fastest pairs. The others stand still.
    Proportional {
        /// The divisor.
        factor: f64,
        /// Pairs that turn.
        pairs: usize,
    },
    /// Slow pairs divided by `factor`, fast pairs kept, and a blend by turns in between.
    Llama3 {
        /// The divisor of slow pairs.
        factor: f64,
        /// Pairs that turn fewer times than this over the original context are slow.
        low_freq_factor: f64,
        /// Pairs that turn more times than this are fast.
        high_freq_factor: f64,
        /// The context length before stretching.
        original_context: f64,
    },
    /// Each pair's frequency divided by its own factor, which is how GGUF stores `Llama3`.
    Divided(Arc<[f32]>),
    /// Like `Llama3`, but blended by pair index, and with a larger amplitude.
    Yarn {
        /// The divisor of slow pairs.
        factor: f64,
        /// Pairs that turn fewer times than this over the original context are slow.
        beta_slow: f64,
        /// Pairs that turn more times than this are fast.
        beta_fast: f64,
        /// The context length before stretching.
        original_context: f64,
        /// Whether the blend starts and ends at whole pair indices.
        truncate: bool,
        /// Multiplies the cosine and the sine.
        attention_factor: f64,
    },
}

impl Rope {
    /// One that rotates all of each head.
    pub fn whole(head_dim: usize, theta: f64, scaling: RopeScaling) -> Self {
        Self { head_dim, rotary_dim: head_dim, theta, scaling }
    }

    /// Radians a position for each pair.
    pub fn frequencies(&self) -> Vec<f64> {
        (0..self.rotary_dim / 2).map(|pair| self.frequency(pair as f64)).collect()
    }

    /// The factor on the cosine and the sine.
    pub fn amplitude(&self) -> f64 {
        match self.scaling {
            RopeScaling::Yarn { attention_factor, .. } => attention_factor,
            _ => 1.0,
        }
    }

    fn frequency(&self, pair: f64) -> f64 {
        let dim = self.rotary_dim as f64;
        let plain = self.theta.powf(-2.0 * pair / dim);
        let blend = |factor: f64, kept: f64| {
            let kept = kept.clamp(0.0, 1.0);
            plain * (kept + (1.0 - kept) / factor)
        };
        match self.scaling {
            RopeScaling::Default => plain,
            RopeScaling::Linear { factor } => plain / factor,
            RopeScaling::Proportional { factor, pairs } if pair < pairs as f64 => plain / factor,
            RopeScaling::Proportional { .. } => 0.0,
            RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_context,
            } => {
                let turns = original_context * plain / TAU;
                blend(factor, (turns - low) / (high - low))
            }
            RopeScaling::Divided(ref factors) => {
                factors.get(pair as usize).map_or(plain, |&by| plain / f64::from(by))
            }
            RopeScaling::Yarn { factor, beta_slow, beta_fast, original_context, truncate, .. } => {
                let pair_with =
                    |turns: f64| dim * (original_context / (turns * TAU)).ln() / (2.0 * self.theta.ln());
                let (first, last) = (pair_with(beta_fast), pair_with(beta_slow));
                let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(dim - 1.0));
                // transformers gives an empty ramp this length.
                let length = if first == last { 0.001 } else { last - first };
                blend(factor, 1.0 - (pair - first) / length)
            }
        }
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        use Field::{Count, Derived, Flag, Number, Word};
        let (scaling, settings) = match self.scaling {
            RopeScaling::Default => ("default", vec![]),
            RopeScaling::Linear { factor } => ("linear", vec![("factor", Number(factor))]),
            RopeScaling::Proportional { factor, pairs } => {
                ("proportional", vec![("factor", Number(factor)), ("pairs", Count(pairs))])
            }
            RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_context } => (
                "llama3",
                vec![
                    ("factor", Number(factor)),
                    ("low_freq_factor", Number(low_freq_factor)),
                    ("high_freq_factor", Number(high_freq_factor)),
                    ("original_context", Number(original_context)),
                ],
            ),
            RopeScaling::Divided(ref factors) => ("divided", vec![("factors", Field::vector(factors))]),
            RopeScaling::Yarn { factor, beta_slow, beta_fast, original_context, truncate, .. } => (
                "yarn",
                vec![
                    ("factor", Number(factor)),
                    ("beta_slow", Number(beta_slow)),
                    ("beta_fast", Number(beta_fast)),
                    ("original_context", Number(original_context)),
                    ("truncate", Flag(truncate)),
                ],
            ),
        };
        let common = vec![
            ("head_dim", Count(self.head_dim)),
            ("rotary_dim", Count(self.rotary_dim)),
            ("theta", Number(self.theta)),
            ("amplitude", Number(self.amplitude())),
            ("frequencies", Derived(self.frequencies())),
            ("scaling", Word(scaling)),
        ];
        [common, settings].concat()
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        let scaling = match from.get::<String>("scaling")?.as_str() {
            "default" => RopeScaling::Default,
            "linear" => RopeScaling::Linear { factor: from.get("factor")? },
            "proportional" => {
                RopeScaling::Proportional { factor: from.get("factor")?, pairs: from.get("pairs")? }
            }
            "llama3" => RopeScaling::Llama3 {
                factor: from.get("factor")?,
                low_freq_factor: from.get("low_freq_factor")?,
                high_freq_factor: from.get("high_freq_factor")?,
                original_context: from.get("original_context")?,
            },
            "divided" => RopeScaling::Divided(from.floats("factors")?),
            "yarn" => RopeScaling::Yarn {
                factor: from.get("factor")?,
                beta_slow: from.get("beta_slow")?,
                beta_fast: from.get("beta_fast")?,
                original_context: from.get("original_context")?,
                truncate: from.get("truncate")?,
                attention_factor: from.get("amplitude")?,
            },
            _ => return Err(from.invalid("scaling")),
        };
        Ok(Self {
            head_dim: from.get("head_dim")?,
            rotary_dim: from.get("rotary_dim")?,
            theta: from.get("theta")?,
            scaling,
        })
    }
}
