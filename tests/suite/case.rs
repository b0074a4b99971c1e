//! One op with seeded operands.

use std::fmt;
use std::sync::Arc;

use fastrand::Rng;
use layerdiff::ndarray::ArcArray2;
use layerdiff::{
    Activation, Affine, Allow, Attention, Backend, Conv, Encoding, GatedDelta, Matmul, Op, OpRun, Precision,
    RmsNorm, Rope, RopeScaling, Schedule, Step, TrialResult, Weight, run_op,
};

use crate::files::Outcome;

#[derive(Clone)]
pub struct Case {
    pub op: Op,
    pub schedule: Schedule,
    pub inputs: Vec<ArcArray2<f32>>,
    pub precision: Precision,
}

impl Case {
    fn as_run(&self) -> OpRun<'_> {
        OpRun { op: &self.op, schedule: &self.schedule, inputs: &self.inputs, precision: self.precision }
    }

    pub fn run(&self, backend: impl Backend) -> Outcome<ArcArray2<f32>> {
        Ok(run_op(backend, &self.as_run()).map_err(|error| format!("{self}: {error}"))?)
    }

    pub fn judge(&self, output: &ArcArray2<f32>) -> TrialResult {
        match self.as_run().judge(output, Allow::default()) {
            Ok(None) => Ok(()),
            Ok(Some(fault)) => Err(format!("{self} is wrong: {fault:#?}").into()),
            Err(error) => Err(format!("{self}: {error}").into()),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shapes = Vec::from_iter(self.inputs.iter().map(|input| input.dim()));
        write!(f, "{} in {} of {shapes:?}", self.op.name(), self.precision)?;
        match &self.op {
            Op::Embed(weight) | Op::Matmul(Matmul { weight, .. }) => write!(f, " with {weight:?}"),
            Op::RmsNorm(norm) => write!(f, " in runs of {}", norm.weight.len()),
            Op::Rope(rope) => write!(f, " with {rope:?}"),
            Op::Attention(attention) => write!(f, " with {attention:?}"),
            _ => Ok(()),
        }
    }
}

pub fn same_bits(got: &ArcArray2<f32>, expected: &ArcArray2<f32>, context: &str) -> TrialResult {
    assert_eq!(got.dim(), expected.dim(), "{context}");
    match got.indexed_iter().find(|&(at, got)| got.is_nan() || got.to_bits() != expected[at].to_bits()) {
        Some((at, got)) => Err(format!("{context}: {at:?} is {got:e}, not {:e}", expected[at]).into()),
        None => Ok(()),
    }
}

/// Steps given as their first position and their width. The tokens count up from 0.
pub fn steps_at(steps: impl IntoIterator<Item = (usize, usize)>) -> Schedule {
    let mut tokens = 0..;
    let step = |(start, width)| Step { tokens: tokens.by_ref().take(width).collect(), start };
    Schedule { steps: steps.into_iter().map(step).collect() }
}

/// Steps of these widths that follow each other from position 0.
pub fn steps_of(widths: &[usize]) -> Schedule {
    steps_at(widths.iter().enumerate().map(|(index, &width)| (widths[..index].iter().sum(), width)))
}

/// How a matrix is stored.
#[derive(Clone, Copy, Debug)]
pub enum Format {
    Dense(Precision),
    Affine { bits: usize, group: usize, scales: Precision },
}

/// Every code width, group size and type of scale.
pub fn affine_formats() -> impl Iterator<Item = (usize, usize, Precision)> {
    let with_groups = |bits| Affine::GROUPS.map(|group| (bits, group));
    let with_scales = |(bits, group)| Precision::ALL.map(|scales| (bits, group, scales));
    Affine::BITS.into_iter().flat_map(with_groups).flat_map(with_scales)
}

/// Draws operands that one precision holds exactly.
pub struct Draw {
    rng: Rng,
    pub precision: Precision,
}

impl Draw {
    pub fn new(precision: Precision) -> Self {
        Self { rng: Rng::with_seed(1), precision }
    }

    /// Between `-size` and `size`.
    pub fn value(&mut self, size: f32) -> f32 {
        (2.0 * self.rng.f32() - 1.0) * size
    }

    pub fn vector(&mut self, length: usize, size: f32) -> Vec<f32> {
        (0..length).map(|_| self.value(size)).collect()
    }

    /// Each input's values come from its index, the row and the column.
    pub fn case_with(
        &mut self,
        op: Op,
        schedule: Schedule,
        widths: &[usize],
        value: impl Fn(&mut Self, usize, (usize, usize)) -> f32,
    ) -> Case {
        let precision = self.precision;
        let input = |(index, &width)| {
            let precision = op.input_precision(index, precision);
            ArcArray2::from_shape_fn((schedule.rows(), width), |at| precision.round(value(self, index, at)))
        };
        let inputs = widths.iter().enumerate().map(input).collect();
        Case { op, inputs, schedule, precision }
    }

    /// With inputs of an ordinary size, and ids of different experts in no order of rank.
    pub fn case(&mut self, op: Op, schedule: Schedule, widths: &[usize]) -> Case {
        let experts = match &op {
            Op::ExpertMatmul(experts) => Some(experts.len()),
            Op::RouterWeights { .. } => Some(widths[0]),
            _ => None,
        };
        self.case_with(op, schedule, widths, |draw, input, (row, column)| match experts {
            Some(experts) if input == 1 => ((row * 37 + column + experts - 1) % experts) as f32,
            _ => draw.value(2.0),
        })
    }

