//! Each backend's affine decoder against a formula, the reference's decoder and MLX.

use std::cell::RefCell;

use layerdiff::ndarray::ArcArray2;
use layerdiff::{
    Affine, AnyBackend, Backend, Candidate, Encoding, Matmul, Op, Precision, TrialResult, Trials, Weight,
    dequantize,
};
use layerdiff_core::TensorFile;
use proptest::collection::vec;
use proptest::prelude::{Just, Strategy, any, prop_oneof};
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

use crate::case::{Case, Draw, affine_formats, steps_of};
use crate::files::{self, Outcome};

/// For each format and property.
const CASES: u32 = 4;

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    trials.for_each(backends, "dequant::embed_agrees_with_formula_and_cpu", |backend| {
        for_all_weights(backend, |backend, weight| {
            let terms = Term::all(weight);
            let formula = terms.iter().map(|term| term.code.mul_add(term.scale, term.bias));
            let got = decode(backend, weight)?;
            agree(backend, weight, &got, formula, "the formula")?;
            agree(backend, weight, &got, dequantize(weight), "the cpu decoder")
        })
    });
    trials.for_each(backends, "dequant::fused_matmul_agrees_with_unfused", |backend| {
        for_all_weights(backend, fused_agrees_with_unfused)
    });
    trials.for_each(backends, "dequant::embed_agrees_with_mlx", agrees_with_mlx);
}

/// Scales or biases of either sign: ordinary, subnormal in `precision`, and zero.
fn factor(precision: Precision) -> impl Strategy<Value = f32> {
    let size = prop_oneof![
        6 => (-12.0_f32..4.0).prop_map(f32::exp2),
        2 => (0.01_f32..1.0).prop_map(move |share| share * precision.tiny() as f32),
        1 => Just(0.0),
    ];
    (size, any::<bool>()).prop_map(|(size, is_negative)| if is_negative { -size } else { size })
}

fn weights(bits: usize, group: usize, precision: Precision) -> impl Strategy<Value = Weight> {
    (1_usize..10, 1_usize..5).prop_flat_map(move |(rows, groups)| {
        let factors = || vec(factor(precision), rows * groups).prop_map(move |all| precision.encode(&all));
        let codes = vec(any::<u8>(), rows * groups * group * bits / 8);
        (factors(), factors(), codes).prop_map(move |(scales, biases, codes)| {
            let [scales, biases, codes] = [scales, biases, codes].map(Into::into);
            let affine = Affine { bits, group, codes, scales, biases, precision };
            Weight::new("drawn", rows, groups * group, Encoding::Affine(affine)).expect("the bytes fit")
        })
    })
}

fn for_all_weights(
    backend: &mut AnyBackend,
    property: fn(&mut AnyBackend, &Weight) -> TrialResult,
) -> TrialResult {
    (0..).zip(affine_formats()).try_for_each(|(seed, (bits, group, precision))| {
        holds(backend, seed, &weights(bits, group, precision), property)
    })
}

/// Tries `property` on a few of `weights`, and shrinks the first that fails.
pub fn holds(
    backend: &mut AnyBackend,
    seed: u64,
    weights: &impl Strategy<Value = Weight>,
    property: fn(&mut AnyBackend, &Weight) -> TrialResult,
) -> TrialResult {
    let backend = RefCell::new(backend);
    let mut runner = TestRunner::new(Config {
        cases: CASES,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    });
    Ok(runner.run(weights, |weight| {
        property(&mut backend.borrow_mut(), &weight).map_err(|error| TestCaseError::fail(error.to_string()))
    })?)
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
    Draw::new(Precision::F32).case(Op::Embed(weight.clone()), steps_of(&[weight.rows()]), &[]).run(backend)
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

/// Both results must pass as the product with the decoded matrix, and the fused one as itself.
pub fn fused_agrees_with_unfused(backend: &mut AnyBackend, weight: &Weight) -> TrialResult {
    let decoded = Precision::F32.encode(&Vec::from_iter(decode(backend, weight)?));
    let dense = Encoding::Dense(Precision::F32, decoded.into());
    let matmul = |weight| Op::Matmul(Matmul { weight, bias: None });
    let fused =
        Draw::new(Precision::F32).case(matmul(weight.clone()), steps_of(&[1, 3]), &[weight.columns()]);
    let unfused =
        Case { op: matmul(Weight::new("decoded", weight.rows(), weight.columns(), dense)?), ..fused.clone() };
    let product = fused.run(&mut *backend)?;
    fused.judge(&product)?;
    unfused.judge(&product)?;
    unfused.judge(&unfused.run(backend)?)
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
