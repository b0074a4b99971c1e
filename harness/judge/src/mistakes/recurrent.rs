//! Mistakes in the causal convolution, in the gated delta rule and in their state.

use layerdiff_core::{Conv, GatedDelta, Op, Precision};
use layerdiff_cpu::reference::{conv, gated_delta};
use ndarray::{Array2, Axis, s};

use super::{Kind, Mistake, Scene, values};

pub(super) const ALL: &[Mistake] = &[
    Mistake::fixed(
        "conv-state-lost",
        "the convolution's state is not carried from step to step",
        |scene, _| {
            let Op::Conv(op) = scene.case.op else { return None };
            let mut y = scene.right().clone();
            for (mut y, row) in y.outer_iter_mut().zip(&scene.case.rows) {
                let step = scene.x().slice(s![row.step_start.., ..]);
                y.assign(&conv(op, step, &[row.position - row.step_start]).row(0));
            }
            Some(y)
        },
    ),
    Mistake::fixed("conv-reversed", "the convolution's taps are applied in reverse order", |scene, _| {
        let Op::Conv(op) = scene.case.op else { return None };
        let weight = op.weight.chunks(op.channels()).rev().flatten().copied().collect();
        Some(scene.case.replay_as(&Op::Conv(Conv { weight, taps: op.taps })))
    }),
    Mistake::fixed("delta-state-lost", "the recurrent state is not carried from step to step", |scene, _| {
        between_steps(scene, |_| 0.0)
    }),
    Mistake::fixed(
        "delta-state-bf16",
        "the recurrent state is kept in bf16 between steps; keep it in f32",
        |scene, _| between_steps(scene, |x| Precision::Bf16.round(x as f32).into()),
    )
    .of_kind(Kind::Rounding),
    Mistake::fixed("delta-no-decay", "the recurrent state does not decay", |scene, _| {
        with_op(scene, |op| GatedDelta { rate: vec![0.0; op.heads()].into(), ..op.clone() })
    }),
    Mistake::fixed("delta-no-bias", "dt_bias is left out of the decay", |scene, _| {
        with_op(scene, |op| GatedDelta { bias: vec![0.0; op.heads()].into(), ..op.clone() })
    }),
    Mistake::fixed(
        "delta-no-eps",
        "q and k are divided by their lengths with no 1e-6 under the root, as ggml_l2_norm does it",
        |scene, _| {
            let op = op(scene)?;
            let squares = scene.x().slice(s![.., ..2 * op.key_heads * op.key_dim]).pow2();
            // It shows only in short vectors, and the same vectors made long have no use for the eps.
            let is_short = squares.exact_chunks((1, op.key_dim)).into_iter().any(|head| head.sum() < 0.1);
            is_short.then(|| with_lengths(scene, op, 1e9))
        },
    ),
    Mistake {
        id: "delta-eps",
        text: "q and k are divided by their lengths with an eps of {} under the root, not 1e-6; mlx-lm up to 0.31 \
               adds it to their mean square, which makes it head_dim times too large",
        guesses: |scene| {
            op(scene).map_or_else(Vec::new, |op| values([1e-2, op.key_dim as f64 * GatedDelta::EPS, 1e-5]))
        },
        kind: Kind::Real,
        run: |scene, eps| {
            // Next to no eps has its own name.
            let op = op(scene).filter(|_| eps.value > GatedDelta::EPS / 10.0)?;
            Some(with_lengths(scene, op, (GatedDelta::EPS / eps.value).sqrt()))
        },
    },
    Mistake::fixed("delta-gates-swapped", "the gates a and b are swapped", |scene, _| {
        op(scene).map(|_| scene.with_inputs(|inputs| inputs.swap(1, 2)))
    }),
    Mistake::fixed(
        "delta-heads-modulo",
        "value head h reads key head h % key_heads, not h / (value_heads / key_heads)",
        |scene, _| {
            let op = op(scene)?;
            let (keys, ungrouped) = (op.key_heads * op.key_dim, op.heads() * op.key_dim);
            let tiled = |first: usize| (0..ungrouped).map(move |column| first + column % keys);
            let columns: Vec<usize> =
                tiled(0).chain(tiled(keys)).chain(2 * keys..scene.x().ncols()).collect();
            let mut case = scene.case.clone();
            case.inputs[0] = scene.x().select(Axis(1), &columns);
            Some(case.replay_as(&Op::GatedDelta(GatedDelta { key_heads: op.heads(), ..op.clone() })))
        },
    ),
];

fn op<'a>(scene: &Scene<'a>) -> Option<&'a GatedDelta> {
    if let Op::GatedDelta(op) = scene.case.op { Some(op) } else { None }
}

fn with_op(scene: &Scene, change: fn(&GatedDelta) -> GatedDelta) -> Option<Array2<f64>> {
    Some(scene.case.replay_as(&Op::GatedDelta(change(op(scene)?))))
}

/// The result if q and k are `factor` times as long, which is the same as dividing eps by its square.
fn with_lengths(scene: &Scene, op: &GatedDelta, factor: f64) -> Array2<f64> {
    let mut case = scene.case.clone();
    case.inputs[0].slice_mut(s![.., ..2 * op.key_heads * op.key_dim]).mapv_inplace(|x| x * factor);
    case.replay()
}

/// Each step starts from a state whose values have gone through `keep`.
fn between_steps(scene: &Scene, keep: fn(f64) -> f64) -> Option<Array2<f64>> {
    let inputs = Vec::from_iter(scene.case.inputs.iter().map(|x| x.view()));
    Some(gated_delta(op(scene)?, &inputs, &scene.case.positions(), |position, state| {
        if scene.case.history[position].step_start == position {
            state.mapv_inplace(keep);
        }
    }))
}