    pub fn weight(&mut self, rows: usize, columns: usize, format: Format) -> Weight {
        let count = rows * columns;
        let encoding = match format {
            Format::Dense(stored) => Encoding::Dense(stored, stored.encode(&self.vector(count, 0.2)).into()),
            Format::Affine { bits, group, scales: precision } => {
                let levels = (1 << bits) as f32;
                let scales = self.vector(count / group, 0.4 / levels);
                let biases = Vec::from_iter(scales.iter().map(|s| s * levels * (self.value(0.2) - 0.5)));
                let codes = (0..count * bits / 8).map(|_| self.rng.u8(..)).collect();
                let [scales, biases] = [scales, biases].map(|factors| precision.encode(&factors).into());
                Encoding::Affine(Affine { bits, group, codes, scales, biases, precision })
            }
        };
        Weight::new("drawn", rows, columns, encoding).expect("the bytes fit the shape")
    }

    /// It has a bias if `outputs` is odd.
    pub fn matmul(&mut self, outputs: usize, inputs: usize, format: Format) -> Op {
        let bias = (outputs % 2 == 1).then(|| Arc::from(self.vector(outputs, 1.0)));
        Op::Matmul(Matmul { weight: self.weight(outputs, inputs, format), bias })
    }

    pub fn experts(&mut self, count: usize, outputs: usize, inputs: usize, format: Format) -> Op {
        Op::ExpertMatmul(self.weight(count * outputs, inputs, format).blocks(outputs).into())
    }

    pub fn conv(&mut self, taps: usize, channels: usize) -> (Op, Vec<usize>) {
        (Op::Conv(Conv { weight: self.vector(taps * channels, 1.0).into(), taps }), vec![channels])
    }

    /// With the widths of its inputs. Its heads range from a long memory to almost none.
    pub fn gated_delta(&mut self, [key_heads, heads, key_dim, value_dim]: [usize; 4]) -> (Op, Vec<usize>) {
        let rate = (0..heads).map(|head| [0.01, 1.0, 16.0][head % 3]).collect();
        let op = GatedDelta { key_heads, key_dim, value_dim, rate, bias: self.vector(heads, 2.0).into() };
        (Op::GatedDelta(op), vec![2 * key_heads * key_dim + heads * value_dim, heads, heads])
    }

    pub fn rms_norm(&mut self, length: usize) -> Op {
        Op::RmsNorm(RmsNorm { weight: self.vector(length, 2.0).into(), eps: 1e-5 })
    }
}

/// Attention with the usual scale, and the widths of its inputs.
pub fn attention(heads: usize, kv_heads: usize, head_dim: usize, window: Option<usize>) -> (Op, [usize; 3]) {
    let op =
        Attention { heads, kv_heads, head_dim, scale: (head_dim as f64).powf(-0.5), window, soft_cap: None };
    (Op::Attention(op), [heads, kv_heads, kv_heads].map(|heads| heads * head_dim))
}

pub const OP_NAMES: [&str; 20] = [
    "embed",
    "matmul",
    "rms_norm",
    "rope",
    "attention",
    "silu",
    "gelu",
    "gelu_tanh",
    "mul",
    "add",
    "sigmoid",
    "scale",
    "soft_cap",
    "select",
    "top_k",
    "router_weights",
    "expert_matmul",
    "weighted_sum",
    "conv",
    "gated_delta",
];

/// A few cases of the op `name` that reach each of its kernels, over 77 tokens.
pub fn samples(name: &str, precision: Precision) -> Vec<Case> {
    let mut draw = Draw::new(precision);
    let dense = Format::Dense(Precision::Bf16);
    let affine = Format::Affine { bits: 3, group: 32, scales: Precision::F16 };
    let attend = |window| {
        let (op, widths) = attention(6, 2, 20, window);
        (op, widths.to_vec())
    };
    let ops = [
        (Op::Embed(draw.weight(77, 131, dense)), vec![]),
        (Op::Embed(draw.weight(77, 544, affine)), vec![]),
        (draw.matmul(37, 131, dense), vec![131]),
        (draw.matmul(46, 544, affine), vec![544]),
        (draw.rms_norm(132), vec![132]),
        (draw.rms_norm(33), vec![99]),
        (Op::Rope(Rope::whole(22, 1e4, RopeScaling::Default)), vec![66]),
        attend(None),
        attend(Some(11)),
        (Op::Activation(Activation::Silu), vec![67]),
        (Op::Activation(Activation::Gelu), vec![67]),
        (Op::Activation(Activation::GeluTanh), vec![67]),
        (Op::Mul, vec![67, 67]),
        (Op::Add, vec![67, 67]),
        (Op::Rope(Rope { rotary_dim: 6, ..Rope::whole(22, 1e4, RopeScaling::Default) }), vec![66]),
        (Op::Activation(Activation::Sigmoid), vec![67]),
        (Op::Scale(2560_f64.sqrt()), vec![67]),
        (Op::SoftCap(1.5), vec![67]),
        (Op::Select((0..70).map(|column| column * 7 % 33).collect()), vec![33]),
        (Op::TopK(5), vec![67]),
        (Op::RouterWeights { renormalise: false }, vec![67, 5]),
        (Op::RouterWeights { renormalise: true }, vec![67, 5]),
        (draw.experts(5, 37, 21, dense), vec![21, 2]),
        (draw.experts(5, 7, 64, affine), vec![128, 2]),
        (Op::WeightedSum, vec![3 * 67, 3]),
        draw.conv(4, 67),
        draw.gated_delta([2, 6, 10, 13]),
    ];
    let named = ops.into_iter().filter(|(op, _)| op.name() == name);
    let cases = Vec::from_iter(named.map(|(op, widths)| draw.case(op, steps_of(&[67, 1, 9]), &widths)));
    assert!(!cases.is_empty(), "{name} has no sample");
    cases
}
