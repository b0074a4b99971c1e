//! Mistakes that any op can make.

use layerdiff_core::{Op, Precision};
use ndarray::{Array2, s};

use super::{Kind, Mistake, Scene, Setting, tails, values};

pub(super) const ALL: &[Mistake] = &[
    Mistake {
        id: "scaled",
        text: "the result is multiplied by {}",
        guesses: |_| values([1.01]),
        kind: Kind::Real,
        // A factor of zero has its own name.
        run: |scene, factor| (factor.value.abs() > 1e-9).then(|| scene.right() * factor.value),
    },
    Mistake::fixed("truncated", "the result is truncated instead of rounded to nearest", |scene, _| {
        let precision = scene.case.precision;
        let step = |y: f64| 2.0 * precision.half_ulp(y);
        (precision != Precision::F32).then(|| scene.right().mapv(|y| (y / step(y)).trunc() * step(y)))
    })
    .of_kind(Kind::Rounding),
    Mistake::fixed("stored-as-f16", "the result passes through f16", |scene, _| {
        stored_as(scene, Precision::F16)
    })
    .of_kind(Kind::Rounding),
    Mistake::fixed("stored-as-bf16", "the result passes through bf16", |scene, _| {
        stored_as(scene, Precision::Bf16)
    })
    .of_kind(Kind::Rounding),
    Mistake::fixed(
        "f16-overflow",
        "the result is past 65,504, the largest f16; use bf16 or f32 here",
        |scene, _| {
            let overflow =
                |y: f64| if Precision::F16.round(y as f32).is_finite() { y } else { y * f64::INFINITY };
            Some(scene.right().mapv(overflow))
        },
    ),
    Mistake::fixed("zeros", "the result is zero", |scene, _| Some(scene.right() * 0.0)),
    Mistake {
        id: "tail-unwritten",
        text: "the last {} column(s) are zero, as if a partial tile were not written",
        guesses: |scene| tails(whole_width(scene)),
        kind: Kind::Listed,
        run: |scene, tail| {
            let mut y = scene.right().clone();
            let first = whole_width(scene).saturating_sub(tail.value as usize + scene.first_column);
            y.slice_mut(s![.., first.min(scene.right().ncols())..]).fill(0.0);
            Some(y)
        },
    },
    Mistake {
        id: "stray-element",
        text: "a lone element is off by {}, as a race or a stray write leaves it",
        guesses: |scene| values([scene.right().row(scene.spot.0).pow2().mean().unwrap_or(1.0).sqrt() / 4.0]),
        kind: Kind::OneElement,
        run: |scene, error| Some(with_spot(scene, error.value)),
    },
    Mistake::fixed(
        "stray-nan",
        "a lone element is NaN, as a read of unwritten memory leaves it",
        |scene, _| Some(with_spot(scene, f64::NAN)),
    )
    .of_kind(Kind::OneElement),
    Mistake {
        id: "wrong-input",
        text: "the op reads {name} in place of its own input",
        guesses: |scene| {
            let all = (0..scene.neighbours.len()).rev();
            let all = all.flat_map(|form| [0.0, 1.0].map(|value| Setting { value, form }));
            all.filter(|&setting| substitute(scene, setting).is_some()).collect()
        },
        kind: Kind::Listed,
        run: |scene, setting| {
            let other = substitute(scene, setting)?;
            Some(scene.with_inputs(|inputs| inputs[setting.value as usize] = other))
        },
    },
];

fn stored_as(scene: &Scene, precision: Precision) -> Option<Array2<f64>> {
    (precision > scene.case.precision).then(|| scene.right().mapv(|y| precision.round(y as f32).into()))
}

fn whole_width(scene: &Scene) -> usize {
    match scene.whole {
        Op::Matmul(op) => op.weight.rows(),
        _ => scene.right().ncols(),
    }
}

fn with_spot(scene: &Scene, error: f64) -> Array2<f64> {
    let mut y = scene.right().clone();
    y[scene.spot()] += error;
    y
}

/// The neighbour `form`, if it could stand in for the input `value` and is not that input.
fn substitute(scene: &Scene, setting: Setting) -> Option<Array2<f64>> {
    let own = scene.case.inputs.get(setting.value as usize)?;
    let other = scene.case.rows_of(&scene.neighbours.get(setting.form)?.values);
    (other.dim() == own.dim() && other != own).then_some(other)
}
