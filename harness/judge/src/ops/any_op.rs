//! Mistakes that any op can make.

use layerdiff_core::{Op, Precision};
use ndarray::{Array2, s};

use crate::ops::shared::{Guess, Mistake, MistakeKind, Site, tails, values};

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("scaled", "the result is multiplied by {}")
        .with_values(|_| values([1.01]))
        .of_kind(MistakeKind::Factor)
        // A result of zero is left to the measurements, which also say where it is.
        .gives(|site, factor| (factor.value.abs() > 1e-9).then(|| site.right() * factor.value)),
    Mistake::new("truncated", "the result is truncated instead of rounded to nearest")
        .of_kind(MistakeKind::Rounding)
        .gives(|site, _| {
            let precision = site.piece.precision;
            let step = |y: f64| 2.0 * precision.half_ulp(y);
            (precision != Precision::F32).then(|| site.right().mapv(|y| (y / step(y)).trunc() * step(y)))
        }),
    Mistake::new("stored-as-f16", "the result passes through f16")
        .of_kind(MistakeKind::Rounding)
        .gives(|site, _| stored_as(site, Precision::F16)),
    Mistake::new("stored-as-bf16", "the result passes through bf16")
        .of_kind(MistakeKind::Rounding)
        .gives(|site, _| stored_as(site, Precision::Bf16)),
    Mistake::new("f16-overflow", "the result is past 65,504, the largest f16; use bf16 or f32 here").gives(
        |site, _| {
            let overflow =
                |y: f64| if Precision::F16.round(y as f32).is_finite() { y } else { y * f64::INFINITY };
            Some(site.right().mapv(overflow))
        },
    ),
    Mistake::new("tail-unwritten", "the last {} column(s) are zero, as if a partial tile were not written")
        .with_values(|site| tails(whole_width(site)))
        .gives(|site, tail| {
            let mut y = site.right().clone();
            let first = whole_width(site).saturating_sub(tail.value as usize + site.first_column);
            y.slice_mut(s![.., first.min(site.right().ncols())..]).fill(0.0);
            Some(y)
        }),
    Mistake::new("stray-element", "a lone element is off by {}, as a race or a stray write leaves it")
        .with_values(|site| values([site.right().row(site.spot.0).pow2().mean().unwrap_or(1.0).sqrt() / 4.0]))
        .of_kind(MistakeKind::OneElement)
        .gives(|site, error| Some(with_spot(site, error.value))),
    Mistake::new("stray-nan", "a lone element is NaN, as a read of unwritten memory leaves it")
        .of_kind(MistakeKind::OneElement)
        .gives(|site, _| Some(with_spot(site, f64::NAN))),
    Mistake::new("wrong-input", "the op reads {name} in place of its own input")
        .with_forms(|site| {
            let all = (0..site.neighbours.len()).rev();
            let all = all.flat_map(|form| [0.0, 1.0].map(|value| Guess { value, form }));
            all.filter(|&guess| substitute(site, guess).is_some()).collect()
        })
        .gives(|site, guess| {
            let other = substitute(site, guess)?;
            Some(site.with_inputs(|inputs| inputs[guess.value as usize] = other))
        }),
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
