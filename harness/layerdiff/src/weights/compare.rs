//! Holds the tensors and settings of a conversion against those of its original.

use std::collections::BTreeMap;

use layerdiff_core::{Encoding, Precision, Weight};
use layerdiff_model::layer_of;
use layerdiff_report::wording::number;
use layerdiff_report::{Cause, Evidence, Fault, Gap};
use serde_json::Value;

use super::contents::Parameter::{self, Matrix, Setting, Stated, Tensor, Undecodable, Vector};
use super::contents::{self, ScaledWeight};
use super::difference::{Difference, FormatNoise, difference};
use super::{UNDECODABLE, Weights, WeightsReport, WeightsRun, fault, kind_of};
use crate::{Error, Progress};

/// GGUF stores settings in f32, and some are derived from others.
const SETTING_ERROR: f64 = 1e-5;
/// Vocabularies are padded to a multiple of this.
const PADDING: usize = 64;
/// With fewer tokens than this for each row that was trimmed, those rows may be tokens too.
const TOKENS_PER_PADDING: usize = 1000;
/// Parts of the keys in a config whose values are constants of the arithmetic.
const CONSTANTS: [&str; 9] = ["eps", "rope", "rotary", "window", "scal", "cap", "mult", "head", "per_tok"];

const UNSHARED: &str = "only one checkpoint has it; check that the conversion is meant to add or drop it";
const IN_A_GAP: &str =
    "the graph has a gap here, whose weights it does not name; compare them without --graph";
const STATED_APART: &str = "the configs give it different values; check that the model does not read it";
const STATED_ONCE: &str = "only one config states it; check that it is the model's default";
const TUNED: &str = "a quantizer that tunes the weights can do this; check how it was made";
const SMOOTHED: &str = "AWQ and SmoothQuant move a factor for each channel between a norm or a matrix and the next \
                        matrices; check that the model was quantized so, and verify a trace of it";
const TURNED: &str = "the quantizer holds it transposed, which is right if the original is [inputs, outputs]; \
                      pass --graph to tell";
const EVEN_NOISE: &str = "this matrix has noise in every layer, as after quantizing and dequantizing or a \
                          fine-tune; compare with the quantized checkpoint itself";

impl Weights {
    /// Holds the weights and settings of `other` against those of `model`.
    pub fn compare(&self, model: &str, other: &str, progress: Progress) -> Result<WeightsReport, Error> {
        let ([first, second], gaps) = contents::of_both([model, other], self.graph.as_deref())?;
        let (mut second, mut comparer) =
            (BTreeMap::from_iter(second), Comparer { other, ..Comparer::default() });
        gaps.iter().for_each(|name| comparer.gap(name, IN_A_GAP));
        for (index, (name, parameter)) in first.iter().enumerate() {
            progress(index + 1, first.len());
            comparer.add(name, parameter, second.remove(name).as_ref());
        }
        for (name, parameter) in &second {
            match parameter {
                Stated(value) => comparer.stated(name, value, None),
                _ => comparer.gap(name, UNSHARED),
            }
        }
        comparer.doubt_even_noise();
        comparer.doubt_smoothing();
        Ok(self.report(&[model, other], comparer.evidence, comparer.figures))
    }
}

/// Collects how the parameters `b` of the `other` checkpoint differ from the original's `a`.
#[derive(Default)]
struct Comparer<'a> {
    other: &'a str,
    evidence: Evidence,
    figures: WeightsRun,
    /// For each kind of matrix, whether it has unexplained noise in every layer.
    is_always_noisy: BTreeMap<String, bool>,
    /// Whether any matrix is in a format whose quantizers may rescale channels first.
    may_be_smoothed: bool,
    /// The faults in layers that a factor for each channel explains, each with whether one factor serves all channels.
    rescaled: Vec<(usize, bool)>,
}

