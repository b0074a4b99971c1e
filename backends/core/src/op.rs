//! Ops as data. Every input and output is `[tokens, width]`, with heads flattened.
//!
//! This file holds all that core knows about an op. To add one, add a variant to [`Op`]. The compiler then asks
//! for its properties, its output's width and its fields, and a test asks for its line in `CONSTRUCTORS`.

use std::slice;
use std::sync::Arc;

use crate::{Attention, ChooseKeys, GeneralAttention, GeneralRope};
use crate::{Binary, Formula, Reduction, Unary};
use crate::{ChooseExperts, DeltaRule, ExpertWeights, SelectiveScan};
use crate::{Conv, Factors, Field, FieldSource, GatedDelta, Precision, Rope, Weight};

/// One step of a model's arithmetic, with its weights and settings.
#[derive(Clone, Debug)]
#[cfg_attr(test, derive(strum::EnumCount))]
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
    /// `(x − mean(x)) / √(variance(x) + eps) · weight + bias`.
    LayerNorm(LayerNorm),
    /// Rotates each head of `x` by its token's position.
    Rope(Rope),
    /// Causal attention of inputs `q`, `k` and `v`. Its state is the key cache and the value cache.
    Attention(Attention),
    /// [`Op::Rope`] with more options, such as adjacent pairs.
    GeneralRope(GeneralRope),
    /// [`Op::Attention`] with more options, such as sinks or a position bias. Its state is the same.
    GeneralAttention(GeneralAttention),
    /// The positions of the keys that an indexer chooses, of inputs `q`, `k` and `weights`. Its state is the key cache.
    ChooseKeys(ChooseKeys),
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
    /// The same row for each token. No inputs.
    Constant(Arc<[f32]>),
    /// The same indices of experts for each token. They are never rounded. No inputs.
    ExpertIds(Arc<[usize]>),
    /// One column, which has this function of the token's position. No inputs.
    Position(Formula),
    /// Looks each token's position up in a table. No inputs.
    PositionEmbed {
        /// `[positions, width]`.
        table: Weight,
        /// The row of position 0.
        offset: usize,
    },
    /// The table's row for each of the `ids`, side by side, such as the biases of the chosen experts.
    Lookup(Weight),
    /// Two or more inputs, side by side.
    Concat,
    /// A function of each element of `x`.
    Unary(Unary),
    /// A function of `a` and `b`, element by element.
    Binary(Binary),
    /// Of inputs `condition`, `a` and `b`: `a` where the condition is not 0, and otherwise `b`.
    Where,
    /// One value for each run of consecutive columns of `x`.
    Reduce {
        /// What is made of a run.
        function: Reduction,
        /// Columns in a run.
        run: usize,
    },
    /// The columns of `x` that each token's `ids` name.
    Gather,
    /// Of inputs `x`, `ids` and `values`: `x` with `values[i]` in column `ids[i]`. Of equal ids, the last counts.
    Scatter,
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
    /// The delta rule with given gates, of inputs `q`, `k`, `v`, `g` and `beta`.
    DeltaRule(DeltaRule),
    /// Mamba's scan, of inputs `x`, `dt`, `B` and `C`.
    SelectiveScan(SelectiveScan),
    /// The indices of the best experts by their `logits`, for a router with a bias, groups or another score.
    ChooseExperts(ChooseExperts),
    /// The scores of the `logits` at the chosen `ids`, as such a router weighs its experts.
    ExpertWeights(ExpertWeights),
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

/// LayerNorm over each run of `weight.len()` values: the whole row, or each head.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    /// Multiplies the normalised values.
    pub weight: Arc<[f32]>,
    /// Is added last, and has the length of `weight`.
    pub bias: Option<Arc<[f32]>>,
    /// Added to the variance, under the root. The variance divides by the number of values.
    pub eps: f64,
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

/// What the order of an op's columns has to do with that of a token's chosen experts, which each engine picks itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// It follows any choice that an input follows.
    #[default]
    OfInputs,
    /// The op is a choice of experts, and gives them in any order.
    Chosen,
    /// It is the same in whichever order the experts were chosen.
    Fixed,
    /// The op joins each run of this many columns. That is as `Fixed` if a run has a part of every chosen expert.
    Joined(usize),
}

