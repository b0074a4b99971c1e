//! LayerNorm: its scale and its mistakes.

use layerdiff_core::{LayerNorm, Op, Precision};
use ndarray::{Array1, Array2, Zip};

use crate::ops::shared::{
    E, Effort, Mistake, OpRules, OutputKind, Piece, Site, WEIGHT_CASTS, by_heads, constant_error,
    eps_guesses, held_in, loading_error, loading_variance, mean, serial_sum, square, stored, values,
};
use crate::stats::Expectation;

pub(super) fn rules(op: &LayerNorm) -> OpRules<'_> {
    let expect = |piece: &Piece, effort: Effort| expect(op, piece, effort.replay(piece));
    OpRules {
        head_width: Some(op.weight.len()),
        is_always_searched: true,
        ..OpRules::new(OutputKind::Mixed, WEIGHT_CASTS, |precision| loading_bias(op, precision), expect)
    }
}

/// The weight and the bias of each column of a head.
fn parameters(op: &LayerNorm) -> impl Iterator<Item = [f32; 2]> {
    op.weight.iter().enumerate().map(|(column, &w)| [w, op.bias.as_ref().map_or(0.0, |bias| bias[column])])
}

/// A weight or a bias, with the error and the squared scale that it gets when an engine loads it.
struct Loaded {
    value: f64,
    error: f64,
    variance: f64,
}

/// A healthy kernel sums in f32, and may round every other step to the activations' type. It may also take the
/// variance as `mean(x²) − mean(x)²`, so the errors of its sums are relative to the input before that is centred.
fn expect(op: &LayerNorm, piece: &Piece, value: Array2<f64>) -> Expectation {
    let (precision, head, n) = (piece.precision, (1, op.weight.len()), op.weight.len() as f64);
    let (u, held) = (precision.unit_roundoff(), held_in(piece));
    // What loading does to each column's weight and bias is the same in every row.
    let loading = |p: f32| {
        let variance = square(loading_error(precision, p)) + loading_variance(piece, p);
        Loaded { value: p.into(), error: loading_error(held, p), variance }
    };
    let columns = Vec::from_iter(parameters(op).map(|pair| pair.map(loading)));
    let mut variance = Array2::zeros(value.dim());
    // `common / total` is the slope that the statistics would find in the errors that all rows have alike.
    let (mut common, mut total, mut worst_factor) = (0.0, f64::MIN_POSITIVE, 0.0_f64);
    Zip::from(variance.exact_chunks_mut(head)).and(piece.inputs[0].exact_chunks(head)).for_each(
        |mut variance, x| {
            let mean = x.sum() / n;
            let spread = x.fold(0.0, |sum, x| sum + square(x - mean)) / n;
            let (factor, size) = ((spread + op.eps).sqrt().recip(), spread + square(mean));
            let sum_error = E * (n / 4.0 + 64.0).sqrt();
            let mean_error = sum_error * size.sqrt() + serial_sum(x.iter().copied()).1 / n;
            let square_error = sum_error * size + serial_sum(x.iter().map(|x| x * x)).1 / n;
            let factor_error = ((square_error / 2.0 + mean.abs() * mean_error) * square(factor)).min(1.0);
            worst_factor = worst_factor.max(factor_error);
            // Where eps outweighs the values, all rows have the same factor, and round it alike.
            let of_eps =
                if spread < op.eps { constant_error(factor, precision).min(u) + u / 2.0 } else { 0.0 };
            for ((variance, &x), [w, b]) in variance.iter_mut().zip(x).zip(&columns) {
                let (t, weight) = ((x - mean) * factor, w.value);
                let y = t * weight + b.value;
                // A fused add and norm sees each input before the rounding that the trace shows.
                let centred = square(mean_error)
                    + [x, mean, x - mean].map(|it| stored(precision, it)).iter().sum::<f64>();
                let normalised = stored(precision, t)
                    + centred * square(factor)
                    + (2.0 * u * u + square(factor_error)) * t * t;
                *variance = stored(precision, y)
                    + stored(precision, t * weight)
                    + square(weight) * normalised
                    + t * t * w.variance
                    + b.variance;
                if variance.is_normal() {
                    let shift = t * w.error + b.error;
                    common += (shift * y + of_eps * (t * weight * y).abs()) / *variance;
                    total += y * y / *variance;
                }
            }
        },
    );
    Expectation { value, variance, bias: f64::abs(common / total), shared: u / 2.0 + worst_factor }
}

