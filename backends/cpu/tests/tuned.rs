//! The tuned kernels against the plain ones. The judge replays with them, so it cannot vouch for them.

use layerdiff_core::{Attention, Encoding, Matmul, Precision, Weight};
use layerdiff_cpu::{attend, dequantize, project, project_with_squares, reference};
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
    fn matmul_is_exact_on_integers(tokens in 1..40_usize, rows in 1..150_usize, columns in 1..200_usize, precision in 0..3_usize, seed: u64) {
        let (mut rng, precision) = (fastrand::Rng::with_seed(seed), Precision::ALL[precision]);
        let [w, x] = [rows, tokens].map(|rows| random(rows, columns, &mut rng, |rng| rng.i8(-9..10).into()));
        let bytes = precision.encode(w.as_slice().unwrap()).into();
        let weight = Weight::new("w", rows, columns, Encoding::Dense(precision, bytes)).unwrap();
        prop_assert_eq!(&dequantize(&weight), &w);

        let plain = reference::matmul(&Matmul { weight: weight.clone(), bias: None }, x.mapv(f64::from).view());
        prop_assert_eq!(project(&weight, x.view()).mapv(f64::from), plain.view());
        let [y, squares] = project_with_squares(&weight, x.view(), x.abs().view());
        prop_assert_eq!(y.mapv(f64::from), plain);
        prop_assert_eq!(squares, x.abs().dot(&w.pow2().t()));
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
