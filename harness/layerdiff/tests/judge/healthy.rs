//! Kernels that round in legitimate ways, written out here. Each must pass, and fail with a 1% error added.
//! One that needs declaring must fail without that, with a cause that names the flag.

use layerdiff::Precision::{Bf16, F16, F32};
use layerdiff::ndarray::{ArcArray2, Array2, ArrayView1, Axis, s};
use layerdiff::{
    Affine, Allow, Attention, DeltaRule, Encoding, Fault, GatedDelta, Matmul, Op, OpRun, Precision, Rope,
    RopeScaling, Rounding, Schedule, Weight, dequantize, reference,
};

pub const TOKENS: usize = 40;
pub const OUTPUTS: usize = 96;
pub const INPUTS: usize = 512;
const GROUP: usize = 64;

/// Heavy-tailed values, as activations have.
pub fn random(rows: usize, columns: usize, size: f32, precision: Precision, seed: u64) -> Array2<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut value = || (rng.f32() + rng.f32() - 1.0) * if rng.u8(..) < 4 { 12.0 } else { 1.0 };
    Array2::from_shape_simple_fn((rows, columns), || precision.round(size * value()))
}

pub fn dense(precision: Precision) -> Weight {
    let values = random(OUTPUTS, INPUTS, 0.05, precision, 1);
    Weight::new(
        "w",
        OUTPUTS,
        INPUTS,
        Encoding::Dense(precision, precision.encode(values.as_slice().unwrap()).into()),
    )
    .unwrap()
}

/// Eight-bit weights, with their codes, scales and biases.
pub fn affine() -> (Weight, [Array2<f32>; 3]) {
    let mut rng = fastrand::Rng::with_seed(2);
    let codes = Array2::from_shape_simple_fn((OUTPUTS, INPUTS), || rng.u8(..128) + rng.u8(..128));
    let scales =
        Array2::from_shape_simple_fn((OUTPUTS, INPUTS / GROUP), || F16.round(4e-4 * (1.0 + rng.f32())));
    let biases = scales.mapv(|scale| F16.round(-127.0 * scale));
    let bytes = |values: &Array2<f32>| F16.encode(values.as_slice().unwrap()).into();
    let packed = codes.iter().copied().collect();
    let affine = Affine {
        bits: 8,
        group: GROUP,
        codes: packed,
        scales: bytes(&scales),
        biases: bytes(&biases),
        precision: F16,
    };
    (
        Weight::new("w", OUTPUTS, INPUTS, Encoding::Affine(affine)).unwrap(),
        [codes.mapv(f32::from), scales, biases],
    )
}

/// One serial f32 accumulator.
pub fn dot(x: ArrayView1<f32>, w: ArrayView1<f32>) -> f32 {
    x.iter().zip(w).fold(0.0, |sum, (x, w)| sum + x * w)
}

pub fn product(
    x: &Array2<f32>,
    w: &Array2<f32>,
    sum: impl Fn(ArrayView1<f32>, ArrayView1<f32>) -> f32,
) -> Array2<f32> {
    Array2::from_shape_fn((x.nrows(), w.nrows()), |(token, row)| sum(x.row(token), w.row(row)))
}

pub fn matmul(weight: &Weight) -> Op {
    Op::Matmul(Matmul { weight: weight.clone(), bias: None })
}

#[track_caller]
pub fn assert_healthy(
    op: &Op,
    inputs: &[&Array2<f32>],
    output: &Array2<f32>,
    precision: Precision,
    declared: Option<Rounding>,
) {
    let undeclared = assert_passes_and_shows(0.01, op, inputs, output, precision, declared);
    if let Some(rounding) = declared {
        let fault = undeclared.expect("an undeclared rounding must show");
        assert!(
            fault.causes.iter().any(|cause| cause.text.ends_with(&format!("--allow {rounding}"))),
            "{fault:#?}"
        );
    }
}

