//! Engines that round or quantize the weights when they load them, and engines whose weights are other ones.

use layerdiff::Precision::{Bf16, F16, F32};
use layerdiff::ndarray::{Array2, ArrayViewMut2, Axis, s};
use layerdiff::{
    Conv, Encoding, Fault, GatedDelta, Ggml, Op, OpRun, Precision, RmsNorm, Rounding, Schedule, Weight,
    dequantize, reference,
};

use crate::healthy::{
    INPUTS, OUTPUTS, TOKENS, affine, assert_healthy, dense, dot, int8, matmul, product, random,
};

/// The steps are those of `assert_healthy`.
pub fn judge(
    op: &Op,
    inputs: &[&Array2<f32>],
    y: &Array2<f32>,
    precision: Precision,
    allow: &[Rounding],
) -> Option<Fault> {
    let tokens = Vec::from_iter(0..TOKENS as u32);
    let schedule = Schedule::consecutive([&tokens[..TOKENS - 1], &tokens[TOKENS - 1..]]);
    let inputs = Vec::from_iter(inputs.iter().map(|input| input.to_shared()));
    let run = OpRun { op, schedule: &schedule, inputs: &inputs, precision };
    run.judge(&y.mapv(|y| precision.round(y)).into_shared(), allow.iter().copied().collect()).unwrap()
}

fn causes(fault: Option<Fault>) -> Vec<String> {
    fault.expect("there is a fault").causes.into_iter().map(|cause| cause.id).collect()
}

/// The reference's result for the op that the engine holds.
pub fn result_of(op: &Op, inputs: &[&Array2<f32>]) -> Array2<f32> {
    let inputs = Vec::from_iter(inputs.iter().map(|x| x.mapv(f64::from)));
    let (tokens, positions) = (Vec::from_iter(0..TOKENS as u32), Vec::from_iter(0..TOKENS));
    reference::run(op, &tokens, &positions, &Vec::from_iter(inputs.iter().map(|x| x.view())))
        .mapv(|y| y as f32)
}

/// PyTorch's symmetric integers of so many `bits`, with one scale for all of `w` and each step done in `precision`.
fn quantize(mut w: ArrayViewMut2<f32>, bits: i32, precision: Precision) {
    let lowest = -(2_f32.powi(bits - 1));
    let step = precision.round(w.fold(0.0_f32, |largest, w| largest.max(w.abs())) / (-lowest - 0.5));
    w.mapv_inplace(|w| precision.round(w / step).round_ties_even().clamp(lowest, -lowest - 1.0) * step);
}

fn quantized_in_blocks(
    weight: &Weight,
    block: (usize, usize),
    bits: i32,
    precision: Precision,
) -> Array2<f32> {
    let mut w = dequantize(weight);
    w.exact_chunks_mut(block).into_iter().for_each(|block| quantize(block, bits, precision));
    w
}

/// A kernel that dequantizes into bf16 makes every weight of ±(1 + 3/1024) too small by 0.3%.
#[test]
fn a_matrix_with_one_scale_rounds_one_way() {
    let block = |signs: &[f32]| {
        let codes = signs
            .chunks(2)
            .map(|pair| if pair[0] > 0.0 { 0x09 } else { 0x07 } | if pair[1] > 0.0 { 0x90 } else { 0x70 });
        Vec::from_iter(F16.encode(&[1.0 + 3.0 / 1024.0]).into_iter().chain(codes))
    };
    let bytes = random(OUTPUTS, INPUTS, 1.0, F32, 5).as_slice().unwrap().chunks(32).flat_map(block).collect();
    let weight = Weight::new("w", OUTPUTS, INPUTS, Encoding::Ggml(Ggml::Q4_0, bytes)).unwrap();
    let (x, exact) = (random(TOKENS, INPUTS, 1.0, Bf16, 3), dequantize(&weight));
    for held in [exact.mapv(f32::signum), exact.clone()] {
        assert!(judge(&matmul(&weight), &[&x], &product(&x, &held, dot), Bf16, &[]).is_none());
    }
    assert!(judge(&matmul(&weight), &[&x], &product(&x, &(exact * 0.97), dot), Bf16, &[]).is_some());
}

