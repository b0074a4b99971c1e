//! Decides which faults of a run are measured, and runs the measurements in order.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Op, Timeline};
use layerdiff_report::wording::numbered;
use layerdiff_report::{Cause, CauseKind, Fault, Observed};
use layerdiff_trace::Recorded;
use ndarray::Array2;

use crate::measure::context::{Context, Place, Role, Tensor};
use crate::measure::sample::wrong_op;
use crate::measure::subject::Subject;
use crate::measure::{
    choice, copies, functions, gains, groups, history, inputs, leaks, linear, matmul, mixture, norm,
    siblings, sums, unit_rows, weights,
};
use crate::ops::{self, Mistake, MistakeKind, Neighbour, WrongOp};
use crate::replay::{Assessment, ObservedOp, Operands, PlainRows, Status};
use crate::taps::Mismatch;

/// A broken kernel is wrong in every layer, so only this many faults of each kind of op are measured.
const MAX_PER_KIND: usize = 4;
/// The most values of the block before that are kept, in case a buffer still holds them.
const MAX_KEPT: usize = 1 << 24;

type Measurement = fn(&Subject) -> Option<Observed>;

/// The first that explains the output is reported, so those with fewer free values come first.
const MEASUREMENTS: &[Measurement] = &[
    functions::constant,
    copies::other_tensor,
    copies::other_rows,
    weights::other_table_rows,
    copies::other_layout,
    copies::other_columns,
    weights::other_weights,
    weights::other_experts,
    gains::known_vector,
    functions::clamp,
    sums::sum_of_terms,
    norm::mean_square,
    gains::row_statistic,
    functions::formula,
    history::other_state,
    history::scaled_state,
    siblings::mixed_up,
    inputs::other_input,
    gains::by_group,
    functions::grid,
    matmul::gains_of_terms,
    mixture::weights_of_experts,
];

/// These say the least, so a finding about a part of the rows is preferred.
const LAST_RESORTS: &[Measurement] = &[
    groups::stale_part,
    groups::scales,
    groups::scales_and_offsets,
    functions::any_function,
    linear::matrix_on_heads,
    linear::low_rank,
    matmul::solved_input,
    linear::other_weights,
];

/// Adds what can be observed to the faults of one run.
#[derive(Default)]
pub(crate) struct Measurer {
    /// The faults that were measured, by the name of their op.
    measured: BTreeMap<String, usize>,
    /// The tensors of the block before.
    earlier: Vec<Neighbour>,
}

impl Measurer {
    /// Takes the tensors of a block that is done.
    pub fn keep(&mut self, tensors: Vec<Neighbour>) {
        let is_small = tensors.iter().map(|tensor| tensor.values.len()).sum::<usize>() <= MAX_KEPT;
        self.earlier = if is_small { tensors } else { Vec::new() };
    }

    /// The tensors of the block before, and then `neighbours`.
    fn with_earlier(&self, neighbours: &[Neighbour]) -> Vec<Neighbour> {
        let rows = neighbours.first().map(|tensor| tensor.values.nrows());
        let earlier = self.earlier.iter().filter(|tensor| Some(tensor.values.nrows()) == rows);
        earlier.chain(neighbours).cloned().collect()
    }

    /// Counts `fault`, and says whether it is one of the first of its kind.
    fn admits(&mut self, fault: &Fault) -> bool {
        let measured = self.measured.entry(fault.op.clone()).or_default();
        let is_early = *measured < MAX_PER_KIND;
        // An engine that rounds does so in every op, and one look at that is enough.
        let is_rounding = fault.causes.iter().any(|cause| matches!(cause.kind, CauseKind::Rounding(_)));
        *measured += if is_rounding { MAX_PER_KIND } else { 1 };
        is_early
    }

