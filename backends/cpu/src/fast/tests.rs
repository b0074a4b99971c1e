//! The tuned decoders against the plain ones, at every SIMD level that this processor has. Only a unit test can choose
//! the level, which holds for its own thread. The matrices are so small that they make one task, which stays there.

use layerdiff_core::{
    Affine, Bnb4, Bytes, Encoding, FloatMode, Fp8, Ggml, IntegerLayout, Integers, Matmul, Microscaled,
    NestedScales, Nvfp4, Op, Precision, Weight,
};
use ndarray::{Array2, ArrayView2, Axis, s};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use pulp::Arch;

use super::level::LEVEL;
use super::{MatmulInput, apply, dequantize, group_biases, rough_product};
use crate::reference;

const COLUMNS: usize = 512;

/// A matrix in each format, with `width` columns if it has blocks. The bytes are random, but for the bits that `mask` clears.
fn every_format(rows: usize, width: usize, mask: u8, rng: &mut fastrand::Rng) -> Vec<Weight> {
    let (mut choices, count) = (rng.fork(), rows * width);
    let mut bytes = |count: usize| Bytes::from_iter((0..count).map(|_| rng.u8(..) & mask));
    let mut all = Vec::new();
    let mut add = |columns, encoding| all.push(Weight::new("w", rows, columns, encoding).unwrap());
    for precision in Precision::ALL {
        for columns in [width, choices.usize(1..300)] {
            add(columns, Encoding::Dense(precision, bytes(rows * columns * precision.size())));
        }
        let (columns, tile_rows, tile_columns) =
            (choices.usize(1..300), choices.usize(1..5), 8 * choices.usize(1..20));
        let rows_above = choices.usize(..tile_rows);
        let tiles = (rows_above + rows).div_ceil(tile_rows) * columns.div_ceil(tile_columns);
        let (codes, scales) = (bytes(rows * columns), bytes(tiles * precision.size()));
        add(columns, Encoding::Fp8(Fp8 { codes, tile_rows, tile_columns, rows_above, scales, precision }));
    }
    for format in Ggml::ALL {
        let kind = format.kind();
        add(width, Encoding::Ggml(format, bytes(count / kind.block_values * kind.block_bytes)));
    }
    for (bits, group) in Affine::BITS.into_iter().flat_map(|bits| Affine::GROUPS.map(|group| (bits, group))) {
        let precision = Precision::ALL[choices.usize(..3)];
        let [scales, biases] = [(); 2].map(|()| bytes(count / group * precision.size()));
        let codes = bytes(count * bits / 8);
        add(width, Encoding::Affine(Affine { bits, group, codes, scales, biases, precision }));
    }
    for mode in FloatMode::ALL {
        let (codes, scales) = (bytes(count * mode.bits() / 8), bytes(count / mode.group()));
        add(width, Encoding::Microscaled(Microscaled { mode, codes, scales }));
    }
    for divides in [false, true] {
        let (codes, scales, global) = (bytes(count / 2), bytes(count / 16), 0.1 + choices.f32());
        add(width, Encoding::Nvfp4(Nvfp4 { codes, scales, global, divides }));
    }
    for (layout, &bits) in
        IntegerLayout::ALL.into_iter().flat_map(|each| each.bits().iter().map(move |bits| (each, bits)))
    {
        let (columns, first_row, group) = (choices.usize(1..100), choices.usize(..40), choices.usize(1..70));
        let empty = Integers::empty(layout, bits, group, [first_row + rows + choices.usize(..3), columns]);
        let empty = Integers { first_row, precision: Precision::ALL[choices.usize(..3)], ..empty };
        let [codes, zero_points, scales] = empty.lengths().map(&mut bytes);
        let indices =
            Bytes::from_iter((0..columns).flat_map(|_| choices.u32(..empty.groups() as u32).to_le_bytes()));
        let (zero_points, group_indices) =
            (choices.bool().then_some(zero_points), choices.bool().then_some(indices));
        add(columns, Encoding::Integers(Integers { codes, zero_points, scales, group_indices, ..empty }));
    }
    for (columns, is_nested) in [(width, false), (width, true), (choices.usize(1..300), true)] {
        let (block, levels) = (1 << choices.usize(..9), Precision::F32.encode(&Bnb4::NF4).into());
        let (codes, scales) = (Bytes::new(), Bytes::new());
        let nested = NestedScales {
            levels: bytes(1024),
            block: 4,
            skipped: choices.usize(..4),
            codes: Bytes::new(),
            offset: 0.5,
        };
        let mut packed = Bnb4 {
            levels,
            block,
            skipped: choices.usize(..block),
            codes,
            scales,
            nested: is_nested.then(|| Box::new(nested)),
        };
        let [codes, blocks, scales] = packed.sizes(rows * columns);
        (packed.codes, packed.scales) = (bytes(codes), bytes(4 * scales));
        packed.nested.iter_mut().for_each(|nested| nested.codes = bytes(blocks));
        add(columns, Encoding::Bnb4(packed));
    }
    all
}

