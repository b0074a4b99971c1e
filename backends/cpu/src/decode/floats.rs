//! Formats whose codes are 4-bit or 8-bit floats, in ggml, in MLX and in FP8 checkpoints.

use layerdiff_core::{FloatMode, Fp8, Microscaled};

use super::{factor, in_groups, unpack};

/// A float of a sign, `EXPONENT` bits and `MANTISSA` bits that has subnormals, but no infinity or NaN.
#[inline(always)]
const fn minifloat<const EXPONENT: u32, const MANTISSA: u32>(code: u16) -> f32 {
    let (width, bias) = (EXPONENT + MANTISSA, (1 << (EXPONENT - 1)) - 1);
    let (sign, magnitude) = ((code as u32) >> width << 31, code as u32 & ((1 << width) - 1));
    let normal = f32::from_bits((magnitude << (23 - MANTISSA)) + ((127 - bias) << 23));
    let subnormal = magnitude as i32 as f32 / (1 << (bias + MANTISSA - 1)) as f32;
    f32::from_bits(sign | if magnitude >> MANTISSA == 0 { subnormal } else { normal }.to_bits())
}

/// Most blocks have an f16 scale, and converting one takes as long as decoding the block.
#[inline(always)]
pub fn f16(code: u16) -> f32 {
    static ALL: [f32; 1 << 16] = {
        let (mut all, mut code) = ([0.0; 1 << 16], 0);
        while code < all.len() {
            let finite = minifloat::<5, 10>(code as u16).to_bits();
            all[code] = f32::from_bits(if code & 0x7C00 == 0x7C00 { finite | 0xFF << 23 } else { finite });
            code += 1;
        }
        all
    };
    ALL[usize::from(code)]
}

#[inline(always)]
fn e2m1(code: u8) -> f32 {
    minifloat::<2, 1>(code.into())
}

#[inline(always)]
fn e4m3(code: u8) -> f32 {
    if code & 0x7F == 0x7F { f32::NAN } else { minifloat::<4, 3>(code.into()) }
}

/// 2 to the power of `code` − 127.
#[inline(always)]
fn e8m0(code: u8) -> f32 {
    if code == 0xFF { f32::NAN } else { f32::from_bits((u32::from(code) << 23).max(1 << 22)) }
}

/// ggml keeps E2M1 doubled as integers, which have no negative zero, and halves the scale.
#[inline(always)]
fn doubled(code: u8, half_scale: f32) -> f32 {
    half_scale * (2.0 * e2m1(code) + 0.0)
}

#[inline(always)]
pub fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    // Halved, even the code of NaN is a number.
    let half_scale = block[0].checked_sub(1).map_or(e8m0(0) / 2.0, e8m0);
    in_groups(&unpack::<32, 4, 16>(&block[1..]), &[half_scale], out, doubled);
}

#[inline(always)]
pub fn nvfp4(block: &[u8; 36], out: &mut [f32; 64]) {
    let (codes, mut half_scales) = (unpack::<64, 4, 8>(&block[4..]), [0.0; 4]);
    for (half_scale, &code) in half_scales.iter_mut().zip(block) {
        // The scale has no sign, and ggml reads NaN as zero.
        *half_scale = if code == 0x7F { 0.0 } else { minifloat::<4, 3>(u16::from(code & 0x7F)) / 2.0 };
    }
    in_groups(&codes, &half_scales, out, doubled);
}

#[inline(always)]
pub fn microscaled_row(packed: &Microscaled, row: usize, out: &mut [f32]) {
    let codes = &packed.codes[row * out.len() * packed.mode.bits() / 8..];
    let scales = &packed.scales[row * out.len() / packed.mode.group()..];
    if packed.mode == FloatMode::Mxfp8 {
        for (out, &code) in out.iter_mut().zip(codes) {
            *out = e4m3(code);
        }
    } else {
        // In MLX a byte holds two neighbours.
        for (pair, &byte) in out.as_chunks_mut().0.iter_mut().zip(codes) {
            *pair = [e2m1(byte & 15), e2m1(byte >> 4)];
        }
    }
    let (runs, rest) = out.as_chunks_mut::<32>();
    for (run, out) in runs.iter_mut().enumerate() {
        let scales = match packed.mode {
            FloatMode::Mxfp4 | FloatMode::Mxfp8 => [e8m0(scales[run]); 2],
            FloatMode::Nvfp4 => [e4m3(scales[2 * run]), e4m3(scales[2 * run + 1])],
        };
        in_groups(&{ *out }, &scales, out, |value, scale| value * scale);
    }
    // Only nvfp4 can end in a group of 16.
    for value in rest {
        *value *= e4m3(scales[2 * runs.len()]);
    }
}

#[inline(always)]
pub fn fp8_row(packed: &Fp8, row: usize, out: &mut [f32]) {
    let scales = &packed.scales[packed.scales_of(row, 1, out.len())];
    let codes = packed.codes[row * out.len()..].chunks(packed.tile_columns);
    for (tile, (out, codes)) in out.chunks_mut(packed.tile_columns).zip(codes).enumerate() {
        let scale = factor(packed.precision, scales, tile);
        for (out, &code) in out.iter_mut().zip(codes) {
            *out = e4m3(code) * scale;
        }
    }
}
