//! Ops as data. Every input and output is `[tokens, width]`, with heads flattened.

use std::sync::Arc;

use crate::{Conv, Factors, GatedDelta, Precision, Rope, Weight};

/// One step of a model's arithmetic, with its weights and settings.
#[derive(Clone, Debug)]
pub enum Op {
    /// Rows that come from outside the graph, as a draft head's features do. No backend is asked to run it.
    Input {
        /// Values in a row.
        width: usize,
    },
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
    /// `x · factor`.
    Scale(f64),
    /// `x` times factors that differ by column, by expert or by position.
    Rescale(Factors),
    /// `cap · tanh(x / cap)`.
    SoftCap(f64),
    /// These columns of `x`, in this order. It splits a fused projection, or repeats a column.
    Select(Arc<[usize]>),
    /// The indices of this many of the largest router logits, in any order. They are never rounded.
    TopK(usize),
    /// The softmax of each row of a router's logits.
    Softmax,
    /// The softmax of the `logits` of all experts, at the chosen `ids`.
    RouterWeights {
        /// Whether the chosen weights are then divided by their sum.
        renormalise: bool,
    },
    /// `x · Wᵀ` for the matrix of each of the chosen `ids`, side by side. All matrices have one shape.
    /// `x` holds one input for all of a token's experts, or one for each.
    ExpertMatmul(Arc<[Weight]>),
    /// `Σ weights[i] · x[i]`, where `x` holds one result for each of the `weights`, side by side.
    WeightedSum,
    /// A causal convolution of each column of `x` over the positions.
    Conv(Conv),
    /// The gated delta rule, of inputs `qkv`, `b` and `a`.
    GatedDelta(GatedDelta),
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
    /// Turns each scaled score into `cap · tanh(score / cap)`.
    pub soft_cap: Option<f64>,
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
    /// `σ(x)`.
    Sigmoid,
}

impl Op {
    /// The name that reports use.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input { .. } => "input",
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
            Self::Activation(Activation::Sigmoid) => "sigmoid",
            Self::Scale(_) => "scale",
            Self::Rescale(_) => "rescale",
            Self::SoftCap(_) => "soft_cap",
            Self::Select(_) => "select",
            Self::TopK(_) => "top_k",
            Self::Softmax => "softmax",
            Self::RouterWeights { .. } => "router_weights",
            Self::ExpertMatmul(_) => "expert_matmul",
            Self::WeightedSum => "weighted_sum",
            Self::Conv(_) => "conv",
            Self::GatedDelta(_) => "gated_delta",
        }
    }

    /// The width of the output for inputs of these widths, or `None` if the op cannot take them.
    pub fn output_width(&self, inputs: &[usize]) -> Option<usize> {
        let (width, fits) = match (self, inputs) {
            (Self::Input { width }, []) => (*width, true),
            (Self::Embed(table), []) => (table.columns(), true),
            (Self::Matmul(Matmul { weight, bias }), &[x]) => {
                let bias_fits = bias.as_ref().is_none_or(|bias| bias.len() == weight.rows());
                (weight.rows(), x == weight.columns() && bias_fits)
            }
            (Self::RmsNorm(norm), &[x]) => (x, x.is_multiple_of(norm.weight.len())),
            (Self::Rope(rope), &[x]) => {
                let has_pairs = (2..=rope.head_dim).contains(&rope.rotary_dim) && rope.rotary_dim % 2 == 0;
                (x, x.is_multiple_of(rope.head_dim) && has_pairs)
            }
            (Self::Attention(op), &[q, k, v]) => {
                let holds = |width: usize, heads: usize| heads.checked_mul(op.head_dim) == Some(width);
                let heads_fit = holds(q, op.heads) && holds(k, op.kv_heads) && k == v;
                (q, heads_fit && op.heads.is_multiple_of(op.kv_heads) && op.window != Some(0))
            }
            (Self::Activation(_) | Self::Scale(_) | Self::Softmax, &[x]) => (x, true),
            (Self::Rescale(factors), &[x, ..]) => (x, factors.takes(inputs)),
            (Self::SoftCap(cap), &[x]) => (x, *cap > 0.0),
            (Self::Select(columns), &[x]) => (columns.len(), columns.iter().all(|&column| column < x)),
            (Self::TopK(count), &[logits]) => (*count, *count <= logits),
            (Self::RouterWeights { .. }, &[logits, ids]) => (ids, ids <= logits),
            (Self::ExpertMatmul(experts), &[x, ids]) => {
                let shape = |expert: &Weight| (expert.rows(), expert.columns());
                let (rows, columns) = shape(experts.first()?);
                let are_alike = experts.iter().all(|expert| shape(expert) == (rows, columns));
                (ids.checked_mul(rows)?, are_alike && (x == columns || Some(x) == ids.checked_mul(columns)))
            }
            (Self::WeightedSum, &[x, weights]) => (x.checked_div(weights)?, x.is_multiple_of(weights)),
            (Self::Conv(op), &[x]) => (x, op.taps > 1 && op.taps.checked_mul(x) == Some(op.weight.len())),
            (Self::GatedDelta(op), &[qkv, b, a]) => (op.value_width(), op.takes(qkv, b, a)),
            (Self::Mul | Self::Add, &[a, b]) => (a, a == b),
            _ => return None,
        };
        (fits && width > 0).then_some(width)
    }

    /// The length of each state buffer that the op needs to reach `positions` positions.
    pub fn state_lengths(&self, positions: usize) -> Vec<usize> {
        match self {
            Self::Attention(attention) => vec![positions * attention.kv_width(); 2],
            Self::Conv(op) => vec![(op.taps - 1) * op.channels()],
            Self::GatedDelta(op) => vec![op.value_width() * op.key_dim],
            _ => Vec::new(),
        }
    }

    /// Whether its state sums up all earlier positions, so that a step must start at 0 or where the last
    /// one ended. Such state is held in f32. A step at position 0 takes it as zero, whatever it holds.
    pub fn is_recurrent(&self) -> bool {
        matches!(self, Self::Conv(_) | Self::GatedDelta(_))
    }

    /// Whether a token's result depends on earlier tokens.
    pub fn has_history(&self) -> bool {
        self.is_recurrent() || matches!(self, Self::Attention(_))
    }

    /// Whether a token's result depends on earlier tokens' rows of the input with this index.
    pub fn looks_back_at(&self, input: usize) -> bool {
        self.is_recurrent() || self.has_history() && input > 0
    }

    /// The type of an input among activations of `precision`. Indices of experts need f32 to stay exact.
    pub fn input_precision(&self, input: usize, precision: Precision) -> Precision {
        let takes_ids = matches!(self, Self::RouterWeights { .. } | Self::ExpertMatmul(_) | Self::Rescale(_));
        if takes_ids && input == 1 { Precision::F32 } else { precision }
    }

    /// The type of the result among activations of `precision`.
    pub fn output_precision(&self, precision: Precision) -> Precision {
        if matches!(self, Self::TopK(_)) { Precision::F32 } else { precision }
    }

    /// The precision of its state among activations of `precision`. A recurrent state is never rounded.
    pub fn state_precision(&self, precision: Precision) -> Precision {
        if self.is_recurrent() { Precision::F32 } else { precision }
    }
}

/// The expert that a value of [`Op::TopK`] stands for, if it is one of `experts`.
pub fn expert_index(id: f64, experts: usize) -> Option<usize> {
    (id.fract() == 0.0 && (0.0..experts as f64).contains(&id)).then_some(id as usize)
}
