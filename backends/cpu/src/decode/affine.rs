//! MLX's affine quantization.

use layerdiff_core::Affine;

#[inline(always)]
pub fn row(affine: &Affine, row: usize, out: &mut [f32]) {
    match affine.bits {
        1 => row_of::<1>(affine, row, out),
        2 => row_of::<2>(affine, row, out),
        3 => row_of::<3>(affine, row, out),
        4 => row_of::<4>(affine, row, out),
        5 => row_of::<5>(affine, row, out),
        6 => row_of::<6>(affine, row, out),
        _ => row_of::<8>(affine, row, out),
    }
}

#[inline(always)]
fn row_of<const BITS: usize>(affine: &Affine, row: usize, out: &mut [f32]) {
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
