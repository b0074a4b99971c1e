//! The reference's decoder of each weight format.

use layerdiff_core::{Affine, Encoding, Weight};
use ndarray::Array2;

/// Every value of a matrix.
pub fn dequantize(weight: &Weight) -> Array2<f32> {
    let mut values = Array2::zeros((weight.rows(), weight.columns()));
    for (row, mut out) in values.outer_iter_mut().enumerate() {
        decode_row(weight, row, out.as_slice_mut().expect("a new array is contiguous"));
    }
    values
}

/// The bias of each group of an affine matrix, `[rows, groups]`.
pub fn group_biases(weight: &Weight) -> Option<Array2<f32>> {
    let Encoding::Affine(affine) = weight.encoding() else { return None };
    let shape = (weight.rows(), weight.columns() / affine.group);
    Array2::from_shape_vec(shape, affine.precision.decode(&affine.biases)).ok()
}

/// Fills `out`, which is as long as a row. Inlined so that it gets the SIMD level of its caller.
#[inline(always)]
pub(crate) fn decode_row(weight: &Weight, row: usize, out: &mut [f32]) {
    match weight.encoding() {
        Encoding::Dense(precision, values) => {
            precision.decode_into(&values[row * out.len() * precision.size()..], out);
        }
        Encoding::Affine(affine) => match affine.bits {
            2 => affine_row::<2>(affine, row, out),
            3 => affine_row::<3>(affine, row, out),
            4 => affine_row::<4>(affine, row, out),
            5 => affine_row::<5>(affine, row, out),
            6 => affine_row::<6>(affine, row, out),
            _ => affine_row::<8>(affine, row, out),
        },
    }
}

#[inline(always)]
fn affine_row<const BITS: usize>(affine: &Affine, row: usize, out: &mut [f32]) {
    let first_group = row * out.len() / affine.group;
    for (group, out) in (first_group..).zip(out.chunks_exact_mut(affine.group)) {
        let (mut scale, mut bias) = ([0.0], [0.0]);
        affine.precision.decode_into(&affine.scales[group * affine.precision.size()..], &mut scale);
        affine.precision.decode_into(&affine.biases[group * affine.precision.size()..], &mut bias);
        // Eight codes fill exactly BITS bytes.
        let packs = affine.codes[group * affine.group * BITS / 8..].as_chunks::<BITS>().0;
        for (out, pack) in out.as_chunks_mut::<8>().0.iter_mut().zip(packs) {
            let mut word = [0; 8];
            word[..BITS].copy_from_slice(pack);
            let word = u64::from_le_bytes(word);
            for (index, out) in out.iter_mut().enumerate() {
                let code = (word >> (index * BITS)) as i32 & ((1 << BITS) - 1);
                *out = code as f32 * scale[0] + bias[0];
            }
        }
    }
}
