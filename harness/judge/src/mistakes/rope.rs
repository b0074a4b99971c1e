//! Mistakes in RoPE.

use layerdiff_core::{Op, Precision, Rope, RopeScaling, Row};
use layerdiff_cpu::reference::{rope_angles, rotate};
use ndarray::{Array2, Axis, aview1, s};

use super::{Kind, Mistake, Scene, Setting, forms, values};

pub(super) const ALL: &[Mistake] = &[
    Mistake::fixed(
        "rope-adjacent-pairs",
        "pairs rotated as (2i, 2i+1), where this model pairs (i, i + half a head)",
        |scene, _| {
            let (dim, half) = (op(scene)?.head_dim, op(scene)?.rotary_dim / 2);
            let columns = |within: &dyn Fn(usize) -> usize| -> Vec<usize> {
                (0..scene.x().ncols())
                    .map(|column| match column % dim {
                        rotated if rotated < 2 * half => column - rotated + within(rotated),
                        _ => column,
                    })
                    .collect()
            };
            let split = columns(&|i| i % half * 2 + i / half);
            let y = scene.with_inputs(|inputs| inputs[0] = inputs[0].select(Axis(1), &split));
            Some(y.select(Axis(1), &columns(&|i| i % 2 * half + i / 2)))
        },
    ),
    Mistake {
        id: "rope-theta",
        text: "theta is {}, not the config's",
        guesses: thetas,
        kind: Kind::Real,
        run: |scene, theta| {
            Some(scene.case.replay_as(&Op::Rope(Rope { theta: theta.value, ..op(scene)?.clone() })))
        },
    },
    Mistake {
        id: "rope-scaling-ignored",
        text: "the config's RoPE scaling is ignored, and theta is {}",
        guesses: |scene| [values(op(scene).map(|op| op.theta)), thetas(scene)].concat(),
        kind: Kind::Real,
        run: |scene, theta| {
            let op = op(scene).filter(|op| op.scaling != RopeScaling::Default)?;
            Some(scene.case.replay_as(&Op::Rope(Rope {
                theta: theta.value,
                scaling: RopeScaling::Default,
                ..*op
            })))
        },
    },
    Mistake {
        id: "rope-position-offset",
        text: "positions are off by {}",
        guesses: |scene| {
            let (start, width) = (scene.case.rows[0].step_start as f64, scene.case.rows[0].step_width as f64);
            values([1.0, -1.0, 2.0, -2.0, 3.0, -3.0, 4.0, -4.0, width, -width, start])
        },
        kind: Kind::Listed,
        run: |scene, offset| at_positions(scene, |row| row.position as f64 + offset.value),
    },
    Mistake::fixed(
        "rope-positions-restart",
        "positions start at 0 in every step, ignoring the cache",
        |scene, _| at_positions(scene, |row| (row.position - row.step_start) as f64),
    ),
    Mistake::fixed(
        "rope-one-position",
        "every token of a step gets the position of its first",
        |scene, _| at_positions(scene, |row| row.step_start as f64),
    ),
    Mistake {
        id: "rope-angles-scaled",
        text: "every angle is multiplied by {}",
        guesses: |_| values([0.5, 0.25, 0.125, 2.0, 4.0, 8.0]),
        kind: Kind::Real,
        // A factor of next to nothing is `rope-skipped`.
        run: |scene, factor| {
            at_positions(scene, |row| row.position as f64 * factor.value)
                .filter(|_| factor.value.abs() > 1e-6)
        },
    },
    Mistake::fixed("rope-reversed", "pairs turn the wrong way: the sine has the wrong sign", |scene, _| {
        at_positions(scene, |row| -(row.position as f64))
    }),
    Mistake::fixed("rope-sin-cos-swapped", "the sine and the cosine have changed places", |scene, _| {
        by_pairs(scene, |[a, b], cos, sin| [a * sin - b * cos, b * sin + a * cos])
    }),
    Mistake::fixed(
        "rope-no-minus",
        "the first of each pair adds its partner's part: a minus is missing",
        |scene, _| by_pairs(scene, |[a, b], cos, sin| [a * cos + b * sin, b * cos + a * sin]),
    ),
    Mistake::fixed(
        "rope-in-place",
        "the first of each pair is overwritten before the second reads it",
        |scene, _| {
            by_pairs(scene, |[a, b], cos, sin| {
                let a = a * cos - b * sin;
                [a, b * cos + a * sin]
            })
        },
    ),
    Mistake::fixed("rope-skipped", "nothing is rotated", |scene, _| op(scene).map(|_| scene.x().clone())),
    Mistake {
        id: "rope-partial",
        text: "only a share of {} of each head's pairs is rotated",
        guesses: |_| values([0.5, 0.25, 0.75]),
        kind: Kind::Listed,
        run: |scene, share| {
            let mut angles = rope_angles(op(scene)?, &scene.case.positions());
            let rotated = (angles.ncols() as f64 * share.value) as usize;
            angles.slice_mut(s![.., rotated..]).fill(0.0);
            turn(scene, &angles)
        },
    },
    Mistake::fixed(
        "rope-whole-head",
        "all of each head is rotated, where this model rotates a part",
        |scene, _| {
            let op = op(scene).filter(|op| op.rotary_dim < op.head_dim && op.head_dim % 2 == 0)?;
            Some(scene.case.replay_as(&Op::Rope(Rope { rotary_dim: op.head_dim, ..op.clone() })))
        },
    ),
    Mistake::fixed(
        "rope-head-frequencies",
        "frequencies are spread over the whole head, where this model spreads them over the rotated part",
        |scene, _| {
            let op = op(scene).filter(|op| op.rotary_dim < op.head_dim)?;
            let theta = op.theta.powf(op.rotary_dim as f64 / op.head_dim as f64);
            Some(scene.case.replay_as(&Op::Rope(Rope { theta, ..op.clone() })))
        },
    ),
    Mistake::fixed(
        "rope-proportional-as-partial",
        "the start of each head is rotated on its own, where this model pairs across the whole head",
        |scene, _| {
            let op = op(scene)?;
            let RopeScaling::Proportional { factor, pairs } = op.scaling else { return None };
            let partial = Rope { rotary_dim: 2 * pairs, scaling: RopeScaling::Linear { factor }, ..*op };
            Some(scene.case.replay_as(&Op::Rope(partial)))
        },
    ),
    Mistake {
        id: "rope-angles-bf16",
        text: "angles are computed in bf16; keep positions and frequencies in f32",
        guesses: |_| forms(4),
        kind: Kind::Listed,
        run: |scene, setting| rounded_angles(scene, Precision::Bf16, setting.form),
    },
    Mistake {
        id: "rope-angles-f16",
        text: "angles are computed in f16; keep positions and frequencies in f32",
        guesses: |_| forms(4),
        kind: Kind::Listed,
        run: |scene, setting| rounded_angles(scene, Precision::F16, setting.form),
    },
];

