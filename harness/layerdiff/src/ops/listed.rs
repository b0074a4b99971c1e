//! The cases that every run has: the shapes, positions, widths and values at which public kernels have broken.
//!
//! Each list starts with a case of ordinary size, as the first failure is the one that is diagnosed.

use layerdiff_core::{Ggml, Op, Precision};

use super::recipe::{History, Kind, Recipe};
use super::settings::ROPE_VARIANTS;
use super::values::Values::{self, *};
use crate::WeightFormat;

/// The widths at which engines switch kernels.
const WIDTHS: [usize; 13] = [1, 2, 4, 5, 8, 9, 16, 31, 32, 33, 63, 64, 65];
/// As first position and width: where angles outgrow bf16, f16, fast sines and 16-bit indices.
const POSITIONS: [(usize, usize); 7] =
    [(0, 9), (9, 1), (257, 1), (2049, 1), (4095, 3), (32_767, 3), (131_071, 1)];

/// Sizes that are left out are 0.
fn case(sizes: &[usize], widths: &[usize]) -> Recipe {
    let steps =
        widths.iter().enumerate().map(|(index, &width)| (widths[..index].iter().sum(), width)).collect();
    let sizes = std::array::from_fn(|index| sizes.get(index).copied().unwrap_or(0));
    Recipe { sizes, steps, cached: 0, variant: 0, values: Ordinary, precision: Precision::F32, seed: 0 }
}

impl Recipe {
    fn with(self, values: Values) -> Self {
        Self { values, ..self }
    }

    fn variant(self, variant: usize) -> Self {
        Self { variant, ..self }
    }

    fn at(self, steps: &[(usize, usize)]) -> Self {
        Self { steps: steps.to_vec(), ..self }
    }
}

