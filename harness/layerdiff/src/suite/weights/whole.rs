//! Random weights in the formats whose bytes are not simply those of one row after another.

use layerdiff_core::{
    Bnb4, Bytes, Encoding, IntegerLayout, Integers, NestedScales, Nvfp4, Precision, Weight,
};

use super::{RandomMatrix, WeightRange};
use crate::suite::seed::Seed;
use crate::weight_format::{WeightFormat, guarded};

/// The groups of integers. `None` stands for a whole row.
pub(super) const GROUPS: [Option<usize>; 3] = [Some(128), Some(32), None];

impl RandomMatrix {
    /// `None` for a format that is drawn row by row. A blank matrix has bytes of zero.
    pub(super) fn whole(self, (rows, columns): (usize, usize), is_blank: bool) -> Option<Weight> {
        let shape = [rows, columns.next_multiple_of(self.format.block_values(self.variant))];
        let gptq =
            if [2, 4, 7].contains(&(self.variant % 9)) { IntegerLayout::GptqV2 } else { IntegerLayout::Gptq };
        let integers = |layout, bits| Encoding::Integers(self.integers(layout, bits, shape, is_blank));
        let encoding = match self.format {
            WeightFormat::Gptq { bits } => integers(gptq, bits),
            WeightFormat::Awq => integers(IntegerLayout::Awq, 4),
            WeightFormat::Packed { bits } => integers(IntegerLayout::Packed, bits),
            WeightFormat::Int8 => integers(IntegerLayout::Signed, 8),
            WeightFormat::GlobalNvfp4 => Encoding::Nvfp4(self.nvfp4(shape, is_blank)),
            WeightFormat::Bnb4 => Encoding::Bnb4(self.bnb4(shape[0] * shape[1], is_blank)),
            _ => return None,
        };
        Some(Weight::new("drawn", shape[0], shape[1], encoding).expect("the bytes fit the shape"))
    }

    fn integers(self, layout: IntegerLayout, bits: usize, shape: [usize; 2], is_blank: bool) -> Integers {
        let (variant, precision, levels) = (self.variant % 9, self.scale_precision(), 1 << bits);
        let empty = Integers::empty(layout, bits, GROUPS[variant % 3].unwrap_or(usize::MAX), shape);
        let has_zero_points = layout.is_transposed() || [1, 2, 3, 7].contains(&variant);
        let has_order =
            [1, 3, 7].contains(&variant) && !matches!(layout, IntegerLayout::Awq | IntegerLayout::Signed);
        let settings = Integers {
            precision,
            zero_points: has_zero_points.then(Bytes::new),
            group_indices: has_order.then(|| self.group_indices(shape[1], empty.group)),
            ..empty
        };
        if is_blank {
            let [codes, zero_points, scales] = settings.lengths().map(|length| Bytes::from(vec![0; length]));
            return Integers {
                codes,
                zero_points: has_zero_points.then_some(zero_points),
                scales,
                ..settings
            };
        }
        let lowest = settings.midpoint() - levels / 2;
        let code = |seed: Seed| lowest + seed.below(levels as usize) as i32;
        // Engines disagree about a zero point of 0 in GPTQ's first format, where it is stored as −1.
        let least = lowest + i32::from(layout == IntegerLayout::Gptq && self.range != WeightRange::Any);
        let drawn = settings.packing(
            shape[0],
            |row, column| code(self.seed.at(0).at(row).at(column)),
            |row, group| code(self.seed.at(1).at(row).at(group)).max(least),
            |row, group| self.scale(self.seed.at(2).at(row).at(group), 2.0 / levels as f32, precision),
        );
        let [codes, scales] = [&drawn.codes, &drawn.scales].map(|part| guarded(part));
        Integers { codes, scales, zero_points: drawn.zero_points.as_deref().map(guarded), ..drawn }
    }

    /// Puts the columns into groups of the usual sizes in a random order, as activation order does.
    fn group_indices(self, columns: usize, group: usize) -> Bytes {
        let mut ranks = Vec::from_iter(0..columns);
        ranks.sort_by_key(|&column| self.seed.at(3).at(column).0);
        guarded(&Vec::from_iter(ranks.iter().flat_map(|rank| ((rank / group) as u32).to_le_bytes())))
    }

    fn nvfp4(self, [rows, columns]: [usize; 2], is_blank: bool) -> Nvfp4 {
        // Quantizers give no scale a sign, and most scales are within a few octaves of the largest.
        let scale = |seed: Seed| match (self.range, seed.below(8)) {
            (WeightRange::Any, _) => seed.at(0).below(256) as u8,
            (WeightRange::Finite, _) | (_, 0) => seed.at(0).below(0x7F) as u8,
            _ => 0x60 + seed.at(0).below(0x1F) as u8,
        };
        let of_rows = |slot: usize, length: usize, byte: &dyn Fn(Seed) -> u8| {
            let row = |row: usize| (0..length).map(move |index| byte(self.seed.at(slot).at(row).at(index)));
            if is_blank {
                vec![0; rows * length].into()
            } else {
                guarded(&Vec::from_iter((0..rows).flat_map(row)))
            }
        };
        let (codes, scales) =
            (of_rows(0, columns / 2, &|seed| seed.0 as u8), of_rows(1, columns / 16, &scale));
        let (factor, divides) = (self.positive(self.seed.at(2), 2.0 / (6.0 * 448.0)), self.variant % 2 == 1);
        Nvfp4 { codes, scales, global: if divides { factor.recip() } else { factor }, divides }
    }

    /// NF4 with plain scales, NF4 and FP4 with nested ones, and then blocks that cross rows, with short nested blocks.
    fn bnb4(self, count: usize, is_blank: bool) -> Bnb4 {
        let (levels, block, nested_block) = [
            (Bnb4::NF4, 64, None),
            (Bnb4::NF4, 64, Some(256)),
            (Bnb4::FP4, 64, Some(256)),
            (Bnb4::NF4, 128, Some(4)),
        ][self.variant % 4];
        let floats = |values: &[f32]| guarded(&Precision::F32.encode(values));
        let bytes = |slot: usize, length: usize| {
            if is_blank { vec![0; length].into() } else { guarded(&self.seed.at(slot).bytes(length)) }
        };
        let (blocks, offset) = (count.div_ceil(block), self.positive(self.seed.at(0), 1.0));
        let nested = nested_block.map(|block| NestedScales {
            levels: floats(&Vec::from_iter((0..=255_u8).map(|code| (f32::from(code) / 127.5 - 1.0).powi(3)))),
            block,
            skipped: 0,
            codes: bytes(1, blocks),
            offset,
        });
        // The offset is the mean of the blocks' scales, which the nested scales spread around it.
        let scale = |seed: Seed| match nested_block {
            Some(_) => offset * (0.375 + seed.signed() / 8.0),
            None => self.scale(seed, 2.0, Precision::F32).abs(),
        };
        let scales =
            (0..blocks.div_ceil(nested_block.unwrap_or(1))).map(|index| scale(self.seed.at(2).at(index)));
        let (codes, scales) = (bytes(3, count.div_ceil(2)), floats(&Vec::from_iter(scales)));
        Bnb4 { levels: floats(&levels), block, skipped: 0, codes, scales, nested: nested.map(Box::new) }
    }

    /// A scale for a whole matrix, which is a little under `size` if the range is moderate.
    fn positive(self, seed: Seed, size: f32) -> f32 {
        let octaves =
            if self.range == WeightRange::Moderate { -seed.signed().abs() } else { 12.0 * seed.signed() };
        size * octaves.exp2()
    }
}
