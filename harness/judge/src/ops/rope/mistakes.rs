//! Mistakes in the rotary position embedding.

use layerdiff_core::{GeneralRope, LongFactors, Op, Precision, Rope, RopeScaling, Row};
use layerdiff_cpu::reference::{map_pairs, rotate};
use ndarray::{Array2, s};

use crate::ops::shared::{Guess, Mistake, Site, forms, values};

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new(
        "rope-adjacent-pairs",
        "pairs rotated as (2i, 2i+1), where this model pairs (i, i + half a head)",
    )
    .gives(|site, _| changed(site, |op| (!op.adjacent).then_some(GeneralRope { adjacent: true, ..op }))),
    Mistake::new("rope-split-pairs", "pairs rotated as (i, i + half a head), where this model pairs (2i, 2i+1)")
        .gives(|site, _| changed(site, |op| op.adjacent.then_some(GeneralRope { adjacent: false, ..op }))),
    Mistake::new("rope-wrong-part", "the wrong end of each head is rotated").gives(|site, _| {
        changed(site, |op| {
            let first = op.rope.head_dim - op.rope.rotary_dim - op.first;
            (first != op.first).then_some(GeneralRope { first, ..op })
        })
    }),
    Mistake::new("rope-theta", "theta is {}, not the config's")
        .fitted_from(thetas)
        .gives(|site, theta| with_frequencies(site, |rope| Some(Rope { theta: theta.value, ..rope }))),
    Mistake::new("rope-scaling-ignored", "the config's RoPE scaling is ignored, and theta is {}")
        .fitted_from(|site| [values(op(site).map(|op| op.rope.theta)), thetas(site)].concat())
        .gives(|site, theta| {
            changed(site, |op| {
                let rope = Rope { theta: theta.value, scaling: RopeScaling::Default, ..op.rope };
                let is_scaled = op.rope.scaling != rope.scaling || op.long.is_some();
                is_scaled.then_some(GeneralRope { rope, amplitude: 1.0, long: None, ..op })
            })
        }),
    Mistake::new("rope-no-amplitude", "the scaling's factor on the cosine and the sine is missing")
        .gives(|site, _| changed(site, |op| (op.amplitude != 1.0).then_some(GeneralRope { amplitude: 1.0, ..op }))),
    Mistake::new("rope-short-factors", "LongRoPE's short factors are used past the original context too")
        .gives(|site, _| with_long(site, |_| None)),
    Mistake::new("rope-long-factors", "LongRoPE's long factors are used from position 0 on")
        .gives(|site, _| with_long(site, |long| Some(LongFactors { from: 0, ..long }))),
    Mistake::new(
        "rope-factors-by-row",
        "LongRoPE's long factors are used only past the original context, and not for all of a step that crosses it",
    )
    .gives(|site, _| with_long(site, |long| Some(LongFactors { by_row: true, ..long }))),
    Mistake::new("rope-position-offset", "positions are off by {}")
        .with_values(|site| {
            let (start, width) = (site.piece.rows[0].step_start as f64, site.piece.rows[0].own_width as f64);
            let forgotten = op(site).map(|op| -op.offset).filter(|&offset| offset != 0.0);
            values([1.0, -1.0, 2.0, -2.0, 3.0, -3.0, 4.0, -4.0, width, -width, start].into_iter().chain(forgotten))
        })
        .gives(|site, offset| at_positions(site, |row| row.position as f64 + offset.value)),
    Mistake::new("rope-positions-restart", "positions start at 0 in every step, ignoring the cache")
        .gives(|site, _| at_positions(site, |row| (row.position - row.step_start) as f64)),
    Mistake::new("rope-angles-scaled", "position p is rotated as {}p, or every frequency is multiplied by that")
        .fitted_from(|_| values([0.5, 0.25, 0.125, 2.0, 4.0, 8.0]))
        // A factor of next to nothing is `rope-skipped`.
        .gives(|site, factor| {
            turn(site, &(right_angles(site)? * factor.value)).filter(|_| factor.value.abs() > 1e-3)
        }),
    Mistake::new("rope-reversed", "pairs turn the wrong way: the sine has the wrong sign")
        .gives(|site, _| turn(site, &-right_angles(site)?)),
    Mistake::new("rope-in-place", "the first of each pair is overwritten before the second reads it").gives(
        |site, _| {
            by_pairs(site, |[a, b], cos, sin| {
                let a = a * cos - b * sin;
                [a, b * cos + a * sin]
            })
        },
    ),
    Mistake::new("rope-skipped", "nothing is rotated").gives(|site, _| op(site).map(|_| site.x().clone())),
    Mistake::new("rope-partial", "only a share of {} of each head's pairs is rotated")
        .with_values(|_| values([0.5, 0.25, 0.75]))
        .gives(|site, share| {
            let mut angles = right_angles(site)?;
            let rotated = (angles.ncols() as f64 * share.value) as usize;
            angles.slice_mut(s![.., rotated..]).fill(0.0);
            turn(site, &angles)
        }),
    Mistake::new("rope-whole-head", "all of each head is rotated, where this model rotates a part").gives(|site, _| {
        changed(site, |op| {
            let rope = Rope { rotary_dim: op.rope.head_dim, ..op.rope.clone() };
            (rope != op.rope && rope.head_dim.is_multiple_of(2)).then_some(GeneralRope { rope, first: 0, ..op })
        })
    }),
    Mistake::new(
        "rope-head-frequencies",
        "frequencies are spread over the whole head, where this model spreads them over the rotated part",
    )
    .gives(|site, _| {
        with_frequencies(site, |rope| {
            let theta = rope.theta.powf(rope.rotary_dim as f64 / rope.head_dim as f64);
            (rope.rotary_dim < rope.head_dim).then_some(Rope { theta, ..rope })
        })
    }),
    Mistake::new(
        "rope-proportional-as-partial",
        "the start of each head is rotated on its own, where this model pairs across the whole head",
    )
    .gives(|site, _| {
        with_frequencies(site, |rope| {
            let RopeScaling::Proportional { factor, pairs } = rope.scaling else { return None };
            let rotary_dim = 2 * pairs.min(rope.rotary_dim / 2);
            Some(Rope { rotary_dim, scaling: RopeScaling::Linear { factor }, ..rope })
        })
    }),
    Mistake::new("rope-angles-bf16", "angles are computed in bf16; keep positions and frequencies in f32")
        .with_forms(|_| forms(4))
        .gives(|site, guess| rounded_angles(site, Precision::Bf16, guess.form)),
    Mistake::new("rope-angles-f16", "angles are computed in f16; keep positions and frequencies in f32")
        .with_forms(|_| forms(4))
        .gives(|site, guess| rounded_angles(site, Precision::F16, guess.form)),
];