/// The facts about an op that do not depend on its inputs. The default is that of an element-wise op.
#[derive(Default)]
struct Properties<'a> {
    name: &'static str,
    /// Its weight matrices, which may be quantized.
    matrices: &'a [Weight],
    /// Whether it multiplies its input by those matrices.
    is_matmul: bool,
    carries: Carries,
    /// The index of the input that holds indices of experts.
    ids_input: Option<usize>,
    /// Whether its output holds indices of experts.
    gives_ids: bool,
    order: Order,
    /// The first position that it has no result for.
    positions: Option<usize>,
    /// Whether a token's position changes its result in a way that position 0 does not show.
    depends_on_position: bool,
    /// The products that one value of the output sums, besides those with earlier tokens.
    terms: usize,
    /// Whether each value of the output also has a term for every earlier token.
    sums_over_tokens: bool,
}

/// What an op keeps from one step for the next.
#[derive(Clone, Copy, Default, PartialEq)]
enum Carries {
    #[default]
    Nothing,
    /// A key cache and perhaps a value cache, with this many values for every position. They hold the inputs after the first.
    Caches { keys: usize, values: Option<usize> },
    /// One buffer of a fixed length, which sums up all earlier positions.
    Summary { length: usize },
}

/// Makes an op of the fields that [`Op::fields`] lists.
type Constructor = fn(&dyn FieldSource) -> Result<Op, String>;

/// Every op that a backend may be asked to run, by its name.
const CONSTRUCTORS: &[(&str, Constructor)] = &[
    ("add", |_| Ok(Op::Add)),
    ("attention", |from| Attention::from_fields(from).map(Op::Attention)),
    ("choose_keys", |from| ChooseKeys::from_fields(from).map(Op::ChooseKeys)),
    ("binary", |from| from.get("function").map(Op::Binary)),
    ("concat", |_| Ok(Op::Concat)),
    ("constant", |from| from.floats("values").map(Op::Constant)),
    ("choose_experts", |from| ChooseExperts::from_fields(from).map(Op::ChooseExperts)),
    ("conv", |from| Conv::from_fields(from).map(Op::Conv)),
    ("delta_rule", |from| DeltaRule::from_fields(from).map(Op::DeltaRule)),
    ("embed", |from| from.matrix("weight").map(Op::Embed)),
    ("expert_ids", |from| from.indices("ids").map(Op::ExpertIds)),
    ("expert_matmul", |from| {
        let experts = (0..from.get("experts")?).map(|index: usize| from.matrix(&format!("expert.{index}")));
        experts.collect::<Result<_, _>>().map(Op::ExpertMatmul)
    }),
    ("expert_weights", |from| ExpertWeights::from_fields(from).map(Op::ExpertWeights)),
    ("gated_delta", |from| GatedDelta::from_fields(from).map(Op::GatedDelta)),
    ("gather", |_| Ok(Op::Gather)),
    ("gelu", |_| Ok(Op::Activation(Activation::Gelu))),
    ("gelu_tanh", |_| Ok(Op::Activation(Activation::GeluTanh))),
    ("general_attention", |from| GeneralAttention::from_fields(from).map(Op::GeneralAttention)),
    ("general_rope", |from| GeneralRope::from_fields(from).map(Op::GeneralRope)),
    ("layer_norm", |from| {
        let (weight, bias) = (from.floats("weight")?, from.optional_floats("bias")?);
        Ok(Op::LayerNorm(LayerNorm { weight, bias, eps: from.get("eps")? }))
    }),
    ("lookup", |from| from.matrix("weight").map(Op::Lookup)),
    ("matmul", |from| {
        Ok(Op::Matmul(Matmul { weight: from.matrix("weight")?, bias: from.optional_floats("bias")? }))
    }),
    ("mul", |_| Ok(Op::Mul)),
    ("position", |from| from.get("formula").map(Op::Position)),
    ("position_embed", |from| {
        Ok(Op::PositionEmbed { table: from.matrix("weight")?, offset: from.get("offset")? })
    }),
    ("reduce", |from| Ok(Op::Reduce { function: from.get("function")?, run: from.get("run")? })),
    ("rescale", |from| Factors::from_fields(from).map(Op::Rescale)),
    ("rms_norm", |from| Ok(Op::RmsNorm(RmsNorm { weight: from.floats("weight")?, eps: from.get("eps")? }))),
    ("rope", |from| Rope::from_fields(from).map(Op::Rope)),
    ("router_weights", |from| Ok(Op::RouterWeights { renormalise: from.get("renormalise")? })),
    ("scale", |from| from.get("factor").map(Op::Scale)),
    ("scatter", |_| Ok(Op::Scatter)),
    ("select", |from| from.indices("columns").map(Op::Select)),
    ("selective_scan", |from| SelectiveScan::from_fields(from).map(Op::SelectiveScan)),
    ("sigmoid", |_| Ok(Op::Activation(Activation::Sigmoid))),
    ("silu", |_| Ok(Op::Activation(Activation::Silu))),
    ("soft_cap", |from| from.get("cap").map(Op::SoftCap)),
    ("softmax", |_| Ok(Op::Softmax)),
    ("top_k", |from| from.get("count").map(Op::TopK)),
    ("unary", |from| from.get("function").map(Op::Unary)),
    ("weighted_sum", |_| Ok(Op::WeightedSum)),
    ("where", |_| Ok(Op::Where)),
];