fn op<'a>(scene: &Scene<'a>) -> Option<&'a Rope> {
    if let Op::Rope(op) = scene.case.op { Some(op) } else { None }
}

/// The thetas that models use, and those near the config's.
fn thetas(scene: &Scene) -> Vec<Setting> {
    let Some(op) = op(scene) else { return Vec::new() };
    let usual = (2..8).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)));
    values([op.theta * 10.0, op.theta * 1.01].into_iter().chain(usual))
}

fn turn(scene: &Scene, angles: &Array2<f64>) -> Option<Array2<f64>> {
    Some(rotate(op(scene)?, scene.x().view(), angles.view()))
}

/// Puts each pair through `formula`, with its cosine and sine.
fn by_pairs(scene: &Scene, formula: fn([f64; 2], f64, f64) -> [f64; 2]) -> Option<Array2<f64>> {
    let (op, mut y) = (op(scene)?, scene.x().clone());
    let angles = rope_angles(op, &scene.case.positions());
    for ((row, pair), angle) in angles.indexed_iter() {
        let (cos, sin) = (angle.cos() * op.amplitude(), angle.sin() * op.amplitude());
        for column in (pair..y.ncols()).step_by(op.head_dim) {
            let (first, second) = ((row, column), (row, column + angles.ncols()));
            [y[first], y[second]] = formula([y[first], y[second]], cos, sin);
        }
    }
    Some(y)
}

fn at_positions(scene: &Scene, position: impl Fn(&Row) -> f64) -> Option<Array2<f64>> {
    let positions: Vec<f64> = scene.case.rows.iter().map(position).collect();
    turn(scene, &(&aview1(&positions).insert_axis(Axis(1)) * &aview1(&op(scene)?.frequencies())))
}

/// Form 0 rounds the position, the frequency and their product. The others round one of them each.
fn rounded_angles(scene: &Scene, precision: Precision, form: usize) -> Option<Array2<f64>> {
    let round =
        |part: usize, x: f64| if form == 0 || form == part { precision.round(x as f32).into() } else { x };
    let (frequencies, rows) = (op(scene)?.frequencies(), &scene.case.rows);
    let angle = |(row, pair): (usize, usize)| {
        round(3, round(1, rows[row].position as f64) * round(2, frequencies[pair]))
    };
    turn(scene, &Array2::from_shape_fn((rows.len(), frequencies.len()), angle))
}
