//! Attention's result with a lower bound of its scale, in f32. What is within that bound is within the scale.

use layerdiff_core::{Attention, Precision};
use layerdiff_cpu::fast::{QueryBlock, softmax};
use layerdiff_cpu::simd::{fill, map};
use ndarray::Array2;

use super::attention::{per_product, per_score};
use super::{E, Expectation, intermediate, square, stored};
use crate::case::Case;

/// The rows of `case` must have consecutive positions.
pub(super) fn expect(op: &Attention, case: &Case) -> Expectation {
    let [q, k, v] = [0, 1, 2].map(|input| map([&case.inputs[input]], |[x]| x as f32));
    let inner = intermediate(case);
    // Variances are counted in u², so that f32 holds them.
    let unit = square(inner.unit_roundoff());
    let [per_score, per_product, from_exp] = [per_score(op, case), per_product(op, case), 4.0 * square(E)]
        .map(|variance| (variance / unit) as f32);
    let (start, is_capped) = (case.rows[0].position, op.soft_cap.is_some());

    let [value, spread] = QueryBlock::map(op, [q.view(), k.view(), v.view()], start, true, |block| {
        let mut p = block.scores();
        // In 16 bits the scores' own rounding is enough of a bound, which saves a product. A cap shrinks both.
        let mut moved = Array2::zeros(p.dim());
        if inner == Precision::F32 && !is_capped {
            // Not `dot`, which lays its result out by columns if a head has one value.
            let factor = per_product * square(op.scale) as f32;
            ndarray::linalg::general_mat_mul(factor, &block.q.pow2(), &block.k.pow2().t(), 0.0, &mut moved);
        }
        let per_score = if is_capped { 1.0 } else { per_score };
        let mut all = Array2::zeros(p.dim());
        for row in 0..p.nrows() {
            let [p, moved, all] = [&mut p, &mut moved, &mut all]
                .map(|x| block.mask(row, x.row_mut(row).into_slice().expect("contiguous")));
            let from_exp = if is_capped { 0.0 } else { from_exp };
            fill(all, [p, moved], move |[score, moved]| moved + per_score * score * score + from_exp);
            softmax(p);
            fill(moved, [p, all], |[p, of_score]| p * p * of_score);
            fill(all, [p, moved], |[p, moved]| moved + p * p);
        }
        let (o, linear) = (block.mix(&p, block.v), block.mix(&moved, block.v));
        let mut spread = block.mix(&all, block.v.pow2().view());
        for (row, moved) in moved.outer_iter().enumerate() {
            let total = moved.sum();
            ndarray::azip!((spread in spread.row_mut(row), &o in o.row(row), &linear in linear.row(row)) {
                // The terms may cancel, so leave out what f32 could have lost of them.
                *spread = 0.9999 * (*spread + o * o * total) - 2.0 * o * linear;
            });
        }
        [o, spread]
    });
    // In f32 this replay is itself off by up to two scales, which come off the six that an element may be.
    let share = if inner == Precision::F32 { square(4.0 / 6.0) } else { 1.0 };
    let variance = map([&value, &spread], move |[o, spread]| {
        share * (stored(inner, o.into()) + unit * f64::from(if spread < 0.0 { 0.0 } else { spread }))
    });
    Expectation::unbiased(map([&value], |[o]| o.into()), variance, inner)
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{
        Allow, Attention, Encoding, GatedDelta, Matmul, Op, Precision, Schedule, Timeline, Weight,
    };
    use ndarray::{ArcArray2, Zip};

    use crate::case::Operands;
    use crate::scale::{Effort, Projection, expect};

    /// A screen that were wider than the scale anywhere could pass a wrong op.
    #[test]
    fn no_screen_is_wider_than_its_scale() {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..120 {
            let (precision, tokens, size) =
                (Precision::ALL[round % 3], rng.usize(1..70), 4_f32.powi(rng.i32(-3..2)));
            let timeline = Timeline::new(&Schedule::consecutive([&vec![0; tokens][..]]));
            // Repeated tokens make the terms of attention's scale cancel.
            let period = if round % 4 == 0 { 1 } else { tokens };
            let mut random = |rows: usize, columns: usize| {
                let values =
                    ArcArray2::from_shape_simple_fn((rows, columns), || size * (4.0 * rng.f32() - 2.0));
                ArcArray2::from_shape_fn((rows, columns), |(row, column)| {
                    precision.round(values[[row % period, column]])
                })
            };
            let (window, soft_cap) = ((round % 5 == 0).then_some(9), (round % 7 == 0).then_some(5.0));
            let attention = Op::Attention(Attention {
                heads: 4,
                kv_heads: 2,
                head_dim: 16,
                scale: 0.25,
                window,
                soft_cap,
            });
            let bytes = precision.encode(random(64, 64).as_slice().unwrap()).into();
            let weight = Weight::new("w", 64, 64, Encoding::Dense(precision, bytes)).unwrap();
            let matmul = Op::Matmul(Matmul { weight, bias: None });
            let (rate, bias) = ([1e-3, 0.05, 1.0, 9.0].into(), [0.5; 4].into());
            let delta = Op::GatedDelta(GatedDelta { key_heads: 2, key_dim: 12, value_dim: 16, rate, bias });
            for (op, widths) in [(&attention, &[64, 32, 32][..]), (&matmul, &[64]), (&delta, &[112, 4, 4])] {
                let inputs = widths.iter().map(|&width| random(tokens, width)).collect();
                let operands = Operands {
                    by_step: &[],
                    op,
                    inputs,
                    width: 64,
                    timeline: &timeline,
                    precision,
                    allow: Allow::default(),
                };
                let case = operands.case(&timeline.rows);
                let plain = expect(&case, Effort::Plain);
                let screen = if let Op::Matmul(op) = op {
                    let got = plain.value.mapv(|y| precision.round(y as f32 + 1e-6 * size * size));
                    Projection::new(op, &case, Effort::Screen).expect(0..64, Some(got.view()))
                } else {
                    expect(&case, Effort::Screen)
                };
                assert!(screen.bias <= plain.bias && screen.shared <= plain.shared);
                Zip::from(&screen.value)
                    .and(&screen.variance)
                    .and(&plain.value)
                    .and(&plain.variance)
                    .for_each(|tuned, bound, y, variance| {
                        assert!((tuned - y).abs() <= 2.0 * variance.sqrt(), "{round} {}", op.name());
                        // Results that differ in their last bits may lie on either side of a power of two, where an ulp doubles.
                        let leap = (precision.half_ulp(*tuned).powi(2)
                            - precision.half_ulp(y * (1.0 - 1e-12)).powi(2))
                        .max(0.0);
                        assert!(
                            *bound <= 1.01 * variance + leap,
                            "{round} {}: {bound} {variance}",
                            op.name()
                        );
                    });
            }
        }
    }
}