#[test]
fn matrices_rounded_to_16_bits_under_f32_activations() {
    let ((packed, [codes, scales, biases]), x) = (affine(), random(TOKENS, INPUTS, 1.0, F32, 3));
    for (precision, rounding) in [(F16, Rounding::F16Weights), (Bf16, Rounding::Bf16Weights)] {
        let once = |weight: &Weight| dequantize(weight).mapv(|w| precision.round(w));
        let twice = Array2::from_shape_fn(codes.dim(), |(row, column)| {
            let group = [row, column * scales.ncols() / INPUTS];
            precision.round(precision.round(codes[[row, column]] * scales[group]) + biases[group])
        });
        for (weight, held) in [(&dense(F32), once(&dense(F32))), (&packed, once(&packed)), (&packed, twice)] {
            assert_healthy(&matmul(weight), &[&x], &product(&x, &held, dot), F32, Some(rounding));
            let rows = held.slice(s![..TOKENS, ..]).to_owned();
            assert_healthy(&Op::Embed(weight.clone()), &[], &rows, F32, Some(rounding));
        }
    }
}

#[test]
fn int8_weights_are_not_taken_for_int8_activations() {
    for precision in Precision::ALL {
        let (weight, x) = (dense(precision), random(TOKENS, INPUTS, 1.0, precision, 3));
        let (op, y) =
            (matmul(&weight), product(&x, &quantized_in_blocks(&weight, (1, INPUTS), 8, precision), dot));
        assert_eq!(judge(&op, &[&x], &y, precision, &[Rounding::Int8Weights]), None);
        // Quotients that are rounded to 16 bits give other codes than the replay's, whose noise hides a small error.
        let factor = if precision == F32 { 1.001 } else { 1.05 };
        assert_eq!(
            causes(judge(&op, &[&x], &(&y * factor), precision, &[Rounding::Int8Weights])),
            ["scaled"]
        );
        for allow in [&[][..], &[Rounding::Int8Activations], &[Rounding::Fp8Activations]] {
            assert_eq!(
                causes(judge(&op, &[&x], &y, precision, allow)),
                ["undeclared-int8-weights"],
                "{precision}"
            );
        }
        // Nor is it the other way round, even in blocks that cannot be replayed.
        let y = product(&int8(&x, 64, F32, f32::round), &dequantize(&weight), dot);
        assert_eq!(causes(judge(&op, &[&x], &y, precision, &[])), ["undeclared-int8-activations"]);
    }
}

#[test]
fn weights_that_no_rounding_explains_are_said_to_differ() {
    let (weight, x) = (dense(Bf16), random(TOKENS, INPUTS, 1.0, F32, 3));
    let y = product(&x, &quantized_in_blocks(&weight, (1, 32), 4, F32), dot);
    for allow in [&[][..], &[Rounding::Int8Activations]] {
        assert_eq!(causes(judge(&matmul(&weight), &[&x], &y, F32, allow)), ["weights-differ"]);
    }
}

#[test]
fn quantized_experts() {
    let (stacked, x) = (dense(Bf16), random(TOKENS, INPUTS, 1.0, F32, 3));
    let bytes = F32.encode(quantized_in_blocks(&stacked, (1, INPUTS), 8, F32).as_slice().unwrap());
    let held = Weight::new("w", OUTPUTS, INPUTS, Encoding::Dense(F32, bytes.into())).unwrap();
    let [op, held] = [stacked, held].map(|stacked| Op::ExpertMatmul(stacked.row_chunks(OUTPUTS / 3).into()));
    let ids = Array2::from_shape_fn((TOKENS, 2), |(token, slot)| ((token + slot) % 3) as f32);
    assert_healthy(&op, &[&x, &ids], &result_of(&held, &[&x, &ids]), F32, Some(Rounding::Int8Weights));
}

