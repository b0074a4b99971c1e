//! Measures the frequency of each pair from its angles at several positions, and says what gives those frequencies.

use std::cell::RefCell;
use std::f64::consts::TAU;

use layerdiff_core::{GeneralRope, Rope, RopeScaling};

use crate::ops::rope::measure::angles::{Angles, name_pairs, wrong_pairs};
use crate::ops::rope::measure::pairing::{FREQUENCIES, Pairing, wrapped};
use crate::ops::shared::by_head::{HeadReplay, RowHead, first_few};
use crate::ops::shared::square;
use crate::stats::{Fitted, roughly};

/// With fewer positions, any angles would have frequencies that give them.
const MIN_POSITIONS: usize = 3;
/// The most numbers of whole turns, either way, that are tried for the first wrong row.
const MAX_TURNS: f64 = 256.0;

/// Offers other frequencies: those of other settings, those of a rule for the wrong pairs, and a plain list.
pub(super) fn offer(pairing: &Pairing, model: &GeneralRope) {
    let (search, mut rows) = (pairing.search, Angles::of_rows(pairing));
    let own = model.rope.frequencies();
    let with_own = |at| pairing.turned(at, |pair| pairing.position(at) * own.get(pair).unwrap_or(&0.0));
    search.offer(FREQUENCIES, pairing.free + 1, &with_own, || {
        pairing.sentence("its pairs have the frequencies of the model's")
    });
    rows.retain(|row| pairing.position(row.at) > 0.0);
    let Some(last) = rows.last().map(|row| row.at).filter(|_| rows.len() >= MIN_POSITIONS) else { return };
    let measured = (0..pairing.pairs()).map(|pair| frequency(pairing, &rows, pair));
    let Some(measured) = measured.collect::<Option<Vec<Fitted>>>() else { return };
    offer_settings(pairing, &measured);

    let wrong = wrong_pairs(pairing, &rows);
    let Some(&fastest) = wrong.first() else { return };
    let name = name_pairs(pairing, &rows, &wrong);
    let right = Vec::from_iter((0..pairing.pairs()).map(|pair| pairing.frequency(last, pair)));
    let turned = |at: RowHead, frequency: &dyn Fn(usize) -> f64| {
        let of_pair =
            |pair| if wrong.contains(&pair) { frequency(pair) } else { pairing.frequency(at, pair) };
        pairing.turned(at, |pair| pairing.position(at) * of_pair(pair))
    };
    let offer = |free: usize, frequency: &dyn Fn(usize) -> f64, text: String| {
        search
            .offer(FREQUENCIES, pairing.free + free, &|at| turned(at, frequency), || pairing.sentence(&text));
    };
    let [is, has, turns] = if wrong.len() == 1 { ["is", "has", "turns"] } else { ["are", "have", "turn"] };
    offer(2, &|_| 0.0, format!("{name} {is} not rotated"));
    let unscaled = Rope { scaling: RopeScaling::Default, ..pairing.op.rope.clone() }.frequencies();
    offer(3, &|pair| unscaled[pair], format!("{name} {has} no RoPE scaling"));
    search.offer_fitted(
        FREQUENCIES,
        &[measured[fastest].value / right[fastest]],
        &|factor, at| turned(at, &|pair| factor * right[pair]),
        &|factor| pairing.sentence(&format!("{name} {turns} {factor} times as fast as is right")),
    );
    let distance = |pair: usize, other: usize| (measured[pair].value - right[other]).abs();
    let nearest = |pair| {
        (0..right.len()).min_by(|&a, &b| distance(pair, a).total_cmp(&distance(pair, b))).unwrap_or(pair)
    };
    let list = |each: &dyn Fn(usize) -> String| {
        first_few(&Vec::from_iter(wrong.iter().map(|&pair| each(pair))), ", ")
    };
    // A slow pair's frequency is known too roughly to say whose it is.
    let source = |pair: usize| match (0..right.len())
        .filter(|&other| distance(pair, other) <= measured[pair].margin())
        .count()
    {
        0 | 1 => format!("pair {pair} that of pair {}", nearest(pair)),
        _ => format!("pair {pair} that of a slow one"),
    };
    offer(
        2 + wrong.len().div_ceil(2),
        &|pair| right[nearest(pair)],
        format!("pairs have the frequencies of others: {}", list(&source)),
    );
    let ratio = |pair: usize| match (measured[pair], right[pair]) {
        (measured, 0.0) => format!("pair {pair} at {measured} radians a position"),
        (measured, right) if measured.value.abs() < measured.margin() => {
            let most = roughly((measured.value.abs() + measured.margin()) / right);
            format!("pair {pair} at under {most} times its frequency")
        }
        (Fitted { value, error }, right) => {
            format!(
                "pair {pair} at {} times its frequency",
                Fitted { value: value / right, error: error / right }
            )
        }
    };
    // The error of a measured frequency grows with the position.
    let as_measured = |at: RowHead| {
        let position = pairing.position(at);
        let drawn = turned(at, &|pair| measured[pair].value).drawn;
        let head = pairing.replay(at, |pair, side| {
            let angle = position * measured[pair].value;
            (pairing.waves(angle, side), pairing.angle_noise(angle) + square(position * measured[pair].error))
        });
        HeadReplay { drawn, ..head }
    };
    search.offer(FREQUENCIES, pairing.free + 3 + wrong.len(), &as_measured, || {
        pairing.sentence(&format!("pairs turn at other speeds: {}", list(&ratio)))
    });
}