/// Gives the fault that is found if nothing is declared.
#[track_caller]
fn assert_passes_and_shows(
    error: f32,
    op: &Op,
    inputs: &[&Array2<f32>],
    output: &Array2<f32>,
    precision: Precision,
    declared: Option<Rounding>,
) -> Option<Fault> {
    let tokens: Vec<u32> = (0..TOKENS as u32).collect();
    let schedule = Schedule::consecutive([&tokens[..TOKENS - 1], &tokens[TOKENS - 1..]]);
    let inputs: Vec<ArcArray2<f32>> = inputs.iter().map(|input| input.to_shared()).collect();
    let run = OpRun { op, schedule: &schedule, inputs: &inputs, precision };
    let judge = |factor: f32, allow| {
        run.judge(&output.mapv(|y| precision.round(y * factor)).into_shared(), allow).unwrap()
    };
    let allow = Allow::from_iter(declared);
    assert_eq!(judge(1.0, allow), None);
    let fault = judge(1.0 + error, allow).expect("the error must show");
    let factor = fault.causes.iter().find(|cause| cause.id == "scaled").and_then(|cause| cause.value);
    assert!(factor.is_some_and(|factor| (factor / f64::from(1.0 + error) - 1.0).abs() < 2e-3), "{fault:#?}");
    judge(1.0, Allow::default())
}

#[test]
fn a_bias_added_after_rounding() {
    let (weight, x, bias) =
        (dense(Bf16), random(TOKENS, INPUTS, 1.0, Bf16, 3), random(1, OUTPUTS, 2.0, Bf16, 4));
    let y = product(&x, &dequantize(&weight), dot).mapv(|y| Bf16.round(y)) + &bias;
    let op = Op::Matmul(Matmul { weight, bias: Some(bias.iter().copied().collect()) });
    assert_healthy(&op, &[&x], &y, Bf16, None);
}

#[test]
fn affine_weights_as_scale_times_a_sum_plus_bias_times_a_sum() {
    let ((weight, [codes, scales, biases]), x) = (affine(), random(TOKENS, INPUTS, 1.0, F32, 3) + 0.5);
    let y = Array2::from_shape_fn((TOKENS, OUTPUTS), |(token, row)| {
        let share = |group: usize| {
            let columns = group * GROUP..(group + 1) * GROUP;
            let x = x.slice(s![token, columns.clone()]);
            scales[[row, group]] * dot(x, codes.slice(s![row, columns])) + biases[[row, group]] * x.sum()
        };
        (0..INPUTS / GROUP).map(share).sum()
    });
    assert_healthy(&matmul(&weight), &[&x], &y, F32, None);
}

#[test]
fn dequantized_weights_rounded_to_16_bits() {
    let (weight, [codes, scales, biases]) = affine();
    for precision in [F16, Bf16] {
        let x = random(TOKENS, INPUTS, 1.0, precision, 3);
        let w = Array2::from_shape_fn(codes.dim(), |(row, column)| {
            let group = [row, column / GROUP];
            precision.round(precision.round(codes[[row, column]] * scales[group]) + biases[group])
        });
        assert_healthy(&matmul(&weight), &[&x], &product(&x, &w, dot), precision, None);
    }
}

#[test]
fn flushed_subnormals() {
    let flush = |x: f32| if f64::from(x.abs()) < F16.tiny() { 0.0 } else { x };
    let (weight, x, up) =
        (dense(F16), random(TOKENS, INPUTS, 0.02, F16, 3), random(TOKENS, INPUTS, 0.3, F16, 4));
    assert!(x.iter().any(|&x| x != flush(x)));
    let y = product(&x.mapv(flush), &dequantize(&weight).mapv(flush), dot).mapv(flush);
    assert_healthy(&matmul(&weight), &[&x], &y, F16, None);
    assert_healthy(&Op::Mul, &[&x, &up], &(x.mapv(flush) * up.mapv(flush)).mapv(flush), F16, None);
}

/// The sum of dot products over runs of `length`, with `round` on each and `keep` on the running total.
fn in_parts(
    length: usize,
    round: Precision,
    keep: Precision,
) -> impl Fn(ArrayView1<f32>, ArrayView1<f32>) -> f32 {
    move |x, w| {
        let parts = x.axis_chunks_iter(Axis(0), length).zip(w.axis_chunks_iter(Axis(0), length));
        parts.fold(0.0, |sum, (x, w)| keep.round(sum + round.round(dot(x, w))))
    }
}

