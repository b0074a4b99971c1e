//! What a format adds to code · scale. Kernels may multiply the two terms by their inputs separately.

use layerdiff_core::{Encoding, Ggml, Weight};
use ndarray::Array2;

use super::{f16_at, k};

/// The value that a code of 0 stands for in each group of a row, `[rows, groups]`, if the format's codes
/// count up from there.
pub fn group_biases(weight: &Weight) -> Option<Array2<f32>> {
    if std::ptr::eq(&weight.sources()[0], weight) {
        return of_stored(weight);
    }
    let rows = (0..weight.rows()).map(|row| weight.place_of(row));
    let rows = Vec::from_iter(rows.map(|(source, row)| of_stored(&weight.sources()[source].block(row, 1))));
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

fn of_blocks(format: Ggml, blocks: &[u8]) -> Option<Vec<f32>> {
    let blocks = blocks.chunks(format.kind().block_bytes);
    Some(match format {
        Ggml::Q4_0 => blocks.map(|block| -8.0 * f16_at(block, 0)).collect(),
        Ggml::Q5_0 => blocks.map(|block| -16.0 * f16_at(block, 0)).collect(),
        Ggml::Q4_1 | Ggml::Q5_1 => blocks.map(|block| f16_at(block, 2)).collect(),
        Ggml::Q2_K => blocks.flat_map(|block| k::q2_k_factors(block).map(|[_, minimum]| -minimum)).collect(),
        Ggml::Q3_K => blocks.flat_map(|block| k::q3_k_scales(block).map(|scale| -4.0 * scale)).collect(),
        Ggml::Q4_K | Ggml::Q5_K => {
            blocks.flat_map(|block| k::q4_k_factors(block).map(|[_, minimum]| -minimum)).collect()
        }
        Ggml::Q6_K => blocks.flat_map(|block| k::q6_k_scales(block).map(|scale| -32.0 * scale)).collect(),
        Ggml::TQ1_0 | Ggml::TQ2_0 => blocks.map(|block| -f16_at(block, block.len() - 2)).collect(),
        _ => return None,
    })
}
