//! The reference's decoder of each weight format.

mod affine;
mod biases;
mod floats;
mod iq;
mod k;
mod legacy;
pub(crate) mod streamed;
mod ternary;

pub use biases::group_biases;
use layerdiff_core::{Encoding, Ggml, Precision, Weight};
use ndarray::Array2;
use streamed::{Stream, WithStream, stream};

use crate::simd::vectorised;
use crate::widen::{Widen, WithWiden, dispatch};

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

#[inline(always)]
fn decode_row(weight: &Weight, row: usize, out: &mut [f32]) {
    match weight.encoding() {
        Encoding::Dense(precision, values) => {
            precision.decode_into(&values[row * out.len() * precision.size()..], out);
        }
        Encoding::Affine(packed) => affine::row(packed, row, out),
        Encoding::Ggml(format, blocks) => {
            ggml_row(*format, &blocks[row * (blocks.len() / weight.rows())..], out)
        }
        Encoding::Microscaled(packed) => floats::microscaled_row(packed, row, out),
        Encoding::Fp8(packed) => floats::fp8_row(packed, row, out),
    }
}

#[inline(always)]
fn ggml_row(format: Ggml, blocks: &[u8], out: &mut [f32]) {
    // A decoder's signature gives the size of its block. Passed as a value, it would not always be inlined.
    macro_rules! each_block {
        ($decode:path $(, $codebook:ident)?) => {
            for (block, out) in blocks.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                $decode(block, $($codebook,)? out);
                // LLVM would otherwise vectorise across blocks, with slow gathers and scatters.
                std::hint::black_box(());
            }
        };
    }
    let codebook = format.codebook();
    match format {
        Ggml::Q4_0 | Ggml::Q8_0 | Ggml::Q4_K | Ggml::Q6_K => unreachable!("these are streamed"),
        Ggml::Q4_1 => each_block!(legacy::q4_1),
        Ggml::Q5_0 => each_block!(legacy::q5_0),
        Ggml::Q5_1 => each_block!(legacy::q5_1),
        Ggml::Q2_K => each_block!(k::q2_k),
        Ggml::Q3_K => each_block!(k::q3_k),
        Ggml::Q5_K => each_block!(k::q5_k),
        Ggml::IQ1_S => each_block!(iq::iq1_s, codebook),
        Ggml::IQ1_M => each_block!(iq::iq1_m, codebook),
        Ggml::IQ2_XXS => each_block!(iq::iq2_xxs, codebook),
        Ggml::IQ2_XS => each_block!(iq::iq2_xs, codebook),
        Ggml::IQ2_S => each_block!(iq::iq2_s, codebook),
        Ggml::IQ3_XXS => each_block!(iq::iq3_xxs, codebook),
        Ggml::IQ3_S => each_block!(iq::iq3_s, codebook),
        Ggml::IQ4_NL => each_block!(iq::iq4_nl, codebook),
        Ggml::IQ4_XS => each_block!(iq::iq4_xs, codebook),
        Ggml::TQ1_0 => each_block!(ternary::tq1_0),
        Ggml::TQ2_0 => each_block!(ternary::tq2_0),
        Ggml::MXFP4 => each_block!(floats::mxfp4),
        Ggml::NVFP4 => each_block!(floats::nvfp4),
    }
}

#[inline(always)]
pub(crate) fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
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

/// Gives each code its `value` under the factor of its group. There is one of `factors` for each 16 or 32.
#[inline(always)]
fn in_groups<const N: usize, Code: Copy, Factor: Copy>(
    codes: &[Code; N],
    factors: &[Factor],
    out: &mut [f32; N],
    value: impl Fn(Code, Factor) -> f32,
) {
    let size = N / factors.len();
    // LLVM would unroll a loop over 16 and vectorise across groups, with slow gathers and scatters.
    for (run, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let (first, second) = (factors[32 * run / size], factors[(32 * run + 16) / size]);
        let codes = &codes.as_chunks::<32>().0[run];
        for i in 0..32 {
            out[i] = value(codes[i], if i < 16 { first } else { second });
        }
    }
}

/// The first `N` codes of `BITS` bits, packed as ggml packs them: the lowest bits of a run of `RUN` bytes
/// hold `RUN` consecutive codes, the next bits of the same bytes hold the next `RUN`, and so on.
#[inline(always)]
fn unpack<const N: usize, const BITS: usize, const RUN: usize>(bytes: &[u8]) -> [u8; N] {
    let (mut codes, runs) = ([0; N], bytes[..N * BITS / 8].as_chunks::<RUN>().0);
    for (index, codes) in codes.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        let (run, shift) = (runs[index * BITS / 8], index * BITS % 8);
        for i in 0..RUN {
            codes[i] = run[i] >> shift & ((1 << BITS) - 1);
        }
    }
    codes
}
