//! The settings of the ops that carry a state of fixed size from token to token.

use std::ops::Range;
use std::sync::Arc;

use crate::{Binary, Field, FieldSource, Unary};

/// `y[t] = Σ weight[i] · x[t − (taps − 1) + i]` in each column, with zeros before position 0.
///
/// Its state is the last `taps − 1` rows of `x`, oldest first.
#[derive(Clone, Debug)]
pub struct Conv {
    /// `[taps, channels]`. The last row meets the token itself.
    pub weight: Arc<[f32]>,
    /// Positions that one result reads. At least 2.
    pub taps: usize,
}

impl Conv {
    /// Values in a row.
    pub fn channels(&self) -> usize {
        self.weight.len() / self.taps.max(1)
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        vec![(
            "weight",
            Field::Floats { shape: vec![self.taps, self.channels()], values: self.weight.clone() },
        )]
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        let Some(&[taps, _]) = from.shape("weight").as_deref() else { return Err(from.invalid("weight")) };
        Ok(Self { weight: from.floats("weight")?, taps })
    }
}

/// Linear attention by the gated delta rule. For each token and value head, with `q` and `k` of unit length:
///
/// ```text
/// S ← S · exp(−rate · softplus(a + bias))
/// S ← S + σ(b) · (v − S k) kᵀ
/// y = S q / √key_dim
/// ```
///
/// A row of `qkv` holds all queries, then all keys, then all values. `b` and `a` have one value for each
/// value head. The state is `S`, as `[value heads, value_dim, key_dim]`.
#[derive(Clone, Debug)]
pub struct GatedDelta {
    /// Query and key heads. Divides the value heads, of which neighbours share one.
    pub key_heads: usize,
    /// Values in a query or key head.
    pub key_dim: usize,
    /// Values in a value head.
    pub value_dim: usize,
    /// `exp(A_log)`, for each value head.
    pub rate: Arc<[f32]>,
    /// `dt_bias`, for each value head.
    pub bias: Arc<[f32]>,
}

impl GatedDelta {
    /// Added to the sum of squares of a query or a key, under the root.
    pub const EPS: f64 = 1e-6;

    /// Value heads.
    pub fn heads(&self) -> usize {
        self.rate.len()
    }

    /// Values in a row of the result.
    pub fn value_width(&self) -> usize {
        self.heads().saturating_mul(self.value_dim)
    }

    /// The columns of `qkv` that hold the query, the key and the value of a value head.
    pub fn columns(&self, head: usize) -> [Range<usize>; 3] {
        let (keys, key_head) = (self.key_heads * self.key_dim, head / (self.heads() / self.key_heads));
        let (q, v) = (key_head * self.key_dim, 2 * keys + head * self.value_dim);
        [q..q + self.key_dim, keys + q..keys + q + self.key_dim, v..v + self.value_dim]
    }

    pub(crate) fn takes(&self, qkv: usize, b: usize, a: usize) -> bool {
        let keys = self.key_heads.saturating_mul(self.key_dim);
        let heads_fit = [b, a, self.bias.len()] == [self.heads(); 3] && b.is_multiple_of(self.key_heads);
        heads_fit && keys > 0 && qkv == keys.saturating_mul(2).saturating_add(self.value_width())
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        vec![
            ("key_heads", Field::Count(self.key_heads)),
            ("key_dim", Field::Count(self.key_dim)),
            ("value_dim", Field::Count(self.value_dim)),
            ("rate", Field::vector(&self.rate)),
            ("bias", Field::vector(&self.bias)),
        ]
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        Ok(Self {
            key_heads: from.get("key_heads")?,
            key_dim: from.get("key_dim")?,
            value_dim: from.get("value_dim")?,
            rate: from.floats("rate")?,
            bias: from.floats("bias")?,
        })
    }
}

/// The delta rule, of inputs `q`, `k`, `v`, `g` and `beta`. For each token and head:
///
/// ```text
/// S ← S · exp(g)
/// S ← S + beta · (v − S k) kᵀ
/// y = S q / √key_dim
/// ```
///
/// `beta` has one value for each head. `g` has one for each head, or one for each value of `k`, which then decays
/// that column of `S`. The state is `S`, as `[heads, value_dim, key_dim]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaRule {
    /// Heads of each input.
    pub heads: usize,
    /// Values in a query or key head.
    pub key_dim: usize,
    /// Values in a value head.
    pub value_dim: usize,
    /// Whether each head of `q` and `k` first gets unit length, with [`GatedDelta::EPS`].
    pub normalise: bool,
}

impl DeltaRule {
    /// Values in a row of queries or of keys.
    pub fn key_width(&self) -> usize {
        self.heads.saturating_mul(self.key_dim)
    }

    /// Values in a row of the result.
    pub fn value_width(&self) -> usize {
        self.heads.saturating_mul(self.value_dim)
    }

