//! ggml's formats that have no codebook. Each function takes a block, and gives its value `i`.
//!
//! `d` is the block's f16 scale, as in ggml. `low` and `high` hold the low and the high bits of codes that are split.

use super::numbers::{e2m1, f16, field, interleaved, parts, small_float, two_to_the};

pub fn q4_0(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [d, codes] = parts(block, [2, 16]);
    let d = f16(d);
    move |i| d * (f32::from(interleaved(codes, 4, 16, i)) - 8.0)
}

pub fn q4_1(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [d, minimum, codes] = parts(block, [2, 2, 16]);
    let (d, minimum) = (f16(d), f16(minimum));
    move |i| d * f32::from(interleaved(codes, 4, 16, i)) + minimum
}

pub fn q5_0(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [d, high, low] = parts(block, [2, 4, 16]);
    let d = f16(d);
    move |i| d * (f32::from(interleaved(low, 4, 16, i) + 16 * field(high, 1, i)) - 16.0)
}

pub fn q5_1(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [d, minimum, high, low] = parts(block, [2, 2, 4, 16]);
    let (d, minimum) = (f16(d), f16(minimum));
    move |i| d * f32::from(interleaved(low, 4, 16, i) + 16 * field(high, 1, i)) + minimum
}

pub fn q8_0(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [d, codes] = parts(block, [2, 32]);
    let d = f16(d);
    move |i| d * f32::from(codes[i].cast_signed())
}

/// Each 16 values have a byte, whose nibbles are their scale and their minimum.
pub fn q2_k(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [groups, codes, d, d_minimum] = parts(block, [16, 64, 2, 2]);
    let (d, d_minimum) = (f16(d), f16(d_minimum));
    move |i| {
        let (scale, minimum) = (f32::from(groups[i / 16] % 16), f32::from(groups[i / 16] / 16));
        d * scale * f32::from(interleaved(codes, 2, 32, i)) - d_minimum * minimum
    }
}

/// Each 16 values have a scale of 6 bits, which counts from −32.
pub fn q3_k(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [high, low, scales_low, scales_high, d] = parts(block, [32, 64, 8, 4, 2]);
    let scales: [f32; 16] = std::array::from_fn(|group| {
        let scale = interleaved(scales_low, 4, 8, group) + 16 * interleaved(scales_high, 2, 4, group);
        f16(d) * (f32::from(scale) - 32.0)
    });
    move |i| scales[i / 16] * (f32::from(interleaved(low, 2, 32, i) + 4 * interleaved(high, 1, 32, i)) - 4.0)
}

/// The scale and the minimum of each 32 values, from the first 16 bytes of a Q4_K or Q5_K block. Each has 6 bits. Those
/// of groups 0 to 3 are the low bits of a byte. Groups 4 to 7 take a nibble, under the two top bits of those bytes.
fn scales_and_minimums(head: &[u8]) -> [(f32, f32); 8] {
    let [d, d_minimum, scales, minimums, nibbles] = parts(head, [2, 2, 4, 4, 4]);
    std::array::from_fn(|group| {
        let j = group % 4;
        let (scale, minimum) = if group < 4 {
            (scales[j] % 64, minimums[j] % 64)
        } else {
            (nibbles[j] % 16 + 16 * (scales[j] / 64), nibbles[j] / 16 + 16 * (minimums[j] / 64))
        };
        (f16(d) * f32::from(scale), f16(d_minimum) * f32::from(minimum))
    })
}

pub fn q4_k(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [head, codes] = parts(block, [16, 128]);
    let groups = scales_and_minimums(head);
    move |i| {
        let (scale, minimum) = groups[i / 32];
        scale * f32::from(interleaved(codes, 4, 32, i)) - minimum
    }
}

pub fn q5_k(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [head, high, low] = parts(block, [16, 32, 128]);
    let groups = scales_and_minimums(head);
    move |i| {
        let (scale, minimum) = groups[i / 32];
        scale * f32::from(interleaved(low, 4, 32, i) + 16 * interleaved(high, 1, 32, i)) - minimum
    }
}

/// Each 16 values have a signed byte as their scale.
pub fn q6_k(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [low, high, scales, d] = parts(block, [128, 64, 16, 2]);
    let d = f16(d);
    move |i| {
        let code = interleaved(low, 4, 64, i) + 16 * interleaved(high, 2, 32, i);
        d * f32::from(scales[i / 16].cast_signed()) * (f32::from(code) - 32.0)
    }
}

/// A byte is a fraction of 256, whose first digits in base 3 are codes. The first digits of a run of bytes come first,
/// then their second digits, and so on. The first two runs have five digits in a byte, and the last has four.
pub fn tq1_0(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [first, second, third, d] = parts(block, [32, 16, 4, 2]);
    let d = f16(d);
    move |i| {
        let (byte, digit) = match i {
            ..160 => (first[i % 32], i / 32),
            160..240 => (second[i % 16], (i - 160) / 16),
            _ => (third[i % 4], (i - 240) / 4),
        };
        let code = u16::from(byte) * [3, 9, 27, 81, 243][digit] / 256 % 3;
        d * (f32::from(code) - 1.0)
    }
}

pub fn tq2_0(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [codes, d] = parts(block, [64, 2]);
    let d = f16(d);
    move |i| d * (f32::from(interleaved(codes, 2, 32, i)) - 1.0)
}

pub fn q1_0(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [d, codes] = parts(block, [2, 16]);
    let d = f16(d);
    move |i| d * (2.0 * f32::from(field(codes, 1, i)) - 1.0)
}

pub fn q2_0(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [d, codes] = parts(block, [2, 16]);
    let d = f16(d);
    move |i| d * (f32::from(field(codes, 2, i)) - 1.0)
}

/// ggml's E2M1 has no negative zero.
fn fp4(code: u8) -> f32 {
    if code == 8 { 0.0 } else { e2m1(code) }
}

/// The scale is a power of two. It has no NaN, so it may be too large for an f32.
pub fn mxfp4(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [exponent, codes] = parts(block, [1, 16]);
    let scale = two_to_the(i32::from(exponent[0]) - 127);
    move |i| (scale * f64::from(fp4(interleaved(codes, 4, 16, i)))) as f32
}

/// Each 16 values have an E4M3 scale. Its sign bit is ignored, and 0x7F stands for zero.
pub fn nvfp4(block: &[u8]) -> impl Fn(usize) -> f32 {
    let [scales, codes] = parts(block, [4, 32]);
    let scales: [f32; 4] = std::array::from_fn(|group| match scales[group] {
        0x7F => 0.0,
        scale => small_float(scale.into(), 4, 3).abs(),
    });
    move |i| scales[i / 16] * fp4(interleaved(codes, 4, 8, i))
}
