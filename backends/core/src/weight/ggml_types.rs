//! The tensor types of ggml, and how much room each takes.

use crate::Precision;

/// A tensor type. A row is a whole number of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GgmlType {
    /// The number that stands for it in a file.
    pub id: u32,
    /// As in `F16` or `Q4_K`.
    pub name: &'static str,
    /// Values in a block.
    pub block_values: usize,
    /// Bytes in a block.
    pub block_bytes: usize,
}

const fn ggml(id: u32, name: &'static str, block_values: usize, block_bytes: usize) -> GgmlType {
    GgmlType { id, name, block_values, block_bytes }
}

/// The ids that are missing belong to types that ggml has withdrawn.
const TYPES: [GgmlType; 35] = [
    ggml(0, "F32", 1, 4),
    ggml(1, "F16", 1, 2),
    ggml(2, "Q4_0", 32, 18),
    ggml(3, "Q4_1", 32, 20),
    ggml(6, "Q5_0", 32, 22),
    ggml(7, "Q5_1", 32, 24),
    ggml(8, "Q8_0", 32, 34),
    ggml(9, "Q8_1", 32, 36),
    ggml(10, "Q2_K", 256, 84),
    ggml(11, "Q3_K", 256, 110),
    ggml(12, "Q4_K", 256, 144),
    ggml(13, "Q5_K", 256, 176),
    ggml(14, "Q6_K", 256, 210),
    ggml(15, "Q8_K", 256, 292),
    ggml(16, "IQ2_XXS", 256, 66),
    ggml(17, "IQ2_XS", 256, 74),
    ggml(18, "IQ3_XXS", 256, 98),
    ggml(19, "IQ1_S", 256, 50),
    ggml(20, "IQ4_NL", 32, 18),
    ggml(21, "IQ3_S", 256, 110),
    ggml(22, "IQ2_S", 256, 82),
    ggml(23, "IQ4_XS", 256, 136),
    ggml(24, "I8", 1, 1),
    ggml(25, "I16", 1, 2),
    ggml(26, "I32", 1, 4),
    ggml(27, "I64", 1, 8),
    ggml(28, "F64", 1, 8),
    ggml(29, "IQ1_M", 256, 56),
    ggml(30, "BF16", 1, 2),
    ggml(34, "TQ1_0", 256, 54),
    ggml(35, "TQ2_0", 256, 66),
    ggml(39, "MXFP4", 32, 17),
    ggml(40, "NVFP4", 64, 36),
    ggml(41, "Q1_0", 128, 18),
    ggml(42, "Q2_0", 64, 18),
];

impl GgmlType {
    /// The type that a file calls `id`.
    pub fn from_id(id: u32) -> Option<Self> {
        TYPES.into_iter().find(|each| each.id == id)
    }

    /// The type of this name, in either case.
    pub fn from_name(name: &str) -> Option<Self> {
        TYPES.into_iter().find(|each| each.name.eq_ignore_ascii_case(name))
    }

    /// The precision of its values, if they are plain f32, f16 or bf16.
    pub fn precision(self) -> Option<Precision> {
        Precision::ALL.into_iter().find(|each| each.name().eq_ignore_ascii_case(self.name))
    }

    /// What one value takes, with its share of the block's scales.
    pub fn bits(self) -> f64 {
        8.0 * self.block_bytes as f64 / self.block_values as f64
    }
}
