//! Losses of precision that are faults unless the engine declares them.

use std::fmt;
use std::str::FromStr;

use crate::{Op, Precision};

/// A rounding that an engine may declare, ordered from the mildest to the coarsest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rounding {
    /// Sine and cosine are only as accurate as WGSL promises.
    ApproximateSinCos,
    /// Split-K partial sums are rounded to the activations' type, as in PyTorch on CUDA.
    RoundedPartialSums,
    /// Weights are rounded to f16 when they are loaded or dequantized.
    F16Weights,
    /// Keys and values are cached in f16.
    F16Cache,
    /// Attention alone rounds its inputs and probabilities to f16, as llama.cpp does on an f16 cache.
    F16Attention,
    /// The inputs of matmul, attention and activation functions are rounded to f16.
    F16Activations,
    /// Matrix products round or truncate their operands to TF32.
    Tf32,
    /// Attention sums its weighted values in f16, as llama.cpp's flash attention does.
    F16AttentionSums,
    /// Weights are rounded to bf16 when they are loaded or dequantized.
    Bf16Weights,
    /// Keys and values are cached in bf16.
    Bf16Cache,
    /// Matmul inputs are rounded to bf16.
    Bf16Activations,
    /// Keys and values are cached as 8-bit integers in blocks, as ggml or MLX does it.
    Int8Cache,
    /// Matrices are quantized to 8-bit integers when they are loaded.
    Int8Weights,
    /// Matmul inputs are rounded to 8-bit integers in blocks.
    Int8Activations,
    /// Matrices and their inputs are both quantized to 8-bit integers, as by PyTorch's `quantize_dynamic`.
    Int8Dynamic,
    /// Matrix products and attention sum in f16.
    F16Accumulation,
    /// Matmul inputs are scaled in blocks and rounded to FP8 (E4M3).
    Fp8Activations,
    /// Keys and values are cached in FP8 (E4M3).
    Fp8Cache,
    /// Keys and values are cached as 4-bit integers in blocks, as ggml or MLX does it.
    Int4Cache,
    /// Matrix products and attention sum in bf16.
    Bf16Accumulation,
}

impl Rounding {
    /// Every rounding, from the mildest to the coarsest.
    pub const ALL: [Self; 20] = [
        Self::ApproximateSinCos,
        Self::RoundedPartialSums,
        Self::F16Weights,
        Self::F16Cache,
        Self::F16Attention,
        Self::F16Activations,
        Self::Tf32,
        Self::F16AttentionSums,
        Self::Bf16Weights,
        Self::Bf16Cache,
        Self::Bf16Activations,
        Self::Int8Cache,
        Self::Int8Weights,
        Self::Int8Activations,
        Self::Int8Dynamic,
        Self::F16Accumulation,
        Self::Fp8Activations,
        Self::Fp8Cache,
        Self::Int4Cache,
        Self::Bf16Accumulation,
    ];

    /// The name that `--allow` and a trace's metadata use.
    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// The one that rounds the inputs of ops to `precision`.
    pub fn of_inputs(precision: Precision) -> Option<Self> {
        match precision {
            Precision::F32 => None,
            Precision::F16 => Some(Self::F16Activations),
            Precision::Bf16 => Some(Self::Bf16Activations),
        }
    }

