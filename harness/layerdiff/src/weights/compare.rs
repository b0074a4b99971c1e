//! Tells quantization noise from a mistake in a conversion.

use std::collections::BTreeMap;

use layerdiff_core::{Encoding, Precision, Weight};
use layerdiff_judge::{Cause, Fault, Gap};
use layerdiff_trace::split_layer;
use ndarray::{ArrayView1, ArrayView2, Axis, Zip, s};
use rayon::prelude::*;

use super::contents::{self, Item, Matrix};
use super::{Weights, WeightsReport, WeightsRun, blocks, fault};
use crate::report::Evidence;
use crate::wording::number;
use crate::{Error, Progress};

/// Unrelated or reordered weights are √2 apart, and even one bit a value keeps them closer than this.
const UNRELATED: f64 = 0.95;
/// Two bits a value leave less noise than this.
const MAX_NOISE: f64 = 0.6;
/// GGUF stores settings in f32, and some are derived from others.
const SETTING_ERROR: f64 = 1e-5;
/// Vocabularies are padded to a multiple of this.
const PADDING: usize = 64;
/// The most rows and columns on which mistakes are tried. No head is longer.
const CORNER: usize = 512;

impl Weights {
    /// Holds the weights and settings of `other` against those of `model`.
    pub fn compare(&self, model: &str, other: &str, progress: Progress) -> Result<WeightsReport, Error> {
        const UNSHARED: &str =
            "only one checkpoint has it; check that the conversion is meant to add or drop it";
        let [first, second] = contents::of_both([model, other])?;
        let mut second = BTreeMap::from_iter(second);
        let (mut evidence, mut figures) = (Evidence::default(), WeightsRun::default());
        // For each kind of matrix, whether it has unexplained noise in every layer.
        let mut is_always_noisy = BTreeMap::new();
        for (index, (name, item)) in first.iter().enumerate() {
            progress(index + 1, first.len());
            let outcome = match (item, second.remove(name)) {
                (Item::Setting(a), Some(Item::Setting(b))) => {
                    let cause = || vec![Cause::new("changed-setting", "a setting was changed or lost")];
                    evidence
                        .faults
                        .extend(changed_setting(a, &b).map(|text| fault(other, name, text, cause())));
                    continue;
                }
                (Item::Matrix(a), Some(Item::Matrix(b))) => {
                    let limit = most_noise(a) + most_noise(&b);
                    let outcome = if let Some(rows) = unpadded_rows(name, a, &b) {
                        evidence
                            .warnings
                            .push(format!("{name}: only one has padding after row {}", rows - 1));
                        difference(&a.first_rows(rows), &b.first_rows(rows), limit)
                    } else {
                        difference(a, &b, limit)
                    };
                    let is_noisy =
                        [a, &b].iter().all(|matrix| matches!(matrix.weight.format(), Encoding::Dense(..)))
                            && outcome.as_ref().is_err_and(|difference| difference.is_noise);
                    *is_always_noisy.entry(kind_of(name)).or_insert(true) &= is_noisy;
                    outcome
                }
                (Item::Vector(a), Some(Item::Vector(b))) => {
                    difference(a, &b, 2.0 * Precision::Bf16.unit_roundoff())
                }
                _ => {
                    evidence.gaps.push(Gap::at(name, UNSHARED));
                    continue;
                }
            };
            evidence.judged += 1;
            evidence.coverage.layers.extend(split_layer(name).map(|(_, layer, _)| layer));
            match outcome {
                Ok(noise) if figures.largest_noise.as_ref().is_some_and(|(largest, _)| *largest >= noise) => {
                }
                Ok(noise) => figures.largest_noise = Some((noise, name.clone())),
                Err(Difference { text, causes, .. }) => {
                    evidence.faults.push(fault(other, name, text, causes))
                }
            }
        }
        evidence.gaps.extend(second.keys().map(|name| Gap::at(name, UNSHARED)));
        doubt_even_noise(&mut evidence.faults, &is_always_noisy);
        Ok(self.report(&[model, other], evidence, figures))
    }
}

