//! RMSNorm: its scale, a comparison of its bits, and its mistakes.

use std::collections::BTreeSet;

use layerdiff_core::{Op, Precision, RmsNorm};
use layerdiff_cpu::simd::{all, fill, vectorised};
use ndarray::{Array1, Array2, s};

use crate::arrays::{flat, flat_mut};
use crate::ops::shared::{
    E, Effort, Mistake, OpRules, OutputKind, Piece, Sampler, Site, WEIGHT_CASTS, by_heads, eps_guesses,
    flushed, held_in, loading_error, loading_variance, mean, serial_sum, square, stored, tails,
};
use crate::stats::Expectation;

pub(super) fn rules(op: &RmsNorm) -> OpRules<'_> {
    let expect = |piece: &Piece, effort: Effort| expect(op, piece, effort.replay(piece));
    OpRules {
        head_width: Some(op.weight.len()),
        is_always_searched: true,
        own_check: Some(Box::new(|_, sample| odd_bits(op, sample))),
        explains_bits: Some(Box::new(|piece, results| explains_bits(op, piece, results))),
        ..OpRules::new(OutputKind::Mixed, WEIGHT_CASTS, |precision| loading_bias(op, precision), expect)
    }
}

fn expect(op: &RmsNorm, piece: &Piece, value: Array2<f64>) -> Expectation {
    let (precision, weight) = (piece.precision, Vec::from_iter(op.weight.iter().map(|&w| f64::from(w))));
    let [x, y] = [&piece.inputs[0], &value].map(|all| all.as_standard_layout());
    let [x, y] = [&x, &y].map(|all| flat(all.view()).chunks(weight.len()));
    let (length, u) = (op.weight.len(), precision.unit_roundoff());
    let n = length as f64;
    let (of_weights, bias_of_weights) = weight_errors(op, piece);
    let mut variance = Array2::zeros(value.dim());
    let (mut total_loss, mut total_of_eps) = (0.0, 0.0);
    for ((variance, y), x) in flat_mut(variance.view_mut()).chunks_mut(length).zip(y).zip(x) {
        let mut fourth_powers = 0.0;
        let (sum, loss) = serial_sum(x.iter().map(|x| x * x).inspect(|&x2| fourth_powers += square(x2)));
        let padded_sum = (sum + n * op.eps).max(f64::MIN_POSITIVE);
        let loss = if loss > 0.0 { loss / (2.0 * padded_sum) } else { 0.0 };
        total_loss += loss;
        // A fused add and norm sees each input before the rounding that the trace shows.
        let unrounded_inputs = 1.0 + fourth_powers / padded_sum / padded_sum;
        let relative = square(u) * unrounded_inputs + square(E) * (n / 4.0 + 64.0) + square(loss);
        let factor = (n / padded_sum).sqrt();
        // Some engines round the RMS or its inverse. Where eps outweighs the values, all rows round it alike.
        if sum < n * op.eps {
            let error = |x: f64| (f64::from(precision.round(x as f32)) / x - 1.0).abs().min(u);
            total_of_eps += error(factor).max(error(1.0 / factor));
        }
        fill(
            variance,
            [y, x, &weight, &of_weights],
            #[inline(always)]
            move |[y, x, w, of_weight]| {
                let normalised = stored(precision, x * factor) + flushed(precision, x) * square(factor);
                stored(precision, y) + w * w * normalised + relative * y * y + of_weight * square(x * factor)
            },
        );
    }
    let bias = (total_loss + total_of_eps) / (value.len() / length) as f64 / 2.0 + bias_of_weights;
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}

/// The squared scale of each weight as the engine holds it, and the relative error that they have in common.
fn weight_errors(op: &RmsNorm, piece: &Piece) -> (Vec<f64>, f64) {
    let mut variances = Vec::from_iter(op.weight.iter().map(|&w| loading_variance(piece, w)));
    let [plain, offset] = loading_errors(op, held_in(piece));
    variances.iter_mut().zip(&offset).for_each(|(variance, error)| *variance += 3.0 * square(*error));
    // The slope weighs each column by one over its relative variance.
    let u = piece.precision.unit_roundoff();
    let share = |w: f64, error: f64| 1.0 / (square(u) + 3.0 * square(error / w));
    (variances, common_error(op, &plain, share).max(common_error(op, &offset, share)))
}

