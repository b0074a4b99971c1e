//! The tuned kernels against the plain ones. The judge replays with them, so it cannot vouch for them.

use layerdiff_core::{
    Activation, Attention, Encoding, Matmul, Op, Precision, RmsNorm, Rope, RopeScaling, Weight,
};
use layerdiff_cpu::{Padded, Rowwise, attend, dequantize, products, project, reference, simd};
use ndarray::Array2;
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
    fn matmul_is_exact_on_integers(tokens in 1..40_usize, rows in 1..150_usize, columns in prop_oneof![4 => 1..200_usize, 1 => 700..4000_usize], precision in 0..3_usize, seed: u64) {
        let (mut rng, precision) = (fastrand::Rng::with_seed(seed), Precision::ALL[precision]);
        let [w, x] = [rows, tokens].map(|rows| random(rows, columns, &mut rng, |rng| rng.i8(-9..10).into()));
        let bytes = precision.encode(w.as_slice().unwrap()).into();
        let weight = Weight::new("w", rows, columns, Encoding::Dense(precision, bytes)).unwrap();
        prop_assert_eq!(&dequantize(&weight), &w);

        let plain = reference::matmul(&Matmul { weight: weight.clone(), bias: None }, x.mapv(f64::from).view());
        prop_assert_eq!(project(&weight, x.view()).mapv(f64::from), plain.view());
        let [y, squares] = products(&weight, [&Padded::of(x.view(), |x| x), &Padded::of(x.view(), f32::abs)]);
        prop_assert_eq!(y.mapv(f64::from), plain);
        prop_assert_eq!(squares, x.abs().dot(&w.pow2().t()));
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
            let (plain, mut tuned) = (reference::run(&op, &[0], &[position], &[a.view(), b.view()]), vec![0.0; a.len()]);
            Rowwise::of(&op).unwrap().row(position, [&a, &b].map(|x| x.as_slice().unwrap()), &mut tuned, |y| y);
            // An angle is rounded in proportion to its size, and 1 + tanh cancels.
            let slack = 2_f64.powi(exponent) * 1e-14 * if let Op::Rope(_) = op { 1.0 + position as f64 } else { 1.0 };
            for (tuned, plain) in tuned.iter().zip(plain) {
                prop_assert!((tuned - plain).abs() <= 1e-10 * plain.abs() + slack, "{}: {tuned} {plain}", op.name());
            }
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
        let tuned = attend(&op, q.view(), k.view(), v.view(), start).mapv(f64::from);
        let [q, k, v] = [q, k, v].map(|x| x.mapv(f64::from));
        let plain = reference::attention(&op, q.view(), k.view(), v.view(), &Vec::from_iter(start..start + tokens));
        // Results are means of values up to 1, so this is a few dozen ulps of the largest.
        prop_assert!((tuned - plain).iter().all(|error| error.abs() < 2e-6));
    }
}