fn op(site: &Site) -> Option<GeneralRope> {
    site.piece.op.as_rope()
}

/// The result of the op that `change` makes of the right one, if it makes any.
fn changed(site: &Site, change: impl FnOnce(GeneralRope) -> Option<GeneralRope>) -> Option<Array2<f64>> {
    site.as_op(Op::GeneralRope(change(op(site)?)?))
}

fn with_frequencies(site: &Site, change: impl FnOnce(Rope) -> Option<Rope>) -> Option<Array2<f64>> {
    changed(site, |op| Some(GeneralRope { rope: change(op.rope)?, ..op }))
}

fn with_long(site: &Site, change: fn(LongFactors) -> Option<LongFactors>) -> Option<Array2<f64>> {
    changed(site, |op| Some(GeneralRope { long: change(op.long?), ..op }))
}

/// The thetas that models use, and those near the config's.
fn thetas(site: &Site) -> Vec<Guess> {
    let Some(GeneralRope { rope, .. }) = op(site) else { return Vec::new() };
    let usual = (2..8).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)));
    values([rope.theta * 10.0, rope.theta * 1.01].into_iter().chain(usual))
}

fn turn(site: &Site, angles: &Array2<f64>) -> Option<Array2<f64>> {
    Some(rotate(op(site)?, site.x().view(), angles.view()))
}

/// For each row and pair, `angle` of the row, what the op adds to its position and the pair's frequency.
fn angles(site: &Site, angle: impl Fn(&Row, f64, f64) -> f64) -> Option<Array2<f64>> {
    let (op, rows) = (op(site)?, &site.piece.rows);
    let frequencies = op.frequencies();
    Some(Array2::from_shape_fn((rows.len(), op.rope.rotary_dim / 2), |(row, pair)| {
        let offset = op.position(&rows[row], pair) - rows[row].position as f64;
        angle(&rows[row], offset, frequencies.at(rows[row].position, rows[row].step_end())[pair])
    }))
}

fn right_angles(site: &Site) -> Option<Array2<f64>> {
    angles(site, |row, offset, frequency| (row.position as f64 + offset) * frequency)
}

/// Puts each pair through `formula`, with its cosine and sine.
fn by_pairs(site: &Site, formula: fn([f64; 2], f64, f64) -> [f64; 2]) -> Option<Array2<f64>> {
    Some(map_pairs(&op(site)?, site.x().view(), right_angles(site)?.view(), formula))
}

fn at_positions(site: &Site, position: impl Fn(&Row) -> f64) -> Option<Array2<f64>> {
    turn(site, &angles(site, |row, offset, frequency| (position(row) + offset) * frequency)?)
}

/// Form 0 rounds the position, the frequency and their product. The others round one of them each.
fn rounded_angles(site: &Site, precision: Precision, form: usize) -> Option<Array2<f64>> {
    let round =
        |part: usize, x: f64| if form == 0 || form == part { precision.round(x as f32).into() } else { x };
    let angle =
        |row: &Row, offset, frequency| round(3, round(1, row.position as f64 + offset) * round(2, frequency));
    turn(site, &angles(site, angle)?)
}