/// A tensor's name without the numbers of its layer and its expert.
fn kind_of(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

/// Weights that were quantized and then dequantized are dense, and still have the noise of their format. That shows
/// in every layer, whereas damage does not.
fn doubt_even_noise(faults: &mut [Fault], is_always_noisy: &BTreeMap<String, bool>) {
    const DOUBT: &str = "this matrix has noise in every layer, as after quantizing and dequantizing or a fine-tune; \
                         compare with the quantized checkpoint itself";
    let is_noisy = |fault: &Fault| is_always_noisy.get(&kind_of(&fault.tap)) == Some(&true);
    if faults.iter().filter(|fault| is_noisy(fault) && fault.layer.is_some()).count() > 1 {
        faults
            .iter_mut()
            .filter(|fault| is_noisy(fault))
            .for_each(|fault| fault.doubt = Some(DOUBT.to_owned()));
    }
}

/// How a tensor differs by more than its format explains.
struct Difference {
    text: String,
    causes: Vec<Cause>,
    /// Whether it is spread as quantization noise is, and no larger than that of two bits.
    is_noise: bool,
}

/// The rows of the shorter matrix, if both have one a token and the longer is only padded, as Gemma 3's is until
/// llama.cpp's converter trims it.
fn unpadded_rows(name: &str, a: &Matrix, b: &Matrix) -> Option<usize> {
    let (fewer, more) = (a.weight.rows().min(b.weight.rows()), a.weight.rows().max(b.weight.rows()));
    let is_padded = more.is_multiple_of(PADDING) && (1..=PADDING).contains(&(more - fewer));
    (is_padded && ["model.embed_tokens", "lm_head"].contains(&name)).then_some(fewer)
}

fn changed_setting(a: &[f64], b: &[f64]) -> Option<String> {
    match a.iter().zip(b).rfind(|(a, b)| (*a - *b).abs() > SETTING_ERROR * a.abs()) {
        Some((&a, &b)) => Some(format!("{} became {}", number(a), number(b))),
        None => (a.len() != b.len()).then(|| format!("{} values became {}", a.len(), b.len())),
    }
}

/// The largest relative error that storing a matrix in this format explains.
fn most_noise(matrix: &Matrix) -> f64 {
    matrix.weight.sources().iter().map(most_noise_of_format).fold(0.0, f64::max)
}

fn most_noise_of_format(weight: &Weight) -> f64 {
    let bits = match weight.encoding() {
        Encoding::Dense(precision, _) => return 2.0 * precision.unit_roundoff(),
        Encoding::Affine(affine) => affine.bits as f64,
        Encoding::Ggml(format, _) => format.kind().bits(),
        Encoding::Microscaled(packed) if packed.mode.bits() == 4 => 4.0,
        // E4M3 has three bits of fraction, whatever its range.
        Encoding::Microscaled(_) | Encoding::Fp8(_) => 6.0,
    };
    // Half a step is 2⁻ᵇⁱᵗˢ of a group's largest value, which is at most √128 times the group's RMS.
    128_f64.sqrt() * (-bits).exp2()
}

/// Σa², Σab and Σ(b − a)².
#[derive(Clone, Copy, Default)]
struct Sums(f64, f64, f64);

impl Sums {
    fn of(a: ArrayView1<f32>, b: ArrayView1<f32>) -> Self {
        Zip::from(a).and(b).fold(Self::default(), |sums, &a, &b| {
            let (a, b) = (f64::from(a), f64::from(b));
            sums.plus(Self(a * a, a * b, (b - a).powi(2)))
        })
    }

    fn by_row(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Vec<Self> {
        a.outer_iter().zip(b.outer_iter()).map(|(a, b)| Self::of(a, b)).collect()
    }

    fn plus(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1, self.2 + other.2)
    }

    fn total(rows: &[Self]) -> Self {
        rows.iter().copied().fold(Self::default(), Self::plus)
    }

    /// Infinite if a value is NaN.
    fn relative_error(self) -> f64 {
        if self.2 == 0.0 { 0.0 } else { (self.2 / self.0).sqrt().min(f64::INFINITY) }
    }
}

/// The relative difference if it is noise, which `limit` bounds.
fn difference(a: &Matrix, b: &Matrix, limit: f64) -> Result<f64, Difference> {
    let (shape, limit) =
        (|matrix: &Matrix| [matrix.weight.rows(), matrix.weight.columns()], limit.min(UNRELATED));
    let fault = |text: String| Difference { text, causes: causes(a, b, limit), is_noise: false };
    if shape(a) != shape(b) {
        return Err(fault(format!("its shape {:?} became {:?}", shape(a), shape(b))));
    }
    let (left, right) = (blocks(&a.weight), blocks(&b.weight));
    let rows: Vec<Sums> = (0..left.len())
        .into_par_iter()
        .flat_map_iter(|block| {
            let first = block * left[0].rows();
            Sums::by_row(a.values(&left[block], first).view(), b.values(&right[block], first).view())
        })
        .collect();
    let total = Sums::total(&rows);
    let (error, slope) = (total.relative_error(), total.1 / total.0);
    // Clipping shrinks values, but by less than the noise that it adds.
    let scatter = (error * error - (slope - 1.0).powi(2)).max(0.0).sqrt();
    let is_scaled = rows.len() * a.weight.columns() >= 64
        && (slope - 1.0).abs() > 1.5 * scatter + Precision::Bf16.unit_roundoff();
    // A faint row may drown in the noise of the scale that it shares.
    let is_wrong = |row: &Sums| {
        row.0 * 4.0 * rows.len() as f64 > total.0 && row.relative_error() > UNRELATED.max(3.0 * error)
    };
    if error > limit || is_scaled {
        let mut fault = fault(format!("differs by {:.2}%, which its format does not explain", 100.0 * error));
        if fault.causes.is_empty() && is_scaled && scatter < limit.min(slope.abs() / 2.0) {
            fault.causes.push(Cause {
                value: Some(slope),
                ..Cause::new("scaled", format!("multiplied by {}", number(slope)))
            });
        }
        fault.is_noise =
            fault.causes.is_empty() && !is_scaled && error < MAX_NOISE && !rows.iter().any(is_wrong);
        Err(fault)
    } else if let Some(first) = rows.iter().position(is_wrong) {
        let count = rows.iter().filter(|row| is_wrong(row)).count();
        Err(fault(format!("rows that hold other values: {count}, from row {first}")))
    } else {
        Ok(error)
    }
}

/// The known mistakes that turn a corner of `a` into that of `b`.
fn causes(a: &Matrix, b: &Matrix, limit: f64) -> Vec<Cause> {
    let [a, b] =
        [a, b].map(|matrix| matrix.values(&matrix.weight.block(0, matrix.weight.rows().min(CORNER)), 0));
    let [a, b] = [&a, &b].map(|values| values.slice(s![.., ..values.ncols().min(CORNER)]));
    let fits = |made: ArrayView2<f32>, b: ArrayView2<f32>| {
        let error = |from: ArrayView2<f32>| Sums::total(&Sums::by_row(from, b)).relative_error();
        made.dim() == b.dim()
            && error(made) <= limit
            && (a.ncols() != b.ncols() || error(made) < error(a) / 1.5)
    };
    let is_permuted = |head: usize| {
        let interleaved: Vec<usize> = (0..head).map(|row| row % 2 * head / 2 + row / 2).collect();
        let split: Vec<usize> = (0..head).map(|row| row % (head / 2) * 2 + row / (head / 2)).collect();
        [interleaved, split]
            .iter()
            .any(|order| fits(a.select(Axis(0), order).view(), b.slice(s![..head, ..])))
    };
    let mut heads = (4..=a.nrows().min(b.nrows())).step_by(2);
    let known = [
        (fits(a.t(), b), "transposed", "the matrix is transposed"),
        (
            fits((&a + 1.0).view(), b),
            "norm-one-added",
            "1 was added to the weights, as when 1 + w is applied twice",
        ),
        (
            fits((&a - 1.0).view(), b),
            "norm-one-missing",
            "the weights are 1 too small, as when 1 + w is never applied",
        ),
        (
            heads.any(is_permuted),
            "qk-permutation",
            "each head's rows are reordered for RoPE's other pairing, once too often or too seldom",
        ),
    ];
    known.into_iter().filter(|(fits, ..)| *fits).map(|(_, id, text)| Cause::new(id, text)).collect()
}
