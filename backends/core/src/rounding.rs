//! Losses of precision that are faults unless the engine declares them.

use std::str::FromStr;

use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use crate::Precision;

/// A rounding that an engine may declare, ordered from the mildest to the coarsest.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumMessage, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Rounding {
    /// Sine and cosine are only as accurate as WGSL promises.
    #[strum(message = "sine and cosine good to as few as 11 bits")]
    ApproximateSinCos,
    /// Split-K partial sums are rounded to the activations' type, as in PyTorch on CUDA.
    #[strum(message = "partial sums rounded to the activations' type")]
    RoundedPartialSums,
    /// Weights are rounded to f16 when they are loaded or dequantized.
    #[strum(message = "weights rounded to f16")]
    F16Weights,
    /// Keys and values are cached in f16.
    #[strum(message = "keys and values cached in f16")]
    F16Cache,
    /// Attention alone rounds its inputs and probabilities to f16, as llama.cpp does on an f16 cache.
    #[strum(message = "attention's inputs and probabilities rounded to f16")]
    F16Attention,
    /// The inputs of matmul, attention and activation functions are rounded to f16.
    #[strum(message = "inputs rounded to f16")]
    F16Activations,
    /// Matrix products round or truncate their operands to TF32.
    #[strum(message = "operands rounded to TF32")]
    Tf32,
    /// Attention sums its weighted values in f16, as llama.cpp's flash attention does.
    #[strum(message = "attention's weighted values summed in f16")]
    F16AttentionSums,
    /// Weights are rounded to bf16 when they are loaded or dequantized.
    #[strum(message = "weights rounded to bf16")]
    Bf16Weights,
    /// Keys and values are cached in bf16.
    #[strum(message = "keys and values cached in bf16")]
    Bf16Cache,
    /// Matmul inputs are rounded to bf16.
    #[strum(message = "matmul inputs rounded to bf16")]
    Bf16Activations,
    /// Keys and values are cached as 8-bit integers in blocks, as ggml or MLX does it.
    #[strum(message = "keys and values cached in 8-bit blocks")]
    Int8Cache,
    /// Matrices are quantized to 8-bit integers when they are loaded.
    #[strum(message = "the weights differ from the checkpoint's, as they are quantized to 8 bits")]
    Int8Weights,
    /// Matmul inputs are rounded to 8-bit integers in blocks.
    #[strum(message = "matmul inputs rounded to 8-bit blocks")]
    Int8Activations,
    /// Matrices and their inputs are both quantized to 8-bit integers, as by PyTorch's `quantize_dynamic`.
    #[strum(message = "weights and matmul inputs both quantized to 8 bits, as by quantize_dynamic")]
    Int8Dynamic,
    /// Matrix products and attention sum in f16.
    #[strum(message = "sums accumulated in f16")]
    F16Accumulation,
    /// Matmul inputs are scaled in blocks and rounded to FP8 (E4M3).
    #[strum(message = "matmul inputs rounded to FP8")]
    Fp8Activations,
    /// Keys and values are cached in FP8 (E4M3).
    #[strum(message = "keys and values cached in FP8")]
    Fp8Cache,
    /// Keys and values are cached as 4-bit integers in blocks, as ggml or MLX does it.
    #[strum(message = "keys and values cached in 4-bit blocks")]
    Int4Cache,
    /// Matrix products and attention sum in bf16.
    #[strum(message = "sums accumulated in bf16")]
    Bf16Accumulation,
    /// Matmul inputs are scaled in blocks and rounded to FP4 (E2M1), as in NVFP4 and MXFP4.
    #[strum(message = "matmul inputs rounded to FP4")]
    Fp4Activations,
}

impl Rounding {
    /// Every rounding, from the mildest to the coarsest.
    pub const ALL: [Self; Self::VARIANTS.len()] = *Self::VARIANTS.first_chunk().unwrap();

    /// The name that `--allow` and a trace's metadata use.
    pub fn name(self) -> &'static str {
        self.into()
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
        self.get_message().expect("every rounding has a message")
    }

    /// Whether it rounds keys and values, and not queries.
    pub fn is_of_cache(self) -> bool {
        matches!(self, Self::F16Cache | Self::Bf16Cache | Self::Int8Cache | Self::Fp8Cache | Self::Int4Cache)
    }

    /// Whether it rounds weights, and no activations.
    pub fn is_of_weights(self) -> bool {
        matches!(self, Self::F16Weights | Self::Bf16Weights | Self::Int8Weights)
    }
}

/// A name that is not a [`Rounding`]'s.
#[derive(Debug, thiserror::Error)]
// Joining an array of a known length here takes LLVM most of a minute in one codegen unit.
#[error("{0:?} is not a rounding that can be declared; use {names}", names = Allow::from_iter(Rounding::ALL).names().join(", "))]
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

#[cfg(test)]
mod tests {
    use super::Rounding;

    /// Traces store these names, so renaming a variant must not change them.
    #[test]
    fn names_are_those_that_traces_store() {
        let stored = "approximate-sin-cos rounded-partial-sums f16-weights f16-cache f16-attention f16-activations \
                      tf32 f16-attention-sums bf16-weights bf16-cache bf16-activations int8-cache int8-weights \
                      int8-activations int8-dynamic f16-accumulation fp8-activations fp8-cache int4-cache \
                      bf16-accumulation fp4-activations";
        assert_eq!(Rounding::ALL.map(Rounding::name).join(" "), stored);
        assert!(Rounding::ALL.iter().all(|rounding| !rounding.description().is_empty()));
    }
}