/// The frequency that gives `pair` its angles in `rows`, if any does.
fn frequency(pairing: &Pairing, rows: &[Angles], pair: usize) -> Option<Fitted> {
    let (first, right) = (pairing.position(rows[0].at), pairing.frequency(rows[0].at, pair));
    let follow = |turns: f64| {
        let mut value = right + (wrapped(rows[0].by_pair[pair].value - right * first) + TAU * turns) / first;
        let mut weight = f64::MIN_POSITIVE;
        for row in rows {
            let (angle, position) = (row.by_pair[pair], pairing.position(row.at));
            weight += angle.weight * position * position;
            value += angle.weight * position * wrapped(angle.value - value * position) / weight;
        }
        let misfit: f64 = rows.iter().map(|row| row.by_pair[pair].z2(value * pairing.position(row.at))).sum();
        (misfit, Fitted { value, error: weight.sqrt().recip() })
    };
    // Of frequencies that fit alike, that which is nearest to the right one is taken.
    let most = (first / 2.0).min(MAX_TURNS) as i32;
    let all = Vec::from_iter((0..=most).flat_map(|turns| [turns, -turns]).map(|turns| follow(turns.into())));
    let least = all.iter().map(|(misfit, _)| *misfit).fold(f64::INFINITY, f64::min);
    let is_near = |misfit: f64| misfit <= least + 4.0 && misfit <= 16.0 + 4.0 * rows.len() as f64;
    all.into_iter().find(|(misfit, _)| is_near(*misfit)).map(|(_, fitted)| fitted)
}

/// A setting of a RoPE, if it has that one.
type Setting = fn(&mut Rope) -> Option<&mut f64>;

const SETTINGS: [(&str, Setting); 3] = [
    ("theta", |rope| Some(&mut rope.theta)),
    ("a scaling factor of", |rope| match &mut rope.scaling {
        RopeScaling::Linear { factor }
        | RopeScaling::Proportional { factor, .. }
        | RopeScaling::Llama3 { factor, .. }
        | RopeScaling::Yarn { factor, .. } => Some(factor),
        _ => None,
    }),
    ("an original context of", |rope| match &mut rope.scaling {
        RopeScaling::Llama3 { original_context, .. } | RopeScaling::Yarn { original_context, .. } => {
            Some(original_context)
        }
        _ => None,
    }),
];

/// Offers the frequencies of a RoPE with another kind of scaling, with one other setting, or with both.
fn offer_settings(pairing: &Pairing, measured: &[Fitted]) {
    let (search, right) = (pairing.search, &pairing.op.rope);
    let mut kinds = vec![(right.scaling.clone(), "")];
    if right.scaling != RopeScaling::Default {
        kinds.push((RopeScaling::Default, "no scaling"));
    }
    if !matches!(right.scaling, RopeScaling::Linear { .. }) {
        let factor = SETTINGS[1].1(&mut right.clone()).map_or(1.0, |factor| *factor);
        kinds.push((RopeScaling::Linear { factor }, "linear scaling"));
    }
    let mut other_ends = right.scaling.clone();
    if let RopeScaling::Yarn { truncate, .. } = &mut other_ends {
        *truncate = !*truncate;
        let text =
            if *truncate { "YaRN's ramp cut to whole pairs" } else { "YaRN's ramp not cut to whole pairs" };
        kinds.push((other_ends, text));
    }
    let turned = |at: RowHead, frequencies: &[f64]| {
        pairing.turned(at, |pair| pairing.position(at) * frequencies[pair])
    };
    let sentence = |parts: [&str; 2]| {
        let parts = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty()));
        pairing.sentence(&format!("the frequencies are those of {}", parts.join(" and ")))
    };
    let distance = |rope: &Rope| {
        let terms = rope.frequencies().into_iter().zip(measured);
        terms.map(|(own, measured)| ((own - measured.value) / measured.error).powi(2)).sum::<f64>()
    };
    for (scaling, kind) in kinds {
        let mut rope = Rope { scaling, ..right.clone() };
        if rope != *right {
            let frequencies = rope.frequencies();
            search.offer(FREQUENCIES, pairing.free + 1, &|at| turned(at, &frequencies), || {
                sentence([kind, ""])
            });
        }
        for (name, setting) in SETTINGS {
            let Some(value) = setting(&mut rope).map(|value| *value) else { continue };
            let with = |value: f64| {
                let mut rope = rope.clone();
                setting(&mut rope).into_iter().for_each(|setting| *setting = value);
                rope
            };
            let grid = (-160..=160).map(|step| value * (f64::from(step) / 12.0).exp2());
            let ranked = grid.map(|value| (distance(&with(value)), value));
            let Some((_, start)) = ranked.min_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
            let last = RefCell::new((f64::NAN, Vec::new()));
            let family = |value: f64, at| {
                if last.borrow().0 != value {
                    last.replace((value, with(value).frequencies()));
                }
                turned(at, &last.borrow().1)
            };
            let Some(fitted) = search.fit(&search.wrong_heads, &[start], &family) else { continue };
            if fitted.margin() < 0.5 * fitted.value {
                let free = pairing.free + 2 + usize::from(!kind.is_empty());
                search.offer(FREQUENCIES, free, &|at| family(fitted.value, at), || {
                    sentence([kind, &format!("{name} {fitted}")])
                });
            }
        }
    }
}