#[test]
fn quantize_dynamic_with_one_scale_for_a_step() {
    let weight = dense(Bf16);
    // A large enough outlier rounds the rest of its step to zero.
    for (outlier, weight_rows) in [(1.0, OUTPUTS), (1.0, 1), (1e4, OUTPUTS)] {
        let mut x = random(TOKENS, INPUTS, 1.0, F32, 3);
        x[[0, 7]] = outlier;
        let mut rounded = x.clone();
        for mut step in rounded.axis_chunks_iter_mut(Axis(0), TOKENS - 1) {
            let (low, high) = step.fold((0.0_f32, 0.0_f32), |(low, high), &x| (low.min(x), high.max(x)));
            let scale = (high - low) / 127.0;
            let zero = (-low / scale).round_ties_even();
            step.mapv_inplace(|x| (((x / scale).round_ties_even() + zero).clamp(0.0, 255.0) - zero) * scale);
        }
        let y = product(&rounded, &quantized_in_blocks(&weight, (weight_rows, INPUTS), 8, F32), dot);
        assert_eq!(judge(&matmul(&weight), &[&x], &y, F32, &[Rounding::Int8Dynamic]), None);
        if outlier == 1.0 {
            assert_healthy(&matmul(&weight), &[&x], &y, F32, Some(Rounding::Int8Dynamic));
        }
    }
}

/// Each op with vectors of f32 weights, as it is after `load` has been applied to what a checkpoint stores.
fn ops_with_vectors(load: impl Fn(f32) -> f32) -> Vec<(Op, Vec<usize>)> {
    // The sizes reach from the subnormals of f16 to above 1.
    let sizes = |count: usize| (0..count).map(move |at| 1.7 * (-0.93_f32).powi((at * 200 / count) as i32));
    let norm = |weight: Vec<f32>| (Op::RmsNorm(RmsNorm { weight: weight.into(), eps: 1e-6 }), vec![INPUTS]);
    let rate = [-5.11_f32, -4.02, 0.3, 2.71].map(|log| load(log).exp()).into();
    let bias = [4.11, 2.013, -4.513, -8.03].map(&load).into();
    vec![
        norm(sizes(INPUTS).map(&load).collect()),
        norm(sizes(INPUTS).map(|w| 1.0 + load(w - 1.0)).collect()),
        // These all round the same way.
        norm(vec![load(1.0033); INPUTS]),
        (Op::Conv(Conv { weight: sizes(4 * 64).map(&load).collect(), taps: 4 }), vec![64]),
        (
            Op::GatedDelta(GatedDelta { key_heads: 2, key_dim: 16, value_dim: 16, rate, bias }),
            vec![128, 4, 4],
        ),
    ]
}

#[test]
fn vectors_rounded_on_loading() {
    for (held_in, rounding) in [(F16, Rounding::F16Weights), (Bf16, Rounding::Bf16Weights)] {
        for ((op, widths), (held, _)) in
            ops_with_vectors(|w| w).iter().zip(ops_with_vectors(|w| held_in.round(w)))
        {
            for (precision, allow) in [(held_in, &[][..]), (F32, &[rounding])] {
                let inputs =
                    widths.iter().zip(1..).map(|(&width, seed)| random(TOKENS, width, 1.0, precision, seed));
                let inputs = Vec::from_iter(inputs);
                let inputs = Vec::from_iter(&inputs);
                let y = result_of(&held, &inputs);
                assert_eq!(judge(op, &inputs, &y, precision, allow), None, "{} in {precision}", op.name());
                assert!(
                    judge(op, &inputs, &(&y * 1.03), precision, allow).is_some(),
                    "{} in {precision}",
                    op.name()
                );
                assert_eq!(
                    judge(op, &inputs, &y, precision, &[]).is_some(),
                    precision == F32,
                    "{}",
                    op.name()
                );
            }
        }
    }
}

/// Only a weight that is stored less 1 may be off by an ulp of 1.
#[test]
fn a_small_plain_weight_is_held_to_its_own_size() {
    let x = random(TOKENS, INPUTS, 1.0, Bf16, 3);
    for stored in Precision::ALL {
        let weight = random(1, INPUTS, 0.05, stored, 4);
        let [op, wrong] = [weight.clone(), weight.mapv(|w| 1.0 + Bf16.round(w - 1.0))]
            .map(|weight| Op::RmsNorm(RmsNorm { weight: weight.into_iter().collect(), eps: 1e-6 }));
        assert!(judge(&op, &[&x], &result_of(&wrong, &[&x]), Bf16, &[]).is_some(), "{stored}");
    }
}