    /// Fills in what was observed of `fault`, which `assessment` has shown.
    pub fn observe(
        &mut self,
        fault: &mut Fault,
        assessment: &Assessment,
        place: Option<Place>,
        neighbours: &[Neighbour],
    ) {
        if assessment.status != Status::Wrong || !self.admits(fault) {
            return;
        }
        let (observed, rules) = (&assessment.observed, ops::rules(assessment.observed.operands.op));
        let has_cause = fault.causes.iter().any(|cause| matches!(cause.kind, CauseKind::Mistake(_)));
        let is_factor = |cause: &Cause| {
            Mistake::all().any(|each| each.kind == MistakeKind::Factor && each.cause_kind() == cause.kind)
        };
        let has_factor = observed.span.is_none() && fault.causes.first().is_some_and(is_factor);
        if has_cause && !has_factor && rules.measure.is_none() {
            return;
        }
        let others = self.with_earlier(neighbours);
        let Some(wrong) = wrong_op(assessment, &others, has_cause) else { return };
        let wrong = WrongOp { rope: place.and_then(Place::nearest_rope), ..wrong };
        let leak = || leaks::measure(&observed.operands, &wrong, place).filter(|_| !has_cause);
        let own = || leak().or_else(|| rules.measure.as_ref().and_then(|measure| measure(&wrong)));
        if has_cause && !has_factor {
            return fault.observed.extend(own());
        }
        let context =
            Context::of_op(observed, assessment.assumption(&wrong.piece.rows[0]), &wrong, place, &others);
        let found = match () {
            () if has_factor => first_of(&[sums::meaning_of_factor], &[&wrong], &context),
            () if rules.is_choice() => first_of(&[choice::rule], &[&wrong], &context),
            () => explain(&wrong, &context, &own),
        };
        add(fault, found, &wrong, assessment);
    }

    /// Fills in what was observed of the `fault` that a module returns a `copy` that is not the output of its `op`.
    pub fn observe_returned(
        &mut self,
        fault: &mut Fault,
        op: &ObservedOp,
        copy: &Recorded,
        place: Place,
        neighbours: &[Neighbour],
    ) {
        let mut returned = ObservedOp { got: crate::arrays::standard(&copy.values), ..op.clone() };
        returned.rows.retain(|row| copy.present[row.index]);
        if !returned.rows.is_empty() {
            let mut own = Fault { op: fault.op.clone(), ..Fault::at(&fault.tap) };
            self.observe(&mut own, &returned.assess(PlainRows::OnlyFailures), Some(place), neighbours);
            fault.observed = own.observed;
        }
    }

    /// Fills in what was observed of the `fault` that two records of the tensor at `place` differ.
    pub fn observe_copy(
        &mut self,
        fault: &mut Fault,
        mismatch: &Mismatch,
        timeline: &Timeline,
        place: Place,
        neighbours: &[Neighbour],
    ) {
        let Mismatch { original, copy, .. } = mismatch;
        let is_rounding = fault.causes.iter().any(|cause| matches!(cause.kind, CauseKind::Rounding(_)));
        if is_rounding || mismatch.source(neighbours).is_some() || !self.admits(fault) {
            return;
        }
        // A copy is an op that selects every column.
        let (width, precision) = (original.values.ncols(), fault.precision);
        let (op, inputs) =
            (Op::Select((0..width).collect()), vec![crate::arrays::standard(&original.values)]);
        let operands =
            Operands { op: &op, inputs, width, timeline, precision, by_step: &[], allow: Default::default() };
        let observed = ObservedOp::new(operands, &copy.values, |row| {
            original.present[row.index] && copy.present[row.index]
        });
        let assessment = observed.assess(PlainRows::OnlyFailures);
        let Some(wrong) = wrong_op(&assessment, neighbours, false) else { return };
        let tensors = vec![
            Tensor::recorded(&original.name, Role::Right, &original.values),
            Tensor::recorded("the copy's own", Role::Record, &copy.values),
        ];
        let holders = [Some(place), place.input(0), place.input(1)].into_iter().flatten();
        let head = holders.filter(|place| place.get().width == width).find_map(Place::head_width);
        let context = Context { run: &timeline.rows, tensors, place: Some(place), op: None, head };
        let found = explain(&wrong, &context.with(&self.with_earlier(neighbours)), &|| None);
        add(fault, found, &wrong, &assessment);
    }
}

/// The first finding of `measurements`. Each is made on every one of these `readings` of an op before the next is.
fn first_of(measurements: &[Measurement], readings: &[&WrongOp], context: &Context) -> Option<Observed> {
    let subjects = Vec::from_iter(readings.iter().filter_map(|wrong| Subject::new(wrong, context)));
    measurements.iter().find_map(|measure| subjects.iter().find_map(measure))
}

