//! The recorded state of a convolution or of the delta rule.
//!
//! Engines lay a state out in their own ways. So a step's is wrong only if another step's shows the layout, or
//! if a known mistake reproduces it. One that fits in no step is left unjudged.

use std::collections::BTreeSet;

use layerdiff_core::{Conv, GatedDelta, Op, Precision, Schedule, Step, Timeline};
use layerdiff_model::{Graph, NodeId, StoredTensor};
use layerdiff_report::{Fault, WorstElement};
use layerdiff_trace::{Recorded, Trace};
use ndarray::{ArcArray2, Array2, Array3, ArrayView1};

use crate::belief::{Belief, Inherited};
use crate::case::Operands;
use crate::examine::{Standing, Subject};
use crate::mismatch::{Mismatch, Place};
use crate::naming::owner;
use crate::verdict::Bench;

/// Far enough from 0 to close a gate, and to outweigh the eps under a vector's length.
const FAR: f32 = 1e4;

/// A `.conv_state` or a `.state` tap.
#[derive(Clone, Debug)]
pub(crate) struct State {
    /// The canonical name.
    pub tap: String,
    pub name: String,
    /// The op that keeps it.
    pub node: NodeId,
    by_step: Vec<(usize, StoredTensor)>,
}

pub(crate) enum Outcome {
    Right,
    Wrong(Box<Fault>),
    Unjudged,
}

impl State {
    /// The states that `trace` holds.
    pub fn all(graph: &Graph, trace: &Trace) -> Vec<Self> {
        let find = |(tap, name): (&str, &str)| {
            let node = match tap.rsplit_once('.')? {
                (module, "conv_state") => owner(graph, module, |op| matches!(op, Op::Conv(_)))?,
                (module, "state") => owner(graph, module, |op| matches!(op, Op::GatedDelta(_)))?,
                _ => return None,
            };
            let by_step = trace.stored(tap).map(|(step, tensor)| (step, tensor.clone())).collect();
            Some(Self { tap: tap.to_owned(), name: name.to_owned(), node, by_step })
        };
        trace.taps().filter_map(find).collect()
    }

    /// Its values in all steps.
    pub fn values(&self) -> impl Iterator<Item = f32> {
        self.by_step.iter().filter_map(|(_, tensor)| values(tensor)).flatten()
    }

    /// `operands` has the values of `inputs`, and the engine's precision.
    pub fn judge(&self, operands: &Operands, inputs: &[Belief]) -> Outcome {
        let outcome = match operands.op {
            Op::Conv(op) if inputs[0].is_recorded() => self.judge_conv(op, operands),
            Op::GatedDelta(op) => self.judge_delta(op, operands, inputs),
            _ => None,
        };
        outcome.unwrap_or(Outcome::Unjudged)
    }

    fn precision(&self, engine: Precision) -> Precision {
        self.by_step.iter().filter_map(|(_, tensor)| tensor.precision()).fold(engine, Precision::max)
    }

    /// Each channel must hold its last `taps − 1` inputs, in any order and among any spare values.
    fn judge_conv(&self, op: &Conv, operands: &Operands) -> Option<Outcome> {
        let (x, timeline, precision) =
            (&operands.inputs[0], operands.timeline, self.precision(operands.precision));
        let nearest = |slots: ArrayView1<f32>, x: f32| {
            let distance = |slot: &f32| (precision.round(*slot) - precision.round(x)).abs();
            slots.iter().copied().min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(f32::NAN)
        };
        let fault_after = |(step, tensor): &(usize, StoredTensor), is_by_channel: bool| {
            let (history, values) = (timeline.history_after(*step)?, values(tensor)?);
            let (channels, slots) = (op.channels(), (values.len() / op.channels()).max(op.taps - 1));
            let state = match is_by_channel {
                true => Array2::from_shape_vec((channels, slots), values).ok()?,
                false => Array2::from_shape_vec((slots, channels), values).ok()?.reversed_axes(),
            };
            let (mut held, mut present) = (x.clone(), vec![false; x.nrows()]);
            for &row in history.iter().rev().take(op.taps - 1) {
                present[row] = x.row(row).iter().all(|x| x.is_finite()).then_some(true)?;
                held.row_mut(row)
                    .iter_mut()
                    .zip(state.outer_iter())
                    .for_each(|(x, slots)| *x = nearest(slots, *x));
            }
            let record =
                |values| Recorded { name: self.name.clone(), precision, values, present: present.clone() };
            let mismatch = Mismatch::between(record(x.clone()), record(held), Place::State { step: *step });
            Some(mismatch.and_then(|mismatch| mismatch.fault(None, operands.op, timeline, &[])))
        };
        let of_layout = |is_by_channel| {
            let faults = self.by_step.iter().map(|each| fault_after(each, is_by_channel));
            Some(Vec::from_iter(faults.collect::<Option<Vec<_>>>()?.into_iter().flatten()))
        };
        let faults = [of_layout(true)?, of_layout(false)?].into_iter().min_by_key(Vec::len)?;
        let steps = faults.len();
        Some(match faults.into_iter().next() {
            None => Outcome::Right,
            Some(_) if steps == self.by_step.len() => Outcome::Unjudged,
            Some(first) => Outcome::Wrong(Box::new(Fault { steps, ..first })),
        })
    }