impl Kind {
    /// The inputs that suit this op, the plainest first.
    pub fn values(&self) -> &'static [Values] {
        match self {
            Self::Embed(_) => &[Ordinary, Large],
            Self::Matmul(_) | Self::ExpertMatmul(_) => {
                &[Ordinary, OneHot, Large, Small, Outliers, Positive, Integers]
            }
            Self::RmsNorm | Self::NormMatmul => &[Ordinary, NormSizes, Small, Outliers, Positive],
            Self::Rope | Self::Select | Self::Conv => &[Ordinary, Large, Small, Outliers],
            Self::Attention => &[Ordinary, Sunken, Steep, Heavy, EqualScores, Positive],
            Self::Activation(_) | Self::Scale | Self::SoftCap => &[Ordinary, Edges, Wide, Small],
            Self::Mul | Self::Add => &[Ordinary, PairedSizes],
            Self::TopK | Self::RouterWeights | Self::Softmax => &[Ordinary, Sunken, Integers, Steep],
            Self::WeightedSum | Self::Rescale => &[Ordinary, Positive, Small],
            Self::GatedDelta => &[Ordinary, ShortKeys, Saturated, Repeated, Positive],
            Self::Gate => &[Ordinary, Wide],
            Self::GatedMatmul | Self::Given(_) => &[Ordinary],
        }
    }

    /// In f32. Each is run in every precision.
    pub fn listed(&self) -> Vec<Recipe> {
        let each_value =
            |base: Recipe| Vec::from_iter(self.values().iter().map(|&values| base.clone().with(values)));
        let each_variant = |count: usize, base: Recipe| {
            Vec::from_iter((0..count).map(|variant| base.clone().variant(variant)))
        };
        let all_values = |cases: Vec<Recipe>| Vec::from_iter(cases.into_iter().flat_map(each_value));
        match self {
            &Self::Embed(format) => {
                let edges = vec![case(&[1, 1], &[1]), case(&[1040, 9], &[9]).with(Large).variant(7)];
                [each_variant(format.variants(), case(&[544, 7], &[9, 1])), edges].concat()
            }
            &Self::Matmul(format) => matmul(format),
            Self::ExpertMatmul(_) => vec![
                case(&[96, 33, 6, 3], &[9, 1]),
                case(&[33, 7, 4, 2], &[33]).variant(1).with(Large),
                // bf16 cannot hold every index of this many.
                case(&[1, 1, 300, 2], &[5]).variant(5),
            ],
            Self::RmsNorm => {
                let heads = [[1, 1], [33, 1], [1040, 1], [33, 3], [64, 6], [512, 2], [4100, 1]];
                let heads = heads
                    .iter()
                    .zip(0..)
                    .map(|(sizes, variant)| case(sizes, &[7, 1]).with(NormSizes).variant(variant));
                [each_value(case(&[132, 1], &[24, 1])), heads.collect(), vec![case(&[33, 2], &WIDTHS)]]
                    .concat()
            }
            Self::Rope => {
                let heads = [[64, 6, 64], [256, 2, 64], [512, 2, 512], [80, 3, 80], [2, 1, 2], [7, 3, 2]];
                let far = heads
                    .iter()
                    .flat_map(|sizes| each_variant(ROPE_VARIANTS, case(sizes, &[]).at(&POSITIONS)));
                far.chain([case(&[128, 1, 128], &WIDTHS)]).collect()
            }
            Self::Attention => {
                [attention(), all_values(each_variant(2, case(&[64, 2, 1, 0], &[17, 1])))].concat()
            }
            Self::Activation(_) | Self::Mul | Self::Add => {
                [each_value(case(&[132], &[25, 1])), elementwise()].concat()
            }
            Self::Scale | Self::SoftCap | Self::Gate => {
                [all_values(each_variant(4, case(&[132], &[9, 1]))), elementwise()].concat()
            }
            Self::Select => [[132, 70], [1, 130], [1041, 1], [1041, 1041]]
                .iter()
                .flat_map(|sizes| each_variant(3, case(sizes, &[4, 1])))
                .collect(),
            Self::TopK | Self::RouterWeights => {
                let routers = [[128, 8], [1, 1], [6, 6], [512, 10], [67, 65]].iter();
                all_values(routers.flat_map(|sizes| each_variant(2, case(sizes, &[9, 1]))).collect())
            }
            Self::Rescale => [[33, 4], [1, 8], [1041, 1]]
                .iter()
                .flat_map(|sizes| each_variant(3, case(sizes, &[]).at(&POSITIONS)))
                .collect(),
            Self::Softmax => all_values([128, 1, 67].map(|experts| case(&[experts], &[9, 1])).into()),
            Self::WeightedSum => {
                [[130, 10], [1, 1], [1041, 1], [33, 2]].map(|sizes| case(&sizes, &[9, 1])).into()
            }
            Self::Conv => [[130, 4], [1, 2], [33, 7]].map(|sizes| recurrent(&sizes)).into(),
            Self::GatedDelta => {
                let heads = [[33, 5, 2, 3], [1, 1, 1, 1]].map(|sizes| recurrent(&sizes));
                [
                    heads.into(),
                    vec![case(&[128, 128, 1, 2], &[5, 1, 1])],
                    each_value(case(&[16, 8, 1, 3], &[17, 1])),
                ]
                .concat()
            }
            Self::NormMatmul | Self::GatedMatmul => {
                let shapes = [case(&[544, 35], &[33, 1]), case(&[64, 7], &[1, 2, 9])];
                let formats = shapes.into_iter().flat_map(|shape| each_variant(7, shape));
                formats.chain(each_value(case(&[132, 96], &[9, 1]))).collect()
            }
            Self::Given(given) => vec![match (&given.0, self.history()) {
                (Op::Rope(_) | Op::Rescale(_), _) => case(&[], &[]).at(&POSITIONS),
                (Op::Attention(op), _) => Recipe {
                    cached: op.window.map_or(257, |window| window.min(4096).saturating_sub(2)),
                    ..case(&[], &[1, 1, 1, 33])
                },
                (_, History::State) => case(&[], &[9, 1, 1]),
                _ => case(&[], &[33, 1]),
            }],
        }
    }
}

