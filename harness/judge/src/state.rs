//! Judges the recorded state of a convolution, a delta rule or a scan.
//!
//! Engines lay a state out in their own ways. So a step's is wrong only if another step's shows the layout, or
//! if a known mistake reproduces it. One that fits in no step is left unjudged.

use std::collections::BTreeSet;

use layerdiff_core::{Conv, Op, Row, Schedule, SelectiveScan, Timeline};
use layerdiff_model::StoredTensor;
use layerdiff_report::Fault;
use layerdiff_report::wording::numbered;
use layerdiff_trace::Recorded;
use ndarray::{ArcArray2, Array2, Array3, ArrayView1, Axis, ShapeBuilder, Zip, concatenate};

use crate::diagnose::Diagnoser;
use crate::replay::{
    Estimate, InheritedNoise, ObservedOp, Operands, PlainRows, Sampling, Status, TensorStore,
};
use crate::taps::{CopyKind, Mismatch, Observation, StateTap, decoded, is_cast};

/// A probe's input. It is far enough from 0 to close a gate, and to outweigh the eps under a vector's length.
const FAR: f32 = 1e4;

/// What the judge makes of a recorded state.
pub(crate) enum StateResult {
    Right,
    Wrong(Box<Fault>),
}

/// Holds a node's recorded state against the node's inputs. `None` if it cannot be judged.
pub(crate) fn judge_state(
    store: &TensorStore,
    tap: &StateTap,
    observation: &Observation,
) -> Option<StateResult> {
    let inputs = store.inputs(tap.node, observation)?;
    let operands = Operands { precision: store.precisions.coarsest(), ..store.operands(tap.node, &inputs) };
    let is_exact = inputs.iter().all(Estimate::is_exact);
    let mut result = match operands.op {
        Op::Conv(op) if is_exact => judge_conv(tap, op, &operands),
        Op::SelectiveScan(op) => judge_scan(tap, op, &operands, &inputs),
        _ => judge_matrix(tap, &operands, &inputs),
    };
    if let Some(StateResult::Wrong(fault)) = &mut result
        && !is_exact
    {
        fault.missing_taps = store.span(tap.node, &store.timeline.rows).missing_taps();
    }
    result
}

/// Each channel must hold its last `taps − 1` inputs, in any order and among any spare values.
fn judge_conv(tap: &StateTap, op: &Conv, operands: &Operands) -> Option<StateResult> {
    let (x, timeline, precision) =
        (&operands.inputs[0], operands.timeline, tap.precision(operands.precision));
    let nearest = |slots: ArrayView1<f32>, x: f32| {
        let distance = |slot: &f32| (precision.round(*slot) - precision.round(x)).abs();
        slots.iter().copied().min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(f32::NAN)
    };
    let fault_after = |(step, tensor): &(usize, StoredTensor), is_by_channel: bool| {
        let (history, values) = (timeline.history_after(*step)?, decoded(tensor)?);
        let (channels, slots) = (op.channels(), (values.len() / op.channels()).max(op.taps - 1));
        let state = Array2::from_shape_vec((channels, slots).set_f(!is_by_channel), values).ok()?;
        let (mut held, mut present) = (x.clone(), vec![false; x.nrows()]);
        for &row in history.iter().rev().take(op.taps - 1) {
            present[row] = x.row(row).iter().all(|x| x.is_finite()).then_some(true)?;
            Zip::from(held.row_mut(row)).and(state.rows()).for_each(|x, slots| *x = nearest(slots, *x));
        }
        let record =
            |values| Recorded { name: tap.name.clone(), precision, values, present: present.clone() };
        let kind = CopyKind::State { step: *step };
        let mismatch = Mismatch { original: record(x.clone()), copy: record(held), kind };
        let differs = !is_cast(&mismatch.original, &mismatch.copy);
        Some(differs.then(|| mismatch.fault(None, operands.op, timeline, &[])).flatten())
    };
    let of_layout = |is_by_channel| {
        let faults = tap.by_step.iter().map(|each| fault_after(each, is_by_channel));
        Some(Vec::from_iter(faults.collect::<Option<Vec<_>>>()?.into_iter().flatten()))
    };
    let faults = [of_layout(true)?, of_layout(false)?].into_iter().min_by_key(Vec::len)?;
    let steps = faults.len();
    let Some(first) = faults.into_iter().next() else { return Some(StateResult::Right) };
    (steps < tap.by_step.len()).then(|| StateResult::Wrong(Box::new(Fault { steps, ..first })))
}

