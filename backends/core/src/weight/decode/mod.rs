//! The plain decoder of each weight format: one value at a time, as the format defines it.
//!
//! These share no code with the tuned decoders, which are tested against them. The arithmetic is in f32 and in the
//! publisher's order, so the values have the publisher's bits.

mod ggml;
mod iq;
pub(super) mod numbers;

use numbers::{e2m1, e4m3, e8m0, field, float};

use super::{Affine, Encoding, FloatMode, Fp8, Ggml, Integers, Microscaled, Nvfp4, Weight};
use crate::Precision;

impl Weight {
    /// Every value, row after row, as the format defines it. A backend under test must decode on its own.
    pub fn decode(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns()];
        let weight = self.row_major();
        for (row, out) in values.chunks_mut(self.columns()).enumerate() {
            let (source, row) = weight.place_of(row);
            decode_row(weight.sources()[source].encoding(), row, out);
        }
        values
    }
}

fn decode_row(encoding: &Encoding, row: usize, out: &mut [f32]) {
    // Values are counted from the start of the matrix.
    let first = row * out.len();
    match encoding {
        Encoding::Dense(precision, bytes) => {
            let values = bytes[first * precision.size()..].chunks_exact(precision.size());
            out.iter_mut().zip(values).for_each(|(out, bytes)| *out = float(*precision, bytes, 0));
        }
        Encoding::Affine(packed) => affine(packed, first, out),
        Encoding::Microscaled(packed) => fill(out, |i| microscaled(packed, first + i)),
        Encoding::Fp8(packed) => fp8(packed, row, out),
        Encoding::Integers(packed) => integers(packed, row, out),
        Encoding::Nvfp4(packed) => fill(out, |i| nvfp4(packed, first + i)),
        Encoding::Bnb4(packed) => fill(out, |i| {
            float(Precision::F32, &packed.levels, packed.code(first + i).into()) * packed.scale(first + i)
        }),
        Encoding::Ggml(format, bytes) => {
            let kind = format.kind();
            let blocks = bytes[first / kind.block_values * kind.block_bytes..].chunks(kind.block_bytes);
            for (out, block) in out.chunks_mut(kind.block_values).zip(blocks) {
                ggml_block(*format, block, out);
            }
        }
    }
}

fn fill(out: &mut [f32], value: impl Fn(usize) -> f32) {
    for (i, out) in out.iter_mut().enumerate() {
        *out = value(i);
    }
}

/// `code · scale + bias`, with one scale and one bias for each group.
fn affine(Affine { bits, group, codes, scales, biases, precision }: &Affine, first: usize, out: &mut [f32]) {
    for (first, out) in (first..).step_by(*group).zip(out.chunks_mut(*group)) {
        let [scale, bias] = [scales, biases].map(|all| float(*precision, all, first / group));
        fill(out, |i| f32::from(field(codes, *bits, first + i)) * scale + bias);
    }
}

/// `code · scale`, where both are small floats.
fn microscaled(Microscaled { mode, codes, scales }: &Microscaled, i: usize) -> f32 {
    match mode {
        FloatMode::Mxfp4 => e2m1(field(codes, 4, i)) * e8m0(scales[i / 32]),
        FloatMode::Mxfp8 => e4m3(codes[i]) * e8m0(scales[i / 32]),
        FloatMode::Nvfp4 => e2m1(field(codes, 4, i)) * e4m3(scales[i / 16]),
    }
}

/// `code · scale`, with one scale for each tile of the matrix.
fn fp8(packed: &Fp8, row: usize, out: &mut [f32]) {
    let (columns, width) = (out.len(), packed.tile_columns);
    let first_tile = (packed.rows_above + row) / packed.tile_rows * columns.div_ceil(width);
    for (tile, out) in out.chunks_mut(width).enumerate() {
        let scale = float(packed.precision, &packed.scales, first_tile + tile);
        fill(out, |i| e4m3(packed.codes[row * columns + tile * width + i]) * scale);
    }
}

/// `(code − zero point) · scale`, with one zero point and one scale for each group.
fn integers(packed: &Integers, row: usize, out: &mut [f32]) {
    let groups = (0..packed.groups()).map(|group| (packed.zero_point(row, group), packed.scale(row, group)));
    let groups = Vec::from_iter(groups);
    fill(out, |column| {
        let (zero_point, scale) = groups[packed.group_of(column)];
        (packed.code(row, column) - zero_point) as f32 * scale
    });
}

/// `code · scale`, once the global scale has been applied to the scale.
fn nvfp4(Nvfp4 { codes, scales, global, divides }: &Nvfp4, i: usize) -> f32 {
    let scale = e4m3(scales[i / 16]);
    e2m1(field(codes, 4, i)) * if *divides { scale / global } else { scale * global }
}

/// As [`fill`], in runs of a fixed length. The compiler then sees which terms a run's values share.
fn fill_block(out: &mut [f32], value: impl Fn(usize) -> f32) {
    for (run, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        fill(out, |i| value(16 * run + i));
    }
}

fn ggml_block(format: Ggml, block: &[u8], out: &mut [f32]) {
    let codebook = format.codebook();
    match format {
        Ggml::Q4_0 => fill_block(out, ggml::q4_0(block)),
        Ggml::Q4_1 => fill_block(out, ggml::q4_1(block)),
        Ggml::Q5_0 => fill_block(out, ggml::q5_0(block)),
        Ggml::Q5_1 => fill_block(out, ggml::q5_1(block)),
        Ggml::Q8_0 => fill_block(out, ggml::q8_0(block)),
        Ggml::Q2_K => fill_block(out, ggml::q2_k(block)),
        Ggml::Q3_K => fill_block(out, ggml::q3_k(block)),
        Ggml::Q4_K => fill_block(out, ggml::q4_k(block)),
        Ggml::Q5_K => fill_block(out, ggml::q5_k(block)),
        Ggml::Q6_K => fill_block(out, ggml::q6_k(block)),
        Ggml::TQ1_0 => fill_block(out, ggml::tq1_0(block)),
        Ggml::TQ2_0 => fill_block(out, ggml::tq2_0(block)),
        Ggml::Q1_0 => fill_block(out, ggml::q1_0(block)),
        Ggml::Q2_0 => fill_block(out, ggml::q2_0(block)),
        Ggml::MXFP4 => fill_block(out, ggml::mxfp4(block)),
        Ggml::NVFP4 => fill_block(out, ggml::nvfp4(block)),
        Ggml::IQ1_S => fill_block(out, iq::iq1_s(block, codebook)),
        Ggml::IQ1_M => fill_block(out, iq::iq1_m(block, codebook)),
        Ggml::IQ2_XXS => fill_block(out, iq::iq2_xxs(block, codebook)),
        Ggml::IQ2_XS => fill_block(out, iq::iq2_xs(block, codebook)),
        Ggml::IQ2_S => fill_block(out, iq::iq2_s(block, codebook)),
        Ggml::IQ3_XXS => fill_block(out, iq::iq3_xxs(block, codebook)),
        Ggml::IQ3_S => fill_block(out, iq::iq3_s(block, codebook)),
        Ggml::IQ4_NL => fill_block(out, iq::iq4_nl(block, codebook)),
        Ggml::IQ4_XS => fill_block(out, iq::iq4_xs(block, codebook)),
    }
}
