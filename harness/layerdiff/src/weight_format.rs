//! The formats of weight matrices by name, as trials, saved cases and the coverage of a pass spell them.

use std::fmt;
use std::str::FromStr;

use layerdiff_core::{Affine, Bytes, Encoding, FloatMode, Ggml, IntegerLayout, Op, Precision, Weight};

/// A way to store weights that has a decoder, and so a trial, of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    /// Plain floating-point values.
    Dense(Precision),
    /// MLX's affine quantization, in groups of any size.
    Affine {
        /// Bits in a code.
        bits: usize,
    },
    /// One of ggml's blocks.
    Ggml(Ggml),
    /// One of MLX's floating-point modes. gpt-oss and compressed-tensors store their MX formats in the same way.
    Mlx(FloatMode),
    /// 8-bit floats with a scale for each tile.
    Fp8,
    /// GPTQ, with its zero points stored in either way.
    Gptq {
        /// Bits in a code.
        bits: usize,
    },
    /// AWQ's 4 bits, in the layout of its GEMM kernel.
    Awq,
    /// compressed-tensors' packed integers.
    Packed {
        /// Bits in a code.
        bits: usize,
    },
    /// Integers in signed bytes.
    Int8,
    /// NVFP4 with a scale for the whole matrix.
    GlobalNvfp4,
    /// bitsandbytes' NF4 and FP4.
    Bnb4,
}

impl WeightFormat {
    /// Every format.
    pub fn all() -> impl Iterator<Item = Self> {
        let plain =
            Precision::ALL.map(Self::Dense).into_iter().chain(Affine::BITS.map(|bits| Self::Affine { bits }));
        let blocks = Ggml::ALL.map(Self::Ggml).into_iter().chain(FloatMode::ALL.map(Self::Mlx));
        let gptq = IntegerLayout::Gptq.bits().iter().map(|&bits| Self::Gptq { bits });
        let packed = IntegerLayout::Packed.bits().iter().map(|&bits| Self::Packed { bits });
        let others = [Self::Awq, Self::Int8, Self::GlobalNvfp4, Self::Bnb4];
        plain.chain(blocks).chain([Self::Fp8]).chain(gptq).chain(packed).chain(others)
    }

    /// The format of `weight`.
    pub fn of(weight: &Weight) -> Self {
        match &weight.format() {
            Encoding::Dense(precision, _) => Self::Dense(*precision),
            Encoding::Affine(affine) => Self::Affine { bits: affine.bits },
            Encoding::Ggml(format, _) => Self::Ggml(*format),
            Encoding::Microscaled(packed) => Self::Mlx(packed.mode),
            Encoding::Fp8(_) => Self::Fp8,
            Encoding::Integers(integers) => match integers.layout {
                IntegerLayout::Gptq | IntegerLayout::GptqV2 => Self::Gptq { bits: integers.bits },
                IntegerLayout::Awq => Self::Awq,
                IntegerLayout::Packed => Self::Packed { bits: integers.bits },
                IntegerLayout::Signed => Self::Int8,
            },
            Encoding::Nvfp4(_) => Self::GlobalNvfp4,
            Encoding::Bnb4(_) => Self::Bnb4,
        }
    }
}

/// Such as `bf16`, `affine4`, `q4_k`, `mlx_nvfp4`, `fp8` or `gptq4`.
impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(precision) => write!(f, "{precision}"),
            Self::Affine { bits } => write!(f, "affine{bits}"),
            Self::Ggml(format) => f.write_str(&format.kind().name.to_lowercase()),
            Self::Mlx(mode) => write!(f, "mlx_{}", mode.name()),
            Self::Fp8 => f.write_str("fp8"),
            Self::Gptq { bits } => write!(f, "gptq{bits}"),
            Self::Awq => f.write_str("awq4"),
            Self::Packed { bits } => write!(f, "packed{bits}"),
            Self::Int8 => f.write_str("int8"),
            Self::GlobalNvfp4 => f.write_str("global_nvfp4"),
            Self::Bnb4 => f.write_str("bnb4"),
        }
    }
}

impl FromStr for WeightFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::all().find(|format| format.to_string() == name).ok_or("no weight format has this name")
    }
}

/// An op's name and the format of its matrices, such as `rms_norm` or `matmul::q4_k`. The op suite has one trial
/// of each such name.
pub(crate) fn trial_name(op: &Op) -> String {
    let with_format = |weight| format!("{}::{}", op.name(), WeightFormat::of(weight));
    op.matrices().first().map_or(op.name().to_owned(), with_format)
}

/// A copy of packed weights that is followed in memory by NaN, which shows a kernel that reads past their end.
pub(crate) fn guarded(bytes: &[u8]) -> Bytes {
    Bytes::from([bytes, &[0xFF; 64]].concat()).slice(..bytes.len())
}
