//! Ops as data. Every input and output is `[tokens, width]`, with heads flattened.

use std::sync::Arc;

use crate::{Rope, Weight};

/// One step of a model's arithmetic, with its weights and settings.
#[derive(Clone, Debug)]
pub enum Op {
    /// Looks each token up in a table. No inputs.
    Embed(Weight),
    /// `x · Wᵀ + bias`.
    Matmul(Matmul),
    /// `x / √(mean(x²) + eps) · weight`.
    RmsNorm(RmsNorm),
    /// Rotates each head of `x` by its token's position.
    Rope(Rope),
    /// Causal attention of inputs `q`, `k` and `v`. Its state is the key cache and the value cache.
    Attention(Attention),
    /// The gate of a gated MLP, applied to each element of `x`.
    Activation(Activation),
    /// `a · b`, element by element.
    Mul,
    /// `a + b`, element by element.
    Add,
}

/// A projection.
#[derive(Clone, Debug)]
pub struct Matmul {
    /// `[outputs, inputs]`.
    pub weight: Weight,
    /// One value an output.
    pub bias: Option<Arc<[f32]>>,
}

/// RMSNorm over each run of `weight.len()` values: the whole row, or each head.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// Multiplies the normalised values.
    pub weight: Arc<[f32]>,
    /// Added to the mean square, under the root.
    pub eps: f64,
}

/// Grouped-query causal attention.
///
/// A call first writes its `k` and `v` rows into the caches, which are `[positions, kv_heads · head_dim]`,
/// at their tokens' positions. Later rows of the caches hold garbage and must not reach the result.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Query heads. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// Key and value heads. Divides `heads`.
    pub kv_heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// Multiplies each score before the softmax.
    pub scale: f64,
    /// The most keys that a query sees, its own included.
    pub window: Option<usize>,
}

impl Attention {
    /// The positions of the keys that a query at `position` sees.
    pub fn visible(&self, position: usize) -> std::ops::Range<usize> {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }

    /// Values in a row of keys or of values.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }
}

/// A non-linearity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x · σ(x)`.
    Silu,
    /// `x · Φ(x)`.
    Gelu,
    /// GELU's approximation by tanh.
    GeluTanh,
}

impl Op {
    /// The name that reports use.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::Matmul(_) => "matmul",
            Self::RmsNorm(_) => "rms_norm",
            Self::Rope(_) => "rope",
            Self::Attention(_) => "attention",
            Self::Activation(Activation::Silu) => "silu",
            Self::Activation(Activation::Gelu) => "gelu",
            Self::Activation(Activation::GeluTanh) => "gelu_tanh",
            Self::Mul => "mul",
            Self::Add => "add",
        }
    }

    /// The width of the output for inputs of these widths, or `None` if the op cannot take them.
    pub fn output_width(&self, inputs: &[usize]) -> Option<usize> {
        let (width, fits) = match (self, inputs) {
            (Self::Embed(table), []) => (table.columns(), true),
            (Self::Matmul(Matmul { weight, bias }), &[x]) => {
                let bias_fits = bias.as_ref().is_none_or(|bias| bias.len() == weight.rows());
                (weight.rows(), x == weight.columns() && bias_fits)
            }
            (Self::RmsNorm(norm), &[x]) => (x, x.is_multiple_of(norm.weight.len())),
            (Self::Rope(rope), &[x]) => {
                (x, x.is_multiple_of(rope.head_dim) && rope.head_dim.is_multiple_of(2))
            }
            (Self::Attention(op), &[q, k, v]) => {
                let holds = |width: usize, heads: usize| heads.checked_mul(op.head_dim) == Some(width);
                let heads_fit = holds(q, op.heads) && holds(k, op.kv_heads) && k == v;
                (q, heads_fit && op.heads.is_multiple_of(op.kv_heads) && op.window != Some(0))
            }
            (Self::Activation(_), &[x]) => (x, true),
            (Self::Mul | Self::Add, &[a, b]) => (a, a == b),
            _ => return None,
        };
        (fits && width > 0).then_some(width)
    }

    /// The length of each state buffer that the op needs to reach `positions` positions.
    pub fn state_lengths(&self, positions: usize) -> Vec<usize> {
        match self {
            Self::Attention(attention) => vec![positions * attention.kv_width(); 2],
            _ => Vec::new(),
        }
    }
}
