//! The tuned kernels against the plain ones. The judge replays with them, so it cannot vouch for them.

use layerdiff_core::{
    Activation, Attention, Backend, Call, Conv, Encoding, GatedDelta, Layout, Matmul, Op, Precision, RmsNorm,
    Rope, RopeScaling, View, ViewMut, Weight,
};
use layerdiff_core::{DeltaRule, SelectiveScan};
use layerdiff_cpu::fast::{self, MatmulInput, ScoreVariance};
use layerdiff_cpu::reference::DeltaHead;
use layerdiff_cpu::{Cpu, parallel, reference, simd};
use ndarray::{Array2, Axis, aview1, s};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn random(
    rows: usize,
    columns: usize,
    rng: &mut fastrand::Rng,
    value: fn(&mut fastrand::Rng) -> f32,
) -> Array2<f32> {
    Array2::from_shape_simple_fn((rows, columns), || value(rng))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(96) })]

    /// Sums of small integers are exact in any order.
    #[test]
    fn matmul_is_exact_on_integers(tokens in 1..40_usize, rows in 1..150_usize, columns in prop_oneof![4 => 1..200_usize, 1 => 700..4000_usize, 2 => (1..40_usize).prop_map(|vectors| 32 * vectors)], precision in 0..3_usize, seed: u64) {
        let (mut rng, precision) = (fastrand::Rng::with_seed(seed), Precision::ALL[precision]);
        let [w, x] = [rows, tokens].map(|rows| random(rows, columns, &mut rng, |rng| rng.i8(-9..10).into()));
        let bytes = precision.encode(w.as_slice().unwrap()).into();
        let weight = Weight::new("w", rows, columns, Encoding::Dense(precision, bytes)).unwrap();
        prop_assert_eq!(&fast::dequantize(&weight), &w);

        let (op, x) = (Matmul { weight: weight.clone(), bias: None }, x.mapv(f64::from));
        let plain = reference::matmul(&op, x.view());
        prop_assert_eq!(&fast::run(&Op::Matmul(op), &[], &vec![0; tokens], &[x.view()]), &plain);
        let [y, squares] = MatmulInput::new(x.view()).times_with_squares(&weight, &MatmulInput::new(x.abs().view()));
        prop_assert_eq!(y.mapv(f64::from), plain);
        prop_assert_eq!(squares, x.abs().mapv(|x| x as f32).dot(&w.pow2().t()));
        prop_assert_eq!(MatmulInput::allowing_bf16(x.view(), &weight).times(&weight), y);
        let (narrow, ids) = (x.mapv(|x| x as f32), Array2::zeros((tokens, 1)));
        let rough = fast::rough_product(&Op::ExpertMatmul([weight.clone()].into()), &[narrow.view(), ids.view()]);
        prop_assert_eq!(rough, narrow.dot(&w.t()));
        // Inputs that bf16 does not hold must not be rounded to it.
        let finer = x + 1e-3;
        prop_assert_eq!(MatmulInput::allowing_bf16(finer.view(), &weight).times(&weight), MatmulInput::new(finer.view()).times(&weight));
    }

    #[test]
    fn simple_ops_match_far_below_f32_rounding(
        (heads, pairs, unrotated) in (1..4_usize, 1..40_usize, 0..5_usize),
        (position, exponent) in (0..1_usize << 20, -12..12_i32),
        seed: u64,
    ) {
        let (head_dim, mut rng) = (2 * pairs + unrotated, fastrand::Rng::with_seed(seed));
        let [a, b] = [(); 2].map(|()| random(1, heads * head_dim, &mut rng, |rng| 2.0 * rng.f32() - 1.0));
        let rope = Rope { head_dim, rotary_dim: 2 * pairs, theta: 1e4, scaling: RopeScaling::Default };
        let norm = RmsNorm { weight: b.iter().take(head_dim).copied().collect(), eps: 1e-5 };
        let [a, b] = [a, b].map(|x| x.mapv(|x| f64::from(x) * 2_f64.powi(exponent)));
        let kinds = [Activation::Silu, Activation::Sigmoid, Activation::Gelu, Activation::GeluTanh];
        let others = [Op::Rope(rope), Op::RmsNorm(norm), Op::Mul, Op::Add, Op::Scale(0.3), Op::SoftCap(30.0)];
        for op in kinds.map(Op::Activation).into_iter().chain(others) {
            let inputs = &[a.view(), b.view()][..if op.output_width(&[a.len()]).is_some() { 1 } else { 2 }];
            let [plain, tuned] = [reference::run, fast::run].map(|run| run(&op, &[0], &[position], inputs));
            // An angle is rounded in proportion to its size, and 1 + tanh cancels.
            let slack = 2_f64.powi(exponent) * 1e-14 * if let Op::Rope(_) = op { 1.0 + position as f64 } else { 1.0 };
            for (tuned, plain) in tuned.iter().zip(plain) {
                prop_assert!((tuned - plain).abs() <= 1e-10 * plain.abs() + slack, "{}: {tuned} {plain}", op.name());
            }
        }
    }

    #[test]
    fn the_ops_of_experts_and_of_recurrent_layers_match_to_f32_rounding(
        (tokens, width, chosen) in (1..30_usize, 1..40_usize, 1..4_usize),
        seed: u64,
    ) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut random = |rows, columns| random(rows, columns, &mut rng, |rng| 2.0 * rng.f32() - 1.0);
        let experts = (0..5).map(|_| {
            let bytes = Precision::F32.encode(random(7, width).as_slice().unwrap()).into();
            Weight::new("w", 7, width, Encoding::Dense(Precision::F32, bytes)).unwrap()
        });
        let (experts, ids) = (experts.collect(), random(tokens, chosen).mapv(|x| (x.abs() * 4.9).floor()));
        let delta = GatedDelta { key_heads: 1, key_dim: width, value_dim: 5, rate: [0.01, 3.0].into(), bias: [0.2; 2].into() };
        let rule = DeltaRule { heads: 2, key_dim: width, value_dim: 5, normalise: true };
        let decays = -random(tokens, 2 * [1, width][chosen % 2]).abs();
        let (rate, vector) = (random(2, [1, width][chosen % 2]).abs().into_iter().collect(), Some([-2.0, -1.0].into()));
        let scan = SelectiveScan {
            heads: 2, head_dim: 5, groups: 1, state: width, rate, softplus: true,
            dt_bias: vector.clone(), skip: vector, dt_min: None, dt_max: Some(0.25),
        };
        let [b, c] = [(); 2].map(|()| random(tokens, width) / 2.0);
        let [q, k] = [(); 2].map(|()| random(tokens, 2 * width));
        let cases = [
            (Op::DeltaRule(rule), vec![q, k, random(tokens, 10), decays, random(tokens, 2).abs()]),
            (Op::SelectiveScan(scan), vec![random(tokens, 10), random(tokens, 2), b, c]),
            (Op::ExpertMatmul(experts), vec![random(tokens, width), ids]),
            (Op::WeightedSum, vec![random(tokens, chosen * width), random(tokens, chosen)]),
            (Op::Select([width - 1, 0].into()), vec![random(tokens, width)]),
            (Op::Conv(Conv { weight: random(4, width).into_iter().collect(), taps: 4 }), vec![random(tokens, width)]),
            (Op::GatedDelta(delta), vec![random(tokens, 2 * width + 10), random(tokens, 2), random(tokens, 2)]),
        ];
        for (op, inputs) in cases {
            let (wide, ids) = (Vec::from_iter(inputs.iter().map(|x| x.mapv(f64::from))), vec![0; tokens]);
            let (positions, wide) = (Vec::from_iter(0..tokens), Vec::from_iter(wide.iter().map(|x| x.view())));
            let [plain, of_arrays] = [reference::run, fast::run].map(|run| run(&op, &ids, &positions, &wide));
            prop_assert!((of_arrays - &plain).iter().all(|error| error.abs() < 2e-6), "{}", op.name());
            let buffers = Vec::from_iter(inputs.iter().map(|x| x.flatten().to_vec()));
            let views = buffers.iter().zip(&inputs).map(|(buffer, x)| View { buffer, layout: Layout::of_rows(0..tokens, x.ncols()) });
            let mut state = Vec::from_iter(op.state_lengths(tokens).into_iter().map(|length| vec![f32::NAN; length]));
            let mut tuned = vec![f32::NAN; plain.len()];
            let output = ViewMut { buffer: &mut tuned, layout: Layout::of_rows(0..tokens, plain.ncols()) };
            let call = Call { tokens: &ids, start: 0, segments: &[], inputs: views.collect(), state: state.iter_mut().collect(), output };
            Cpu.run(&Cpu.prepare(&op, Precision::F32).unwrap(), call).unwrap();
            // Terms are below 1, and a sum has up to 40 of them.
            prop_assert!(tuned.iter().zip(&plain).all(|(&tuned, plain)| (f64::from(tuned) - plain).abs() < 2e-6), "{}", op.name());
        }
    }

    #[test]
    fn the_f32_exponential_is_within_two_ulps(x in -87.0..0.0_f32) {
        let exact = f64::from(x).exp();
        prop_assert!((f64::from(simd::exp_f32(x)) - exact).abs() <= 4.0 * Precision::F32.half_ulp(exact));
    }

    #[test]
    fn attention_is_within_f32_rounding(
        (kv_heads, group, head_dim) in (1..4_usize, 1..4_usize, 1..40_usize),
        (start, tokens) in (0..40_usize, 1..80_usize),
        window in proptest::option::of(1..50_usize),
        seed: u64,
    ) {
        let op = Attention { heads: kv_heads * group, kv_heads, head_dim, scale: 0.4, window, soft_cap: None };
        let mut rng = fastrand::Rng::with_seed(seed);
        let shapes = [(tokens, op.heads * head_dim), (start + tokens, op.kv_width()), (start + tokens, op.kv_width())];
        let [q, k, v] = shapes.map(|(rows, columns)| random(rows, columns, &mut rng, |rng| 2.0 * rng.f32() - 1.0));
        let errors = ScoreVariance { per_product: if seed % 2 == 0 { 0.0 } else { 3.0 }, per_score: 2.0, constant: 0.5 };
        let [value, variance] = fast::attention_with_variance(&(&op).into(), &[q.view(), k.view(), v.view()], start, errors).map(|y| y.mapv(f64::from));
        let ([q, k, v], positions) = ([q, k, v].map(|x| x.mapv(f64::from)), Vec::from_iter(start..start + tokens));
        let some = Vec::from_iter((0..tokens).filter(|row| row % 7 != 1 && row % 7 != 3));
        let (their_q, their_positions) = (q.select(Axis(0), &some), Vec::from_iter(some.iter().map(|row| start + row)));
        let [plain, tuned] = [reference::run, fast::run].map(|run| run(&Op::Attention(op.clone()), &[], &their_positions, &[their_q.view(), k.view(), v.view()]));
        prop_assert!((tuned - plain).iter().all(|error| error.abs() < 2e-6));
        let [plain, tuned] = [reference::run, fast::run].map(|run| run(&Op::Attention(op.clone()), &[], &positions, &[q.view(), k.view(), v.view()]));
        // Results are means of values up to 1, so this is a few dozen ulps of the largest.
        prop_assert!([tuned, value].iter().all(|tuned| (tuned - &plain).iter().all(|error| error.abs() < 2e-6)));

        // The variance of the last head, by its formula.
        let (query, cached) = (q.ncols() - head_dim.., k.ncols() - head_dim..);
        for (row, &position) in positions.iter().enumerate() {
            let [k, v] = [&k, &v].map(|x| x.slice(s![op.visible(position), cached.clone()]));
            let [q, o, variance] = [&q, &plain, &variance].map(|x| x.slice(s![row, query.clone()]));
            let terms = &k * &q * op.scale;
            let [scores, squares] = [terms.clone(), terms.pow2()].map(|x| x.sum_axis(ndarray::Axis(1)));
            let of_scores = squares * f64::from(errors.per_product) + scores.pow2() * 2.0 + 0.5;
            let p2 = reference::softmax(scores.view()).pow2();
            let exact = (&p2 * &of_scores).dot(&(&v - &o).pow2()) + p2.dot(&v.pow2());
            // The bound leaves out a ten-thousandth of the terms that may cancel.
            let positive = (&p2 * &of_scores).dot(&(v.pow2() + o.pow2())) + p2.dot(&v.pow2());
            prop_assert!((0..head_dim).all(|i| (0.0..=2e-4 * positive[i]).contains(&(exact[i] - variance[i]))));
        }
    }

    #[test]
    fn a_step_of_the_delta_rule_matches_in_f64((key_dim, value_dim) in (1..40_usize, 1..9_usize), seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut random = |rows, columns| random(rows, columns, &mut rng, |rng| 2.0 * rng.f32() - 1.0).mapv(f64::from);
        let [q, k, v] = [key_dim, key_dim, value_dim].map(|length| random(1, length).row(0).to_owned());
        let (token, mut plain) = (DeltaHead { q, k, v, beta: 0.7, log_decay: -0.2 }, random(value_dim, key_dim));
        let mut tuned = plain.flatten().to_vec();
        let [correction, y] = fast::delta_step(&token, &mut tuned);
        let errors = [correction - token.write(&mut plain), y - plain.dot(&token.q), &aview1(&tuned) - &plain.flatten()];
        prop_assert!(errors.iter().flatten().all(|error| error.abs() < 1e-12));
    }

    #[test]
    fn parallel_results_keep_the_order_of_their_tasks(count in 0..300_usize) {
        prop_assert_eq!(parallel::map(0..count, |task| 2 * task), Vec::from_iter((0..2 * count).step_by(2)));
    }
}

/// Otherwise the tests of this crate could pass on Arm with only scalar code.
#[cfg(target_arch = "aarch64")]
#[test]
fn arm_runs_neon() {
    let arch = pulp::Arch::new();
    assert!(matches!(arch, pulp::Arch::Neon(_)), "{arch:?}");
}
