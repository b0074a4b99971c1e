//! Formats whose codes are 4-bit or 8-bit floats, in ggml, in MLX and in FP8 checkpoints.

use layerdiff_core::{Fp8, Microscaled, Nvfp4};

use crate::fast::level::SimdLevel;
use crate::fast::scalars::{EACH_BYTE, float_at, minifloat, u64_at};
use crate::fast::vector::{Floats, VectorAt};

/// The value of each code, times `factor`, plus `zero`.
const fn table<const EXPONENT: u32, const MANTISSA: u32, const CODES: usize>(
    factor: f32,
    zero: f32,
) -> [f32; CODES] {
    let (mut all, mut code) = ([0.0; CODES], 0);
    while code < CODES {
        all[code] = factor * minifloat::<EXPONENT, MANTISSA>(code as u16) + zero;
        code += 1;
    }
    all
}

const E2M1: [f32; 16] = table::<2, 1, 16>(1.0, -0.0);
/// ggml keeps E2M1 doubled as integers, which have no negative zero, and halves the scale.
const DOUBLED: [f32; 16] = table::<2, 1, 16>(2.0, 0.0);

/// The same as [`minifloat`] with a NaN, in fewer vector instructions.
#[inline(always)]
fn e4m3(code: u8) -> f32 {
    let magnitude = u32::from(code & 0x7F);
    // Read as if it had a leading 1, a subnormal code is half its value plus 2⁻⁷.
    let normal = f32::from_bits((magnitude << 20) + (120 << 23));
    let subnormal = 2.0 * normal - 1.0 / 64.0;
    let value = if subnormal < normal { subnormal } else { normal };
    if magnitude == 0x7F { f32::NAN } else { f32::from_bits(u32::from(code & 0x80) << 24 | value.to_bits()) }
}

/// 2 to the power of `code` − 127.
#[inline(always)]
fn e8m0(code: u8) -> f32 {
    if code == 0xFF { f32::NAN } else { f32::from_bits((u32::from(code) << 23).max(1 << 22)) }
}

#[inline(always)]
pub fn mxfp4<S: SimdLevel>(block: &[u8; 17], at: VectorAt<S>) -> Floats<S> {
    // Halved, even the code of NaN is a number.
    let half_scale = block[0].checked_sub(1).map_or(e8m0(0) / 2.0, e8m0);
    at.runs::<4, 16>(&block[1..]).among(&DOUBLED) * half_scale
}

#[inline(always)]
pub fn nvfp4<S: SimdLevel>(block: &[u8; 36], at: VectorAt<S>) -> Floats<S> {
    const HALVED: [f32; 128] = table::<4, 3, 128>(0.5, 0.0);
    let (scale, word) = (block[at.index / 16], u64_at(block, 4 + at.index / 16 * 8));
    // The scale has no sign, and ggml reads NaN as zero.
    let half_scale = HALVED[if scale == 0x7F { 0 } else { usize::from(scale & 0x7F) }];
    at.octets(|octet| word >> (octet % 2 * 4) & (15 * EACH_BYTE)).among(&DOUBLED) * half_scale
}

/// In MLX a byte holds two neighbours.
#[inline(always)]
pub fn mlx_mxfp4<S: SimdLevel>(codes: &[u8; 16], at: VectorAt<S>, scale: u8) -> Floats<S> {
    at.stream::<4>(codes).among(&E2M1) * e8m0(scale)
}

#[inline(always)]
pub fn e4m3_scale(scale: u8) -> f32 {
    const SCALES: [f32; 256] = {
        let mut all = table::<4, 3, 256>(1.0, -0.0);
        (all[0x7F], all[0xFF]) = (f32::NAN, f32::NAN);
        all
    };
    SCALES[usize::from(scale)]
}

#[inline(always)]
pub fn nvfp4_scale(packed: &Nvfp4, group: usize) -> f32 {
    let scale = e4m3_scale(packed.scales[group]);
    if packed.divides { scale / packed.global } else { scale * packed.global }
}

/// A group of NVFP4 outside ggml, where a byte holds two neighbours.
#[inline(always)]
pub fn fp4<S: SimdLevel>(codes: &[u8; 8], at: VectorAt<S>, scale: f32) -> Floats<S> {
    at.stream::<4>(codes).among(&E2M1) * scale
}

#[inline(always)]
pub fn mxfp8_row(packed: &Microscaled, row: usize, out: &mut [f32]) {
    let groups = packed.codes[row * out.len()..]
        .as_chunks::<32>()
        .0
        .iter()
        .zip(&packed.scales[row * out.len() / 32..]);
    for (out, (codes, &scale)) in out.as_chunks_mut::<32>().0.iter_mut().zip(groups) {
        for i in 0..32 {
            out[i] = e4m3(codes[i]) * e8m0(scale);
        }
        // LLVM would otherwise vectorise across groups, with slow gathers and scatters.
        std::hint::black_box(());
    }
}

#[inline(always)]
pub fn fp8_row(packed: &Fp8, row: usize, out: &mut [f32]) {
    let scales = &packed.scales[packed.scales_of(row, 1, out.len())];
    let codes = packed.codes[row * out.len()..].chunks(packed.tile_columns);
    for (tile, (out, codes)) in out.chunks_mut(packed.tile_columns).zip(codes).enumerate() {
        let scale = float_at(packed.precision, scales, tile);
        for (out, &code) in out.iter_mut().zip(codes) {
            *out = e4m3(code) * scale;
        }
    }
}
