//! The integers of GPTQ, AWQ and compressed-tensors. A row's codes become floats in one pass, and values in a second.

use std::ops::Range;

use layerdiff_core::IntegerLayout::{Awq, Gptq, GptqV2, Packed, Signed};
use layerdiff_core::Integers;

use crate::fast::scalars::{float_at, u32_at};

/// The words in a line of the processor's cache.
const LINE_WORDS: usize = 16;

/// A few neighbouring strands of a transposed matrix, copied so that each is contiguous.
///
/// A strand is a column of the stored tensor. It holds one row of the matrix in GPTQ, and eight in AWQ. Its words lie in
/// different cache lines, and reading one strand at a time would fetch each of those lines many times.
#[derive(Default)]
pub(super) struct Strands {
    held: Range<usize>,
    words: Vec<[u8; 4]>,
}

impl Strands {
    /// The words of one strand. If they must be copied, so are those of the next ones, up to `wanted` in all.
    #[inline(always)]
    fn get(&mut self, packed: &Integers, strand: usize, wanted: usize) -> &[[u8; 4]] {
        let [length, strands] = packed.shapes()[0];
        if !self.held.contains(&strand) {
            self.held = strand..strands.min(strand + wanted.min(LINE_WORDS));
            self.words.resize(self.held.len() * length, [0; 4]);
            for (index, line) in packed.codes.as_chunks().0.chunks_exact(strands).enumerate() {
                for (own, &word) in line[self.held.clone()].iter().enumerate() {
                    self.words[own * length + index] = word;
                }
            }
        }
        &self.words[(strand - self.held.start) * length..][..length]
    }
}

/// Fills `out` with a row. `strands` must be used for this matrix alone, and `rows_ahead` counts this row and those
/// after it that will be asked for.
#[inline(always)]
pub(super) fn row(packed: &Integers, row: usize, rows_ahead: usize, strands: &mut Strands, out: &mut [f32]) {
    let stored_row = packed.first_row + row;
    match packed.layout {
        Gptq | GptqV2 => unpack(packed.bits, strands.get(packed, stored_row, rows_ahead).as_flattened(), out),
        Packed => unpack(packed.bits, &packed.codes[4 * stored_row * packed.shapes()[0][1]..], out),
        Awq => {
            let words = strands.get(packed, stored_row / 8, (stored_row % 8 + rows_ahead).div_ceil(8));
            let shift = awq_shift(stored_row);
            for (out, &word) in out.iter_mut().zip(words) {
                *out = (u32::from_le_bytes(word) >> shift & 15).cast_signed() as f32;
            }
        }
        Signed => {
            for (out, code) in out.iter_mut().zip(&packed.codes[stored_row * packed.columns..]) {
                *out = code.cast_signed().into();
            }
        }
    }
    let factors = factors(packed, row);
    if let Some(indices) = &packed.group_indices {
        for (out, &group) in out.iter_mut().zip(indices.as_chunks().0) {
            let [zero_point, scale] = factors[u32::from_le_bytes(group) as usize];
            *out = (*out - zero_point) * scale;
        }
    } else {
        for (out, [zero_point, scale]) in out.chunks_mut(packed.group).zip(factors) {
            for out in out {
                *out = (*out - zero_point) * scale;
            }
        }
    }
}

/// The zero point and the scale of each group of a row.
pub(super) fn factors(packed: &Integers, row: usize) -> Vec<[f32; 2]> {
    let (row, rows, groups, bits) =
        (packed.first_row + row, packed.stored_rows, packed.groups(), packed.bits);
    let (mask, row_words) = ((1_u32 << bits) - 1, (rows * bits).div_ceil(32));
    // The words that hold a row's number start at `first`, and lie `stride` words apart.
    let number = |stored: &[u8], first: usize, stride: usize, added: u32| {
        let word =
            |bit: usize| u64::from(u32_at(stored, 4 * (first + bit / 32 * stride)).wrapping_add(added));
        ((word(row * bits) | word(row * bits + bits - 1) << 32) >> (row * bits % 32)) as u32
    };
    let zero_point = |group: usize| match (packed.zero_points.as_deref(), packed.layout) {
        (None, Signed) => 0.0,
        (None, _) => (1 << (bits - 1)) as f32,
        (Some(stored), Signed) => stored[row * groups + group].cast_signed().into(),
        (Some(stored), Awq) => {
            (u32_at(stored, 4 * (group * row_words + row / 8)) >> awq_shift(row) & 15) as f32
        }
        (Some(stored), Packed) => (number(stored, group, groups, 0) & mask) as f32,
        (Some(stored), GptqV2) => (number(stored, group * row_words, 1, 0) & mask) as f32,
        (Some(stored), Gptq) if bits == 3 => {
            (number(stored, group * row_words, 1, 0).wrapping_add(1) & 7) as f32
        }
        (Some(stored), Gptq) => (number(stored, group * row_words, 1, u32::MAX / mask) & mask) as f32,
    };
    let (first, stride) = if packed.layout.is_transposed() { (row, rows) } else { (row * groups, 1) };
    let scale = |group: usize| float_at(packed.precision, &packed.scales, first + group * stride);
    (0..groups).map(|group| [zero_point(group), scale(group)]).collect()
}

/// The even rows fill the low half of a word, and the odd ones the high half.
#[inline(always)]
fn awq_shift(row: usize) -> usize {
    row % 2 * 16 + row % 8 / 2 * 4
}

/// Fills `out` with the codes that `bytes` start with.
#[inline(always)]
fn unpack(bits: usize, bytes: &[u8], out: &mut [f32]) {
    match bits {
        2 => unpack_octets::<2>(bytes, out),
        3 => unpack_octets::<3>(bytes, out),
        4 => unpack_octets::<4>(bytes, out),
        _ => out.iter_mut().zip(bytes).for_each(|(out, &code)| *out = code.into()),
    }
}

/// Eight codes take `BITS` bytes.
#[inline(always)]
fn unpack_octets<const BITS: usize>(bytes: &[u8], out: &mut [f32]) {
    #[inline(always)]
    fn octet<const BITS: usize>(bytes: &[u8]) -> [f32; 8] {
        let mut word = [0; 4];
        word[..bytes.len()].copy_from_slice(bytes);
        let word = u32::from_le_bytes(word);
        crate::simd::each(|i| (word >> (i * BITS) & ((1 << BITS) - 1)).cast_signed() as f32)
    }
    let (octets, rest) = out.as_chunks_mut::<8>();
    for (out, bytes) in octets.iter_mut().zip(bytes.as_chunks::<BITS>().0) {
        *out = octet::<BITS>(bytes);
        // LLVM would otherwise vectorise across octets, with slow shuffles.
        std::hint::black_box(());
    }
    let last = &bytes[octets.len() * BITS..][..(rest.len() * BITS).div_ceil(8)];
    rest.copy_from_slice(&octet::<BITS>(last)[..rest.len()]);
}