/// A probe must take no time, which a least time step would forbid. So the limits are moved from the op into its `dt`.
fn judge_scan(
    tap: &StateTap,
    op: &SelectiveScan,
    operands: &Operands,
    inputs: &[Estimate],
) -> Option<StateResult> {
    let unlimited = Op::SelectiveScan(SelectiveScan { dt_min: None, dt_max: None, ..op.clone() });
    let argument = |step: f64| if op.softplus { step + (-(-step).exp_m1()).ln() } else { step };
    let [least, most] = [op.dt_min, op.dt_max].map(|limit| limit.map_or(f64::NAN, argument));
    let with_limits_from = |narrowest: usize| {
        let mut inputs = inputs.to_vec();
        inputs[1] = inputs[1].picked(|dt| {
            Zip::indexed(dt).map_collect(|(row, head), &dt| {
                let [least, most] = [least, most].map(|limit| limit as f32 - op.bias_of(head));
                let is_limited = operands.timeline.rows[row].step_width >= narrowest && dt.is_finite();
                if is_limited { dt.max(least).min(most) } else { dt }
            })
        });
        judge_matrix(tap, &Operands { op: &unlimited, ..operands.clone() }, &inputs)
    };
    let always = with_limits_from(1);
    if matches!(always, Some(StateResult::Right)) || op.dt_min.or(op.dt_max).is_none() {
        return always;
    }
    // The one-token kernels of transformers and mamba_ssm have no limits.
    with_limits_from(2).filter(|result| matches!(result, StateResult::Right)).or(always)
}

/// The state's column `j` is, but for a factor, the op's result for a probe: a token that writes nothing and
/// whose query is the unit vector `j`. So it is judged as results are, in a run with probes after each step.
fn judge_matrix(tap: &StateTap, operands: &Operands, inputs: &[Estimate]) -> Option<StateResult> {
    let Probes { shape: [heads, values, keys], root, inputs: probes } = Probes::of(operands)?;
    let (schedule, order) = with_probes(tap, operands.timeline, keys)?;
    let (timeline, inputs) = (Timeline::new(&schedule), inputs.iter().zip(probes));
    let inputs = Vec::from_iter(inputs.map(|(input, probes)| {
        input.picked(|own| concatenate![Axis(0), own.view(), probes].select(Axis(0), &order))
    }));
    let probed = Operands {
        inputs: inputs.iter().map(|input| input.values.clone()).collect(),
        timeline: &timeline,
        precision: tap.precision(operands.precision),
        ..*operands
    };
    let is_probe = |row: &Row| order[row.index] >= operands.timeline.rows.len();
    let mut observed = ObservedOp::new(probed, &ArcArray2::default((0, 0)), is_probe);
    let rows = &observed.rows;
    (rows.len() == tap.by_step.len() * keys).then_some(())?;

    let results = |is_by_key: bool| {
        let mut got = Array2::from_elem((order.len(), heads * values), f32::NAN);
        for ((_, tensor), probes) in tap.by_step.iter().zip(rows.chunks(keys)) {
            let state = match is_by_key {
                true => Array3::from_shape_vec((heads, keys, values), decoded(tensor)?),
                false => Array3::from_shape_vec((heads, values, keys), decoded(tensor)?),
            };
            let state = state.ok()?.permuted_axes(if is_by_key { [1, 0, 2] } else { [2, 0, 1] });
            for (probe, column) in probes.iter().zip(state.outer_iter()) {
                got.row_mut(probe.index).assign(&(&column.flatten() / root));
            }
        }
        Some(got.into_shared())
    };
    let layouts = [results(true)?, results(false)?];
    observed.inherited = InheritedNoise::of(&observed, &inputs, operands.precision, Sampling::Full);
    let mut wrong = Vec::new();
    for got in layouts {
        let assessment = ObservedOp { got, ..observed.clone() }.assess(PlainRows::OnlyFailures);
        if assessment.status != Status::Wrong {
            return (!assessment.tally.has_non_finite_replay).then_some(StateResult::Right);
        }
        let steps = BTreeSet::from_iter(assessment.tally.wrong_rows().iter().map(|sums| sums.row.step));
        wrong.push((steps, Diagnoser::default().fault(&tap.name, &assessment, &[])?));
    }
    let (steps, mut fault) =
        wrong.into_iter().min_by_key(|(steps, fault)| (steps.len(), fault.causes.is_empty()))?;
    (steps.len() < tap.by_step.len() || !fault.causes.is_empty()).then_some(())?;

    // The probes are ours, so the report speaks of the step's last token, and of `[heads, value, key]`.
    let last_position = |step| Some(operands.timeline.history_after(step)?.len() - 1);
    let worst = fault.worst.as_mut()?;
    let key = worst.position + keys - schedule.steps[worst.step].end();
    (worst.position, worst.column) = (last_position(worst.step)?, worst.column * keys + key);
    (worst.got, worst.expected) = (worst.got * root, worst.expected * f64::from(root));
    let (position, pattern) = (last_position(fault.step)?, format!("after {}", numbered("step", steps)));
    let fault = Fault { op: "state".into(), position, pattern, reproducer: None, picture: None, ..fault };
    Some(StateResult::Wrong(Box::new(fault)))
}

