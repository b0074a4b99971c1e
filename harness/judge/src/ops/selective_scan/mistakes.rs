//! The known mistakes in a selective scan.

use layerdiff_core::{Op, SelectiveScan};
use layerdiff_cpu::reference::selective_scan_step;
use ndarray::{Array1, Array2, Axis, Zip};

use crate::ops::shared::{Mistake, Piece, Site, after_first_step, between_steps, forms, with_step};

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("scan-state-lost", "the scan's state is not carried from step to step")
        .gives(|site, _| op(site).map(|_| between_steps(site, |_| 0.0))),
    Mistake::new(
        "scan-state-not-reset",
        "the scan's state is not cleared at position 0, and holds what an earlier run of this prompt left",
    )
    .gives(|site, _| op(site).map(|_| after_first_step(site))),
    Mistake::new("scan-a-log", "A_log is taken for A or for −A, where A is −exp(A_log)")
        .with_forms(|_| forms(2))
        .gives(|site, guess| {
            let sign = if guess.form == 0 { 1.0 } else { -1.0 };
            changed(site, |op| op.rate = op.rate.iter().map(|rate| sign * rate.ln()).collect())
        }),
    Mistake::new("scan-rate-per-head", "every column of the state decays at the rate of the first")
        .gives(|site, _| changed(site, |op| op.rate = (0..op.heads).map(|head| op.rates(head)[0]).collect())),
    Mistake::new("scan-no-bias", "dt_bias is left out of the time step")
        .gives(|site, _| changed(site, |op| op.dt_bias = None)),
    Mistake::new("scan-bias-twice", "dt_bias is added twice, as by both the projection and the kernel")
        .gives(|site, _| {
            changed(site, |op| {
                op.dt_bias = op.dt_bias.as_ref().map(|all| all.iter().map(|x| 2.0 * x).collect())
            })
        }),
    Mistake::new("scan-no-softplus", "the time step has no softplus")
        .gives(|site, _| changed(site, |op| op.softplus = false)),
    Mistake::new("scan-no-clamp", "the time step is not kept within time_step_limit")
        .gives(|site, _| changed(site, |op| (op.dt_min, op.dt_max) = (None, None))),
    Mistake::new(
        "scan-clamped",
        "the time step is kept between 0.001 and 100, which are mlx-lm's default limits",
    )
    .gives(|site, _| changed(site, |op| (op.dt_min, op.dt_max) = (Some(0.001), Some(100.0)))),
    Mistake::new("scan-no-skip", "D · x is not added").gives(|site, _| changed(site, |op| op.skip = None)),
    Mistake::new("scan-b-c-swapped", "B and C are swapped")
        .gives(|site, _| op(site).map(|_| site.with_inputs(|inputs| inputs.swap(2, 3)))),
    Mistake::new("scan-groups-modulo", "head h reads group h % groups, not h / (heads / groups)").gives(
        |site, _| {
            let op = op(site).filter(|op| 1 < op.groups && op.groups < op.heads)?;
            let columns =
                Vec::from_iter((0..op.heads * op.state).map(|column| column % (op.groups * op.state)));
            let mut piece = site.piece.clone();
            piece.inputs[2..].iter_mut().for_each(|shared| *shared = shared.select(Axis(1), &columns));
            Some(
                Piece { op: &Op::SelectiveScan(SelectiveScan { groups: op.heads, ..op.clone() }), ..piece }
                    .replay_fast(),
            )
        },
    ),
    Mistake::new("scan-decay-after-write", "the state decays after the token is added to it, not before")
        .gives(|site, _| {
            let op = op(site)?;
            let timeless = SelectiveScan { rate: vec![0.0; op.heads].into(), ..op.clone() };
            let nothing = Array1::zeros(op.width());
            Some(with_step(site, |_, state, token| {
                selective_scan_step(&timeless, state, token);
                let y = selective_scan_step(
                    op,
                    state,
                    &[nothing.view(), token[1].view(), token[2].view(), token[3].view()],
                );
                Zip::indexed(&y)
                    .and(token[0])
                    .map_collect(|at, y, x| y + f64::from(op.skip_of(at / op.head_dim)) * x)
            }))
        }),
];

fn op<'a>(site: &Site<'a>) -> Option<&'a SelectiveScan> {
    if let Op::SelectiveScan(op) = site.piece.op { Some(op) } else { None }
}

/// The result with other settings, if `change` makes them differ.
fn changed(site: &Site, change: impl FnOnce(&mut SelectiveScan)) -> Option<Array2<f64>> {
    let right = op(site)?;
    let mut wrong = right.clone();
    change(&mut wrong);
    (wrong != *right).then(|| Piece { op: &Op::SelectiveScan(wrong), ..site.piece.clone() }.replay_fast())
}
