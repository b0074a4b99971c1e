//! Mistakes in decoding weights, in a matmul or in an embedding.

use layerdiff_core::{
    Affine, Bnb4, Bytes, Encoding, FloatMode, Ggml, IntegerLayout, Integers, Microscaled, Nvfp4, Precision,
    Weight,
};
use layerdiff_cpu::fast::dequantize;
use ndarray::{Array2, Axis};

use super::libraries::{integers, of_parts};
use super::misreading::{decode_as, decoded_by};
use crate::ops::shared::{Mistake, Site, values};

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new(
        "dequant-nibble-order",
        "the two nibbles of each byte are swapped; the low one comes first, except in bitsandbytes",
    )
    .gives(|site, _| {
        reordered(site, |weight, i| Some(i ^ nibble_distance(weight)?)).or_else(|| {
            decoded_by(site, |weight| {
                let Encoding::Bnb4(packed) = weight.encoding() else { return None };
                let codes = packed.codes.iter().map(|byte| byte.rotate_left(4)).collect();
                decode_as(weight, Encoding::Bnb4(Bnb4 { codes, ..packed.clone() }))
            })
        })
    }),
    Mistake::new("dequant-word-order", "the codes of each word are read from its high end").gives(
        |site, _| {
            reordered(site, |weight, i| {
                let (bits, _) = stream(weight)?;
                32_usize.is_multiple_of(bits).then(|| i ^ (32 / bits - 1))
            })
        },
    ),
    Mistake::new(
        "dequant-split-nibbles",
        "a byte is read as values j and j + 16, as in ggml, not 2j and 2j + 1",
    )
    .gives(|site, _| {
        reordered(site, |weight, i| {
            matches!(stream(weight)?, (4, 32..)).then_some(i / 32 * 32 + i % 16 * 2 + i % 32 / 16)
        })
    }),
    Mistake::new(
        "dequant-adjacent-nibbles",
        "a byte is read as values 2j and 2j + 1; in ggml its nibbles are half a group apart",
    )
    .gives(|site, _| {
        reordered(site, |weight, i| {
            let half = nibble_distance(weight).filter(|&distance| distance > 1)?;
            let within = i % (2 * half);
            Some(i - within + within / 2 + within % 2 * half)
        })
    }),
    Mistake::new("dequant-raw-scale", "each scale's byte is taken as an integer, not decoded as a float")
        .gives(|site, _| decoded_by(site, with_raw_scales)),
    Mistake::new("dequant-byte-order", "the bytes of each word are read in reverse").gives(|site, _| {
        decoded_by(site, |weight| {
            with_affine(weight, |affine| {
                affine.codes = affine.codes.chunks(4).flat_map(|word| word.iter().rev().copied()).collect()
            })
        })
    }),
    Mistake::new("dequant-bias-ignored", "each group's bias is left out")
        .gives(|site, _| with_formula(site, |code, scale, _, _| code * scale)),
    Mistake::new("dequant-bias-subtracted", "each group's bias is subtracted, not added")
        .gives(|site, _| with_formula(site, |code, scale, bias, _| code * scale - bias)),
    Mistake::new("dequant-bias-as-zero-point", "values are (code − bias) · scale, not code · scale + bias")
        .gives(|site, _| with_formula(site, |code, scale, bias, _| (code - bias) * scale)),
    Mistake::new("dequant-symmetric", "values are (code − midpoint) · scale, as in Q4_0, with no bias")
        .gives(|site, _| with_formula(site, |code, scale, _, midpoint| (code - midpoint) * scale)),
    Mistake::new("dequant-signed-codes", "codes are sign-extended; they are unsigned").gives(|site, _| {
        with_formula(site, |code, scale, bias, midpoint| {
            (if code >= midpoint { code - 2.0 * midpoint } else { code }) * scale + bias
        })
    }),
    Mistake::new("dequant-unsigned-scale", "negative scales lose their sign")
        .gives(|site, _| with_formula(site, |code, scale, bias, _| code * scale.abs() + bias)),
    Mistake::new("dequant-scale-bias-swapped", "scales and biases are swapped")
        .gives(|site, _| with_formula(site, |code, scale, bias, _| code * bias + scale)),
    Mistake::new("dequant-group-size", "each row's scales are taken to cover {} values each")
        .with_values(|_| values([128.0, 64.0]))
        .gives(|site, group| {
            decoded_by(site, |weight| {
                let (affine, assumed) = (affine(weight)?, group.value as usize);
                let columns: Vec<usize> = (0..weight.columns()).map(|i| i / assumed * affine.group).collect();
                let [codes, scales, biases] = parts(weight).filter(|_| assumed > affine.group)?;
                Some(codes * scales.select(Axis(1), &columns) + biases.select(Axis(1), &columns))
            })
        }),
    Mistake::new(
        "dequant-f16-bf16-mixed-up",
        "16-bit weights or scales are read as f16 for bf16, or the reverse",
    )
    .gives(|site, _| {
        let other = |precision| match precision {
            Precision::F32 => None,
            Precision::F16 => Some(Precision::Bf16),
            Precision::Bf16 => Some(Precision::F16),
        };
        decoded_by(site, |weight| match weight.encoding() {
            Encoding::Dense(precision, bytes) => {
                decode_as(weight, Encoding::Dense(other(*precision)?, bytes.clone()))
            }
            Encoding::Integers(packed) => {
                let precision = other(packed.precision)?;
                decode_as(weight, Encoding::Integers(Integers { precision, ..packed.clone() }))
            }
            _ => {
                let precision = other(affine(weight)?.precision)?;
                with_affine(weight, |affine| affine.precision = precision)
            }
        })
    }),
];

