//! Mistakes in activations, gates, constants, splits and residual adds.

use std::f64::consts::FRAC_2_PI;

use layerdiff_core::{Activation, Op, Precision};
use layerdiff_cpu::reference::activation;
use ndarray::{Array2, Zip};

use super::{Kind, Mistake, Scene, forms};

const KINDS: [Activation; 3] = [Activation::Silu, Activation::Gelu, Activation::GeluTanh];

pub(super) const ALL: &[Mistake] = &[
    Mistake {
        id: "activation-gelu",
        text: "the activation is GELU, exact or by tanh, where the model's is SiLU",
        guesses: |_| forms(2),
        kind: Kind::Listed,
        run: |scene, setting| {
            let Op::Activation(Activation::Silu) = scene.case.op else { return None };
            Some(scene.x().mapv(|x| activation([Activation::Gelu, Activation::GeluTanh][setting.form], x)))
        },
    },
    Mistake::fixed(
        "activation-other-gelu",
        "GELU is exact where the model's is by tanh, or the reverse",
        |scene, _| match scene.case.op {
            Op::Activation(Activation::Gelu) => activated(scene, |x| activation(Activation::GeluTanh, x)),
            Op::Activation(Activation::GeluTanh) => activated(scene, |x| activation(Activation::Gelu, x)),
            _ => None,
        },
    ),
    Mistake::fixed("activation-silu", "the activation is SiLU, not the model's", |scene, _| {
        activated(scene, |x| activation(Activation::Silu, x))
    }),
    Mistake::fixed(
        "activation-quick-gelu",
        "the activation is x · σ(1.702 x), not the model's",
        |scene, _| activated(scene, |x| activation(Activation::Silu, 1.702 * x) / 1.702),
    ),
    Mistake::fixed("activation-relu", "the activation is ReLU, not the model's", |scene, _| {
        activated(scene, |x| x.max(0.0))
    }),
    Mistake::fixed("activation-sigmoid", "the activation is σ(x), without the factor x", |scene, _| {
        activated(scene, |x| 1.0 / (1.0 + (-x).exp()))
    }),
    Mistake::fixed(
        "activation-tanh-overflow",
        "tanh overflows past 43.67, as Metal's fast one does; clamp its argument",
        |scene, _| {
            let Op::Activation(Activation::GeluTanh) = scene.case.op else { return None };
            activated(scene, |x| match FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3)) {
                44.36.. => f64::NAN,
                43.67.. => x / 2.0,
                _ => activation(Activation::GeluTanh, x),
            })
        },
    ),
    Mistake {
        id: "gate-up-swapped",
        text: "the activation is applied to up_proj, and multiplied by gate_proj",
        guesses: |_| forms(KINDS.len()),
        kind: Kind::Listed,
        run: |scene, setting| {
            let Op::Mul = scene.case.op else { return None };
            let gate = scene.neighbours.iter().find(|neighbour| neighbour.name.ends_with("gate_proj"))?;
            let (gate, up) = (scene.case.rows_of(&gate.values), &scene.case.inputs[1]);
            let swapped = |&gate: &f64, &up: &f64| gate * activation(KINDS[setting.form], up);
            (gate.dim() == up.dim()).then(|| Zip::from(&gate).and(up).map_collect(swapped))
        },
    },
    Mistake::fixed("scale-skipped", "the model's constant factor is not applied", |scene, _| {
        matches!(scene.case.op, Op::Scale(_) | Op::Rescale(_)).then(|| scene.x().clone())
    }),
    Mistake::fixed(
        "scale-bf16",
        "the constant factor is rounded to bf16, and the activations are finer",
        |scene, _| {
            let Op::Scale(factor) = scene.case.op else { return None };
            let rounded = f64::from(Precision::Bf16.round(*factor as f32));
            (scene.case.precision != Precision::Bf16).then(|| scene.x() * rounded)
        },
    ),
    Mistake::fixed("soft-cap-skipped", "the model's soft cap is not applied", |scene, _| {
        matches!(scene.case.op, Op::SoftCap(_)).then(|| scene.x().clone())
    }),
    Mistake::fixed(
        "split-ignores-heads",
        "a fused projection is cut into whole blocks, where this model interleaves its parts head by head",
        |scene, _| {
            let Op::Select(columns) = scene.case.op else { return None };
            let is_interleaved = !columns.windows(2).all(|pair| pair[0] + 1 == pair[1]);
            let width = Some(scene.x().ncols()).filter(|&width| is_interleaved && columns.len() < width)?;
            let first = if columns[0] == 0 { 0 } else { width - columns.len() };
            Some(scene.case.replay_as(&Op::Select((first..first + columns.len()).collect())))
        },
    ),
    Mistake::fixed("residual-dropped", "the residual is not added", |scene, _| added(scene, 0.0, 1.0)),
    Mistake::fixed("residual-doubled", "the residual is added twice", |scene, _| added(scene, 2.0, 1.0)),
    Mistake {
        id: "branch-scaled",
        text: "the branch is multiplied by {} before it is added",
        guesses: |_| super::values([0.5, 0.0, 2.0, -1.0]),
        kind: Kind::Real,
        run: |scene, factor| added(scene, 1.0, factor.value),
    },
];

fn activated(scene: &Scene, function: fn(f64) -> f64) -> Option<Array2<f64>> {
    matches!(scene.case.op, Op::Activation(_)).then(|| scene.x().mapv(function))
}

fn added(scene: &Scene, residual: f64, branch: f64) -> Option<Array2<f64>> {
    matches!(scene.case.op, Op::Add).then(|| scene.x() * residual + &scene.case.inputs[1] * branch)
}
