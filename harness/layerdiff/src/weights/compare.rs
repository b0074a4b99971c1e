//! Holds the tensors and settings of a conversion against those of its original.

use std::collections::BTreeMap;

use layerdiff_core::{Encoding, Precision};
use layerdiff_model::layer_of;
use layerdiff_report::wording::number;
use layerdiff_report::{Cause, Evidence, Fault, Gap};
use serde_json::Value;

use super::contents::{self, Item, Matrix};
use super::difference::{Difference, Noise, difference};
use super::{UNDECODABLE, Weights, WeightsReport, WeightsRun, fault, kind_of};
use crate::{Error, Progress};

/// GGUF stores settings in f32, and some are derived from others.
const SETTING_ERROR: f64 = 1e-5;
/// Vocabularies are padded to a multiple of this.
const PADDING: usize = 64;
/// With fewer tokens than this for each row that was trimmed, those rows may be tokens too.
const TOKENS_PER_PADDING: usize = 1000;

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
                    evidence.faults.extend(changed_setting(other, name, a, &b));
                    continue;
                }
                (Item::Stated(a), b) => {
                    let b = if let Some(Item::Stated(b)) = &b { Some(b) } else { None };
                    compare_stated(other, name, a, b, &mut evidence);
                    continue;
                }
                (Item::Undecodable, _) | (_, Some(Item::Undecodable)) => {
                    evidence.gaps.push(Gap::at(name, UNDECODABLE));
                    continue;
                }
                (Item::Matrix(a), Some(Item::Matrix(b))) => {
                    let noise = Noise::of([a, &b]);
                    let outcome = if let Some(rows) = unpadded_rows(name, a, &b) {
                        if a.weight.rows().abs_diff(b.weight.rows()) <= rows / TOKENS_PER_PADDING {
                            evidence
                                .warnings
                                .push(format!("{name}: only one has padding after row {}", rows - 1));
                        } else {
                            let reason =
                                format!("only one has rows past {}; check that no token uses them", rows - 1);
                            evidence.gaps.push(Gap::at(name, reason));
                        }
                        difference(&a.first_rows(rows), &b.first_rows(rows), noise)
                    } else {
                        difference(a, &b, noise)
                    };
                    let is_noisy =
                        [a, &b].iter().all(|matrix| matches!(matrix.weight.format(), Encoding::Dense(..)))
                            && outcome.as_ref().is_err_and(|difference| difference.is_noise);
                    *is_always_noisy.entry(kind_of(name)).or_insert(true) &= is_noisy;
                    outcome
                }
                (Item::Vector(a), Some(Item::Vector(b))) => difference(
                    a,
                    &b,
                    Noise { rounding: 2.0 * Precision::Bf16.unit_roundoff(), ..Noise::default() },
                ),
                _ => {
                    evidence.gaps.push(Gap::at(name, UNSHARED));
                    continue;
                }
            };
            evidence.judged += 1;
            evidence.coverage.layers.extend(layer_of(name));
            match outcome {
                Ok(noise) if figures.largest_noise.as_ref().is_some_and(|(largest, _)| *largest >= noise) => {
                }
                Ok(noise) => figures.largest_noise = Some((noise, name.clone())),
                Err(Difference { text, causes, is_possible, .. }) => {
                    let doubt = is_possible.then(|| {
                        "a quantizer that tunes the weights can do this; check how it was made".to_owned()
                    });
                    evidence.faults.push(Fault { doubt, ..fault(other, name, text, causes) })
                }
            }
        }
        for (name, item) in &second {
            match item {
                Item::Stated(value) => compare_stated(other, name, value, None, &mut evidence),
                _ => evidence.gaps.push(Gap::at(name, UNSHARED)),
            }
        }
        doubt_even_noise(&mut evidence.faults, &is_always_noisy);
        Ok(self.report(&[model, other], evidence, figures))
    }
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

/// The rows of the shorter matrix, if both have one a token and the longer is only padded, as Gemma 3's is until
/// llama.cpp's converter trims it.
fn unpadded_rows(name: &str, a: &Matrix, b: &Matrix) -> Option<usize> {
    let (fewer, more) = (a.weight.rows().min(b.weight.rows()), a.weight.rows().max(b.weight.rows()));
    let is_padded = more.is_multiple_of(PADDING) && (1..=PADDING).contains(&(more - fewer));
    (is_padded && ["model.embed_tokens", "lm_head"].contains(&name)).then_some(fewer)
}

/// Compares what two configs state for `key`, where no graph says what it means.
fn compare_stated(model: &str, key: &str, a: &Value, b: Option<&Value>, evidence: &mut Evidence) {
    const CONSTANTS: [&str; 9] =
        ["eps", "rope", "rotary", "window", "scal", "cap", "mult", "head", "per_tok"];
    let is_constant = CONSTANTS.iter().any(|word| key.contains(word));
    let reason = match (b, a.as_f64().zip(b.and_then(Value::as_f64))) {
        (_, Some((a, b))) if is_constant => {
            return evidence.faults.extend(changed_setting(model, key, &[a], &[b]));
        }
        (_, Some((a, b))) if a == b => return,
        (Some(b), _) if a != b => {
            "the configs give it different values; check that the model does not read it"
        }
        (None, _) if is_constant => "only one config states it; check that it is the model's default",
        _ => return,
    };
    evidence.gaps.push(Gap::at(key, reason));
}

fn changed_setting(model: &str, name: &str, a: &[f64], b: &[f64]) -> Option<Fault> {
    let text = match a.iter().zip(b).rfind(|(a, b)| (*a - *b).abs() > SETTING_ERROR * a.abs()) {
        Some((&a, &b)) => format!("{} became {}", number(a), number(b)),
        None => (a.len() != b.len()).then(|| format!("{} values became {}", a.len(), b.len()))?,
    };
    Some(fault(model, name, text, vec![Cause::new("changed-setting", "a setting was changed or lost")]))
}
