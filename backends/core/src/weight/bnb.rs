//! bitsandbytes' 4-bit formats, NF4 and FP4.

use std::ops::Range;

use bytes::Bytes;

use super::decode::numbers::float;
use crate::Precision::F32;

/// value = one of 16 levels · its block's scale.
///
/// The matrix is one sequence of values, so a block may go on in the next row.
#[derive(Clone)]
pub struct Bnb4 {
    /// The value of each code, as 16 f32.
    pub levels: Bytes,
    /// Consecutive values that share a scale: a power of two, up to 4096.
    pub block: usize,
    /// Values that the tensors hold before this matrix's first. It is 0 unless the matrix is part of another.
    pub skipped: usize,
    /// In the order of the values, the high nibble first.
    pub codes: Bytes,
    /// An f32 for each block, or for each block of `nested` scales. bitsandbytes calls them `absmax`.
    pub scales: Bytes,
    /// Double quantization, in which the blocks' scales are codes too.
    pub nested: Option<Box<NestedScales>>,
}

/// A block's scale = one of 256 levels · the scale of its block of scales + offset.
#[derive(Clone)]
pub struct NestedScales {
    /// The value of each code, as 256 f32.
    pub levels: Bytes,
    /// Consecutive scales that share a scale: a power of two, up to 4096.
    pub block: usize,
    /// Scales of the first block of scales that come before the first of `codes`.
    pub skipped: usize,
    /// One byte for each block of values.
    pub codes: Bytes,
    /// What is added to every scale.
    pub offset: f32,
}

impl Bnb4 {
    /// The levels of NF4, which are quantiles of a normal distribution.
    pub const NF4: [f32; 16] = [
        -1.0,
        -0.696_192_8,
        -0.525_073_05,
        -0.394_917_5,
        -0.284_441_38,
        -0.184_773_43,
        -0.091_050_036,
        0.0,
        0.079_580_3,
        0.160_930_2,
        0.246_112_3,
        0.337_915_24,
        0.440_709_83,
        0.562_617,
        0.722_956_84,
        1.0,
    ];
    /// The levels of bitsandbytes' FP4, which are not those of E2M1.
    pub const FP4: [f32; 16] = [
        0.0,
        0.005_208_333_5,
        0.666_666_7,
        1.0,
        0.333_333_34,
        0.5,
        0.166_666_67,
        0.25,
        0.0,
        -0.005_208_333_5,
        -0.666_666_7,
        -1.0,
        -0.333_333_34,
        -0.5,
        -0.166_666_67,
        -0.25,
    ];

    /// The code of value `index`, counted from this matrix's first.
    #[inline]
    pub fn code(&self, index: usize) -> u8 {
        let index = self.skipped + index;
        if index.is_multiple_of(2) { self.codes[index / 2] >> 4 } else { self.codes[index / 2] & 15 }
    }

    /// The scale of value `index`.
    #[inline]
    pub fn scale(&self, index: usize) -> f32 {
        let (block, own) = self.blocks_of(index);
        let scale = float(F32, &self.scales, own);
        let Some(nested) = &self.nested else { return scale };
        float(F32, &nested.levels, nested.codes[block].into()) * scale + nested.offset
    }

    /// The block of value `index`, and which of the `scales` it uses.
    #[inline]
    fn blocks_of(&self, index: usize) -> (usize, usize) {
        let block = (self.skipped + index) / self.block;
        (block, self.nested.as_ref().map_or(block, |nested| (nested.skipped + block) / nested.block))
    }

    /// The bytes of the codes, the blocks and the number of `scales` that a matrix of `count` values has.
    pub fn sizes(&self, count: usize) -> [usize; 3] {
        let (last_block, last_scale) = self.blocks_of(count - 1);
        [(self.skipped + count).div_ceil(2), last_block + 1, last_scale + 1]
    }

    /// Checks the settings that [`sizes`](Self::sizes) depends on.
    pub fn check_blocks(&self) -> Result<(), String> {
        let check = |block: usize, skipped: usize| match block {
            ..=4096 if block.is_power_of_two() && skipped < block.max(2) => Ok(()),
            _ => Err(format!(
                "blocks of {block} from {skipped} on are not supported; use a power of two up to 4096"
            )),
        };
        check(self.block, self.skipped)?;
        self.nested.iter().try_for_each(|nested| check(nested.block, nested.skipped))
    }

    /// The matrix of these values alone, sharing the bytes.
    pub(super) fn slice(&self, values: Range<usize>) -> Self {
        // The tensors are cut where both a block and a byte start.
        let first = self.skipped + values.start;
        let skipped = first % self.block.max(2);
        let (first_block, [code_bytes, blocks, scales]) =
            ((first - skipped) / self.block, self.sizes(values.end));
        let (mut nested, mut first_scale) = (self.nested.clone(), first_block);
        if let Some(nested) = &mut nested {
            let before = nested.skipped + first_block;
            (first_scale, nested.skipped) = (before / nested.block, before % nested.block);
            nested.codes = nested.codes.slice(first_block..blocks);
        }
        Self {
            skipped,
            codes: self.codes.slice((first - skipped) / 2..code_bytes),
            scales: self.scales.slice(4 * first_scale..4 * scales),
            nested,
            ..self.clone()
        }
    }

    /// A copy whose row `i` is row `rows[i]`. Blocks shrink until none crosses a row, and each has a scale of its own.
    pub(super) fn gather(&self, rows: &[usize], columns: usize) -> Self {
        let block = 1 << (self.block | self.skipped | columns).trailing_zeros();
        let values = || rows.iter().flat_map(|row| row * columns..(row + 1) * columns);
        let codes = Vec::from_iter(values().map(|index| self.code(index)));
        let blocks = Vec::from_iter(values().step_by(block).map(|index| self.blocks_of(index)));
        let nested = self.nested.as_ref().map(|nested| {
            Box::new(NestedScales {
                block: 1,
                skipped: 0,
                codes: blocks.iter().map(|&(block, _)| nested.codes[block]).collect(),
                ..(**nested).clone()
            })
        });
        Self {
            levels: self.levels.clone(),
            block,
            skipped: 0,
            codes: codes.chunks(2).map(|pair| pair[0] << 4 | pair.get(1).unwrap_or(&0)).collect(),
            scales: blocks.iter().flat_map(|&(_, own)| &self.scales[4 * own..][..4]).copied().collect(),
            nested,
        }
    }
}
