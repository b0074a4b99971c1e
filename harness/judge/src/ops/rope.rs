//! The rotary position embedding.

use layerdiff_core::{Op, Precision, Rope, RopeScaling, Rounding, Row};
use layerdiff_cpu::reference::{rope_angles, rotate};
use layerdiff_cpu::simd::{fill, map, waves};
use ndarray::{Array2, Axis, aview1, s};

use crate::arrays::{flat, flat_mut};
use crate::ops::shared::{
    E, Effort, Guess, Mistake, OpRules, OutputKind, Piece, Site, UNBIASED, flushed, forms, square, stored,
    values,
};
use crate::stats::Expectation;

pub(super) fn rules(op: &Rope) -> OpRules<'_> {
    let expect = |piece: &Piece, effort: Effort| expect(op, piece, effort.replay(piece));
    let rules = OpRules::new(OutputKind::Mixed, &[Rounding::ApproximateSinCos], UNBIASED, expect);
    OpRules { head_width: Some(op.head_dim), ..rules }
}

/// The absolute error that WGSL allows its sine and cosine.
const SIN_COS_ERROR: f64 = 1.0 / 2048.0;
/// The absolute error of CUDA's fast sine and cosine, 2^−21.41, which needs no declaring.
const FAST_SIN_COS_ERROR: f64 = 6.03 * E;

fn expect(op: &Rope, piece: &Piece, value: Array2<f64>) -> Expectation {
    let (input, precision, half) = (piece.inputs[0].as_standard_layout(), piece.precision, op.rotary_dim / 2);
    let (frequencies, amplitude) = (op.frequencies(), op.amplitude());
    let approximate = piece.allow.has(Rounding::ApproximateSinCos);
    let table_error =
        square(FAST_SIN_COS_ERROR) + if approximate { 2.0 * square(SIN_COS_ERROR) } else { 0.0 };
    // Engines get a frequency by pow, by exp, or by multiplying the previous one.
    let frequency_errors: Vec<f64> = frequencies
        .iter()
        .enumerate()
        .map(|(pair, f)| E * (pair as f64 + 2.0 * f.max(f64::MIN_POSITIVE).ln().abs()))
        .collect();
    let mut variance = map([&value], move |[y]| stored(precision, y));
    let mut more = vec![0.0; half];
    for ((mut variance, input), row) in variance.outer_iter_mut().zip(input.outer_iter()).zip(&piece.rows) {
        let (position, input) = (row.position as f64, flat(input));
        let [cos, sin] = waves(amplitude, &frequencies, row.position);
        for first in (0..input.len()).step_by(op.head_dim) {
            // Each output is x·cos + r·sin.
            for (own, partner, sign) in [(first, first + half, -1.0), (first + half, first, 1.0)] {
                fill(
                    &mut more,
                    [&input[own..], &input[partner..], &cos, &sin, &frequencies, &frequency_errors],
                    #[inline(always)]
                    move |[x, r, cos, sin, frequency, frequency_error]| {
                        let (r, angle) = (sign * r, position * frequency);
                        let (from_frequency, from_product) = (angle * frequency_error, angle * 4.0 * E);
                        let angle_variance = square(from_frequency) + square(from_product);
                        let radial = square(square(from_frequency + from_product)) + table_error;
                        let products = stored(precision, x * cos) + stored(precision, r * sin);
                        let tables =
                            square(x * precision.half_ulp(cos)) + square(r * precision.half_ulp(sin));
                        let turned = angle_variance * square(r * cos - x * sin)
                            + square(amplitude) * radial * (x * x + r * r);
                        products + tables + flushed(precision, x) + flushed(precision, r) + turned
                    },
                );
                let variance = &mut flat_mut(variance.view_mut())[own..];
                variance.iter_mut().zip(&more).for_each(|(variance, more)| *variance += more);
            }
        }
    }
    let bias = if approximate { SIN_COS_ERROR / 2.0 } else { 0.0 };
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new(
        "rope-adjacent-pairs",
        "pairs rotated as (2i, 2i+1), where this model pairs (i, i + half a head)",
    )
    .gives(|site, _| {
        let (dim, half) = (op(site)?.head_dim, op(site)?.rotary_dim / 2);
        let columns = |within: &dyn Fn(usize) -> usize| -> Vec<usize> {
            (0..site.x().ncols())
                .map(|column| match column % dim {
                    rotated if rotated < 2 * half => column - rotated + within(rotated),
                    _ => column,
                })
                .collect()
        };
        let split = columns(&|i| i % half * 2 + i / half);
        let y = site.with_inputs(|inputs| inputs[0] = inputs[0].select(Axis(1), &split));
        Some(y.select(Axis(1), &columns(&|i| i % 2 * half + i / 2)))
    }),
    Mistake::new("rope-theta", "theta is {}, not the config's")
        .fitted_from(thetas)
        .gives(|site, theta| site.as_op(Op::Rope(Rope { theta: theta.value, ..op(site)?.clone() }))),
    Mistake::new("rope-scaling-ignored", "the config's RoPE scaling is ignored, and theta is {}")
        .fitted_from(|site| [values(op(site).map(|op| op.theta)), thetas(site)].concat())
        .gives(|site, theta| {
            let op = op(site).filter(|op| op.scaling != RopeScaling::Default)?;
            site.as_op(Op::Rope(Rope { theta: theta.value, scaling: RopeScaling::Default, ..*op }))
        }),
    Mistake::new("rope-position-offset", "positions are off by {}")
        .with_values(|site| {
            let (start, width) = (site.piece.rows[0].step_start as f64, site.piece.rows[0].step_width as f64);
            values([1.0, -1.0, 2.0, -2.0, 3.0, -3.0, 4.0, -4.0, width, -width, start])
        })
        .gives(|site, offset| at_positions(site, |row| row.position as f64 + offset.value)),
    Mistake::new("rope-positions-restart", "positions start at 0 in every step, ignoring the cache")
        .gives(|site, _| at_positions(site, |row| (row.position - row.step_start) as f64)),
    Mistake::new("rope-one-position", "every token of a step gets the position of its first")
        .gives(|site, _| at_positions(site, |row| row.step_start as f64)),
    Mistake::new("rope-angles-scaled", "every angle is multiplied by {}")
        .fitted_from(|_| values([0.5, 0.25, 0.125, 2.0, 4.0, 8.0]))
        // A factor of next to nothing is `rope-skipped`.
        .gives(|site, factor| {
            at_positions(site, |row| row.position as f64 * factor.value).filter(|_| factor.value.abs() > 1e-6)
        }),
    Mistake::new("rope-reversed", "pairs turn the wrong way: the sine has the wrong sign")
        .gives(|site, _| at_positions(site, |row| -(row.position as f64))),
    Mistake::new("rope-sin-cos-swapped", "the sine and the cosine have changed places")
        .gives(|site, _| by_pairs(site, |[a, b], cos, sin| [a * sin - b * cos, b * sin + a * cos])),
    Mistake::new("rope-no-minus", "the first of each pair adds its partner's part: a minus is missing")
        .gives(|site, _| by_pairs(site, |[a, b], cos, sin| [a * cos + b * sin, b * cos + a * sin])),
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
            let mut angles = rope_angles(op(site)?, &site.piece.positions());
            let rotated = (angles.ncols() as f64 * share.value) as usize;
            angles.slice_mut(s![.., rotated..]).fill(0.0);
            turn(site, &angles)
        }),
    Mistake::new("rope-whole-head", "all of each head is rotated, where this model rotates a part").gives(
        |site, _| {
            let op = op(site).filter(|op| op.rotary_dim < op.head_dim && op.head_dim % 2 == 0)?;
            site.as_op(Op::Rope(Rope { rotary_dim: op.head_dim, ..op.clone() }))
        },
    ),
    Mistake::new(
        "rope-head-frequencies",
        "frequencies are spread over the whole head, where this model spreads them over the rotated part",
    )
    .gives(|site, _| {
        let op = op(site).filter(|op| op.rotary_dim < op.head_dim)?;
        let theta = op.theta.powf(op.rotary_dim as f64 / op.head_dim as f64);
        site.as_op(Op::Rope(Rope { theta, ..op.clone() }))
    }),
    Mistake::new(
        "rope-proportional-as-partial",
        "the start of each head is rotated on its own, where this model pairs across the whole head",
    )
    .gives(|site, _| {
        let op = op(site)?;
        let RopeScaling::Proportional { factor, pairs } = op.scaling else { return None };
        let partial = Rope { rotary_dim: 2 * pairs, scaling: RopeScaling::Linear { factor }, ..*op };
        site.as_op(Op::Rope(partial))
    }),
    Mistake::new("rope-angles-bf16", "angles are computed in bf16; keep positions and frequencies in f32")
        .with_forms(|_| forms(4))
        .gives(|site, guess| rounded_angles(site, Precision::Bf16, guess.form)),
    Mistake::new("rope-angles-f16", "angles are computed in f16; keep positions and frequencies in f32")
        .with_forms(|_| forms(4))
        .gives(|site, guess| rounded_angles(site, Precision::F16, guess.form)),
];