#[test]
fn rounded_partial_sums() {
    for precision in [F16, Bf16] {
        // Large weights, so that in f16 the loss stands out from what flushing subnormal ones may cost.
        let large = (dequantize(&dense(precision)) * 64.0).into_raw_vec_and_offset().0;
        let weight =
            Weight::new("w", OUTPUTS, INPUTS, Encoding::Dense(precision, precision.encode(&large).into()))
                .unwrap();
        let x = random(TOKENS, INPUTS, 1.0, precision, 3);
        let y = product(&x, &dequantize(&weight), in_parts(128, precision, F32));
        assert_healthy(&matmul(&weight), &[&x], &y, precision, Some(Rounding::RoundedPartialSums));
    }
}

#[test]
fn an_f16_accumulator() {
    let (weight, x) = (dense(F16), random(TOKENS, INPUTS, 1.0, F16, 3));
    for length in [1, 16] {
        let y = product(&x, &dequantize(&weight), in_parts(length, F32, F16));
        assert_healthy(&matmul(&weight), &[&x], &y, F16, Some(Rounding::F16Accumulation));
    }
}

#[test]
fn tf32_rounded_or_truncated() {
    let x = random(TOKENS, INPUTS, 1.0, F32, 3);
    for weight in [dense(F32), dense(Bf16)] {
        for half_step in [0x1000, 0] {
            let tf32 = |x: f32| f32::from_bits((x.to_bits() + half_step) & !0x1FFF);
            let y = product(&x.mapv(tf32), &dequantize(&weight).mapv(tf32), dot);
            assert_healthy(&matmul(&weight), &[&x], &y, F32, Some(Rounding::Tf32));
        }
    }
}

#[test]
fn f16_activations() {
    let (weight, x) = (dense(F16), random(TOKENS, INPUTS, 1.0, F32, 3));
    let y = product(&x.mapv(|x| F16.round(x)), &dequantize(&weight), dot);
    assert_healthy(&matmul(&weight), &[&x], &y, F32, Some(Rounding::F16Activations));
}

#[test]
fn bf16_activations() {
    let (weight, x) = (dense(Bf16), random(TOKENS, INPUTS, 1.0, F32, 3));
    let y = product(&x.mapv(|x| Bf16.round(x)), &dequantize(&weight), dot);
    assert_healthy(&matmul(&weight), &[&x], &y, F32, Some(Rounding::Bf16Activations));
}

/// Symmetric 8-bit blocks, as in ggml's Q8_0 and Q8_K.
pub fn int8(x: &Array2<f32>, length: usize, scale: Precision, round: fn(f32) -> f32) -> Array2<f32> {
    let mut x = x.clone();
    for mut block in x.exact_chunks_mut((1, length)) {
        let step = block.fold(0.0_f32, |largest, x| largest.max(x.abs())) / 127.0;
        block.mapv_inplace(|x| round(x * (1.0 / step)) * scale.round(step));
    }
    x
}

#[test]
fn int8_activations_in_known_and_unknown_blocks() {
    let weight = dense(Bf16);
    let forms =
        [(32, F16, f32::round as fn(_) -> _), (256, F32, f32::round_ties_even), (64, F32, f32::round)];
    for precision in Precision::ALL {
        let x = random(TOKENS, INPUTS, 1.0, precision, 3);
        for (length, scale, round) in forms {
            let y = product(&int8(&x, length, scale, round), &dequantize(&weight), dot);
            assert_healthy(&matmul(&weight), &[&x], &y, precision, Some(Rounding::Int8Activations));
        }
    }
}

#[test]
fn fp8_activations_in_known_and_unknown_blocks() {
    let e4m3 = |x: f32| {
        let step = 2_f32.powi((x.abs().log2().floor() as i32).max(-6) - 3);
        (x / step).round_ties_even() * step
    };
    let weight = dense(Bf16);
    for (precision, length) in [(F32, 128), (Bf16, 128), (Bf16, INPUTS), (F16, 64)] {
        let x = random(TOKENS, INPUTS, 1.0, precision, 3);
        let mut rounded = x.clone();
        for mut block in rounded.exact_chunks_mut((1, length)) {
            let scale = block.fold(0.0_f32, |largest, x| largest.max(x.abs())) / 448.0;
            block.mapv_inplace(|x| e4m3(x / scale) * scale);
        }
        let y = product(&rounded, &dequantize(&weight), dot);
        let (op, declared) = (matmul(&weight), Some(Rounding::Fp8Activations));
        if length == 64 {
            // Unknown blocks cannot be replayed, so their noise of 3% hides a smaller error, and has no sure name.
            assert!(assert_passes_and_shows(0.05, &op, &[&x], &y, precision, declared).is_some());
        } else {
            assert_healthy(&op, &[&x], &y, precision, declared);
        }
    }
}