/// How far rounding the weight and the bias to `precision` on loading changes the length of every token's result.
fn loading_bias(op: &LayerNorm, precision: Precision) -> f64 {
    let sum =
        |term: &dyn Fn(f32) -> f64| parameters(op).flatten().map(|p| f64::from(p) * term(p)).sum::<f64>();
    sum(&|p| loading_error(precision, p)).abs() / sum(&f64::from).max(f64::MIN_POSITIVE)
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("layer-norm-eps", "eps is {}, not the config's")
        .fitted_from(eps_guesses)
        .at_least(0.0)
        .gives(|site, eps| changed(site, |op| op.eps = eps.value)),
    Mistake::new("layer-norm-no-bias", "the bias is not added")
        .gives(|site, _| changed(site, |op| op.bias = None)),
    Mistake::new("layer-norm-one-plus-weight", "1 is added to the weights")
        .gives(|site, _| changed(site, |op| op.weight = op.weight.iter().map(|w| 1.0 + w).collect())),
    Mistake::new("layer-norm-not-centred", "the mean is not subtracted, as in RMSNorm")
        .gives(|site, _| normalised(site, |x, eps| x / (x.var(0.0) + square(mean(x)) + eps).sqrt())),
    Mistake::new("layer-norm-raw-variance", "the variance is taken around 0, not around the mean").gives(
        |site, _| normalised(site, |x, eps| (x - mean(x)) / (x.var(0.0) + square(mean(x)) + eps).sqrt()),
    ),
    Mistake::new("layer-norm-n-minus-one", "the variance divides by n − 1, not n")
        .gives(|site, _| normalised(site, |x, eps| (x - mean(x)) / (x.var(1.0) + eps).sqrt())),
    Mistake::new("layer-norm-eps-outside", "eps is added to the root, not under it")
        .gives(|site, _| normalised(site, |x, eps| (x - mean(x)) / (x.std(0.0) + eps))),
    Mistake::new("layer-norm-padding", "{} zero(s) of padding are centred too, and enter the variance")
        .with_values(|site| {
            values(
                (1..11)
                    .map(|power| length(site).next_multiple_of(1 << power) - length(site))
                    .map(|zeros| zeros as f64),
            )
        })
        .gives(|site, zeros| {
            normalised(site, |x, eps| {
                (x - mean(x)) / (x.var(0.0) + zeros.value * square(mean(x)) / x.len() as f64 + eps).sqrt()
            })
        }),
];

/// The values that are normalised together, or 0 if the site is no LayerNorm.
fn length(site: &Site) -> usize {
    if let Op::LayerNorm(op) = site.piece.op { op.weight.len() } else { 0 }
}

/// The result of the site's LayerNorm with other settings.
fn changed(site: &Site, change: impl FnOnce(&mut LayerNorm)) -> Option<Array2<f64>> {
    let Op::LayerNorm(mut op) = site.piece.op.clone() else { return None };
    change(&mut op);
    site.as_op(Op::LayerNorm(op))
}

/// The weight and the bias, applied to what `normalise` makes of each head and eps.
fn normalised(site: &Site, normalise: impl Fn(&Array1<f64>, f64) -> Array1<f64>) -> Option<Array2<f64>> {
    let Op::LayerNorm(op) = site.piece.op else { return None };
    let bias = Array1::from_iter(parameters(op).map(|[_, b]| f64::from(b)));
    Some(by_heads(site, &op.weight, |x, weight| normalise(x, op.eps) * weight + &bias))
}
