//! The integers and floats that weight formats are made of. All are little-endian.

use crate::Precision;

/// Cuts `bytes` into consecutive parts of these lengths.
#[inline]
pub fn parts<const N: usize>(mut bytes: &[u8], lengths: [usize; N]) -> [&[u8]; N] {
    lengths.map(|length| bytes.split_off(..length).expect("a block holds its parts"))
}

/// Code `i` of a sequence of `bits` bits each, lowest bits first. A code may lie across two bytes.
#[inline]
pub fn field(bytes: &[u8], bits: usize, i: usize) -> u8 {
    let (first, last) = (i * bits, i * bits + bits - 1);
    let pair = u16::from_le_bytes([bytes[first / 8], bytes[last / 8]]);
    (pair >> (first % 8) & ((1 << bits) - 1)) as u8
}

/// Code `i` in ggml's usual order. The lowest `bits` bits of `run` consecutive bytes hold `run` codes, the next bits of
/// the same bytes hold the next `run` codes, and so on. When those bytes are full, the next `run` bytes follow.
#[inline]
pub fn interleaved(bytes: &[u8], bits: usize, run: usize, i: usize) -> u8 {
    let (pass, passes) = (i / run, 8 / bits);
    bytes[pass / passes * run + i % run] >> (pass % passes * bits) & ((1 << bits) - 1)
}

/// Integer `i` of a sequence of u16.
#[inline]
pub fn word16(bytes: &[u8], i: usize) -> u16 {
    u16::from_le_bytes(bytes.as_chunks().0[i])
}

/// Integer `i` of a sequence of u32.
#[inline]
pub fn word32(bytes: &[u8], i: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[i])
}

/// Value `i` of a sequence of floats.
#[inline]
pub fn float(precision: Precision, bytes: &[u8], i: usize) -> f32 {
    match precision {
        Precision::F32 => f32::from_bits(word32(bytes, i)),
        Precision::F16 => binary16(word16(bytes, i)),
        // A bf16 is the upper half of an f32.
        Precision::Bf16 => f32::from_bits(u32::from(word16(bytes, i)) << 16),
    }
}

/// The f16 that `bytes` start with.
#[inline]
pub fn f16(bytes: &[u8]) -> f32 {
    binary16(word16(bytes, 0))
}

/// IEEE's 16-bit float. Its largest exponent stands for infinity, or for NaN if the mantissa is not zero.
#[inline]
pub fn binary16(code: u16) -> f32 {
    let value = small_float(code, 5, 10);
    match code & 0x7FFF {
        ..0x7C00 => value,
        0x7C00 => f32::INFINITY.copysign(value),
        _ => f32::NAN,
    }
}

/// The 4-bit float, which has no infinity or NaN.
#[inline]
pub fn e2m1(code: u8) -> f32 {
    small_float(code.into(), 2, 1)
}

/// The 8-bit float. It has no infinity, and its largest magnitude stands for NaN.
#[inline]
pub fn e4m3(code: u8) -> f32 {
    if code & 0x7F == 0x7F { f32::NAN } else { small_float(code.into(), 4, 3) }
}

/// A power of two, or NaN.
#[inline]
pub fn e8m0(code: u8) -> f32 {
    if code == 0xFF { f32::NAN } else { two_to_the(i32::from(code) - 127) as f32 }
}

/// A sign bit, an exponent and a mantissa. An exponent of zero marks a subnormal, which has no leading 1.
#[inline]
pub fn small_float(code: u16, exponent_bits: u32, mantissa_bits: u32) -> f32 {
    let fraction = f64::from(code % (1 << mantissa_bits)) / f64::from(1 << mantissa_bits);
    let exponent = i32::from(code >> mantissa_bits) % (1 << exponent_bits);
    let bias = (1 << (exponent_bits - 1)) - 1;
    let magnitude = (f64::from(exponent.min(1)) + fraction) * two_to_the(exponent.max(1) - bias);
    let is_negative = code >> (exponent_bits + mantissa_bits) == 1;
    (if is_negative { -magnitude } else { magnitude }) as f32
}

/// Exact, which `powi` does not promise.
#[inline]
pub fn two_to_the(power: i32) -> f64 {
    f64::from_bits(((1023 + power) as u64) << 52)
}