#[test]
fn sine_and_cosine_as_good_as_each_language_promises() {
    let (op, x) = (Op::Rope(Rope::whole(32, 1e4, RopeScaling::Default)), random(TOKENS, 96, 1.0, F32, 3));
    let coarse = Some(Rounding::ApproximateSinCos);
    // WGSL, Metal, a device that does better than it must, and CUDA.
    for (bits, declared) in [(11.0, coarse), (13.0, coarse), (16.0, coarse), (21.41, None)] {
        let mut rng = fastrand::Rng::with_seed(1);
        let errors = Array2::from_shape_simple_fn(
            (TOKENS, 32),
            || if rng.bool() { 1.0 } else { -rng.f32() } * 0.5_f32.powf(bits),
        );
        let y = Array2::from_shape_fn(x.dim(), |(position, column)| {
            let pair = column % 16;
            let angle = position as f32 * 1e4_f32.powf(-(pair as f32) / 16.0);
            let partner =
                if column % 32 < 16 { -x[[position, column + 16]] } else { x[[position, column - 16]] };
            x[[position, column]] * (angle.cos() + errors[[position, pair]])
                + partner * (angle.sin() + errors[[position, 16 + pair]])
        });
        assert_healthy(&op, &[&x], &y, F32, declared);
    }
}

/// Rounding moves such scores by far more than 1, so the weights go to other keys than in exact arithmetic.
#[test]
fn bf16_attention_whose_scores_are_rounded_as_in_eager_transformers() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..150 {
        let (tokens, head_dim) = (rng.usize(1..40), rng.usize(1..80));
        let (size, window) = ([0.0, 1.0, 3.0, 10.0, 100.0][round % 5], [2, 6, 64][round % 3]);
        let scale = (head_dim as f64).powf(-0.5);
        let op = Attention { heads: 1, kv_heads: 1, head_dim, scale, window: Some(window), soft_cap: None };
        let [q, k, v] = [size, -size, 0.0].map(|mean| {
            ArcArray2::from_shape_simple_fn((tokens, head_dim), || Bf16.round(mean + 2.0 * rng.f32() - 1.0))
        });
        let mut y = ArcArray2::zeros(q.dim());
        for token in 0..tokens {
            let keys = s![op.visible(token), ..];
            let scores = k.slice(keys).dot(&q.row(token)).mapv(|a| Bf16.round(Bf16.round(a) * scale as f32));
            let powers = (&scores - scores.fold(f32::MIN, |a, &b| a.max(b))).exp();
            let weights = (&powers / powers.sum()).mapv(|p| Bf16.round(p));
            y.row_mut(token).assign(&weights.dot(&v.slice(keys)).mapv(|y| Bf16.round(y)));
        }
        let ids = Vec::from_iter(0..tokens as u32);
        let schedule = Schedule::consecutive(ids.chunks(if round % 2 == 0 { 1 } else { tokens }));
        let run = OpRun { op: &Op::Attention(op), schedule: &schedule, inputs: &[q, k, v], precision: Bf16 };
        assert_eq!(run.judge(&y, Allow::default()).unwrap(), None, "round {round}");
        if size == 0.0 && y.len() > 100 {
            let wrong = y.mapv(|y| Bf16.round(1.01 * y)).into_shared();
            assert!(run.judge(&wrong, Allow::default()).unwrap().is_some(), "round {round}");
        }
    }
}

/// What MLX's `quantize` and then `dequantize` give, with every step of the latter rounded to `precision`.
fn mlx_affine(x: &Array2<f32>, group: usize, bits: i32, precision: Precision) -> Array2<f32> {
    let (mut x, top) = (x.clone(), 2_f32.powi(bits) - 1.0);
    for mut block in x.exact_chunks_mut((1, group)) {
        let (low, high) = block.fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
        let (bias, other) = if -low > high { (low, high) } else { (high, low) };
        let step = bias / (bias / ((other - bias) / top)).round_ties_even();
        block.mapv_inplace(|x| {
            let code = ((x - bias) / step).round_ties_even().clamp(0.0, top);
            precision.round(precision.round(code * precision.round(step)) + bias)
        });
    }
    x
}

