//! Attention's result with a lower bound of its scale, in f32. What is within that bound is within the scale.

use layerdiff_core::{Attention, Precision};
use layerdiff_cpu::fast::{QueryBlock, softmax};
use layerdiff_cpu::simd::{fill, map};
use ndarray::Array2;

use crate::arrays::flat_mut;
use crate::ops::attention::scale::{inner_type, per_product, per_score};
use crate::ops::shared::{E, Piece, square, stored};
use crate::stats::Expectation;

/// The rows of `piece` must have consecutive positions.
pub(super) fn expect(op: &Attention, piece: &Piece) -> Expectation {
    let [q, k, v] = [0, 1, 2].map(|input| map([&piece.inputs[input]], |[x]| x as f32));
    let inner = inner_type(piece);
    // Variances are counted in u², so that f32 holds them.
    let unit = square(inner.unit_roundoff());
    let [per_score, per_product, from_exp] = [per_score(op, piece), per_product(op, piece), 4.0 * square(E)]
        .map(|variance| (variance / unit) as f32);
    let (start, is_capped) = (piece.rows[0].position, op.soft_cap.is_some());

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
            let [p, moved, all] =
                [&mut p, &mut moved, &mut all].map(|x| block.mask(row, flat_mut(x.row_mut(row))));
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