/// Runs `test` at each level.
fn at_every_level(mut test: impl FnMut(Arch)) {
    let levels = [
        Some(Arch::Scalar),
        #[cfg(target_arch = "x86_64")]
        pulp::x86::V3::try_new().map(Arch::V3),
        Some(Arch::new()),
    ];
    for level in levels.into_iter().flatten() {
        LEVEL.set(level);
        test(level);
    }
}

/// The bits of each value, where all NaNs count as one.
fn bits(values: &Array2<f32>) -> Array2<Option<u32>> {
    values.mapv(|x| (!x.is_nan()).then(|| x.to_bits()))
}

fn output_of(op: &Op, tokens: &[u32], inputs: &[ArrayView2<f32>]) -> Array2<f32> {
    let width = op.output_width(&Vec::from_iter(inputs.iter().map(|x| x.ncols()))).unwrap();
    let mut y = Array2::zeros((inputs.first().map_or(tokens.len(), |x| x.nrows()), width));
    apply(op, tokens, 0, inputs, y.view_mut());
    y
}

/// The factors of a row's blocks are computed a stretch at a time, and these rows end inside their second.
#[test]
fn long_rows_decode_and_multiply_as_the_reference_does() {
    let mut rng = fastrand::Rng::with_seed(1);
    for weight in every_format(5, 1280, 0xBF, &mut rng) {
        let (plain, columns) = (reference::dequantize(&weight), weight.columns());
        let x = Array2::from_shape_simple_fn((2, columns), || rng.f32() - 0.5);
        let op = Op::Matmul(Matmul { weight: weight.clone(), bias: None });
        at_every_level(|level| {
            assert_eq!(bits(&dequantize(&weight)), bits(&plain), "{level:?} {weight:?}");
            let [one, both] = [x.slice(s![..1, ..]), x.view()].map(|x| bits(&output_of(&op, &[], &[x])));
            assert_eq!(one.row(0), both.row(0), "{level:?} {weight:?}");
        });
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(12) })]

    #[test]
    fn any_bytes_decode_to_the_bits_of_the_reference(rows in 1..30_usize, seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for stored in every_format(rows, COLUMNS, 0xFF, &mut rng) {
            let order = Vec::from_iter((0..rows).map(|_| rng.usize(..rows)));
            let tokens = Vec::from_iter(order.iter().map(|&row| row as u32));
            let (plain, embed) = (bits(&reference::dequantize(&stored)), Op::Embed(stored.clone()));
            at_every_level(|level| {
                assert_eq!(bits(&dequantize(&stored)), plain, "{level:?} {stored:?}");
                assert_eq!(bits(&output_of(&embed, &tokens, &[])), plain.select(Axis(0), &order), "{level:?} {stored:?}");
            });
        }
    }

    /// A token that is 1 in one column and 0 elsewhere reads that column of the matrix. Since 0 · ∞ is NaN, it does so
    /// only in rows that are finite. Without the bit that 0xBF clears, no float is infinite.
    #[test]
    fn each_matmul_multiplies_by_the_values_of_the_reference(rows in 1..8_usize, mask in prop_oneof![Just(0xFF_u8), Just(0xBF)], seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for weight in every_format(rows, COLUMNS, mask, &mut rng) {
            let (plain, identity) = (reference::dequantize(&weight), Array2::<f32>::eye(weight.columns()));
            // Every seventh column keeps the test quick, and reaches every lane.
            let read = Vec::from_iter((rng.usize(..7).min(weight.columns() - 1)..weight.columns()).step_by(7));
            let tokens = identity.select(Axis(0), &read);
            let (matmul, experts) = (Op::Matmul(Matmul { weight: weight.clone(), bias: None }), Op::ExpertMatmul([weight.clone()].into()));
            let input = MatmulInput::new(tokens.mapv(f64::from).view());
            at_every_level(|level| {
                let holds = |got: ArrayView2<f32>, expected: &Array2<f32>, path: &str| {
                    for (got, expected) in got.columns().into_iter().zip(expected.rows()) {
                        let is_finite = expected.iter().all(|x| x.is_finite());
                        let agrees = if is_finite { got == expected.select(Axis(0), &read) } else { got.iter().all(|x| !x.is_finite()) };
                        assert!(agrees, "{path} {level:?} {weight:?}: {got} {expected}");
                    }
                };
                let mut one_by_one = Array2::zeros((read.len(), rows));
                for (mut y, x) in one_by_one.outer_iter_mut().zip(tokens.axis_chunks_iter(Axis(0), 1)) {
                    y.assign(&output_of(&matmul, &[], &[x]).row(0));
                }
                holds(one_by_one.view(), &plain, "one token");
                let [y, squares] = input.times_with_squares(&weight, &input);
                holds(y.view(), &plain, "many tokens");
                holds(squares.view(), &plain.pow2(), "squares");
                let ids = Array2::zeros((read.len(), 1));
                holds(output_of(&experts, &[], &[tokens.view(), ids.view()]).view(), &plain, "experts");
            });
        }
    }

    #[test]
    fn a_token_has_the_same_bits_at_widths_up_to_8(seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for weight in every_format(7, COLUMNS, 0xBF, &mut rng) {
            let x = Array2::from_shape_simple_fn((8, weight.columns()), || rng.f32() - 0.5);
            let op = Op::Matmul(Matmul { weight, bias: None });
            at_every_level(|level| {
                let wide = output_of(&op, &[], &[x.view()]);
                for token in 0..x.nrows() {
                    assert_eq!(output_of(&op, &[], &[x.slice(s![token..=token, ..])]).row(0), wide.row(token), "{level:?} {op:?}");
                }
            });
        }
    }

    /// Sums of small integers are exact in any order.
    #[test]
    fn a_wide_product_has_each_row_and_column_in_its_place((tokens, rows, columns) in (9..24_usize, 1..=64_usize, 1..300_usize), seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        // Rows of whole vectors are read in place, and others are decoded first.
        for (columns, precision) in [columns, columns.next_multiple_of(16)].into_iter().flat_map(|columns| Precision::ALL.map(|each| (columns, each))) {
            let [x, w] = [tokens, rows].map(|rows| Array2::from_shape_simple_fn((rows, columns), || f32::from(rng.i8(-9..10))));
            let encoding = Encoding::Dense(precision, precision.encode(w.as_slice().unwrap()).into());
            let op = Op::Matmul(Matmul { weight: Weight::new("w", rows, columns, encoding).unwrap(), bias: None });
            at_every_level(|level| assert_eq!(output_of(&op, &[], &[x.view()]), x.dot(&w.t()), "{level:?} {precision:?}"));
        }
    }

    #[test]
    fn a_product_follows_the_order_of_rows_from_several_matrices(seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let [x, w] = [11, 100].map(|rows| Array2::from_shape_simple_fn((rows, 64), || f32::from(rng.i8(-9..10))));
        let order = Vec::from_iter((0..150).map(|_| rng.usize(..100)));
        let expected = x.dot(&w.select(Axis(0), &order).t());
        for types in [[Precision::Bf16; 2], [Precision::F16, Precision::Bf16]] {
            let part = |(precision, values): (Precision, &[f32])| Weight::new("w", 50, 64, Encoding::Dense(precision, precision.encode(values).into())).unwrap();
            let parts = Vec::from_iter(types.into_iter().zip(w.as_slice().unwrap().chunks(50 * 64)).map(part));
            let op = Op::Matmul(Matmul { weight: Weight::reordered(&parts, &order).unwrap(), bias: None });
            for tokens in [1, 3, 11] {
                assert_eq!(output_of(&op, &[], &[x.slice(s![..tokens, ..])]), expected.slice(s![..tokens, ..]), "{types:?}");
            }
        }
    }

    /// Rounding both factors to bf16 moves each term by at most 2⁻⁷ of itself.
    #[test]
    fn a_rough_product_is_within_the_rounding_of_bf16(tokens in 1..12_usize, seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for weight in every_format(3, COLUMNS, 0xBF, &mut rng) {
            let (w, x) = (reference::dequantize(&weight).mapv(f64::from), Array2::from_shape_simple_fn((tokens, weight.columns()), || rng.f32() - 0.5));
            let rough = rough_product(&Op::Matmul(Matmul { weight: weight.clone(), bias: Some([9.0; 3].into()) }), &[x.view()]);
            let x = x.mapv(f64::from);
            let (exact, limits) = (x.dot(&w.t()), x.abs().dot(&w.abs().t()) / 127.0 + 1e-30);
            for ((&rough, exact), limit) in rough.iter().zip(exact).zip(limits).filter(|(_, limit)| *limit < 1e30) {
                assert!((f64::from(rough) - exact).abs() <= limit, "{weight:?}: {rough} {exact}");
            }
        }
    }

    #[test]
    fn a_bias_is_the_value_of_a_code_of_zero(rows in 1..5_usize, seed: u64) {
        for weight in every_format(rows, COLUMNS, 0xBF, &mut fastrand::Rng::with_seed(seed)) {
            let (biases, zeroed) = (group_biases(&weight), with_codes_of_zero(weight.encoding()));
            assert_eq!(biases.is_some(), zeroed.is_some(), "{weight:?}");
            let (Some(biases), Some(zeroed)) = (biases, zeroed) else { continue };
            let values = reference::dequantize(&Weight::new("w", rows, weight.columns(), zeroed).unwrap());
            let is_bound = matches!(weight.encoding(), Encoding::Integers(packed) if packed.groups() > biases.ncols());
            for ((row, column), &value) in values.indexed_iter() {
                let bias = biases[[row, column * biases.ncols() / weight.columns()]];
                assert!(if is_bound { bias.abs() >= value.abs() } else { bias == value }, "{weight:?}");
            }
        }
    }
}