#[test]
fn mlx_quantized_caches() {
    let op = Attention { heads: 2, kv_heads: 1, head_dim: 128, scale: 0.09, window: None, soft_cap: None };
    for (precision, group) in [(F32, 32), (F32, 64), (F32, 128), (F16, 64), (Bf16, 64)] {
        let [q, k, v] =
            [(256, 3), (128, 4), (128, 5)].map(|(width, seed)| random(TOKENS, width, 1.0, precision, seed));
        for (bits, rounding) in [(8, Rounding::Int8Cache), (4, Rounding::Int4Cache)] {
            let [wide_k, wide_v] = [&k, &v].map(|x| mlx_affine(x, group, bits, precision).mapv(f64::from));
            let positions = Vec::from_iter(0..TOKENS);
            let y =
                reference::attention(&op, q.mapv(f64::from).view(), wide_k.view(), wide_v.view(), &positions);
            let y = y.mapv(|y| y as f32);
            assert_healthy(&Op::Attention(op.clone()), &[&q, &k, &v], &y, precision, Some(rounding));
        }
    }
}

#[test]
fn narrow_kv_caches() {
    let op = Attention { heads: 6, kv_heads: 2, head_dim: 32, scale: 0.18, window: None, soft_cap: None };
    let [q, k, v] = [(192, 3), (64, 4), (64, 5)].map(|(width, seed)| random(TOKENS, width, 1.5, F32, seed));
    type Store = fn(&Array2<f32>) -> Array2<f32>;
    let caches: [(Rounding, Store); 3] = [
        (Rounding::F16Cache, |x| x.mapv(|x| F16.round(x))),
        (Rounding::Bf16Cache, |x| x.mapv(|x| Bf16.round(x))),
        (Rounding::Int8Cache, |x| int8(x, 32, F16, f32::round)),
    ];
    for (rounding, store) in caches {
        let [wide_q, wide_k, wide_v] = [q.clone(), store(&k), store(&v)].map(|x| x.mapv(f64::from));
        let y = reference::attention(
            &op,
            wide_q.view(),
            wide_k.view(),
            wide_v.view(),
            &Vec::from_iter(0..TOKENS),
        );
        assert_healthy(&Op::Attention(op.clone()), &[&q, &k, &v], &y.mapv(|y| y as f32), F32, Some(rounding));
    }
}

/// Attention over one head of 32 in f32, but for `inputs` on q, k, v and the probabilities, and `sums` on the
/// running sum of the values.
pub fn rounded_attention([q, k, v]: [&Array2<f32>; 3], inputs: Precision, sums: Precision) -> Array2<f32> {
    let [q, k, v] = [q, k, v].map(|x| x.mapv(|x| inputs.round(x)));
    Array2::from_shape_fn(q.dim(), |(token, column)| {
        let powers = Vec::from_iter((0..=token).map(|key| (0.18 * dot(q.row(token), k.row(key))).exp()));
        let total: f32 = powers.iter().sum();
        let terms = powers.iter().zip(v.column(column)).map(|(power, v)| inputs.round(power / total) * v);
        terms.fold(0.0, |sum, term| sums.round(sum + term))
    })
}

#[test]
fn f16_inside_attention_alone() {
    let op = Op::Attention(Attention {
        heads: 1,
        kv_heads: 1,
        head_dim: 32,
        scale: 0.18,
        window: None,
        soft_cap: None,
    });
    let (weight, x) = (dense(F32), random(TOKENS, INPUTS, 1.0, F32, 3));
    let in_f16 = product(&x.mapv(|x| F16.round(x)), &dequantize(&weight), dot).into_shared();
    let schedule = Schedule::consecutive([&[0; TOKENS][..]]);
    let projection =
        OpRun { op: &matmul(&weight), schedule: &schedule, inputs: &[x.into_shared()], precision: F32 };
    // Values of one sign make a sum lose more than rounding its terms would.
    for (rounding, operands, sums, offset) in
        [(Rounding::F16Attention, F16, F32, 0.0), (Rounding::F16AttentionSums, F32, F16, 6.0)]
    {
        let inputs =
            [(3, 0.0), (4, 0.0), (5, offset)].map(|(seed, by)| random(TOKENS, 32, 1.5, F32, seed) + by);
        let y = rounded_attention(inputs.each_ref(), operands, sums);
        assert_healthy(&op, &inputs.each_ref(), &y, F32, Some(rounding));
        assert!(projection.judge(&in_f16, Allow::from_iter([rounding])).unwrap().is_some(), "{rounding}");
    }
}