    /// The state's column `j` is, but for a factor, the op's result for a probe: a token that writes nothing and
    /// whose query is the unit vector `j`. So it is judged as results are, in a run with probes after each step.
    fn judge_delta(&self, op: &GatedDelta, operands: &Operands, inputs: &[Belief]) -> Option<Outcome> {
        let (schedule, order) = self.with_probes(operands.timeline, op.key_dim)?;
        let (timeline, root) = (Timeline::new(&schedule), (op.key_dim as f32).sqrt());
        let inputs = inputs.iter().zip(probes(op, operands.inputs[0].ncols()));
        let inputs = Vec::from_iter(inputs.map(|(input, probes)| input.interleaved(&probes, &order)));
        let probed = Operands {
            inputs: inputs.iter().map(|input| input.values.clone()).collect(),
            timeline: &timeline,
            precision: self.precision(operands.precision),
            ..*operands
        };
        let mut rows = probed.replayable();
        rows.retain(|row| order[row.index] >= operands.timeline.rows.len());
        (rows.len() == self.by_step.len() * op.key_dim).then_some(())?;

        let results = |is_by_key: bool| {
            let mut got = Array2::from_elem((order.len(), op.value_width()), f32::NAN);
            for ((_, tensor), probes) in self.by_step.iter().zip(rows.chunks(op.key_dim)) {
                let state = match is_by_key {
                    true => Array3::from_shape_vec((op.heads(), op.key_dim, op.value_dim), values(tensor)?),
                    false => Array3::from_shape_vec((op.heads(), op.value_dim, op.key_dim), values(tensor)?),
                };
                let state = state.ok()?.permuted_axes(if is_by_key { [1, 0, 2] } else { [2, 0, 1] });
                for (probe, column) in probes.iter().zip(state.outer_iter()) {
                    got.row_mut(probe.index).assign(&(&column.flatten() / root));
                }
            }
            Some(got.into_shared())
        };
        let layouts = [results(true)?, results(false)?];
        let inherited = Inherited::of(&probed, &inputs, &rows, operands.precision);
        let mut subject = Subject { operands: probed, got: ArcArray2::default((0, 0)), rows, inherited };
        let mut wrong = Vec::new();
        for got in layouts {
            subject.got = got;
            let examination = subject.examine();
            if examination.standing != Standing::Wrong {
                return (!examination.tally.has_gaps).then_some(Outcome::Right);
            }
            let steps = BTreeSet::from_iter(examination.tally.wrong_rows().iter().map(|sums| sums.row.step));
            let fault = Bench::default().fault(&self.name, &subject, &examination, &[], None)?;
            wrong.push((steps, fault));
        }
        let (steps, fault) =
            wrong.into_iter().min_by_key(|(steps, fault)| (steps.len(), fault.causes.is_empty()))?;
        (steps.len() < self.by_step.len() || !fault.causes.is_empty()).then_some(())?;

        // The probes are ours, so the report speaks of the step's last token, and of `[heads, value, key]`.
        let last_position = |step| Some(operands.timeline.history_after(step)?.len() - 1);
        let worst = fault.worst.as_ref()?;
        let key = worst.position + op.key_dim - schedule.steps[worst.step].positions().end;
        let worst = WorstElement {
            position: last_position(worst.step)?,
            column: worst.column * op.key_dim + key,
            got: worst.got * root,
            expected: worst.expected * f64::from(root),
            ..*worst
        };
        let (position, pattern) = (
            last_position(fault.step)?,
            format!("after {}", layerdiff_report::wording::numbered("step", steps)),
        );
        let fault = Fault {
            op: "state".into(),
            position,
            worst: Some(worst),
            pattern,
            reproducer: None,
            picture: None,
            ..fault
        };
        Some(Outcome::Wrong(Box::new(fault)))
    }

    /// The run with `count` probes at the end of each step that has a state, and the source of each of its rows:
    /// the run's own rows are followed by the probes'. `None` if the run skips positions.
    fn with_probes(&self, timeline: &Timeline, count: usize) -> Option<(Schedule, Vec<usize>)> {
        let (mut schedule, mut order) = (Schedule::default(), Vec::new());
        // Where each position so far, and the next, lies among the probes.
        let mut places = vec![0];
        for rows in timeline.rows.chunk_by(|a, b| a.step == b.step) {
            let has_state = self.by_step.binary_search_by_key(&rows[0].step, |(step, _)| *step).is_ok();
            let (start, probes) = (*places.get(rows[0].position)?, if has_state { count } else { 0 });
            places.truncate(rows[0].position);
            places.extend((start..start + rows.len()).chain([start + rows.len() + probes]));
            order.extend(rows.iter().map(|row| row.index).chain((timeline.rows.len()..).take(probes)));
            // Probes share their errors, as repeats of one token do.
            schedule.steps.push(Step { start, tokens: vec![0; rows.len() + probes] });
        }
        Some((schedule, order))
    }
}

fn values(tensor: &StoredTensor) -> Option<Vec<f32>> {
    Some(tensor.precision()?.decode(&tensor.bytes))
}

/// The inputs `qkv`, `b` and `a` of one probe for each dimension of a key.
fn probes(op: &GatedDelta, width: usize) -> [Array2<f32>; 3] {
    let is_query_or_key = |column| column < 2 * op.key_heads * op.key_dim;
    let qkv =
        |(probe, column)| if is_query_or_key(column) && column % op.key_dim == probe { FAR } else { 0.0 };
    let closed = Array2::from_elem((op.key_dim, op.heads()), -FAR);
    [Array2::from_shape_fn((op.key_dim, width), qkv), closed.clone(), closed]
}