/// `None` for a format whose codes do not count up from a bias.
fn with_codes_of_zero(encoding: &Encoding) -> Option<Encoding> {
    let (format, mut bytes) = match encoding {
        Encoding::Affine(affine) => {
            return Some(Encoding::Affine(Affine {
                codes: vec![0; affine.codes.len()].into(),
                ..affine.clone()
            }));
        }
        Encoding::Integers(packed)
            if packed.layout != IntegerLayout::Signed || packed.zero_points.is_some() =>
        {
            return Some(Encoding::Integers(Integers {
                codes: vec![0; packed.codes.len()].into(),
                ..packed.clone()
            }));
        }
        Encoding::Ggml(format, bytes) => (*format, bytes.to_vec()),
        _ => return None,
    };
    let size = format.kind().block_bytes;
    let codes = match format {
        Ggml::Q4_0 | Ggml::Q5_0 | Ggml::Q1_0 | Ggml::Q2_0 => 2..size,
        Ggml::Q4_1 | Ggml::Q5_1 => 4..size,
        Ggml::Q2_K => 16..80,
        Ggml::Q3_K => 0..96,
        Ggml::Q4_K | Ggml::Q5_K => 16..size,
        Ggml::Q6_K => 0..192,
        Ggml::TQ1_0 | Ggml::TQ2_0 => 0..size - 2,
        _ => return None,
    };
    bytes.chunks_mut(size).for_each(|block| block[codes.clone()].fill(0));
    Some(Encoding::Ggml(format, bytes.into()))
}
