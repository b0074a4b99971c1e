//! Each backend's affine decoder against a formula, the reference's decoder and MLX.

use std::cell::RefCell;

use layerdiff::ndarray::ArcArray2;
use layerdiff::reference::dequantize;
use layerdiff::suite::{WeightFormat, WeightRange};
use layerdiff::{
    Affine, AnyBackend, Backend, Candidate, Encoding, Op, OpRun, Precision, TrialResult, Trials, Weight,
    run_op,
};
use layerdiff_model::TensorFile;
use proptest::prelude::{Strategy, any};
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

use crate::case::steps_at;
use crate::files::{self, Outcome};

/// For each format, size of group or tile, and type of scale.
const CASES: u32 = 4;

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    trials.for_each(backends, "dequant::embed_agrees_with_formula_and_cpu", |backend| {
        Affine::BITS.into_iter().try_for_each(|bits| {
            holds(backend, WeightFormat::Affine { bits }, |backend, weight| {
                let terms = Term::all(weight);
                let formula = terms.iter().map(|term| term.code.mul_add(term.scale, term.bias));
                let got = decode(backend, weight)?;
                agree(backend, weight, &got, formula, "the formula")?;
                agree(backend, weight, &got, dequantize(weight), "the reference")
            })
        })
    });
    trials.for_each(backends, "dequant::embed_agrees_with_mlx", agrees_with_mlx);
}

/// Every code width, group size and type of scale.
fn affine_formats() -> impl Iterator<Item = (usize, usize, Precision)> {
    let with_groups = |bits| Affine::GROUPS.map(|group| (bits, group));
    let with_scales = |(bits, group)| Precision::ALL.map(|scales| (bits, group, scales));
    Affine::BITS.into_iter().flat_map(with_groups).flat_map(with_scales)
}

/// Tries `property` on a few matrices of any bytes, and shrinks the first that fails.
pub fn holds(
    backend: &mut AnyBackend,
    format: WeightFormat,
    property: fn(&mut AnyBackend, &Weight) -> TrialResult,
) -> TrialResult {
    let backend = RefCell::new(backend);
    (0..format.variants()).try_for_each(|variant| {
        let config = Config {
            cases: CASES,
            rng_seed: RngSeed::Fixed(variant as u64),
            failure_persistence: None,
            max_shrink_iters: 200,
            ..Config::default()
        };
        let draw = |(shape, seed)| format.draw(shape, variant, WeightRange::Any, seed);
        let weights = ((1_usize..10, 1_usize..600), any::<u64>()).prop_map(draw);
        Ok(TestRunner::new(config).run(&weights, |weight| {
            property(&mut backend.borrow_mut(), &weight)
                .map_err(|error| TestCaseError::fail(error.to_string()))
        })?)
    })
}

/// What one value is made of.
#[derive(Debug)]
struct Term {
    code: f32,
    scale: f32,
    bias: f32,
    stored: Precision,
}

impl Term {
    /// Reads the codes one bit at a time, which no decoder under test does.
    fn all(weight: &Weight) -> Vec<Self> {
        let Encoding::Affine(Affine { bits, group, codes, scales, biases, precision }) = weight.encoding()
        else {
            panic!("{weight:?} is not packed");
        };
        let (scales, biases) = (precision.decode(scales), precision.decode(biases));
        let bit = |index: usize| f32::from((codes[index / 8] >> (index % 8)) & 1);
        let term = |index: usize| Self {
            code: (0..*bits).rev().fold(0.0, |code, place| 2.0 * code + bit(index * bits + place)),
            scale: scales[index / group],
            bias: biases[index / group],
            stored: *precision,
        };
        (0..weight.rows() * weight.columns()).map(term).collect()
    }

    /// How far apart two right decoders can be.
    fn latitude(&self, may_flush: bool) -> f64 {
        let product = f64::from(self.code) * f64::from(self.scale);
        let (fused, unfused) = (self.code.mul_add(self.scale, self.bias), self.code * self.scale + self.bias);
        // A code times a 16-bit scale is exact in f32, so only the sum rounds. With an f32 scale, a fused
        // decoder rounds the sum, and an unfused one the product and then its own sum.
        let roundings = [product, fused.into(), unfused.into()].map(|value| Precision::F32.half_ulp(value));
        let rounding = if self.stored == Precision::F32 { roundings.iter().sum() } else { 0.0 };
        // Flushing a subnormal loses all of it, and the rest may then round the other way.
        let lost = [(self.scale, self.code), (self.bias, 1.0), (fused, 1.0)]
            .map(|(value, times)| if value.is_subnormal() { f64::from(value.abs() * times) } else { 0.0 });
        let lost: f64 = lost.iter().sum();
        rounding + if may_flush && lost > 0.0 { lost + 2.0 * roundings[1] } else { 0.0 }
    }
}

/// Every row of `weight`, through the backend's embedding kernel.
pub fn decode(backend: &mut AnyBackend, weight: &Weight) -> Outcome<ArcArray2<f32>> {
    let (op, schedule) = (Op::Embed(weight.clone()), steps_at([(0, weight.rows())]));
    Ok(run_op(backend, &OpRun { op: &op, schedule: &schedule, inputs: &[], precision: Precision::F32 })?)
}

fn agree(
    backend: &AnyBackend,
    weight: &Weight,
    got: &ArcArray2<f32>,
    expected: impl IntoIterator<Item = f32>,
    source: &str,
) -> TrialResult {
    // WGSL lets a device flush f32 subnormals. Those of f16 are normal in f32, and must survive.
    let may_flush = backend.describe().name == "wgpu";
    let expected = Vec::from_iter(expected);
    assert_eq!(got.len(), expected.len());
    for (((at, &got), expected), term) in got.indexed_iter().zip(expected).zip(Term::all(weight)) {
        if got.is_nan() || (f64::from(got) - f64::from(expected)).abs() > term.latitude(may_flush) {
            let found = format!("{got:e} at {at:?}, and {source} gives {expected:e} for {term:?}");
            return Err(format!("embed of {weight:?} gives {found}").into());
        }
    }
    Ok(())
}

fn agrees_with_mlx(backend: &mut AnyBackend) -> TrialResult {
    let tensors = TensorFile::open(&files::root().join("fixtures/dequant/mlx-affine.safetensors"))?.tensors;
    assert_eq!(tensors.len(), 4 * affine_formats().count(), "every vector in the file is tested");
    for (bits, group, precision) in affine_formats() {
        let name = format!("b{bits}-g{group}-{precision}");
        let part = |part: &str| &tensors[&format!("{name}.{part}")];
        let [codes, scales, biases] = ["weight", "scales", "biases"].map(|each| part(each).bytes.clone());
        let (affine, values) = (Affine { bits, group, codes, scales, biases, precision }, part("values"));
        let weight = Weight::new(&name, values.shape[0], values.shape[1], Encoding::Affine(affine))?;
        let got = decode(backend, &weight)?;
        agree(backend, &weight, &got, Precision::F32.decode(&values.bytes), "MLX")?;
    }
    Ok(())
}