/// How far rounding the weights to `precision` on loading changes the length of every token's result.
fn loading_bias(op: &RmsNorm, precision: Precision) -> f64 {
    let [plain, offset] = loading_errors(op, precision).map(|errors| common_error(op, &errors, |w, _| w * w));
    plain.max(offset)
}

/// What loading in `precision` adds to each weight if it is stored as it is, and if it is stored less 1. Either is
/// empty if it cannot happen.
fn loading_errors(op: &RmsNorm, precision: Precision) -> [Vec<f64>; 2] {
    let fits = |precision: Precision| all(&op.weight, |w| precision.round(w) == w);
    if fits(precision) {
        return Default::default();
    }
    let errors =
        |offset: f32| Vec::from_iter(op.weight.iter().map(|&w| loading_error(precision, w - offset)));
    // Gemma and Qwen3-Next store each weight less 1, and the op has the sums. Those lose nothing when 1 is taken
    // off again, which of other weights is true only of large or 16-bit ones.
    let is_sum = !fits(Precision::F16) && !fits(Precision::Bf16) && all(&op.weight, |w| w - 1.0 + 1.0 == w);
    [errors(0.0), if is_sum { errors(1.0) } else { Vec::new() }]
}

/// The size of the mean relative error of the weights, each with the `share` that it and its error give.
fn common_error(op: &RmsNorm, errors: &[f64], share: impl Fn(f64, f64) -> f64) -> f64 {
    let (mut sum, mut total) = (0.0, 0.0);
    for (w, &error) in op.weight.iter().map(|&w| f64::from(w)).zip(errors).filter(|&(w, _)| w != 0.0) {
        (sum, total) = (sum + share(w, error) * error / w, total + share(w, error));
    }
    if total > 0.0 { f64::abs(sum / total) } else { 0.0 }
}

/// Compares a 16-bit norm bit for bit, which shows mistakes far smaller than its rounding.
///
/// Nearly all engines round once at the end, or once before and once after the weight. Others exist, so odd bits alone
/// prove nothing. A mistake that makes them all match does.
fn odd_bits(op: &RmsNorm, sample: Sampler) -> Option<String> {
    const ROWS: usize = 24;
    let share = sample(ROWS).iter().find_map(|(piece, got)| {
        Some(odd_mismatches(op, piece, got, || piece.replay())? as f64 / got.len() as f64)
    })?;
    Some(format!("the bits of {:.1}% of the results match no usual order of rounding", 100.0 * share))
}

fn explains_bits(op: &RmsNorm, piece: &Piece, [got, right, replay]: [&Array2<f64>; 3]) -> bool {
    odd_mismatches(op, piece, got, || right.clone())
        .is_some_and(|odd| mismatches(op, piece.precision, got, replay) * 20 <= odd)
}

/// The elements whose bits differ from the `right` result's, if `piece` can tell and they are too many for chance.
fn odd_mismatches(
    op: &RmsNorm,
    piece: &Piece,
    got: &Array2<f64>,
    right: impl FnOnce() -> Array2<f64>,
) -> Option<usize> {
    /// Some engines round each row's factor, which one fitted value could mimic in fewer tokens than this.
    const MIN_TOKENS: usize = 8;
    // Rows that eps outweighs all have the same factor, so they do not count.
    let rows = piece.rows.iter().zip(piece.inputs[0].outer_iter());
    let tokens = rows.filter(|(_, x)| x.dot(x) >= x.len() as f64 * op.eps).map(|(row, _)| row.token);
    let can_tell = piece.precision != Precision::F32 && BTreeSet::from_iter(tokens).len() >= MIN_TOKENS;
    can_tell
        .then(|| mismatches(op, piece.precision, got, &right()))
        .filter(|&count| count >= 40.max(got.len() / 200))
}

