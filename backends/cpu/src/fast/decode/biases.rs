//! What a format adds to code · scale. Kernels may multiply the two terms by their inputs separately.

use layerdiff_core::{Encoding, Ggml, Weight};
use ndarray::Array2;

use super::k;
use crate::fast::scalars::f16_at;
use crate::simd::each;

/// The value that a code of 0 stands for in each group of a row, `[rows, groups]`, if the format's codes
/// count up from there.
pub fn group_biases(weight: &Weight) -> Option<Array2<f32>> {
    if weight.is_transposed() {
        return None;
    } else if std::ptr::eq(&weight.sources()[0], weight) {
        return of_stored(weight);
    }
    let rows = (0..weight.rows()).map(|row| weight.place_of(row));
    let rows =
        Vec::from_iter(rows.map(|(source, row)| of_stored(&weight.sources()[source].row_range(row, 1))));
    // Where the rows differ in format, a large group counts as several of the smallest.
    let groups = rows.iter().flatten().map(Array2::ncols).max()?;
    Some(Array2::from_shape_fn((rows.len(), groups), |(row, group)| {
        rows[row].as_ref().map_or(0.0, |biases| biases[[0, group * biases.ncols() / groups]])
    }))
}

fn of_stored(weight: &Weight) -> Option<Array2<f32>> {
    let biases = match weight.encoding() {
        Encoding::Affine(affine) => affine.precision.decode(&affine.biases),
        Encoding::Ggml(format, blocks) => of_blocks(*format, blocks)?,
        _ => return None,
    };
    Array2::from_shape_vec((weight.rows(), biases.len() / weight.rows()), biases).ok()
}

fn of_blocks(format: Ggml, bytes: &[u8]) -> Option<Vec<f32>> {
    fn all<const BYTES: usize, const GROUPS: usize>(
        bytes: &[u8],
        biases: impl Fn(&[u8; BYTES]) -> [f32; GROUPS],
    ) -> Vec<f32> {
        Vec::from_iter(bytes.as_chunks().0.iter().map(biases)).into_flattened()
    }
    let minimums = |factors: [f32; 16]| each::<_, 8>(|group| -factors[8 + group]);
    Some(match format {
        Ggml::Q4_0 => all(bytes, |block: &[u8; 18]| [-8.0 * f16_at(block, 0)]),
        Ggml::Q4_1 => all(bytes, |block: &[u8; 20]| [f16_at(block, 2)]),
        Ggml::Q5_0 => all(bytes, |block: &[u8; 22]| [-16.0 * f16_at(block, 0)]),
        Ggml::Q5_1 => all(bytes, |block: &[u8; 24]| [f16_at(block, 2)]),
        Ggml::Q2_K => all(bytes, |block| k::q2_k_factors(block)[1].map(|minimum| -minimum)),
        Ggml::Q3_K => all(bytes, |block| k::q3_k_scales(block).map(|scale| -4.0 * scale)),
        Ggml::Q4_K => all(bytes, |block: &[u8; 144]| minimums(k::q4_k_factors(block))),
        Ggml::Q5_K => all(bytes, |block: &[u8; 176]| minimums(k::q4_k_factors(block))),
        Ggml::Q6_K => all(bytes, |block| k::q6_k_scales(block).map(|scale| -32.0 * scale)),
        Ggml::TQ1_0 => all(bytes, |block: &[u8; 54]| [-f16_at(block, 52)]),
        Ggml::TQ2_0 => all(bytes, |block: &[u8; 66]| [-f16_at(block, 64)]),
        Ggml::Q1_0 | Ggml::Q2_0 => all(bytes, |block: &[u8; 18]| [-f16_at(block, 0)]),
        _ => return None,
    })
}
