//! The decoders of every packed format but MLX's affine one, against their publishers and the reference.
//!
//! A value of most of these formats takes one rounding at most, so every backend must give the same one.

use layerdiff::ndarray::{ArcArray2, Array2, ArrayRef2, Axis, s};
use layerdiff::reference::dequantize;
use layerdiff::suite::WeightFormat;
use layerdiff::{AnyBackend, Backend, Candidate, Precision, TrialResult, Trials, Weight};
use layerdiff_core::{Encoding, Fp8, Ggml, Microscaled};
use layerdiff_model::{Stored, StoredTensor, TensorFile};

use crate::dequant::{decode, holds};
use crate::files::{self, Outcome};

/// One of a format's tensors in the fixture.
fn part(format: WeightFormat, name: &str) -> Outcome<StoredTensor> {
    let format = match format {
        WeightFormat::Ggml(format) => format.kind().name,
        WeightFormat::Mlx(mode) => mode.name(),
        _ => "fp8",
    };
    let mut file = TensorFile::open(&files::root().join("fixtures/dequant/blocks.safetensors"))?;
    Ok(file.tensors.remove(&format!("{format}.{name}")).ok_or("the fixture lacks a tensor")?)
}

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    let has_blocks = |format: &_| !matches!(format, WeightFormat::Dense(_) | WeightFormat::Affine { .. });
    // A trial has a device of its own, so one for each format compiles each kernel once.
    for format in WeightFormat::all().filter(has_blocks) {
        trials.for_each(backends, &format!("dequant::{format}"), move |backend| {
            let is_in_blocks =
                matches!(format, WeightFormat::Ggml(_) | WeightFormat::Mlx(_) | WeightFormat::Fp8);
            if is_in_blocks {
                agrees_with_publisher(backend, format)?;
            }
            assert!(agrees_with_libraries(backend, format)? > 0 || is_in_blocks, "no fixture has {format}");
            holds(backend, format, agrees_with_reference)
        });
    }
    trials.add("dequant::codebooks_are_ggufs", || {
        for format in Ggml::ALL.into_iter().filter(|format| format.kind().name.starts_with("IQ")) {
            let expected =
                part(WeightFormat::Ggml(format), "codebook")?.bytes.into_iter().map(u8::cast_signed);
            assert_eq!(format.codebook(), Vec::from_iter(expected), "{format:?}");
        }
        Ok(())
    });
}

fn agrees_with_publisher(backend: &mut AnyBackend, format: WeightFormat) -> TrialResult {
    let (codes, values) = (part(format, "codes")?.bytes, part(format, "values")?);
    let scales = || part(format, "scales").map(|scales| scales.bytes);
    let encoding = match format {
        WeightFormat::Ggml(format) => Encoding::Ggml(format, codes),
        WeightFormat::Mlx(mode) => Encoding::Microscaled(Microscaled { mode, codes, scales: scales()? }),
        _ => {
            let (scales, precision) = (scales()?, Precision::F32);
            Encoding::Fp8(Fp8 { codes, tile_rows: 4, tile_columns: 16, rows_above: 0, scales, precision })
        }
    };
    let weight = Weight::new("published", values.shape[0], values.shape[1], encoding)?;
    let shape = (weight.rows(), weight.columns());
    decodes_to(backend, &weight, &Array2::from_shape_vec(shape, Precision::F32.decode(&values.bytes))?)
}

/// Opens the checkpoints that each library has packed, and gives the number of their weights in this `format`.
fn agrees_with_libraries(backend: &mut AnyBackend, format: WeightFormat) -> Outcome<usize> {
    let mut tested = 0;
    for folder in files::root().join("fixtures/quantized/vectors").read_dir()? {
        let folder = folder?.path();
        let Stored { weights, others, .. } = Stored::open(folder.to_str().ok_or("the path is not UTF-8")?)?;
        let expected = TensorFile::open(&folder.join("values.safetensors"))?.tensors;
        assert_eq!((weights.len(), others), (expected.len(), Vec::new()), "{folder:?}");
        for stored in weights.iter().filter(|stored| WeightFormat::of(&stored.weight) == format) {
            let weight = &stored.weight;
            let values = &expected[weight.name().trim_end_matches(".weight").trim_end_matches("_blocks")];
            assert_eq!(stored.shape, values.shape, "{weight:?}");
            let values = Array2::from_shape_vec(
                (weight.rows(), weight.columns()),
                Precision::F32.decode(&values.bytes),
            )?;
            // Libraries differ in the sign that they give a zero.
            assert_eq!(dequantize(weight), values, "{weight:?}");
            decodes_to(backend, weight, &dequantize(weight))?;
            tested += 1;
        }
    }
    Ok(tested)
}

/// The whole matrix, a part of a part of it, and its rows in reverse.
fn agrees_with_reference(backend: &mut AnyBackend, weight: &Weight) -> TrialResult {
    let (expected, rows) = (dequantize(weight), weight.rows());
    decodes_to(backend, weight, &expected)?;
    let (skipped, left) = (rows / 3, rows - rows / 3 * 2);
    let part = weight.row_range(skipped, rows - skipped).row_range(skipped, left);
    decodes_to(backend, &part, &expected.slice(s![2 * skipped.., ..]))?;
    let reversed = Vec::from_iter((0..rows).rev());
    decodes_to(backend, &weight.gather(&reversed), &expected.select(Axis(0), &reversed))
}

fn decodes_to(backend: &mut AnyBackend, weight: &Weight, expected: &ArrayRef2<f32>) -> TrialResult {
    let (got, name): (ArcArray2<f32>, _) = (decode(backend, weight)?, backend.describe().name);
    // WGSL's division is not exact, and a device may fuse the product and the sum that give a nested scale.
    let has_latitude = match weight.format() {
        Encoding::Nvfp4(packed) => packed.divides && name == "wgpu",
        Encoding::Bnb4(packed) => packed.nested.is_some() && name != "cpu",
        _ => false,
    };
    let agree = |got: f32, expected: f32| match &*name {
        _ if got.is_nan() && expected.is_nan() => true,
        _ if has_latitude && (got - expected).abs() <= 4.0 * f32::EPSILON * expected.abs() => true,
        // Only the reference keeps the sign of a zero.
        "cpu" => got.to_bits() == expected.to_bits(),
        // WGSL leaves arithmetic on infinity and NaN undefined.
        "wgpu" => got == expected || !expected.is_finite(),
        _ => got == expected,
    };
    match got.indexed_iter().find(|&(at, &got)| !agree(got, expected[at])) {
        Some((at, got)) => Err(format!("{weight:?} gives {got:e} at {at:?}, not {:e}", expected[at]).into()),
        None => Ok(()),
    }
}
