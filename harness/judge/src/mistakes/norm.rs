//! Mistakes in RMSNorm.

use layerdiff_core::{Op, Precision, RmsNorm};
use ndarray::{Array2, ArrayViewMut2, aview1, s};

use super::{Kind, Mistake, Scene, tails, values};

pub(super) const ALL: &[Mistake] = &[
    Mistake {
        id: "norm-eps",
        text: "eps is {}, not the config's",
        guesses: |_| values([1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12, 0.0]),
        kind: Kind::Real,
        run: |scene, eps| {
            Some(scene.case.replay_as(&Op::RmsNorm(RmsNorm { eps: eps.value, ..op(scene)?.clone() })))
        },
    },
    Mistake::fixed("norm-eps-outside", "eps is added to the root, not under it", |scene, _| {
        normalised(scene, |mut x, eps| x /= mean_square(&x).sqrt() + eps)
    }),
    Mistake::fixed("norm-one-plus-weight", "1 is added to the weights, as in Gemma", |scene, _| {
        with_weights(scene, |w| 1.0 + w)
    }),
    Mistake::fixed("norm-weight-minus-one", "the weights are 1 too small", |scene, _| {
        with_weights(scene, |w| w - 1.0)
    }),
    Mistake::fixed("norm-no-weight", "the weights are not applied", |scene, _| with_weights(scene, |_| 1.0)),
    Mistake::fixed("norm-centred", "the mean is subtracted first, as in LayerNorm", |scene, _| {
        normalised(scene, |mut x, eps| {
            let mean = x.sum() / x.len() as f64;
            x -= mean;
            x /= (mean_square(&x) + eps).sqrt();
        })
    }),
    Mistake::fixed("norm-n-minus-one", "the sum of squares is divided by n − 1, not n", |scene, _| {
        Some(scene.right() * (1.0 - 1.0 / op(scene)?.weight.len() as f64).sqrt())
    }),
    Mistake::fixed("norm-f16-overflow", "the sum of squares is held in f16 and overflows", |scene, _| {
        normalised(scene, |mut x, eps| {
            let overflows = Precision::F16.round(x.pow2().sum() as f32).is_infinite();
            x /= if overflows { f64::INFINITY } else { (mean_square(&x) + eps).sqrt() };
        })
    }),
    Mistake {
        id: "norm-tail-dropped",
        text: "the last {} value(s) are left out of the sum of squares",
        guesses: |scene| {
            op(scene).map_or_else(Vec::new, |op| tails(op.weight.len()).into_iter().rev().collect())
        },
        kind: Kind::Listed,
        run: |scene, tail| {
            normalised(scene, |mut x, eps| {
                let kept = x.slice(s![.., ..x.len().saturating_sub(tail.value as usize)]).pow2().sum();
                let root = (kept / x.len() as f64 + eps).sqrt();
                x /= root;
            })
        },
    },
    Mistake::fixed("norm-whole-row", "all heads are normalised together, not each on its own", |scene, _| {
        let op = op(scene).filter(|op| op.weight.len() < scene.x().ncols())?;
        let weight = op.weight.iter().copied().cycle().take(scene.x().ncols()).collect();
        Some(scene.case.replay_as(&Op::RmsNorm(RmsNorm { weight, eps: op.eps })))
    }),
];

fn op<'a>(scene: &Scene<'a>) -> Option<&'a RmsNorm> {
    if let Op::RmsNorm(op) = scene.case.op { Some(op) } else { None }
}

fn mean_square(x: &ArrayViewMut2<f64>) -> f64 {
    x.pow2().sum() / x.len() as f64
}

fn with_weights(scene: &Scene, change: fn(f32) -> f32) -> Option<Array2<f64>> {
    let op = op(scene)?;
    let weight = op.weight.iter().copied().map(change).collect();
    Some(scene.case.replay_as(&Op::RmsNorm(RmsNorm { weight, eps: op.eps })))
}

/// The weights times what `normalise` makes of each run of values and eps.
fn normalised(scene: &Scene, normalise: impl Fn(ArrayViewMut2<f64>, f64)) -> Option<Array2<f64>> {
    let op = op(scene)?;
    let (mut y, weight) = (scene.x().clone(), aview1(&op.weight).mapv(f64::from));
    for mut run in y.exact_chunks_mut((1, weight.len())) {
        normalise(run.view_mut(), op.eps);
        run *= &weight;
    }
    Some(y)
}