fn op<'a>(site: &Site<'a>) -> Option<&'a Rope> {
    if let Op::Rope(op) = site.piece.op { Some(op) } else { None }
}

/// The thetas that models use, and those near the config's.
fn thetas(site: &Site) -> Vec<Guess> {
    let Some(op) = op(site) else { return Vec::new() };
    let usual = (2..8).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)));
    values([op.theta * 10.0, op.theta * 1.01].into_iter().chain(usual))
}

fn turn(site: &Site, angles: &Array2<f64>) -> Option<Array2<f64>> {
    Some(rotate(op(site)?, site.x().view(), angles.view()))
}

/// Puts each pair through `formula`, with its cosine and sine.
fn by_pairs(site: &Site, formula: fn([f64; 2], f64, f64) -> [f64; 2]) -> Option<Array2<f64>> {
    let (op, mut y) = (op(site)?, site.x().clone());
    let angles = rope_angles(op, &site.piece.positions());
    for ((row, pair), angle) in angles.indexed_iter() {
        let (cos, sin) = (angle.cos() * op.amplitude(), angle.sin() * op.amplitude());
        for column in (pair..y.ncols()).step_by(op.head_dim) {
            let (first, second) = ((row, column), (row, column + angles.ncols()));
            [y[first], y[second]] = formula([y[first], y[second]], cos, sin);
        }
    }
    Some(y)
}

fn at_positions(site: &Site, position: impl Fn(&Row) -> f64) -> Option<Array2<f64>> {
    let positions: Vec<f64> = site.piece.rows.iter().map(position).collect();
    turn(site, &(&aview1(&positions).insert_axis(Axis(1)) * &aview1(&op(site)?.frequencies())))
}

/// Form 0 rounds the position, the frequency and their product. The others round one of them each.
fn rounded_angles(site: &Site, precision: Precision, form: usize) -> Option<Array2<f64>> {
    let round =
        |part: usize, x: f64| if form == 0 || form == part { precision.round(x as f32).into() } else { x };
    let (frequencies, rows) = (op(site)?.frequencies(), &site.piece.rows);
    let angle = |(row, pair): (usize, usize)| {
        round(3, round(1, rows[row].position as f64) * round(2, frequencies[pair]))
    };
    turn(site, &Array2::from_shape_fn((rows.len(), frequencies.len()), angle))
}