/// The run with `count` probes at the end of each step that has a state, and the source of each of its rows:
/// the run's own rows are followed by the probes'. `None` if the run skips positions, or has several sequences.
fn with_probes(tap: &StateTap, timeline: &Timeline, count: usize) -> Option<(Schedule, Vec<usize>)> {
    (!timeline.schedule.has_several_sequences()).then_some(())?;
    let (mut steps, mut order) = (Vec::new(), Vec::new());
    // Where each position so far, and the next, lies among the probes.
    let mut places = vec![0];
    for rows in timeline.rows.chunk_by(|a, b| a.step == b.step) {
        let has_state = tap.by_step.binary_search_by_key(&rows[0].step, |(step, _)| *step).is_ok();
        let (start, probes) = (*places.get(rows[0].position)?, if has_state { count } else { 0 });
        places.truncate(rows[0].position);
        places.extend((start..start + rows.len()).chain([start + rows.len() + probes]));
        order.extend(rows.iter().map(|row| row.index).chain((timeline.rows.len()..).take(probes)));
        // Probes share their errors, as repeats of one token do.
        steps.push((start, vec![0; rows.len() + probes]));
    }
    Some((Schedule::starting_at(steps), order))
}

/// One probe for each column of an op's state.
struct Probes {
    /// The heads of the state, and the rows and columns of each.
    shape: [usize; 3],
    /// What the op divides its results by.
    root: f32,
    /// The probes' rows of each input.
    inputs: Vec<Array2<f32>>,
}

impl Probes {
    /// `None` if the op's state is no matrix.
    fn of(operands: &Operands) -> Option<Self> {
        let shape = match operands.op {
            Op::GatedDelta(op) => [op.heads(), op.value_dim, op.key_dim],
            Op::DeltaRule(op) => [op.heads, op.value_dim, op.key_dim],
            Op::SelectiveScan(op) => [op.heads, op.head_dim, op.state],
            _ => return None,
        };
        let value = |input: usize, (probe, column): (usize, usize)| {
            let unit = f32::from(column % shape[2] == probe);
            match (operands.op, input) {
                (Op::GatedDelta(op), 0) if column < 2 * op.key_heads * op.key_dim => FAR * unit,
                (Op::GatedDelta(_), 1 | 2) => -FAR,
                (Op::DeltaRule(op), 0) if op.normalise => FAR * unit,
                (Op::DeltaRule(_), 0) | (Op::SelectiveScan(_), 3) => unit,
                (Op::SelectiveScan(op), 1) if op.softplus => -FAR,
                (Op::SelectiveScan(op), 1) => -op.bias_of(column),
                _ => 0.0,
            }
        };
        let inputs = operands.inputs.iter().enumerate();
        let inputs =
            inputs.map(|(input, x)| Array2::from_shape_fn((shape[2], x.ncols()), |at| value(input, at)));
        let root = if let Op::SelectiveScan(_) = operands.op { 1.0 } else { (shape[2] as f32).sqrt() };
        Some(Self { shape, root, inputs: inputs.collect() })
    }
}