impl Comparer<'_> {
    fn add(&mut self, name: &str, a: &Parameter, b: Option<&Parameter>) {
        match (a, b) {
            (Setting(a), Some(Setting(b))) => self.settings(name, a, b),
            (Stated(a), Some(Stated(b))) => self.stated(name, a, Some(b)),
            (Stated(a), _) => self.stated(name, a, None),
            (Undecodable, _) | (_, Some(Undecodable)) => self.gap(name, UNDECODABLE),
            (Tensor(a), Some(Tensor(b))) if is_turned_by_quantizer(a, b) => self.gap(name, TURNED),
            (Matrix(a), Some(Matrix(b))) | (Tensor(a), Some(Tensor(b))) => self.matrices(name, a, b),
            (Vector(a), Some(Vector(b))) => {
                self.count(name, difference(a, b, FormatNoise::of_type(Precision::Bf16)))
            }
            _ => self.gap(name, UNSHARED),
        }
    }

    fn gap(&mut self, name: &str, reason: impl Into<String>) {
        self.evidence.gaps.push(Gap::at(name, reason));
    }

    fn matrices(&mut self, name: &str, a: &ScaledWeight, b: &ScaledWeight) {
        let noise = FormatNoise::of([a, b]);
        let outcome = if let Some(rows) = unpadded_rows(name, a, b) {
            let last = rows - 1;
            if a.weight.rows().abs_diff(b.weight.rows()) <= rows / TOKENS_PER_PADDING {
                self.evidence.warnings.push(format!("{name}: only one has padding after row {last}"));
            } else {
                self.gap(name, format!("only one has rows past {last}; check that no token uses them"));
            }
            difference(&a.first_rows(rows), &b.first_rows(rows), noise)
        } else {
            difference(a, b, noise)
        };
        let is_dense = [a, b].iter().all(|matrix| matches!(matrix.weight.format(), Encoding::Dense(..)));
        let is_of_smoother =
            |source: &Weight| matches!(source.format(), Encoding::Integers(_) | Encoding::Nvfp4(_));
        self.may_be_smoothed |= [a, b].iter().any(|matrix| is_of_smoother(&matrix.weight.sources()[0]));
        let is_noisy = is_dense && outcome.as_ref().is_err_and(|difference| difference.is_noise);
        *self.is_always_noisy.entry(kind_of(name)).or_insert(true) &= is_noisy;
        self.count(name, outcome);
    }

    /// Counts a tensor, with the noise that it has or with how it differs by more than that.
    fn count(&mut self, name: &str, outcome: Result<f64, Difference>) {
        self.evidence.judged += 1;
        self.evidence.coverage.layers.extend(layer_of(name));
        match outcome {
            Ok(noise) if self.figures.largest_noise.as_ref().is_some_and(|(most, _)| *most >= noise) => {}
            Ok(noise) => self.figures.largest_noise = Some((noise, name.to_owned())),
            Err(Difference { text, causes, error, is_possible, is_rescaled, .. }) => {
                // Only the cause of a uniform factor has a value.
                if is_rescaled && layer_of(name).is_some() && causes.iter().all(|cause| cause.value.is_some())
                {
                    self.rescaled.push((self.evidence.faults.len(), !causes.is_empty()));
                }
                let doubt = is_possible.then(|| TUNED.to_owned());
                self.evidence.faults.push(Fault { doubt, error, ..fault(self.other, name, text, causes) });
            }
        }
    }

    /// Compares what two configs state for `key`, where no graph says what it means.
    fn stated(&mut self, key: &str, a: &Value, b: Option<&Value>) {
        let is_constant = CONSTANTS.iter().any(|word| key.contains(word));
        match (b, a.as_f64().zip(b.and_then(Value::as_f64))) {
            (_, Some((a, b))) if is_constant => self.settings(key, &[a], &[b]),
            (_, Some((a, b))) if a == b => {}
            (Some(b), _) if a != b => self.gap(key, STATED_APART),
            (None, _) if is_constant => self.gap(key, STATED_ONCE),
            _ => {}
        }
    }

    fn settings(&mut self, name: &str, a: &[f64], b: &[f64]) {
        let text = match a.iter().zip(b).rfind(|(a, b)| (*a - *b).abs() > SETTING_ERROR * a.abs()) {
            Some((&a, &b)) => format!("{} became {}", number(a), number(b)),
            None if a.len() != b.len() => format!("{} values became {}", a.len(), b.len()),
            None => return,
        };
        let cause = Cause::new("changed-setting", "a setting was changed or lost");
        self.evidence.faults.push(fault(self.other, name, text, vec![cause]));
    }

    /// Rescaled channels are no mistake where a quantizer moves factors between tensors. If every factor is uniform, it is
    /// rather a scale that was lost.
    fn doubt_smoothing(&mut self) {
        if self.may_be_smoothed && self.rescaled.iter().any(|&(_, is_uniform)| !is_uniform) {
            self.rescaled
                .iter()
                .for_each(|&(index, _)| self.evidence.faults[index].doubt = Some(SMOOTHED.to_owned()));
        }
    }

    /// Weights that were quantized and then dequantized are dense, and still have the noise of their format. That
    /// shows in every layer, whereas damage does not.
    fn doubt_even_noise(&mut self) {
        let is_noisy = |fault: &&mut Fault| self.is_always_noisy.get(&kind_of(&fault.tap)) == Some(&true);
        let noisy = Vec::from_iter(self.evidence.faults.iter_mut().filter(is_noisy));
        if noisy.iter().filter(|fault| fault.layer.is_some()).count() > 1 {
            noisy.into_iter().for_each(|fault| fault.doubt = Some(EVEN_NOISE.to_owned()));
        }
    }
}

/// The rows of the shorter matrix, if both have one a token and the longer is only padded, as Gemma 3's is until
/// llama.cpp's converter trims it.
fn unpadded_rows(name: &str, a: &ScaledWeight, b: &ScaledWeight) -> Option<usize> {
    let (fewer, more) = (a.weight.rows().min(b.weight.rows()), a.weight.rows().max(b.weight.rows()));
    let is_padded = more.is_multiple_of(PADDING) && (1..=PADDING).contains(&(more - fewer));
    (is_padded && ["model.embed_tokens", "lm_head"].contains(&name)).then_some(fewer)
}

/// Whether a library has packed the transpose of a dense matrix, as it does with GPT-2's.
fn is_turned_by_quantizer(a: &ScaledWeight, b: &ScaledWeight) -> bool {
    let (dense, packed) = match [a, b].map(|matrix| matrix.weight.format()) {
        [Encoding::Dense(..), Encoding::Integers(_) | Encoding::Bnb4(_)] => (a, b),
        [Encoding::Integers(_) | Encoding::Bnb4(_), Encoding::Dense(..)] => (b, a),
        _ => return false,
    };
    let noise = FormatNoise::of([a, b]);
    (dense.weight.rows(), dense.weight.columns()) == (packed.weight.columns(), packed.weight.rows())
        && difference(a, b, noise).is_err()
        && difference(&dense.transposed(), packed, noise).is_ok()
}
