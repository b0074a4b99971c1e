//! The reference's decoder of each weight format.

mod biases;
mod floats;
mod iq;
mod k;
mod legacy;
pub(crate) mod streamed;
mod ternary;

pub use biases::group_biases;
use layerdiff_core::{Encoding, Precision, Weight};
use ndarray::Array2;
use pulp::bytemuck::pod_read_unaligned;
use streamed::{Stream, WithStream, stream};

use crate::fast::widen::{Widen, WithWiden, dispatch};
use crate::simd::vectorised;

/// Every value of a matrix.
pub fn dequantize(weight: &Weight) -> Array2<f32> {
    let mut values = Array2::zeros((weight.rows(), weight.columns()));
    for (row, mut out) in values.outer_iter_mut().enumerate() {
        dequantize_row(weight, row, out.as_slice_mut().expect("a new array is contiguous"));
    }
    values
}

/// Fills `out`, which is as long as a row.
pub fn dequantize_row(weight: &Weight, row: usize, out: &mut [f32]) {
    let (source, row) = weight.place_of(row);
    let weight = &weight.sources()[source];
    if stream(weight, Row { row, out }) {
        return;
    }
    // Everything below is inlined, so that it gets the SIMD level chosen here.
    vectorised(
        #[inline(always)]
        || decode_row(weight, row, out),
    );
}

struct Row<'a> {
    row: usize,
    out: &'a mut [f32],
}

impl WithStream for Row<'_> {
    fn with(self, stream: impl Stream) {
        dispatch((self, stream));
    }
}

impl<F: Stream> WithWiden for (Row<'_>, F) {
    #[inline(always)]
    fn with<S: Widen>(self, simd: S) {
        let (Row { row, out }, stream) = self;
        let first = row * (out.len() / F::VALUES);
        for (block, out) in S::as_mut_simd_f32s(out).0.chunks_exact_mut(F::VALUES / S::F32_LANES).enumerate()
        {
            stream.block(
                simd,
                first + block,
                #[inline(always)]
                |vector, values| out[vector] = values,
            );
        }
    }
}

/// For the formats that are not streamed.
#[inline(always)]
fn decode_row(weight: &Weight, row: usize, out: &mut [f32]) {
    match weight.encoding() {
        Encoding::Dense(precision, values) => {
            precision.decode_into(&values[row * out.len() * precision.size()..], out);
        }
        Encoding::Microscaled(packed) => floats::mxfp8_row(packed, row, out),
        Encoding::Fp8(packed) => floats::fp8_row(packed, row, out),
        Encoding::Affine(_) | Encoding::Ggml(..) => unreachable!("these are streamed"),
    }
}

/// A 1 in each byte.
const EACH_BYTE: u64 = u64::MAX / 255;

#[inline(always)]
pub(crate) fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(pod_read_unaligned(&bytes[at..at + 4]))
}

#[inline(always)]
fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(pod_read_unaligned(&bytes[at..at + 8]))
}

#[inline(always)]
pub(crate) fn f16_at(bytes: &[u8], at: usize) -> f32 {
    floats::f16(u16_at(bytes, at))
}

/// One of a sequence of scales or biases.
#[inline(always)]
fn factor(precision: Precision, bytes: &[u8], index: usize) -> f32 {
    match precision {
        Precision::F32 => f32::from_bits(u32_at(bytes, 4 * index)),
        Precision::F16 => f16_at(bytes, 2 * index),
        Precision::Bf16 => f32::from_bits(u32::from(u16_at(bytes, 2 * index)) << 16),
    }
}