fn matmul(format: WeightFormat) -> Vec<Recipe> {
    let mut cases = vec![
        case(&[544, 35], &[9, 1]),
        // Half a tile of 32 is left over, in a step that is wide enough for a matrix kernel.
        case(&[1040, 33], &[50]).variant(3),
        case(&[64, 1], &[1, 2]).variant(1),
        case(&[128, 7], &[1, 17]).with(OneHot).variant(2),
        case(&[33, 96], &[4, 5]).with(Small).variant(4),
        case(&[64, 32], &[33, 1]).with(Large).variant(8),
        case(&[71, 9], &WIDTHS).variant(7),
    ];
    if matches!(format, WeightFormat::Dense(_)) {
        cases.extend([
            case(&[1, 1], &[1]),
            case(&[1041, 7], &[3]).with(Integers),
            case(&[4096, 5], &[2]).with(Positive),
        ]);
    }
    // More outputs than 16 bits count, and no multiple of a tile. It is slow, so only common formats have it.
    if matches!(
        format,
        WeightFormat::Dense(Precision::F16 | Precision::Bf16)
            | WeightFormat::Affine { bits: 4 }
            | WeightFormat::Ggml(Ggml::Q4_0)
    ) {
        cases.push(case(&[32, 73_448], &[10]));
    }
    cases
}

fn attention() -> Vec<Recipe> {
    let mut cases = vec![
        case(&[64, 3, 2, 0], &[33, 1, 2, 29, 1]),
        case(&[1, 2, 2, 0], &[2, 1]),
        case(&[80, 1, 3, 0], &[1, 16]).variant(2),
        case(&[128, 4, 1, 0], &[17, 1]),
        case(&[256, 2, 1, 9], &[17, 1]).variant(1).with(Steep),
        case(&[512, 2, 1, 0], &[17, 1]),
        case(&[10, 1, 2, 0], &[257, 1]),
        case(&[32, 2, 1, 0], &WIDTHS),
    ];
    for (window, group) in [(16, 3), (1, 3), (65, 1)] {
        // The window's edge falls between single steps, and then inside one long step.
        let steps: [&[usize]; 2] = [&[window - 1, 1, 1, window], &[2 * window + 1]];
        cases.extend(steps.map(|steps| case(&[32, group, 2, window], steps)));
    }
    // Drafts of four, of which none, some and all are kept, before and after the window wraps. Then a new prompt.
    let drafts = |from: usize| [(from, 4), (from, 4), (from + 2, 4), (from + 6, 1)];
    let steps = [&[(0, 3)][..], &drafts(3), &[(10, 20)], &drafts(30), &[(0, 1), (1, 2)]].concat();
    cases.extend([0, 16].map(|window| case(&[32, 3, 2, window], &[]).at(&steps)));
    // A page with six slots to spare, and then more keys than 16 bits count.
    cases.push(Recipe { cached: 4089, ..case(&[64, 2, 1, 0], &[1]) });
    cases.push(Recipe { cached: 32_767, ..case(&[32, 1, 1, 0], &[3, 1]).with(Steep) });
    cases.push(Recipe { cached: 32_767, ..case(&[8, 1, 1, 0], &[3]).with(Heavy) });
    cases
}

fn elementwise() -> Vec<Recipe> {
    vec![case(&[1], &[1, 1]), case(&[1041], &[4, 1]), case(&[33], &WIDTHS)]
}

/// Steps shorter than a convolution, a long one, and then a prompt of one token in the same buffers.
fn recurrent(sizes: &[usize]) -> Recipe {
    case(sizes, &[]).at(&[(0, 1), (1, 1), (2, 2), (4, 66), (70, 1), (0, 1), (1, 2)])
}
