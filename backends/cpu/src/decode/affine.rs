//! MLX's affine quantization.

use layerdiff_core::Affine;

use super::factor;

#[inline(always)]
pub fn row(affine: &Affine, row: usize, out: &mut [f32]) {
    let first = row * out.len();
    let bytes = &affine.codes[first * affine.bits / 8..];
    match affine.bits {
        1 => codes::<8, 1>(bytes, out),
        2 => codes::<4, 1>(bytes, out),
        3 => codes::<8, 3>(bytes, out),
        4 => codes::<2, 1>(bytes, out),
        5 => codes::<8, 5>(bytes, out),
        6 => codes::<4, 3>(bytes, out),
        _ => codes::<1, 1>(bytes, out),
    }
    for (group, out) in (first / affine.group..).zip(out.chunks_exact_mut(affine.group)) {
        let scale = factor(affine.precision, &affine.scales, group);
        let bias = factor(affine.precision, &affine.biases, group);
        for run in out.as_chunks_mut::<32>().0 {
            for value in run {
                *value = *value * scale + bias;
            }
        }
    }
}

/// Reads a stream in which `CODES` codes fill exactly `BYTES` bytes.
#[inline(always)]
fn codes<const CODES: usize, const BYTES: usize>(bytes: &[u8], out: &mut [f32]) {
    let bits = 8 * BYTES / CODES;
    for (out, pack) in out.as_chunks_mut::<CODES>().0.iter_mut().zip(bytes.as_chunks::<BYTES>().0) {
        let word = pack.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        for (index, out) in out.iter_mut().enumerate() {
            *out = ((word >> (index * bits)) as i32 & ((1 << bits) - 1)) as f32;
        }
    }
}