/// Elements that differ, under the order of rounding that agrees best.
fn mismatches(op: &RmsNorm, precision: Precision, got: &Array2<f64>, replay: &Array2<f64>) -> usize {
    let [got, replay] = [got, replay].map(|all| all.as_standard_layout());
    let [got, replay] = [&got, &replay].map(|all| flat(all.view()).chunks(op.weight.len()));
    let mut counts = [0; 5];
    for (got, replay) in got.zip(replay) {
        let own = vectorised(
            #[inline(always)]
            move || {
                let (round, mut counts) = (|x: f64| f64::from(precision.round(x as f32)), [0_usize; 5]);
                for ((&got, &y), &w) in got.iter().zip(replay).zip(&*op.weight) {
                    let w = f64::from(w);
                    let t = if w == 0.0 { 0.0 } else { y / w };
                    // The weight may be rounded on loading, and in some families it is stored less 1.
                    let (loaded, offset) = (round(w), 1.0 + round(w - 1.0));
                    let products = [y, loaded * t, offset * t, loaded * round(t), round(offset) * round(t)];
                    for order in 0..5 {
                        counts[order] += usize::from(got != round(products[order]));
                    }
                }
                counts
            },
        );
        counts.iter_mut().zip(own).for_each(|(count, own)| *count += own);
    }
    counts.into_iter().min().unwrap_or_default()
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("norm-eps", "eps is {}, not the config's")
        .fitted_from(eps_guesses)
        .at_least(0.0)
        .gives(|site, eps| site.as_op(Op::RmsNorm(RmsNorm { eps: eps.value, ..op(site)?.clone() }))),
    Mistake::new("norm-eps-outside", "eps is added to the root, not under it")
        .gives(|site, _| normalised(site, |x, eps| x / (mean(&x.pow2()).sqrt() + eps))),
    Mistake::new("norm-one-plus-weight", "1 is added to the weights, as in Gemma")
        .gives(|site, _| with_weights(site, |w| 1.0 + w)),
    Mistake::new("norm-weight-minus-one", "the weights are 1 too small")
        .gives(|site, _| with_weights(site, |w| w - 1.0)),
    Mistake::new("norm-no-weight", "the weights are not applied")
        .gives(|site, _| with_weights(site, |_| 1.0)),
    Mistake::new("norm-centred", "the mean is subtracted first, as in LayerNorm")
        .gives(|site, _| normalised(site, |x, eps| (x - mean(x)) / (x.var(0.0) + eps).sqrt())),
    Mistake::new("norm-n-minus-one", "the sum of squares is divided by n − 1, not n")
        .gives(|site, _| Some(site.right() * (1.0 - 1.0 / op(site)?.weight.len() as f64).sqrt())),
    Mistake::new("norm-f16-overflow", "the sum of squares is held in f16 and overflows").gives(|site, _| {
        normalised(site, |x, eps| {
            let overflows = Precision::F16.round(x.pow2().sum() as f32).is_infinite();
            x / if overflows { f64::INFINITY } else { (mean(&x.pow2()) + eps).sqrt() }
        })
    }),
    Mistake::new("norm-tail-dropped", "the last {} value(s) are left out of the sum of squares")
        .with_values(|site| tails(op(site).map_or(0, |op| op.weight.len())).into_iter().rev().collect())
        .gives(|site, tail| {
            let kept = s![..op(site)?.weight.len().saturating_sub(tail.value as usize)];
            normalised(site, |x, eps| x / (x.slice(kept).pow2().sum() / x.len() as f64 + eps).sqrt())
        }),
    Mistake::new("norm-whole-row", "all heads or groups are normalised together, not each on its own").gives(
        |site, _| {
            let op = op(site).filter(|op| op.weight.len() < site.x().ncols())?;
            let weight = op.weight.iter().copied().cycle().take(site.x().ncols()).collect();
            site.as_op(Op::RmsNorm(RmsNorm { weight, eps: op.eps }))
        },
    ),
];

fn op<'a>(site: &Site<'a>) -> Option<&'a RmsNorm> {
    if let Op::RmsNorm(op) = site.piece.op { Some(op) } else { None }
}

fn with_weights(site: &Site, change: fn(f32) -> f32) -> Option<Array2<f64>> {
    let RmsNorm { weight, eps } = op(site)?;
    site.as_op(Op::RmsNorm(RmsNorm { weight: weight.iter().copied().map(change).collect(), eps: *eps }))
}

/// The weights times what `normalise` makes of each head and eps.
fn normalised(site: &Site, normalise: impl Fn(&Array1<f64>, f64) -> Array1<f64>) -> Option<Array2<f64>> {
    op(site).map(|op| by_heads(site, &op.weight, |x, weight| normalise(x, op.eps) * weight))
}