#[test]
fn a_norm_that_rounds_its_factor_on_few_or_many_tokens() {
    for (precision, tokens, seed) in
        [(Bf16, 1, 1), (Bf16, 1, 2), (Bf16, 3, 3), (F16, 6, 4), (Bf16, 9, 5), (F16, 40, 6)]
    {
        let (x, w) = (random(tokens, INPUTS, 1.0, precision, seed), random(1, INPUTS, 1.0, precision, 9));
        let factors =
            x.pow2().mean_axis(Axis(1)).unwrap().mapv(|mean| precision.round(1.0 / (mean + 1e-5).sqrt()));
        let y = ((&x * &factors.insert_axis(Axis(1))).mapv(|t| precision.round(t)) * &w)
            .mapv(|y| precision.round(y));
        let op = Op::RmsNorm(layerdiff::RmsNorm { weight: w.iter().copied().collect(), eps: 1e-5 });
        let schedule = Schedule::consecutive([&Vec::from_iter(0..tokens as u32)[..]]);
        let run = OpRun { op: &op, schedule: &schedule, inputs: &[x.into_shared()], precision };
        assert_eq!(run.judge(&y.into_shared(), Allow::default()).unwrap(), None);
    }
}

#[test]
fn an_activation_of_the_gate_before_it_is_rounded() {
    let gate = random(TOKENS, INPUTS, 3.0, F32, 3);
    let y = gate.mapv(|x| x / (1.0 + (-x).exp()));
    assert_healthy(
        &Op::Activation(layerdiff::Activation::Silu),
        &[&gate.mapv(|x| Bf16.round(x))],
        &y,
        Bf16,
        None,
    );
}

#[test]
fn f32_products_flushed_to_zero() {
    let bytes = F32.encode(&[4e-39; INPUTS]).into();
    let op = matmul(&Weight::new("w", 1, INPUTS, Encoding::Dense(F32, bytes)).unwrap());
    let (schedule, inputs) = (Schedule::consecutive([&[0][..]]), [ArcArray2::ones((1, INPUTS))]);
    let run = OpRun { op: &op, schedule: &schedule, inputs: &inputs, precision: F32 };
    assert_eq!(run.judge(&ArcArray2::zeros((1, 1)), Allow::default()).unwrap(), None);
}

#[test]
fn a_delta_rule_s_products_flushed_to_zero() {
    const SIZE: usize = 64;
    let schedule = Schedule::consecutive([&[0][..]]);
    let row = |values: &[f32]| ArcArray2::from_shape_vec((1, values.len()), values.to_vec()).unwrap();
    let gated =
        GatedDelta { key_heads: 1, key_dim: SIZE, value_dim: 1, rate: [1.0].into(), bias: [0.0].into() };
    let plain = DeltaRule { heads: 1, key_dim: SIZE, value_dim: 1, normalise: true };
    // With q = k and beta = 1 the result is v / 8, as a sum of 64 equal products. They are subnormal for the first v.
    for (v, is_right) in [(4e-36, true), (4e-34, false)] {
        let (ones, qkv) = (row(&[1.0; SIZE]), row(&[&[1.0; 2 * SIZE][..], &[v]].concat()));
        for (op, inputs) in [
            (Op::GatedDelta(gated.clone()), vec![qkv, row(&[30.0]), row(&[0.0])]),
            (Op::DeltaRule(plain), vec![ones.clone(), ones, row(&[v]), row(&[0.0]), row(&[1.0])]),
        ] {
            let run = OpRun { op: &op, schedule: &schedule, inputs: &inputs, precision: F32 };
            let fault = run.judge(&row(&[0.0]), Allow::default()).unwrap();
            assert_eq!(fault.is_none(), is_right, "{} of {v:e}: {fault:#?}", op.name());
        }
    }
}