impl Op {
    /// The settings may still be invalid here, so nothing in this table may overflow or divide by zero.
    #[inline]
    fn properties(&self) -> Properties<'_> {
        let plain = |name| Properties { name, terms: 1, ..Properties::default() };
        let product = |name, matrices| Properties {
            matrices,
            is_matmul: true,
            terms: <[Weight]>::first(matrices).map_or(0, Weight::columns),
            ..plain(name)
        };
        let attending = |name, op: &GeneralAttention| Properties {
            carries: Carries::Caches { keys: op.cache_widths()[0], values: Some(op.cache_widths()[1]) },
            ids_input: op.keys_input(),
            depends_on_position: true,
            terms: 0,
            sums_over_tokens: true,
            ..plain(name)
        };
        match self {
            Self::Input { .. } => plain("input"),
            Self::Embed(table) => Properties { matrices: slice::from_ref(table), ..plain("embed") },
            Self::Matmul(op) => product("matmul", slice::from_ref(&op.weight)),
            Self::RmsNorm(_) => plain("rms_norm"),
            Self::LayerNorm(_) => plain("layer_norm"),
            Self::Rope(_) => Properties { depends_on_position: true, ..plain("rope") },
            Self::Attention(op) => attending("attention", &op.into()),
            Self::GeneralRope(_) => Properties { depends_on_position: true, ..plain("general_rope") },
            Self::GeneralAttention(op) => attending("general_attention", op),
            Self::ChooseKeys(op) => Properties {
                carries: Carries::Caches { keys: op.head_dim, values: None },
                gives_ids: true,
                depends_on_position: true,
                terms: op.heads.saturating_mul(op.head_dim),
                sums_over_tokens: true,
                ..plain("choose_keys")
            },
            Self::Activation(Activation::Silu) => plain("silu"),
            Self::Activation(Activation::Gelu) => plain("gelu"),
            Self::Activation(Activation::GeluTanh) => plain("gelu_tanh"),
            Self::Activation(Activation::Sigmoid) => plain("sigmoid"),
            Self::Mul => plain("mul"),
            Self::Add => plain("add"),
            Self::Scale(_) => plain("scale"),
            Self::Rescale(_) => Properties { ids_input: Some(1), ..plain("rescale") },
            Self::SoftCap(_) => plain("soft_cap"),
            Self::Select(_) => plain("select"),
            Self::Constant(_) => plain("constant"),
            Self::ExpertIds(_) => Properties { gives_ids: true, ..plain("expert_ids") },
            Self::Position(_) => Properties { depends_on_position: true, ..plain("position") },
            Self::PositionEmbed { table, offset } => Properties {
                matrices: slice::from_ref(table),
                depends_on_position: true,
                positions: Some(table.rows().saturating_sub(*offset)),
                ..plain("position_embed")
            },
            Self::Lookup(table) => {
                Properties { matrices: slice::from_ref(table), ids_input: Some(0), ..plain("lookup") }
            }
            Self::Concat => plain("concat"),
            Self::Unary(_) => plain("unary"),
            Self::Binary(_) => plain("binary"),
            Self::Where => plain("where"),
            Self::Reduce { run, .. } => {
                Properties { terms: *run, order: Order::Joined(*run), ..plain("reduce") }
            }
            Self::Gather => Properties { ids_input: Some(1), ..plain("gather") },
            Self::Scatter => Properties { ids_input: Some(1), order: Order::Fixed, ..plain("scatter") },
            Self::TopK(_) => Properties { gives_ids: true, order: Order::Chosen, ..plain("top_k") },
            Self::Softmax => plain("softmax"),
            Self::RouterWeights { .. } => Properties { ids_input: Some(1), ..plain("router_weights") },
            Self::ExpertMatmul(experts) => {
                Properties { ids_input: Some(1), ..product("expert_matmul", experts) }
            }
            Self::WeightedSum => Properties { order: Order::Fixed, ..plain("weighted_sum") },
            Self::Conv(op) => Properties {
                carries: Carries::Summary { length: op.weight.len() - op.channels() },
                terms: op.taps,
                ..plain("conv")
            },
            Self::ChooseExperts(_) => {
                Properties { gives_ids: true, order: Order::Chosen, ..plain("choose_experts") }
            }
            Self::ExpertWeights(_) => Properties { ids_input: Some(1), ..plain("expert_weights") },
            Self::DeltaRule(op) => Properties {
                carries: Carries::Summary { length: op.value_width().saturating_mul(op.key_dim) },
                terms: op.key_dim,
                ..plain("delta_rule")
            },
            Self::SelectiveScan(op) => Properties {
                carries: Carries::Summary { length: op.width().saturating_mul(op.state) },
                terms: op.state,
                ..plain("selective_scan")
            },
            Self::GatedDelta(op) => Properties {
                carries: Carries::Summary { length: op.value_width().saturating_mul(op.key_dim) },
                terms: op.key_dim,
                sums_over_tokens: true,
                ..plain("gated_delta")
            },
        }
    }

    /// The width of the output for inputs of these widths, or `None` if the op cannot take them.
    pub fn output_width(&self, inputs: &[usize]) -> Option<usize> {
        let [x, second, third] = std::array::from_fn(|index| inputs.get(index).copied().unwrap_or(0));
        // Each arm gives the number of inputs, the output's width, and whether the widths and settings fit.
        let (count, width, fits) = match self {
            Self::Input { width } => (0, *width, true),
            Self::Embed(table) => (0, table.columns(), true),
            Self::Matmul(Matmul { weight, bias }) => {
                let bias_fits = bias.as_ref().is_none_or(|bias| bias.len() == weight.rows());
                (1, weight.rows(), x == weight.columns() && bias_fits)
            }
            Self::RmsNorm(norm) => (1, x, x.is_multiple_of(norm.weight.len())),
            Self::LayerNorm(LayerNorm { weight, bias, .. }) => {
                let bias_fits = bias.as_ref().is_none_or(|bias| bias.len() == weight.len());
                (1, x, x.is_multiple_of(weight.len()) && bias_fits)
            }
            Self::Rope(op) => (1, x, GeneralRope::from(op).takes(x)),
            Self::Attention(op) => (3, x, GeneralAttention::from(op).takes(inputs)),
            Self::GeneralRope(op) => (1, x, op.takes(x)),
            Self::GeneralAttention(op) => (inputs.len(), op.width(), op.takes(inputs)),
            Self::ChooseKeys(op) => (3, op.width(), op.takes(inputs)),
            Self::Activation(_) | Self::Scale(_) | Self::Softmax => (1, x, true),
            Self::Mul | Self::Add => (2, x, x == second),
            Self::Rescale(factors) => (inputs.len(), x, factors.takes(inputs)),
            Self::SoftCap(cap) => (1, x, *cap > 0.0),
            Self::Select(columns) => (1, columns.len(), columns.iter().all(|&column| column < x)),
            Self::Constant(values) => (0, values.len(), true),
            // Indices travel as f32.
            Self::ExpertIds(ids) => (0, ids.len(), ids.iter().all(|id| id >> f32::MANTISSA_DIGITS == 0)),
            Self::Position(_) => (0, 1, true),
            Self::PositionEmbed { table, offset } => (0, table.columns(), *offset < table.rows()),
            Self::Lookup(table) => (1, x.checked_mul(table.columns())?, true),
            Self::Concat => {
                let width = inputs.iter().try_fold(0, |sum: usize, &width| sum.checked_add(width))?;
                (inputs.len().max(2), width, !inputs.contains(&0))
            }
            Self::Unary(_) => (1, x, true),
            Self::Binary(_) => (2, x, x == second),
            Self::Where => (3, x, x == second && x == third),
            Self::Reduce { run, .. } => (1, x.checked_div(*run)?, x.is_multiple_of(*run)),
            Self::Gather => (2, second, x > 0),
            Self::Scatter => (3, x, second == third && second > 0),
            Self::TopK(count) => (1, *count, *count <= x),
            Self::RouterWeights { .. } => (2, second, second <= x),
            Self::ExpertMatmul(experts) => {
                let shape = |expert: &Weight| (expert.rows(), expert.columns());
                let (rows, columns) = shape(experts.first()?);
                let are_alike = experts.iter().all(|expert| shape(expert) == (rows, columns));
                let input_fits = x == columns || Some(x) == second.checked_mul(columns);
                (2, second.checked_mul(rows)?, are_alike && input_fits)
            }
            Self::WeightedSum => (2, x.checked_div(second)?, x.is_multiple_of(second)),
            Self::Conv(op) => (1, x, op.taps > 1 && op.taps.checked_mul(x) == Some(op.weight.len())),
            Self::ChooseExperts(op) => (1, op.count, op.takes(x)),
            Self::ExpertWeights(op) => (2, second, second <= x && op.factor.is_finite()),
            Self::DeltaRule(op) => (5, op.value_width(), op.takes(inputs)),
            Self::SelectiveScan(op) => (4, x, op.takes(inputs)),
            Self::GatedDelta(op) => (3, op.value_width(), op.takes(x, second, third)),
        };
        (inputs.len() == count && fits && width > 0).then_some(width)
    }

    /// Its settings and tensors, each with its key. [`Op::from_fields`] makes the op of them again.
    ///
    /// Saved cases use these keys, so they must not change.
    pub fn fields(&self) -> Vec<(&'static str, Field)> {
        use Field::{Count, Flag, Indices, Matrices, Matrix, Number, Unset};
        match self {
            Self::Input { width } => vec![("width", Count(*width))],
            Self::Embed(table) => vec![("weight", Matrix(table.clone()))],
            Self::Matmul(op) => vec![
                ("weight", Matrix(op.weight.clone())),
                ("bias", op.bias.as_ref().map_or(Unset, Field::vector)),
            ],
            Self::RmsNorm(op) => vec![("weight", Field::vector(&op.weight)), ("eps", Number(op.eps))],
            Self::LayerNorm(op) => vec![
                ("weight", Field::vector(&op.weight)),
                ("bias", op.bias.as_ref().map_or(Unset, Field::vector)),
                ("eps", Number(op.eps)),
            ],
            Self::Rope(op) => op.fields(),
            Self::Attention(op) => op.fields(),
            Self::GeneralRope(op) => op.fields(),
            Self::GeneralAttention(op) => op.fields(),
            Self::ChooseKeys(op) => op.fields(),
            Self::Scale(factor) => vec![("factor", Number(*factor))],
            Self::Rescale(factors) => factors.fields(),
            Self::SoftCap(cap) => vec![("cap", Number(*cap))],
            Self::Select(columns) => vec![("columns", Indices(columns.clone()))],
            Self::Constant(values) => vec![("values", Field::vector(values))],
            Self::ExpertIds(ids) => vec![("ids", Indices(ids.clone()))],
            Self::Position(formula) => vec![("formula", Field::Text(formula.to_string()))],
            Self::PositionEmbed { table, offset } => {
                vec![("weight", Matrix(table.clone())), ("offset", Count(*offset))]
            }
            Self::Lookup(table) => vec![("weight", Matrix(table.clone()))],
            Self::Unary(function) => vec![("function", Field::Word(function.into()))],
            Self::Binary(function) => vec![("function", Field::Word(function.into()))],
            Self::Reduce { function, run } => {
                vec![("function", Field::Word(function.into())), ("run", Count(*run))]
            }
            Self::Concat | Self::Where | Self::Gather | Self::Scatter => Vec::new(),
            Self::TopK(count) => vec![("count", Count(*count))],
            Self::RouterWeights { renormalise } => vec![("renormalise", Flag(*renormalise))],
            Self::ExpertMatmul(all) => vec![("experts", Count(all.len())), ("expert", Matrices(all.clone()))],
            Self::Conv(op) => op.fields(),
            Self::ChooseExperts(op) => op.fields(),
            Self::ExpertWeights(op) => op.fields(),
            Self::DeltaRule(op) => op.fields(),
            Self::SelectiveScan(op) => op.fields(),
            Self::GatedDelta(op) => op.fields(),
            Self::Activation(_) | Self::Mul | Self::Add | Self::Softmax | Self::WeightedSum => Vec::new(),
        }
    }

    /// The op with one of the [names](Op::names), made of its [fields](Op::fields). An error says what is wrong
    /// with them. Only [`Op::output_width`] checks that the fields fit each other.
    pub fn from_fields(name: &str, source: &dyn FieldSource) -> Result<Self, String> {
        let known = CONSTRUCTORS.iter().find(|(known, _)| *known == name);
        let (_, construct) = known.ok_or_else(|| format!("it has an unknown op, {name:?}"))?;
        construct(source)
    }

    /// The name of every op that a backend may be asked to run, which leaves out [`Op::Input`].
    pub fn names() -> impl Iterator<Item = &'static str> {
        CONSTRUCTORS.iter().map(|(name, _)| *name)
    }

    /// The name that reports use.
    pub fn name(&self) -> &'static str {
        self.properties().name
    }

    /// Its weight matrices, which all have one shape.
    pub fn matrices(&self) -> &[Weight] {
        self.properties().matrices
    }

    /// Whether it multiplies its input by its matrices.
    pub fn is_matmul(&self) -> bool {
        self.properties().is_matmul
    }

    /// About how many multiplications one value of the output takes, in a run of this many tokens.
    pub fn terms_per_value(&self, tokens: usize) -> usize {
        let Properties { terms, sums_over_tokens, .. } = self.properties();
        terms.saturating_add(if sums_over_tokens { tokens } else { 0 })
    }

    /// The length of each state buffer that the op needs to reach `positions` positions.
    pub fn state_lengths(&self, positions: usize) -> Vec<usize> {
        match self.properties().carries {
            Carries::Nothing => Vec::new(),
            Carries::Caches { .. } => self.cache_widths().map(|width| positions * width).collect(),
            Carries::Summary { length } => vec![length],
        }
    }

    /// Whether its state sums up all earlier positions, so that a step must start at 0 or where the last
    /// one ended. Such state is held in f32. A step at position 0 takes it as zero, whatever it holds.
    pub fn is_recurrent(&self) -> bool {
        matches!(self.properties().carries, Carries::Summary { .. })
    }

    /// The values that its key cache holds for a position, if it has one.
    pub fn cache_width(&self) -> Option<usize> {
        self.cache_widths().next()
    }

    /// The values that each of its caches holds for a position. Cache `i` holds the rows of input `i + 1`.
    pub fn cache_widths(&self) -> impl Iterator<Item = usize> + use<> {
        let widths = match self.properties().carries {
            Carries::Caches { keys, values } => [Some(keys), values],
            _ => [None; 2],
        };
        widths.into_iter().flatten()
    }

    /// Its settings, if it is either kind of attention.
    pub fn as_attention(&self) -> Option<GeneralAttention> {
        match self {
            Self::Attention(op) => Some(op.into()),
            Self::GeneralAttention(op) => Some(op.clone()),
            _ => None,
        }
    }

    /// Its settings, if it is either kind of RoPE.
    pub fn as_rope(&self) -> Option<GeneralRope> {
        match self {
            Self::Rope(op) => Some(op.into()),
            Self::GeneralRope(op) => Some(op.clone()),
            _ => None,
        }
    }

    /// Whether a token's result depends on where its step ends, as with LongRoPE.
    pub fn depends_on_step(&self) -> bool {
        matches!(self, Self::GeneralRope(op) if op.long.iter().any(|long| !long.by_row))
    }

    /// Whether a run of position 0 alone leaves its main work untested, such as RoPE's angles or attention's scores.
    pub fn depends_on_position(&self) -> bool {
        self.properties().depends_on_position
    }

    /// Whether a token's result may depend on anything but its id and its rows of the inputs. If not, the sequences of a
    /// step need not be told apart.
    pub fn reads_position(&self) -> bool {
        self.depends_on_position() || self.has_history() || matches!(self, Self::Rescale(_))
    }

    /// The first position that it has no result for, if there is one, as where a learned table ends.
    pub fn positions(&self) -> Option<usize> {
        self.properties().positions
    }

    /// What the order of its columns has to do with that of the chosen experts.
    pub fn order(&self) -> Order {
        self.properties().order
    }

    /// Whether a token's result depends on earlier tokens.
    pub fn has_history(&self) -> bool {
        self.properties().carries != Carries::Nothing
    }

    /// Whether a token's result depends on earlier tokens' rows of the input with this index.
    pub fn looks_back_at(&self, input: usize) -> bool {
        self.is_recurrent() || (1..=self.cache_widths().count()).contains(&input)
    }

    /// The type of an input among activations of `precision`. Indices of experts need f32 to stay exact.
    pub fn input_precision(&self, input: usize, precision: Precision) -> Precision {
        if self.properties().ids_input == Some(input) { Precision::F32 } else { precision }
    }

    /// Whether its output holds indices, of experts or of keys.
    pub fn gives_ids(&self) -> bool {
        self.properties().gives_ids
    }

    /// The type of the result among activations of `precision`.
    pub fn output_precision(&self, precision: Precision) -> Precision {
        if self.gives_ids() { Precision::F32 } else { precision }
    }

    /// The precision of its state among activations of `precision`. A recurrent state is never rounded.
    pub fn state_precision(&self, precision: Precision) -> Precision {
        if self.is_recurrent() { Precision::F32 } else { precision }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Arc;

    use strum::EnumCount;

    use super::Op;
    use crate::{Encoding, FieldSource, Precision, Weight};

    /// Has a value for every key of the op with this name.
    struct Ones(&'static str);

    impl FieldSource for Ones {
        fn text(&self, key: &str) -> Option<String> {
            let text = match key {
                "function" if self.0 == "unary" => "abs",
                "function" => "max",
                "formula" => "add 1",
                "scaling" => "default",
                "adjacent" | "long_by_row" | "two_way" => "true",
                "renormalise" | "normalise" | "softplus" => "true",
                "score" => "sigmoid",
                _ => "1",
            };
            Some(text.to_owned())
        }

        fn shape(&self, _: &str) -> Option<Vec<usize>> {
            Some(vec![1, 1])
        }

        fn floats(&self, _: &str) -> Result<Arc<[f32]>, String> {
            Ok([1.0].into())
        }

        fn indices(&self, _: &str) -> Result<Arc<[usize]>, String> {
            Ok([1].into())
        }

        fn matrix(&self, key: &str) -> Result<Weight, String> {
            let one = Encoding::Dense(Precision::F32, Precision::F32.encode(&[1.0]).into());
            Weight::new(key, 1, 1, one).map_err(|error| error.to_string())
        }

        fn invalid(&self, key: &str) -> String {
            key.to_owned()
        }
    }

    #[test]
    fn every_op_but_the_input_has_a_constructor_under_its_own_name() {
        let mut variants = HashSet::new();
        for name in Op::names() {
            let op = Op::from_fields(name, &Ones(name)).unwrap();
            assert_eq!(op.name(), name);
            variants.insert(std::mem::discriminant(&op));
        }
        assert_eq!(variants.len(), Op::COUNT - 1);
    }
}
