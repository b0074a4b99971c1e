//! The block formats of ggml, and the codebooks that are part of their definition.

use std::sync::LazyLock;

use strum::VariantArray;

use super::ggml_types::GgmlType;

/// A ggml type that packs values in blocks, and that every backend decodes. Its number is its id in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, VariantArray)]
#[allow(missing_docs, non_camel_case_types, reason = "these are ggml's names")]
pub enum Ggml {
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ1_S = 19,
    IQ1_M = 29,
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ2_S = 22,
    IQ3_XXS = 18,
    IQ3_S = 21,
    IQ4_NL = 20,
    IQ4_XS = 23,
    TQ1_0 = 34,
    TQ2_0 = 35,
    MXFP4 = 39,
    NVFP4 = 40,
    Q1_0 = 41,
    Q2_0 = 42,
}

/// A file of `codebooks/`, parsed when it is first used.
macro_rules! codebook {
    ($name:literal) => {{
        static VALUES: LazyLock<Vec<i8>> =
            LazyLock::new(|| parse(include_str!(concat!("codebooks/", $name))));
        &VALUES
    }};
}

impl Ggml {
    /// Every format.
    pub const ALL: [Self; Self::VARIANTS.len()] = *Self::VARIANTS.first_chunk().unwrap();

    /// `None` for plain numbers, and for blocks that have no decoder.
    pub fn of(kind: GgmlType) -> Option<Self> {
        Self::ALL.into_iter().find(|&format| format as u32 == kind.id)
    }

    /// The name and the size of a block.
    pub fn kind(self) -> GgmlType {
        GgmlType::from_id(self as u32).expect("every format is in the table of types")
    }

    /// The entries that an IQ format's codes select, one after another. Empty for any other format.
    ///
    /// An entry has eight values in IQ1 and IQ2, four in IQ3 and one in IQ4.
    pub fn codebook(self) -> &'static [i8] {
        match self {
            Self::IQ1_S | Self::IQ1_M => codebook!("iq1.txt"),
            Self::IQ2_XXS => codebook!("iq2_xxs.txt"),
            Self::IQ2_XS => codebook!("iq2_xs.txt"),
            Self::IQ2_S => codebook!("iq2_s.txt"),
            Self::IQ3_XXS => codebook!("iq3_xxs.txt"),
            Self::IQ3_S => codebook!("iq3_s.txt"),
            Self::IQ4_NL | Self::IQ4_XS => codebook!("iq4.txt"),
            _ => &[],
        }
    }
}

/// The first line lists the levels. After it, each hexadecimal digit is one value, as the index of a level.
fn parse(text: &str) -> Vec<i8> {
    let (levels, entries) = text.split_once('\n').expect("a line of levels");
    let levels: Vec<i8> = levels.split_whitespace().map(|level| level.parse().expect("a level")).collect();
    entries.chars().filter_map(|digit| digit.to_digit(16)).map(|index| levels[index as usize]).collect()
}