    /// What the engine does.
    pub fn description(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::ApproximateSinCos => ("approximate-sin-cos", "sine and cosine good to as few as 11 bits"),
            Self::RoundedPartialSums => {
                ("rounded-partial-sums", "partial sums rounded to the activations' type")
            }
            Self::F16Weights => ("f16-weights", "weights rounded to f16"),
            Self::Bf16Weights => ("bf16-weights", "weights rounded to bf16"),
            Self::Int8Weights => {
                ("int8-weights", "the weights differ from the checkpoint's, as they are quantized to 8 bits")
            }
            Self::Int8Dynamic => {
                ("int8-dynamic", "weights and matmul inputs both quantized to 8 bits, as by quantize_dynamic")
            }
            Self::F16Cache => ("f16-cache", "keys and values cached in f16"),
            Self::F16Attention => ("f16-attention", "attention's inputs and probabilities rounded to f16"),
            Self::F16Activations => ("f16-activations", "inputs rounded to f16"),
            Self::Tf32 => ("tf32", "operands rounded to TF32"),
            Self::F16AttentionSums => ("f16-attention-sums", "attention's weighted values summed in f16"),
            Self::Bf16Cache => ("bf16-cache", "keys and values cached in bf16"),
            Self::Bf16Activations => ("bf16-activations", "matmul inputs rounded to bf16"),
            Self::Int8Cache => ("int8-cache", "keys and values cached in 8-bit blocks"),
            Self::Int8Activations => ("int8-activations", "matmul inputs rounded to 8-bit blocks"),
            Self::F16Accumulation => ("f16-accumulation", "sums accumulated in f16"),
            Self::Fp8Activations => ("fp8-activations", "matmul inputs rounded to FP8"),
            Self::Fp8Cache => ("fp8-cache", "keys and values cached in FP8"),
            Self::Int4Cache => ("int4-cache", "keys and values cached in 4-bit blocks"),
            Self::Bf16Accumulation => ("bf16-accumulation", "sums accumulated in bf16"),
        }
    }

    /// Whether it rounds keys and values, and not queries.
    pub fn is_of_cache(self) -> bool {
        matches!(self, Self::F16Cache | Self::Bf16Cache | Self::Int8Cache | Self::Fp8Cache | Self::Int4Cache)
    }

    /// Whether it rounds weights, and no activations.
    pub fn is_of_weights(self) -> bool {
        matches!(self, Self::F16Weights | Self::Bf16Weights | Self::Int8Weights)
    }

    /// Whether it changes the result of `op`.
    pub fn affects(self, op: &Op) -> bool {
        let is_matmul = op.is_matmul();
        match self {
            Self::ApproximateSinCos => matches!(op, Op::Rope(_)),
            Self::F16Weights | Self::Bf16Weights => op.has_weights(),
            Self::Int8Weights => !op.matrices().is_empty(),
            Self::RoundedPartialSums
            | Self::Int8Dynamic
            | Self::Int8Activations
            | Self::Fp8Activations
            | Self::Bf16Activations => is_matmul,
            Self::F16Activations => is_matmul || matches!(op, Op::Attention(_) | Op::Activation(_)),
            Self::Tf32 | Self::F16Accumulation | Self::Bf16Accumulation => {
                is_matmul || matches!(op, Op::Attention(_))
            }
            Self::F16Attention | Self::F16AttentionSums => matches!(op, Op::Attention(_)),
            Self::F16Cache | Self::Bf16Cache | Self::Int8Cache | Self::Fp8Cache | Self::Int4Cache => {
                matches!(op, Op::Attention(_))
            }
        }
    }
}

impl fmt::Display for Rounding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is not a [`Rounding`]'s.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a rounding that can be declared; use {names}", names = Rounding::ALL.map(Rounding::name).join(", "))]
pub struct UnknownRounding(String);

impl FromStr for Rounding {
    type Err = UnknownRounding;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|each| each.name() == name).ok_or_else(|| UnknownRounding(name.to_owned()))
    }
}

/// A set of declared roundings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allow(u32);

impl Allow {
    /// Whether `rounding` is declared.
    pub fn has(self, rounding: Rounding) -> bool {
        self.0 & 1 << rounding as u32 != 0
    }

    /// This set and `rounding`.
    #[must_use]
    pub fn with(self, rounding: Rounding) -> Self {
        Self(self.0 | 1 << rounding as u32)
    }

    /// The members, from the mildest to the coarsest.
    pub fn iter(self) -> impl Iterator<Item = Rounding> {
        Rounding::ALL.into_iter().filter(move |&rounding| self.has(rounding))
    }

    /// The members' names, in the same order.
    pub fn names(self) -> Vec<&'static str> {
        self.iter().map(Rounding::name).collect()
    }
}

impl FromIterator<Rounding> for Allow {
    fn from_iter<I: IntoIterator<Item = Rounding>>(roundings: I) -> Self {
        roundings.into_iter().fold(Self::default(), Self::with)
    }
}
