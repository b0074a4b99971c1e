//! The tuned decoder of each weight format.

mod biases;
pub(super) mod blocks;
mod bnb;
mod floats;
mod integers;
mod iq;
mod k;
mod legacy;
mod ternary;
mod walk;

pub use biases::group_biases;
use blocks::{BlockDecoder, WithDecoder, with_decoder};
use layerdiff_core::{Encoding, Weight};
use ndarray::Array2;

use super::level::{SimdLevel, WithLevel, dispatch};
use crate::simd::vectorised;

/// Every value of a matrix, with the bits of [`reference::dequantize`](crate::reference::dequantize).
pub fn dequantize(weight: &Weight) -> Array2<f32> {
    let weight = &*weight.row_major();
    let mut values = Array2::zeros((weight.rows(), weight.columns()));
    let mut decoder = RowDecoder::until(weight, weight.rows());
    for (row, mut out) in values.outer_iter_mut().enumerate() {
        decoder.fill(row, out.as_slice_mut().expect("a new array is contiguous"));
    }
    values
}

/// Fills `out`, which is as long as a row.
pub fn dequantize_row(weight: &Weight, row: usize, out: &mut [f32]) {
    if weight.is_transposed() {
        return dequantize_row(&weight.row_range(row, 1).row_major(), 0, out);
    }
    RowDecoder::until(weight, row + 1).fill(row, out);
}

/// Decodes consecutive rows of a matrix. Where those share cache lines, it reads ahead.
pub(super) struct RowDecoder<'a> {
    weight: &'a Weight,
    end: usize,
    /// Which of the weight's sources the `strands` are from.
    source: usize,
    strands: integers::Strands,
}

impl<'a> RowDecoder<'a> {
    /// For the rows before `end` of a [row-major](Weight::row_major) matrix.
    pub fn until(weight: &'a Weight, end: usize) -> Self {
        Self { weight, end, source: 0, strands: Default::default() }
    }

    /// Fills `out`, which is as long as a row.
    pub fn fill(&mut self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.weight.columns(), "the length of a row");
        let (rows_ahead, (source, row)) = (self.end - row, self.weight.place_of(row));
        let weight = &self.weight.sources()[source];
        if with_decoder(weight, DecodeRow { row, out }) {
            return;
        } else if let Encoding::Bnb4(packed) = weight.encoding() {
            return dispatch(bnb::Bnb4Row { packed, row, out });
        }
        if source != self.source {
            (self.source, self.strands) = (source, Default::default());
        }
        // Everything below is inlined, so that it gets the SIMD level chosen here.
        vectorised(
            #[inline(always)]
            || match weight.encoding() {
                Encoding::Dense(precision, values) => {
                    precision.decode_into(&values[row * out.len() * precision.size()..], out);
                }
                Encoding::Microscaled(packed) => floats::mxfp8_row(packed, row, out),
                Encoding::Fp8(packed) => floats::fp8_row(packed, row, out),
                Encoding::Integers(packed) => integers::row(packed, row, rows_ahead, &mut self.strands, out),
                Encoding::Affine(_) | Encoding::Ggml(..) | Encoding::Nvfp4(_) | Encoding::Bnb4(_) => {
                    unreachable!("these were decoded above")
                }
            },
        );
    }
}

struct DecodeRow<'a> {
    row: usize,
    out: &'a mut [f32],
}

impl WithDecoder for DecodeRow<'_> {
    fn with(self, decoder: impl BlockDecoder) {
        dispatch((self, decoder));
    }
}

impl<D: BlockDecoder> WithLevel for (DecodeRow<'_>, D) {
    #[inline(always)]
    fn with<S: SimdLevel>(self, simd: S) {
        let (DecodeRow { row, out }, decoder) = self;
        let (blocks, vectors) = (out.len() / D::VALUES, D::VALUES / S::F32_LANES);
        let out = S::as_mut_simd_f32s(out).0;
        decoder.rows(
            simd,
            ([row * blocks], blocks),
            #[inline(always)]
            |at, values| out[at.block * vectors..][..vectors][at.vector] = values,
        );
    }
}
