//! The decoders of ggml's blocks, MLX's float modes and FP8, against their publishers and the reference.
//!
//! A value of these formats takes one rounding at most, so every backend must give the same one.

use layerdiff::ndarray::{ArcArray2, Array2, ArrayRef2, Axis, s};
use layerdiff::{AnyBackend, Backend, Candidate, Precision, TrialResult, Trials, Weight, dequantize};
use layerdiff_core::{Encoding, FloatMode, Fp8, Ggml, Microscaled, StoredTensor, TensorFile};
use proptest::collection::vec;
use proptest::prelude::{BoxedStrategy, Strategy, any};
use proptest::sample::select;

use crate::dequant::{decode, fused_agrees_with_unfused, holds};
use crate::files::{self, Outcome};

#[derive(Clone, Copy)]
enum Format {
    Ggml(Ggml),
    Mlx(FloatMode),
    Fp8,
}

impl Format {
    fn name(self) -> &'static str {
        match self {
            Self::Ggml(format) => format.kind().name,
            Self::Mlx(mode) => mode.name(),
            Self::Fp8 => "fp8",
        }
    }

    /// One of this format's tensors in the fixture.
    fn part(self, name: &str) -> Outcome<StoredTensor> {
        let mut file = TensorFile::open(&files::root().join("fixtures/dequant/blocks.safetensors"))?;
        Ok(file.tensors.remove(&format!("{}.{name}", self.name())).ok_or("the fixture lacks a tensor")?)
    }
}

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    let formats = Ggml::ALL.map(Format::Ggml).into_iter().chain(FloatMode::ALL.map(Format::Mlx));
    // A trial has a device of its own, so one for each format compiles each kernel once.
    for (seed, format) in (0..).zip(formats.chain([Format::Fp8])) {
        trials.for_each(backends, &format!("dequant::{}", format.name()), move |backend| {
            agrees_with_publisher(backend, format)?;
            holds(backend, seed, &weights(format, false), agrees_with_reference)?;
            holds(backend, seed, &weights(format, true), fused_agrees_with_unfused)
        });
    }
    trials.add("dequant::codebooks_are_ggufs", || {
        for format in Ggml::ALL.into_iter().filter(|format| format.kind().name.starts_with("IQ")) {
            let expected = Format::Ggml(format).part("codebook")?.bytes.into_iter().map(u8::cast_signed);
            assert_eq!(format.codebook(), Vec::from_iter(expected), "{format:?}");
        }
        Ok(())
    });
}

fn agrees_with_publisher(backend: &mut AnyBackend, format: Format) -> TrialResult {
    let (codes, values) = (format.part("codes")?.bytes, format.part("values")?);
    let scales = || format.part("scales").map(|scales| scales.bytes);
    let encoding = match format {
        Format::Ggml(format) => Encoding::Ggml(format, codes),
        Format::Mlx(mode) => Encoding::Microscaled(Microscaled { mode, codes, scales: scales()? }),
        Format::Fp8 => {
            let (scales, precision) = (scales()?, Precision::F32);
            Encoding::Fp8(Fp8 { codes, tile_rows: 4, tile_columns: 16, rows_above: 0, scales, precision })
        }
    };
    let weight = Weight::new("published", values.shape[0], values.shape[1], encoding)?;
    let shape = (weight.rows(), weight.columns());
    decodes_to(backend, &weight, &Array2::from_shape_vec(shape, Precision::F32.decode(&values.bytes))?)
}

/// The whole matrix, a part of a part of it, and its rows in reverse.
fn agrees_with_reference(backend: &mut AnyBackend, weight: &Weight) -> TrialResult {
    let (expected, rows) = (dequantize(weight), weight.rows());
    decodes_to(backend, weight, &expected)?;
    let (skipped, left) = (rows / 3, rows - rows / 3 * 2);
    let part = weight.block(skipped, rows - skipped).block(skipped, left);
    decodes_to(backend, &part, &expected.slice(s![2 * skipped.., ..]))?;
    let reversed = Vec::from_iter((0..rows).rev());
    decodes_to(backend, &weight.gather(&reversed), &expected.select(Axis(0), &reversed))
}

fn decodes_to(backend: &mut AnyBackend, weight: &Weight, expected: &ArrayRef2<f32>) -> TrialResult {
    let (got, name): (ArcArray2<f32>, _) = (decode(backend, weight)?, backend.describe().name);
    let agree = |got: f32, expected: f32| match &*name {
        _ if got.is_nan() && expected.is_nan() => true,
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

/// Matrices of any bytes or, if `is_ordinary`, of values that a product can neither overflow nor lose.
fn weights(format: Format, is_ordinary: bool) -> BoxedStrategy<Weight> {
    let (values, bytes) = match format {
        Format::Ggml(format) => (format.kind().block_values, format.kind().block_bytes),
        Format::Mlx(mode) => (mode.group(), 1 + mode.group() * mode.bits() / 8),
        Format::Fp8 => return fp8_weights(is_ordinary).boxed(),
    };
    let matrix = move |blocks: &[Vec<u8>], rows: usize| {
        let encoding = match format {
            Format::Mlx(mode) => Encoding::Microscaled(Microscaled {
                mode,
                codes: blocks.iter().flat_map(|block| block[1..].to_vec()).collect(),
                scales: blocks.iter().map(|block| block[0]).collect(),
            }),
            Format::Ggml(format) => Encoding::Ggml(format, blocks.concat().into()),
            Format::Fp8 => unreachable!("its tiles span rows"),
        };
        Weight::new("drawn", rows, blocks.len() / rows * values, encoding).expect("the bytes fit")
    };
    let block = vec(any::<u8>(), bytes).prop_filter("extreme values", move |block| {
        let is_moderate = |&value: &f32| value == 0.0 || (1e-9..1e4).contains(&value.abs());
        !is_ordinary || dequantize(&matrix(std::slice::from_ref(block), 1)).iter().all(is_moderate)
    });
    let shaped = move |(rows, blocks): (usize, usize)| {
        vec(block.clone(), rows * blocks).prop_map(move |all| matrix(&all, rows))
    };
    (1_usize..10, 1_usize..6).prop_flat_map(shaped).boxed()
}

fn fp8_weights(is_ordinary: bool) -> impl Strategy<Value = Weight> {
    let shapes =
        (1_usize..10, 1_usize..100, 1_usize..6, select(&[8, 24, 128][..]), select(&Precision::ALL[..]));
    shapes.prop_flat_map(move |(rows, columns, tile_rows, tile_columns, precision)| {
        let code = any::<u8>().prop_filter("NaN", move |code| !is_ordinary || code & 0x7F != 0x7F);
        let scale = (-20.0_f32..0.0, select(&[-1.0, 1.0][..])).prop_map(|(power, sign)| sign * power.exp2());
        let tiles = rows.div_ceil(tile_rows) * columns.div_ceil(tile_columns);
        (vec(code, rows * columns), vec(scale, tiles)).prop_map(move |(codes, scales)| {
            let (codes, scales) = (codes.into(), precision.encode(&scales).into());
            let fp8 = Fp8 { codes, tile_rows, tile_columns, rows_above: 0, scales, precision };
            Weight::new("drawn", rows, columns, Encoding::Fp8(fp8)).expect("the bytes fit")
        })
    })
}
