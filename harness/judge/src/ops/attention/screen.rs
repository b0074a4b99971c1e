//! Attention's result with a lower bound of its scale, in f32. What is within that bound is within the scale.

use layerdiff_core::{GeneralAttention, Precision};
use layerdiff_cpu::fast::{ScoreVariance, attention_with_variance};
use layerdiff_cpu::simd::{map, update};
use ndarray::Array2;

use crate::arrays::{flat, flat_mut};
use crate::ops::attention::scale::{bias_of_sum, inner_type, per_product, per_score, variance_of_sum};
use crate::ops::shared::{E, Piece, square, stored};
use crate::stats::Expectation;

/// The rows of `piece` must have consecutive positions.
pub(super) fn expect(op: &GeneralAttention, piece: &Piece) -> Expectation {
    let inputs = Vec::from_iter(piece.inputs.iter().map(|x| map([x], |[x]| x as f32)));
    let inputs = Vec::from_iter(inputs.iter().map(|x| x.view()));
    let inner = inner_type(piece);
    // Variances are counted in u², so that f32 holds them.
    let unit = square(inner.unit_roundoff());
    let [per_score, per_product, from_exp] = [per_score(op, piece), per_product(op, piece), 4.0 * square(E)]
        .map(|variance| (variance / unit) as f32);
    // In 16 bits the scores' own rounding is enough of a bound, which saves a product. A cap shrinks both.
    let errors = match (op.soft_cap, inner) {
        (Some(_), _) => ScoreVariance { per_product: 0.0, per_score: 1.0, constant: 0.0 },
        (None, Precision::F32) => ScoreVariance { per_product, per_score, constant: from_exp },
        (None, _) => ScoreVariance { per_product: 0.0, per_score, constant: from_exp },
    };
    let [value, spread] = attention_with_variance(op, &inputs, piece.rows[0].position, errors);
    // In f32 this replay is itself off by up to two scales, which come off the six that an element may be.
    let share = if inner == Precision::F32 { square(4.0 / 6.0) } else { 1.0 };
    let mut variance = map([&value, &spread], move |[o, spread]| {
        share * (stored(inner, o.into()) + unit * f64::from(if spread < 0.0 { 0.0 } else { spread }))
    });
    let value: Array2<f64> = map([&value], |[o]| o.into());
    // Where one key has nearly all the weight, the spread is lost to cancellation, and the sum's own error is what is left.
    for (index, row) in piece.rows.iter().enumerate().filter(|_| op.keys_input().is_none()) {
        let relative = share * variance_of_sum(piece, op.visible_to(row).len());
        let (variance, value) = (flat_mut(variance.row_mut(index)), flat(value.row(index)));
        update(variance, [value], move |variance, [o]| *variance += relative * o * o);
    }
    Expectation { bias: bias_of_sum(piece), ..Expectation::unbiased(value, variance, inner) }
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{Allow, Attention, Op, Precision, Rounding, Schedule, Timeline};
    use ndarray::ArcArray2;

    use crate::ops::Effort;
    use crate::replay::Operands;
    use crate::stats::{Tally, Z_LIMIT};

    /// The screen must pass right results, or it only costs time. And whatever it passes must be within the whole scale.
    #[test]
    fn on_a_sharp_softmax_in_f32_the_screen_passes_right_results_and_no_wrong_one() {
        let (tokens, head_dim, mut rng) = (300, 256, fastrand::Rng::with_seed(1));
        let timeline = Timeline::new(&Schedule::consecutive([&Vec::from_iter(0..tokens as u32)[..]]));
        // Gemma 4 does not scale its scores, so they have a standard deviation of about 5, as these do.
        let attention =
            Attention { heads: 1, kv_heads: 1, head_dim, scale: 1.0, window: None, soft_cap: None };
        let op = &Op::Attention(attention);
        for allow in [Allow::default(), Allow::default().with(Rounding::F16AttentionSums)] {
            let random = |_| ArcArray2::from_shape_simple_fn((tokens, head_dim), || 2.0 * rng.f32() - 1.0);
            let inputs = (0..3).map(random).collect();
            let (timeline, precision) = (&timeline, Precision::F32);
            let operands = Operands { op, inputs, width: head_dim, timeline, precision, by_step: &[], allow };
            let (piece, expect) = (operands.piece(&timeline.rows), crate::ops::rules(op).expect);
            let (screen, plain) = (expect(&piece, Effort::Screen), expect(&piece, Effort::Plain));
            assert!(Tally::of(&timeline.rows, &plain.value.mapv(|y| y as f32), &screen, head_dim).is_clean());
            let farthest_passed = (&screen.value - &plain.value).abs() + screen.variance.sqrt() * Z_LIMIT;
            assert!((farthest_passed / plain.variance.sqrt()).iter().all(|&z| z <= Z_LIMIT));
            assert!(screen.bias <= plain.bias);
        }
    }
}
