//! The settings of the ops that carry a state of fixed size from token to token.

use std::ops::Range;
use std::sync::Arc;

use crate::{Field, FieldSource};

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
