//! The op that a recipe stands for, with its weights and settings.

use layerdiff_core::{
    Activation, Attention, Conv, Factors, Fused, GatedDelta, Ggml, Matmul, Op, Precision, RmsNorm, Rope,
    RopeScaling, Stage,
};

use super::format::WeightRange;
use super::noise::Noise;
use super::recipe::{Kind, Recipe};
use super::values::Values;
use crate::WeightFormat;

const GATES: [Activation; 3] = [Activation::Silu, Activation::GeluTanh, Activation::Gelu];
/// A fused kernel is tested with the formats that it is most often written for.
const FUSED_FORMATS: [WeightFormat; 7] = [
    WeightFormat::Dense(Precision::F32),
    WeightFormat::Dense(Precision::F16),
    WeightFormat::Dense(Precision::Bf16),
    WeightFormat::Affine { bits: 4 },
    WeightFormat::Ggml(Ggml::Q4_0),
    WeightFormat::Ggml(Ggml::Q8_0),
    WeightFormat::Ggml(Ggml::Q4_K),
];

impl Kind {
    /// The ops, and the widths of the inputs. With no `range`, matrices are blank.
    pub fn stages(&self, recipe: &Recipe, range: Option<WeightRange>) -> (Vec<Stage>, Vec<usize>) {
        let (&Recipe { sizes: [a, b, c, d], variant, .. }, noise) = (recipe, Noise(recipe.seed));
        let draw =
            |format: WeightFormat, rows, index| format.make((rows, a), variant, range, noise.at(index).0);
        // A kernel may keep these in the type of its activations.
        let constants = |index, length, size| {
            Vec::from_iter(
                noise.at(index).vector(length, size).into_iter().map(|x| recipe.precision.round(x)),
            )
        };
        let matmul = |format, index| Matmul {
            weight: draw(format, b, index),
            bias: (variant % 2 == 1).then(|| constants(index + 1, b, 1.0).into()),
        };
        let norm =
            |length| RmsNorm { weight: constants(4, length, 2.0).into(), eps: [1e-5, 1e-6][variant % 2] };
        let (fused_format, activation) = (FUSED_FORMATS[variant % FUSED_FORMATS.len()], GATES[variant % 3]);
        let (op, widths) = match self {
            &Self::Embed(format) => (Op::Embed(draw(format, b, 0)), vec![]),
            &Self::Matmul(format) => (Op::Matmul(matmul(format, 0)), vec![a]),
            &Self::ExpertMatmul(format) => {
                let experts = draw(format, b * c, 0).blocks(b);
                (Op::ExpertMatmul(experts.into()), vec![if variant % 2 == 1 { d * a } else { a }, d])
            }
            Self::RmsNorm => (Op::RmsNorm(norm(a)), vec![a * b]),
            Self::Rope => (Op::Rope(rope(a, c, variant, noise)), vec![a * b]),
            Self::Attention => {
                let scale = if variant % 3 == 2 { 0.25 } else { (a as f64).powf(-0.5) };
                let (window, soft_cap) = ((d > 0).then_some(d), (variant % 3 == 1).then_some(50.0));
                let op = Attention { heads: b * c, kv_heads: c, head_dim: a, scale, window, soft_cap };
                (Op::Attention(op), vec![a * b * c, a * c, a * c])
            }
            &Self::Activation(function) => (Op::Activation(function), vec![a]),
            Self::Mul => (Op::Mul, vec![a, a]),
            Self::Add => (Op::Add, vec![a, a]),
            Self::Scale => {
                // Gemma's factor would take the edges past f16.
                let large = if recipe.values == Values::Edges { 1.0 } else { 2560_f64.sqrt() };
                (Op::Scale([0.71, large, -0.3, 0.0][variant % 4]), vec![a])
            }
            Self::Rescale => match variant % 3 {
                0 => (Op::Rescale(Factors::Columns(constants(0, a * b, 2.0).into())), vec![a * b]),
                1 => (Op::Rescale(Factors::Experts(constants(0, 300, 2.0).into())), vec![a * b, b]),
                _ => (Op::Rescale(Factors::Positions { beta: 0.1, period: 8 }), vec![a * b]),
            },
            Self::Softmax => (Op::Softmax, vec![a]),
            Self::SoftCap => (Op::SoftCap([30.0, 1.0, 50.0][variant % 3]), vec![a]),
            Self::Select => {
                let column = |index: usize| {
                    [noise.at(0).at(index).below(a), a - 1 - index % a, index / 4 * 8 + index % 4]
                        [variant % 3]
                        % a
                };
                (Op::Select((0..b).map(column).collect()), vec![a])
            }
            Self::TopK => (Op::TopK(b), vec![a]),
            Self::RouterWeights => (Op::RouterWeights { renormalise: variant % 2 == 1 }, vec![a, b]),
            Self::WeightedSum => (Op::WeightedSum, vec![a * b, b]),
            Self::Conv => (Op::Conv(Conv { weight: constants(0, a * b, 1.0).into(), taps: b }), vec![a]),
            Self::GatedDelta => {
                // The heads range from a long memory to almost none.
                let (heads, rate) =
                    (c * d, (0..c * d).map(|head| [0.01, 1.0, 16.0][(head + variant) % 3]).collect());
                let op = GatedDelta {
                    key_heads: c,
                    key_dim: a,
                    value_dim: b,
                    rate,
                    bias: constants(0, heads, 2.0).into(),
                };
                (Op::GatedDelta(op), vec![2 * c * a + heads * b, heads, heads])
            }
            Self::NormMatmul => {
                let matmul = matmul(fused_format, 0);
                let width = matmul.weight.columns();
                return (Fused::NormMatmul { norm: norm(width), matmul }.stages(), vec![width]);
            }
            Self::GatedMatmul => {
                let [gate, up] = [0, 2].map(|index| matmul(fused_format, index));
                let width = gate.weight.columns();
                return (Fused::GatedMatmul { gate, up, activation }.stages(), vec![width]);
            }
            Self::Gate => return (Fused::Gate(activation).stages(), vec![a, a]),
            Self::Given(given) => (**given).clone(),
        };
        (vec![Stage { op, inputs: (0..widths.len()).collect() }], widths)
    }
}

/// Ways of scaling that [`rope`] knows.
pub(super) const ROPE_VARIANTS: usize = 8;

fn rope(head_dim: usize, rotary_dim: usize, variant: usize, noise: Noise) -> Rope {
    let yarn = |truncate| RopeScaling::Yarn {
        factor: 4.0,
        beta_slow: 1.0,
        beta_fast: 32.0,
        original_context: 32_768.0,
        truncate,
        attention_factor: 1.1386,
    };
    let llama3 = RopeScaling::Llama3 {
        factor: 8.0,
        low_freq_factor: 1.0,
        high_freq_factor: 4.0,
        original_context: 8192.0,
    };
    let (theta, scaling) = match variant % ROPE_VARIANTS {
        0 => (1e4, RopeScaling::Default),
        1 => (1e6, RopeScaling::Default),
        2 => (1e6, RopeScaling::Linear { factor: 8.0 }),
        3 => (5e5, llama3),
        4 => (1e6, yarn(true)),
        5 => (1e7, yarn(false)),
        6 => (1e6, RopeScaling::Proportional { factor: 2.0, pairs: rotary_dim.div_ceil(8) }),
        _ => (
            5e5,
            RopeScaling::Divided(
                noise.vector(rotary_dim / 2, 7.0).into_iter().map(|x| 1.0 + x.abs()).collect(),
            ),
        ),
    };
    Rope { head_dim, rotary_dim, theta, scaling }
}