/// What explains all wrong rows, or else those of the first wrong step, of the later ones, or the earlier half. `own` makes
/// the measurements that are particular to the op.
fn explain(wrong: &WrongOp, context: &Context, own: &dyn Fn() -> Option<Observed>) -> Option<Observed> {
    /// A few rows can be fitted in ways that the others would refute.
    const MIN_ROWS: usize = 3;
    // Many formulas give NaN for some values, and no one of them is then the cause.
    if wrong.got.iter().any(|y| !y.is_finite()) {
        return first_of(&[functions::constant, functions::overflow], &[wrong], context);
    }
    // An op's own measurements could imitate these, as a mask that hides every key gives zeros.
    if let Some(found) =
        first_of(&[functions::constant, copies::other_tensor], &[wrong], context).or_else(own)
    {
        return Some(found);
    }
    let rows = &wrong.piece.rows;
    let all = Vec::from_iter((0..rows.len()).filter(|&row| wrong.is_wrong[row]));
    let (first, later) = all.split_at(all.partition_point(|&row| rows[row].step == rows[all[0]].step));
    let of_part = |part: &[usize]| {
        (part.len() >= MIN_ROWS && part.len() < all.len()).then_some(())?;
        let mut observed = first_of(MEASUREMENTS, &[&wrong.on_rows(part)], context)?;
        let positions = BTreeSet::from_iter(part.iter().map(|&row| rows[row].position));
        observed.text += &format!(
            "; that holds at {}, and does not explain all other wrong rows",
            numbered("position", positions)
        );
        Some(observed)
    };
    let early = first.get(1..first.len().div_ceil(2)).unwrap_or_default();
    // A small error is spread like rounding, and a part of it is no easier to explain.
    let is_large = (&wrong.got - &wrong.right).pow2().sum() > 1e-3 * wrong.right.pow2().sum();
    let in_part = || [first, later, early].into_iter().filter(|_| is_large).find_map(of_part);
    let loaded = wrong.with_weights_rounded_again().filter(|_| is_large);
    let found = first_of(MEASUREMENTS, &Vec::from_iter([wrong].into_iter().chain(&loaded)), context);
    found.or_else(in_part).or_else(|| first_of(LAST_RESORTS, &[loaded.as_ref().unwrap_or(wrong)], context))
}

/// Adds what was `found` in the rows of `wrong` to `fault`.
fn add(fault: &mut Fault, found: Option<Observed>, wrong: &WrongOp, assessment: &Assessment) {
    let is_said = |observed: &Observed| {
        observed.id == linear::OTHER_WEIGHTS
            && fault.causes.iter().any(|cause| cause.kind == CauseKind::OtherWeights)
    };
    let Some(mut observed) = found.filter(|observed| !is_said(observed)) else { return };
    let (measured, all) =
        (wrong.is_wrong.iter().filter(|&&it| it).count(), assessment.tally.wrong_rows().len());
    if measured < all {
        observed.text += &format!(" (measured on {measured} of the {all} wrong rows)");
    }
    if observed.rules_out_rounding {
        // These causes may rest on the size of the errors alone.
        fault.causes.retain(|cause| !matches!(cause.kind, CauseKind::Rounding(_) | CauseKind::OtherWeights));
    }
    fault.observed.push(observed);
}

/// What a matmul's `results` for unit rows, `[inputs, outputs]`, say about the fault that `assessment` has shown.
pub(crate) fn used_weights(assessment: &Assessment, results: &Array2<f32>) -> Option<Observed> {
    let Op::Matmul(op) = assessment.observed.operands.op else { return None };
    let wrong = wrong_op(assessment, &[], false)?;
    // The kernel may depend on the width of a step, and the unit rows had that of the first wrong one.
    let width = assessment.tally.wrong_rows().first()?.row.step_width;
    let alike =
        Vec::from_iter((0..wrong.got.nrows()).filter(|&row| wrong.piece.rows[row].step_width == width));
    unit_rows::used_weights(&wrong.on_rows(&alike), op, results)
}
