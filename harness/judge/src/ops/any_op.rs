//! Mistakes that any op can make.

use layerdiff_core::{Op, Precision};
use ndarray::{Array2, s};

use crate::ops::shared::{Guess, Mistake, MistakeKind, Site, tails, values};

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake {
        id: "scaled",
        text: "the result is multiplied by {}",
        guesses: |_| values([1.01]),
        kind: MistakeKind::Factor,
        // A factor of zero has its own name.
        run: |site, factor| (factor.value.abs() > 1e-9).then(|| site.right() * factor.value),
    },
    Mistake::fixed("truncated", "the result is truncated instead of rounded to nearest", |site, _| {
        let precision = site.piece.precision;
        let step = |y: f64| 2.0 * precision.half_ulp(y);
        (precision != Precision::F32).then(|| site.right().mapv(|y| (y / step(y)).trunc() * step(y)))
    })
    .of_kind(MistakeKind::Rounding),
    Mistake::fixed("stored-as-f16", "the result passes through f16", |site, _| {
        stored_as(site, Precision::F16)
    })
    .of_kind(MistakeKind::Rounding),
    Mistake::fixed("stored-as-bf16", "the result passes through bf16", |site, _| {
        stored_as(site, Precision::Bf16)
    })
    .of_kind(MistakeKind::Rounding),
    Mistake::fixed(
        "f16-overflow",
        "the result is past 65,504, the largest f16; use bf16 or f32 here",
        |site, _| {
            let overflow =
                |y: f64| if Precision::F16.round(y as f32).is_finite() { y } else { y * f64::INFINITY };
            Some(site.right().mapv(overflow))
        },
    ),
    Mistake::fixed("zeros", "the result is zero", |site, _| Some(site.right() * 0.0)),
    Mistake {
        id: "tail-unwritten",
        text: "the last {} column(s) are zero, as if a partial tile were not written",
        guesses: |site| tails(whole_width(site)),
        kind: MistakeKind::Listed,
        run: |site, tail| {
            let mut y = site.right().clone();
            let first = whole_width(site).saturating_sub(tail.value as usize + site.first_column);
            y.slice_mut(s![.., first.min(site.right().ncols())..]).fill(0.0);
            Some(y)
        },
    },
    Mistake {
        id: "stray-element",
        text: "a lone element is off by {}, as a race or a stray write leaves it",
        guesses: |site| values([site.right().row(site.spot.0).pow2().mean().unwrap_or(1.0).sqrt() / 4.0]),
        kind: MistakeKind::OneElement,
        run: |site, error| Some(with_spot(site, error.value)),
    },
    Mistake::fixed(
        "stray-nan",
        "a lone element is NaN, as a read of unwritten memory leaves it",
        |site, _| Some(with_spot(site, f64::NAN)),
    )
    .of_kind(MistakeKind::OneElement),
    Mistake {
        id: "wrong-input",
        text: "the op reads {name} in place of its own input",
        guesses: |site| {
            let all = (0..site.neighbours.len()).rev();
            let all = all.flat_map(|form| [0.0, 1.0].map(|value| Guess { value, form }));
            all.filter(|&guess| substitute(site, guess).is_some()).collect()
        },
        kind: MistakeKind::Listed,
        run: |site, guess| {
            let other = substitute(site, guess)?;
            Some(site.with_inputs(|inputs| inputs[guess.value as usize] = other))
        },
    },
];

fn stored_as(site: &Site, precision: Precision) -> Option<Array2<f64>> {
    (precision > site.piece.precision).then(|| site.right().mapv(|y| precision.round(y as f32).into()))
}

fn whole_width(site: &Site) -> usize {
    match site.whole {
        Op::Matmul(op) => op.weight.rows(),
        _ => site.right().ncols(),
    }
}

fn with_spot(site: &Site, error: f64) -> Array2<f64> {
    let mut y = site.right().clone();
    y[site.spot()] += error;
    y
}

/// The neighbour `form`, if it could stand in for the input `value` and is not that input.
fn substitute(site: &Site, guess: Guess) -> Option<Array2<f64>> {
    let own = site.piece.inputs.get(guess.value as usize)?;
    let other = site.piece.rows_of(&site.neighbours.get(guess.form)?.values);
    (other.dim() == own.dim() && other != own).then_some(other)
}