    pub(crate) fn takes(&self, inputs: &[usize]) -> bool {
        let (&[q, k, v, g, beta], keys) = (inputs, self.key_width()) else { return false };
        let decay_fits = g == self.heads || g == keys;
        keys > 0 && decay_fits && [q, k, v, beta] == [keys, keys, self.value_width(), self.heads]
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        vec![
            ("heads", Field::Count(self.heads)),
            ("key_dim", Field::Count(self.key_dim)),
            ("value_dim", Field::Count(self.value_dim)),
            ("normalise", Field::Flag(self.normalise)),
        ]
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        Ok(Self {
            heads: from.get("heads")?,
            key_dim: from.get("key_dim")?,
            value_dim: from.get("value_dim")?,
            normalise: from.get("normalise")?,
        })
    }
}

/// Mamba's selective scan, of inputs `x`, `dt`, `B` and `C`. For each token and head:
///
/// ```text
/// Δ = clamp(softplus(dt + dt_bias))
/// S ← S · exp(−rate · Δ) + Δ · x Bᵀ
/// y = S C + skip · x
/// ```
///
/// `dt` has one value for each head, and `B` and `C` have `state` values for each group. The state is `S`, as
/// `[heads, head_dim, state]`. Mamba 1 has heads of one value, one group, and a rate for each column of `S`.
#[derive(Clone, Debug, PartialEq)]
pub struct SelectiveScan {
    /// Heads of `x`.
    pub heads: usize,
    /// Values in a head of `x`.
    pub head_dim: usize,
    /// Divides the heads, of which neighbours share one group's `B` and `C`.
    pub groups: usize,
    /// Values in one group's `B` or `C`.
    pub state: usize,
    /// `exp(A_log)`: one for each head, or `[heads, state]`.
    pub rate: Arc<[f32]>,
    /// One for each head.
    pub dt_bias: Option<Arc<[f32]>>,
    /// Whether the softplus is taken.
    pub softplus: bool,
    /// The least time step `Δ`.
    pub dt_min: Option<f64>,
    /// The largest time step `Δ`.
    pub dt_max: Option<f64>,
    /// `D`, one for each head.
    pub skip: Option<Arc<[f32]>>,
}

impl SelectiveScan {
    /// Values in a row of `x` and of the result.
    pub fn width(&self) -> usize {
        self.heads.saturating_mul(self.head_dim)
    }

    /// The columns of `B` and `C` that a head reads.
    pub fn group_columns(&self, head: usize) -> Range<usize> {
        let first = head / (self.heads / self.groups) * self.state;
        first..first + self.state
    }

    /// A head's rates: a single one, or one for each column of its state.
    pub fn rates(&self, head: usize) -> &[f32] {
        let count = self.rate.len() / self.heads;
        &self.rate[head * count..][..count]
    }

    /// A head's `dt_bias`, or 0.
    pub fn bias_of(&self, head: usize) -> f32 {
        self.dt_bias.as_ref().map_or(0.0, |bias| bias[head])
    }

    /// A head's `skip`, or 0.
    pub fn skip_of(&self, head: usize) -> f32 {
        self.skip.as_ref().map_or(0.0, |skip| skip[head])
    }

    /// The time step before its clamp, from `dt + dt_bias`.
    pub fn unclamped(&self, biased: f64) -> f64 {
        if self.softplus { Unary::Softplus.apply(biased) } else { biased }
    }

    /// A time step within the limits.
    pub fn clamped(&self, step: f64) -> f64 {
        let raised = self.dt_min.map_or(step, |least| Binary::Max.apply(step, least));
        self.dt_max.map_or(raised, |most| Binary::Min.apply(raised, most))
    }

    /// The time step `Δ` of a head.
    pub fn time_step(&self, head: usize, dt: f64) -> f64 {
        self.clamped(self.unclamped(dt + f64::from(self.bias_of(head))))
    }

    pub(crate) fn takes(&self, inputs: &[usize]) -> bool {
        let shared = self.groups.saturating_mul(self.state);
        let (least, most) = (self.dt_min.unwrap_or(f64::MIN), self.dt_max.unwrap_or(f64::MAX));
        inputs == [self.width(), self.heads, shared, shared]
            && shared > 0
            && self.heads.is_multiple_of(self.groups)
            && [self.heads, self.heads.saturating_mul(self.state)].contains(&self.rate.len())
            && self.dt_bias.iter().chain(&self.skip).all(|vector| vector.len() == self.heads)
            && least <= most
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        vec![
            ("heads", Field::Count(self.heads)),
            ("head_dim", Field::Count(self.head_dim)),
            ("groups", Field::Count(self.groups)),
            ("state", Field::Count(self.state)),
            ("rate", Field::vector(&self.rate)),
            ("dt_bias", self.dt_bias.as_ref().map_or(Field::Unset, Field::vector)),
            ("softplus", Field::Flag(self.softplus)),
            ("dt_min", self.dt_min.map_or(Field::Unset, Field::Number)),
            ("dt_max", self.dt_max.map_or(Field::Unset, Field::Number)),
            ("skip", self.skip.as_ref().map_or(Field::Unset, Field::vector)),
        ]
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        Ok(Self {
            heads: from.get("heads")?,
            head_dim: from.get("head_dim")?,
            groups: from.get("groups")?,
            state: from.get("state")?,
            rate: from.floats("rate")?,
            dt_bias: from.optional_floats("dt_bias")?,
            softplus: from.get("softplus")?,
            dt_min: from.optional("dt_min")?,
            dt_max: from.optional("dt_max")?,
            skip: from.optional_floats("skip")?,
        })
    }
}