fn affine(weight: &Weight) -> Option<&Affine> {
    if let Encoding::Affine(affine) = weight.encoding() { Some(affine) } else { None }
}

/// The bits of a code and the values in a group, for the formats whose codes lie in the values' order, low bits first.
fn stream(weight: &Weight) -> Option<(usize, usize)> {
    match weight.encoding() {
        Encoding::Affine(affine) => Some((affine.bits, affine.group)),
        Encoding::Microscaled(packed) => Some((packed.mode.bits(), packed.mode.group())),
        Encoding::Nvfp4(_) => Some((4, 16)),
        Encoding::Integers(Integers { layout: IntegerLayout::Awq | IntegerLayout::Signed, .. }) => None,
        Encoding::Integers(packed) => Some((packed.bits, packed.group)),
        _ => None,
    }
}

/// How far apart the two values of a byte are, for 4-bit formats in which they share a scale.
fn nibble_distance(weight: &Weight) -> Option<usize> {
    match weight.encoding() {
        Encoding::Ggml(Ggml::Q4_0 | Ggml::Q4_1 | Ggml::IQ4_NL | Ggml::IQ4_XS | Ggml::MXFP4, _) => Some(16),
        Encoding::Ggml(Ggml::NVFP4, _) => Some(8),
        _ => matches!(stream(weight)?, (4, _)).then_some(1),
    }
}

/// Each code times the byte that encodes its scale.
fn with_raw_scales(weight: &Weight) -> Option<Array2<f64>> {
    const E8M0_ONE: u8 = 127;
    const E4M3_ONE: u8 = 0x38;
    let (scales, unscaled) = match weight.encoding() {
        Encoding::Microscaled(packed) => {
            let one = if packed.mode == FloatMode::Nvfp4 { E4M3_ONE } else { E8M0_ONE };
            let scales = vec![one; packed.scales.len()].into();
            (packed.scales.to_vec(), Encoding::Microscaled(Microscaled { scales, ..packed.clone() }))
        }
        Encoding::Nvfp4(packed) => {
            let scales = vec![E4M3_ONE; packed.scales.len()].into();
            (packed.scales.to_vec(), Encoding::Nvfp4(Nvfp4 { scales, ..packed.clone() }))
        }
        Encoding::Ggml(format @ Ggml::MXFP4, blocks) => {
            let mut blocks = blocks.to_vec();
            let scales = blocks.iter_mut().step_by(format.kind().block_bytes);
            let scales = Vec::from_iter(scales.map(|scale| std::mem::replace(scale, E8M0_ONE)));
            (scales, Encoding::Ggml(*format, blocks.into()))
        }
        _ => return None,
    };
    let mut values = decode_as(weight, unscaled)?;
    let group = values.len() / scales.len();
    values.iter_mut().enumerate().for_each(|(i, value)| *value *= f64::from(scales[i / group]));
    Some(values)
}

/// The values of an affine matrix after a `change` to its encoding.
fn with_affine(weight: &Weight, change: impl FnOnce(&mut Affine)) -> Option<Array2<f64>> {
    let mut affine = affine(weight)?.clone();
    change(&mut affine);
    decode_as(weight, Encoding::Affine(affine))
}

/// The code, the scale and the bias of every value.
fn parts(weight: &Weight) -> Option<[Array2<f64>; 3]> {
    let affine = affine(weight)?;
    let groups = affine.scales.len() / affine.precision.size();
    let [zeros, ones] = [0.0, 1.0].map(|value| Bytes::from(affine.precision.encode(&vec![value; groups])));
    let decode = |scales: &Bytes, biases: &Bytes| {
        with_affine(weight, |affine| (affine.scales, affine.biases) = (scales.clone(), biases.clone()))
    };
    Some([decode(&ones, &zeros)?, decode(&zeros, &affine.scales)?, decode(&zeros, &affine.biases)?])
}

/// Value `i` of a row gets the code of the value that `source` gives for the matrix and `i`.
fn reordered(site: &Site, source: fn(&Weight, usize) -> Option<usize>) -> Option<Array2<f64>> {
    decoded_by(site, |weight| {
        let within = |i| source(weight, i).filter(|&column| column < weight.columns());
        let columns: Vec<usize> = (0..weight.columns()).map(within).collect::<Option<_>>()?;
        // Only the codes move, which matters where neighbours are in different groups.
        if let Some(w) = integers(weight) {
            return Some(of_parts(
                weight,
                w,
                |row, i| w.code(row, columns[i]),
                |row, group| w.zero_point(row, group),
            ));
        }
        Some(dequantize(weight).select(Axis(1), &columns).mapv(f64::from))
    })
}

/// `formula` takes a value's code, scale and bias, and the middle of the range of codes.
fn with_formula(site: &Site, formula: fn(f64, f64, f64, f64) -> f64) -> Option<Array2<f64>> {
    decoded_by(site, |weight| {
        let ([codes, scales, biases], midpoint) =
            (parts(weight)?, f64::from(1 << (affine(weight)?.bits - 1)));
        let each = ndarray::Zip::from(&codes).and(&scales).and(&biases);
        Some(each.map_collect(|&code, &scale, &bias| formula(code, scale, bias, midpoint)))
    })
}
