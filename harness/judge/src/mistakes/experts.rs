//! Mistakes in routing tokens to experts, and in putting their results together.

use layerdiff_core::{Activation, Op};
use layerdiff_cpu::reference::{activation, router_weights, softmax};
use ndarray::{Array1, Array2, ArrayView1};

use super::{Kind, Mistake, Scene, forms};

pub(super) const ALL: &[Mistake] = &[
    Mistake::fixed("router-lowest", "the experts with the lowest logits are chosen", |scene, _| {
        chosen_by(scene, |logit| -logit)
    }),
    Mistake::fixed(
        "router-by-magnitude",
        "experts are chosen by the size of their logits, not the value",
        |scene, _| chosen_by(scene, f64::abs),
    ),
    Mistake {
        id: "router-sigmoid",
        text: "experts are weighted by the sigmoid of their logits, where this model takes a softmax",
        guesses: |_| forms(2),
        kind: Kind::Listed,
        run: |scene, setting| {
            let sigmoid =
                |logits: ArrayView1<f64>| logits.mapv(|logit| activation(Activation::Sigmoid, logit));
            Some(weighted(scene, renormalises(scene)? == (setting.form == 0), sigmoid))
        },
    },
    Mistake::fixed(
        "router-raw-logits",
        "experts are weighted by their raw logits, with no softmax",
        |scene, _| renormalises(scene).map(|_| weighted(scene, false, |logits| logits.to_owned())),
    ),
    Mistake::fixed(
        "router-not-renormalised",
        "the chosen experts' weights are not divided by their sum, as norm_topk_prob asks",
        |scene, _| renormalises(scene)?.then(|| weighted(scene, false, softmax)),
    ),
    Mistake::fixed(
        "router-renormalised",
        "the chosen experts' weights are divided by their sum, although norm_topk_prob is off",
        |scene, _| (!renormalises(scene)?).then(|| weighted(scene, true, softmax)),
    ),
    Mistake::fixed("expert-stride", "every token gets the matrix of expert 0", |scene, _| {
        with_ids(scene, |_, _| 0.0)
    }),
    Mistake::fixed(
        "expert-first-choice",
        "a token's first expert stands in for all of its others",
        |scene, _| with_ids(scene, |ids, _| ids[0]),
    ),
    Mistake::fixed(
        "experts-unweighted",
        "the experts' results are added without their weights",
        |scene, _| with_weights(scene, |_, _| 1.0),
    ),
    Mistake::fixed(
        "experts-weights-reversed",
        "the weights meet the experts in reverse order",
        |scene, _| with_weights(scene, |weights, slot| weights[weights.len() - 1 - slot]),
    ),
];

fn chosen_by(scene: &Scene, key: fn(f64) -> f64) -> Option<Array2<f64>> {
    matches!(scene.case.op, Op::TopK(_)).then(|| scene.with_inputs(|inputs| inputs[0].mapv_inplace(key)))
}

fn renormalises(scene: &Scene) -> Option<bool> {
    if let Op::RouterWeights { renormalise } = scene.case.op { Some(*renormalise) } else { None }
}

fn weighted(scene: &Scene, renormalise: bool, gate: fn(ArrayView1<f64>) -> Array1<f64>) -> Array2<f64> {
    router_weights(renormalise, scene.x().view(), scene.case.inputs[1].view(), gate)
}

/// Gives a slot's value from the right values of all of a token's slots.
type Slot = fn(ArrayView1<f64>, usize) -> f64;

fn with_ids(scene: &Scene, id: Slot) -> Option<Array2<f64>> {
    matches!(scene.case.op, Op::ExpertMatmul(_)).then(|| with_slots(scene, id))
}

fn with_weights(scene: &Scene, weight: Slot) -> Option<Array2<f64>> {
    matches!(scene.case.op, Op::WeightedSum).then(|| with_slots(scene, weight))
}

fn with_slots(scene: &Scene, value: Slot) -> Array2<f64> {
    let right = &scene.case.inputs[1];
    let wrong = Array2::from_shape_fn(right.dim(), |(row, slot)| value(right.row(row), slot));
    scene.with_inputs(|inputs| inputs[1] = wrong)
}
