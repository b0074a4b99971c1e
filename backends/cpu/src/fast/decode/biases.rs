//! What a format adds to code · scale. Kernels may multiply the two terms by their inputs separately.

use layerdiff_core::{Encoding, Ggml, IntegerLayout, Integers, Weight};
use ndarray::Array2;

use super::{integers, k};
use crate::fast::scalars::f16_at;

/// The value that a code of 0 stands for in each group of a row, `[rows, groups]`, if the format's codes
/// count up from there. If the groups are not equal runs of columns, a row has one bias, which is the largest in size.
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
        Encoding::Integers(Integers { layout: IntegerLayout::Signed, zero_points: None, .. }) => return None,
        Encoding::Integers(packed) => (0..weight.rows()).flat_map(|row| of_integers(packed, row)).collect(),
        _ => return None,
    };
    Array2::from_shape_vec((weight.rows(), biases.len() / weight.rows()), biases).ok()
}

fn of_integers(packed: &Integers, row: usize) -> Vec<f32> {
    let biases = integers::factors(packed, row).into_iter().map(|[zero_point, scale]| -zero_point * scale);
    if packed.group_indices.is_none() && packed.columns.is_multiple_of(packed.group) {
        return biases.collect();
    }
    Vec::from_iter(biases.max_by(|a, b| a.abs().total_cmp(&b.abs())))
}

fn of_blocks(format: Ggml, bytes: &[u8]) -> Option<Vec<f32>> {
    fn all<const BYTES: usize, const GROUPS: usize>(
        bytes: &[u8],
        biases: impl Fn(&[u8; BYTES]) -> [f32; GROUPS],
    ) -> Vec<f32> {
        Vec::from_iter(bytes.as_chunks().0.iter().map(biases)).into_flattened()
    }
    Some(match format {
        Ggml::Q4_0 => all(bytes, |block: &[u8; 18]| [-8.0 * f16_at(block, 0)]),
        Ggml::Q4_1 => all(bytes, |block: &[u8; 20]| [f16_at(block, 2)]),
        Ggml::Q5_0 => all(bytes, |block: &[u8; 22]| [-16.0 * f16_at(block, 0)]),
        Ggml::Q5_1 => all(bytes, |block: &[u8; 24]| [f16_at(block, 2)]),
        Ggml::Q2_K => all(bytes, |block| k::q2_k_factors(block)[1].map(|minimum| -minimum)),
        Ggml::Q3_K => all(bytes, |block| k::q3_k_scales(block).map(|scale| -4.0 * scale)),
        Ggml::Q4_K => all(bytes, |block: &[u8; 144]| k::q4_k_factors(block)[1]),
        Ggml::Q5_K => all(bytes, |block: &[u8; 176]| k::q4_k_factors(block)[1]),
        Ggml::Q6_K => all(bytes, |block| k::q6_k_scales(block).map(|scale| -32.0 * scale)),
        Ggml::TQ1_0 => all(bytes, |block: &[u8; 54]| [-f16_at(block, 52)]),
        Ggml::TQ2_0 => all(bytes, |block: &[u8; 66]| [-f16_at(block, 64)]),
        Ggml::Q1_0 | Ggml::Q2_0 => all(bytes, |block: &[u8; 18]| [-f16_at(block, 0)]),
        _ => return None,
    })
}
