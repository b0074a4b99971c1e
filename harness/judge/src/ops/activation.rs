//! SiLU, GELU and the sigmoid.

use std::f64::consts::FRAC_2_PI;

use layerdiff_core::{Activation, Op, Rounding};
use layerdiff_cpu::reference::activation;
use layerdiff_cpu::simd::map;
use ndarray::{Array2, Zip};

use crate::ops::shared::{
    E, Effort, Mistake, OpRules, OutputKind, Piece, Site, UNBIASED, forms, intermediate, square, stored,
};
use crate::stats::Expectation;

pub(super) fn rules(kind: Activation) -> OpRules<'static> {
    let expect = move |piece: &Piece, effort: Effort| expect(kind, piece, effort.replay(piece));
    OpRules::new(OutputKind::Elementwise, &[Rounding::F16Activations], UNBIASED, expect)
}

fn expect(kind: Activation, piece: &Piece, value: Array2<f64>) -> Expectation {
    let precision = intermediate(piece);
    let (u, tiny, elements) = (precision.unit_roundoff(), precision.tiny(), [&*value, &*piece.inputs[0]]);
    // A kernel fused with the matmul sees x before it is rounded. For very negative x, y falls so fast that this shows.
    let common = move |y: f64, x: f64, steepness: f64| {
        stored(precision, y) + square(u * y * (1.0 + steepness)) + square(x * tiny / 4.0)
    };
    // `reach` is σ(−x), which is how far an error in exp reaches the result.
    let from_exp = |x: f64, reach: f64| 4.0 + square(8.0 + (6.0 + 4.0 * x.abs()) * reach);
    // A sigmoid may be (1 + tanh(x / 2)) / 2, which cancels as GELU does.
    let mut variance = match kind {
        Activation::Silu => map(
            elements,
            #[inline(always)]
            move |[y, x]| {
                let reach = if x == 0.0 { 0.5 } else { 1.0 - y / x };
                common(y, x, -x.min(0.0)) + square(E * y) * (x * x + from_exp(x, reach)) + square(2.0 * E * x)
            },
        ),
        // The exponential and the sum may each be rounded.
        Activation::Sigmoid => map(
            elements,
            #[inline(always)]
            move |[y, x]| {
                stored(precision, y)
                    + 2.0 * square(u * y)
                    + square(tiny / 4.0)
                    + square(E * y) * from_exp(x, 1.0 - y)
                    + square(2.0 * E)
            },
        ),
        // For negative x, 1 + erf and 1 + tanh cancel, and leave an error in proportion to x.
        Activation::Gelu | Activation::GeluTanh => map(
            elements,
            #[inline(always)]
            move |[y, x]| {
                let cancelled = square(4.0 * E * x) + square(u * x / 2.0);
                common(y, x, square(x.min(0.0))) + square(E * y) * (68.0 + x * x) + cancelled
            },
        ),
    };
    if let Some(noise) = &piece.noise[0] {
        Zip::from(&mut variance).and(noise).and(&value).and(&piece.inputs[0]).for_each(
            |variance, noise, y, x| {
                *variance += square(activation(kind, x + noise.sqrt()) - y);
            },
        );
    }
    Expectation::unbiased(value, variance, precision)
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("activation-gelu", "the activation is GELU, exact or by tanh, where the model's is SiLU")
        .with_forms(|_| forms(2))
        .gives(|site, guess| {
            let Op::Activation(Activation::Silu) = site.piece.op else { return None };
            Some(site.x().mapv(|x| activation([Activation::Gelu, Activation::GeluTanh][guess.form], x)))
        }),
    Mistake::new("activation-other-gelu", "GELU is exact where the model's is by tanh, or the reverse")
        .gives(|site, _| match site.piece.op {
            Op::Activation(Activation::Gelu) => activated(site, |x| activation(Activation::GeluTanh, x)),
            Op::Activation(Activation::GeluTanh) => activated(site, |x| activation(Activation::Gelu, x)),
            _ => None,
        }),
    Mistake::new("activation-silu", "the activation is SiLU, not the model's")
        .gives(|site, _| activated(site, |x| activation(Activation::Silu, x))),
    Mistake::new("activation-quick-gelu", "the activation is x · σ(1.702 x), not the model's")
        .gives(|site, _| activated(site, |x| activation(Activation::Silu, 1.702 * x) / 1.702)),
    Mistake::new("activation-relu", "the activation is ReLU, not the model's")
        .gives(|site, _| activated(site, |x| x.max(0.0))),
    Mistake::new("activation-sigmoid", "the activation is σ(x), without the factor x")
        .gives(|site, _| activated(site, |x| 1.0 / (1.0 + (-x).exp()))),
    Mistake::new(
        "activation-tanh-overflow",
        "tanh overflows past 43.67, as Metal's fast one does; clamp its argument",
    )
    .gives(|site, _| {
        let Op::Activation(Activation::GeluTanh) = site.piece.op else { return None };
        activated(site, |x| match FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3)) {
            44.36.. => f64::NAN,
            43.67.. => x / 2.0,
            _ => activation(Activation::GeluTanh, x),
        })
    }),
];

fn activated(site: &Site, function: fn(f64) -> f64) -> Option<Array2<f64>> {
    matches!(site.piece.op, Op::Activation(_)).then(|| site.x().mapv(function))
}
