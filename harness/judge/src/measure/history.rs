//! Finds that a convolution or a recurrence started a step from the wrong state.
//!
//! Such a state sums up the tokens before it. So a wrong one is most often the right state of other tokens: of those that
//! were written back, or of some twice.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use layerdiff_core::{Op, Row};
use layerdiff_cpu::{fast, reference};
use layerdiff_report::Observed;
use layerdiff_report::wording::numbered;
use ndarray::{ArcArray2, Array2, ArrayView1, s};

use crate::arrays::{narrow_rows, widen_rows};
use crate::measure::subject::Subject;
use crate::measure::variants::{Target, budget};
use crate::ops;
use crate::stats::roughly;

/// Steps that an engine may run with a kernel of their own.
struct Steps {
    words: String,
    widths: RangeInclusive<usize>,
}

impl Steps {
    /// All steps, those of one token and of several, and then those of each width in `run`.
    fn all(run: &[Row]) -> Vec<Self> {
        let kinds = [("", 1..=usize::MAX), (" of one token", 1..=1), (" of several tokens", 2..=usize::MAX)];
        let widths = BTreeSet::from_iter(run.iter().map(|row| row.step_width).filter(|&width| width > 1));
        let of_widths =
            widths.into_iter().take(4).map(|width| (format!(" of {width} tokens"), width..=width));
        let all = kinds.into_iter().map(|(words, widths)| (words.to_owned(), widths)).chain(of_widths);
        all.map(|(words, widths)| Self { words: format!("each step{words}"), widths }).collect()
    }

    fn has(&self, row: &Row) -> bool {
        self.widths.contains(&row.step_width)
    }
}

/// A token that a state has taken in. `None` stands for one whose inputs are all zero.
type Taken = Option<Row>;

/// What a step leaves in the state, given what the state held before it and the step's own tokens.
type Update = fn(&[Taken], &[Taken]) -> Vec<Taken>;

/// Each follows the words for the steps that do it.
const UPDATES: [(&str, Update); 10] = [
    ("does not write its state back", |before, _| before.to_vec()),
    ("leaves a state of zeros", |_, _| Vec::new()),
    ("leaves a state that has only its own tokens", |_, own| own.to_vec()),
    ("leaves a state that lacks its last token", |before, own| [before, &own[..own.len() - 1]].concat()),
    ("leaves a state that has only the first of its tokens", |before, own| [before, &own[..1]].concat()),
    ("leaves a state that has only the last of its tokens", |before, own| {
        [before, &own[own.len() - 1..]].concat()
    }),
    ("leaves a state that has its last token twice", |before, own| {
        [before, own, &own[own.len() - 1..]].concat()
    }),
    ("leaves a state that has its tokens twice", |before, own| [before, own, own].concat()),
    ("leaves a state that has its tokens in reverse order", |before, own| {
        before.iter().chain(own.iter().rev()).copied().collect()
    }),
    ("leaves a state that has a token of zeros after its own", |before, own| [before, own, &[None]].concat()),
];

/// The op's state is that of other tokens than the earlier ones, or is changed between steps.
pub(super) fn other_state(subject: &Subject) -> Option<Observed> {
    let (budget, run) = (budget(), run_of(subject));
    let (targets, kinds) = (Target::all(subject, &budget), Steps::all(run));
    let of_steps = |target: &Target, steps: &Steps| {
        let explain = |result: Option<ArcArray2<f32>>, what: &str| {
            let text = target.did(&format!("has a wrong state: {} {what}", steps.words));
            Some(target.explain_result(result?, 2)?.proven("other-state", text))
        };
        let of_update =
            |(what, update): (&str, Update)| explain(with_update(target, run, steps, update, false), what);
        let of_padding = |chunk: usize| {
            let update = |before: &[Taken], own: &[Taken]| {
                [before, own, &vec![None; own.len().next_multiple_of(chunk) - own.len()]].concat()
            };
            let what = format!("takes in the zeros that pad it to a multiple of {chunk} tokens");
            explain(with_update(target, run, steps, update, false), &what)
        };
        let of_change = |(what, change): (&str, Change)| {
            [("starts from", true), ("leaves", false)].into_iter().find_map(|(verb, is_before)| {
                explain(
                    with_change(target, run, steps, is_before, &*change),
                    &format!("{verb} a state {what}"),
                )
            })
        };
        explain(with_update(target, run, steps, |_, own| own.to_vec(), true), "starts from zeros")
            .or_else(|| UPDATES.into_iter().find_map(of_update))
            .or_else(|| [4, 8, 16, 32, 64].into_iter().find_map(of_padding))
            .or_else(|| changes(target.operands.op).into_iter().find_map(of_change))
    };
    let recurrent = || targets.iter().filter(|target| target.operands.op.is_recurrent());
    kinds.iter().find_map(|steps| recurrent().find_map(|target| of_steps(target, steps)))
}

/// Some steps start from the right state times a factor for each head. A result is linear in the state before it.
pub(super) fn scaled_state(subject: &Subject) -> Option<Observed> {
    /// A factor this near 1 is what the noise of a replay gives.
    const NEAR: f64 = 0.05;
    let (budget, run) = (budget(), run_of(subject));
    let target = Target::all(subject, &budget).into_iter().next()?;
    let (op, width, head) = (subject.op(), subject.width(), subject.context.head?);
    (op.is_recurrent() && !matches!(op, Op::Conv(_)) && run.iter().all(|row| row.index == row.position))
        .then_some(())?;
    target.spend(3 * work(&target, run.len()))?;
    let inputs = Vec::from_iter(target.operands.inputs.iter().map(|x| widen_rows(x, run)));
    let advance = |state: &mut Array2<f64>, step: &[Row]| {
        let mut y = Array2::zeros((step.len(), width));
        for (mut y, row) in y.outer_iter_mut().zip(step) {
            let token = Vec::from_iter(inputs.iter().map(|x| x.row(row.index)));
            y.assign(&reference::recurrent_step(op, state, &token));
        }
        y
    };
    let mut state = Array2::zeros((width, op.state_lengths(0)[0] / width));
    let (mut result, mut factors) = (unknown(&target), Vec::new());
    for step in run.chunk_by(|a, b| a.step == b.step) {
        let own = advance(&mut Array2::zeros(state.dim()), step);
        let carried = advance(&mut state.clone(), step) - &own;
        let wanted = widen_rows(&subject.context.tensors[1].values, step) - &own;
        for first in (0..width).step_by(head) {
            let [carried, wanted] = [&carried, &wanted].map(|all| all.slice(s![.., first..first + head]));
            let (factor, size) =
                ((&carried * &wanted).sum() / carried.pow2().sum(), own.slice(s![.., first..first + head]));
            if (factor - 1.0).abs() > NEAR
                && (factor - 1.0).powi(2) * carried.pow2().sum() > (NEAR * NEAR / 16.0) * size.pow2().sum()
            {
                state.slice_mut(s![first..first + head, ..]).mapv_inplace(|x| factor * x);
                factors.push((step[0].step, factor));
            }
        }
        narrow_rows(&advance(&mut state, step), step, &mut result);
    }
    let found = target.explain_result(result, factors.len())?;
    let [least, most] = [f64::min, f64::max].map(|pick| factors.iter().map(|it| it.1).reduce(pick));
    let text = format!(
        "the state that is carried into {} is the right one times a factor for each head, from {} to {}, as when a \
         decay is left out or applied once too often between steps",
        numbered("step", factors.iter().map(|it| it.0).collect()),
        roughly(least?),
        roughly(most?)
    );
    Some(found.observed("scaled-state", text))
}

/// The run up to the end of the last measured step.
fn run_of<'a>(subject: &Subject<'a>) -> &'a [Row] {
    let (run, last) = (subject.context.run, subject.wrong.piece.rows.last().map(|row| row.step));
    &run[..run.partition_point(|row| Some(row.step) <= last)]
}

/// The op's result over `run`, if these `steps` make this `update`. With `starts_empty` they ignore the state before them.
fn with_update(
    target: &Target,
    run: &[Row],
    steps: &Steps,
    update: impl Fn(&[Taken], &[Taken]) -> Vec<Taken>,
    starts_empty: bool,
) -> Option<ArcArray2<f32>> {
    let operands = &target.operands;
    let (mut result, mut state) = (unknown(target), Vec::new());
    for step in run.chunk_by(|a, b| a.step == b.step) {
        let own = Vec::from_iter(step.iter().copied().map(Some));
        state.retain(|_| step[0].position > 0 && !(starts_empty && steps.has(&step[0])));
        let all = [&state[..], &own].concat();
        target.spend(work(target, all.len()))?;
        let inputs = Vec::from_iter(operands.inputs.iter().map(|x| {
            Array2::from_shape_fn((all.len(), x.ncols()), |(at, column)| {
                all[at].map_or(0.0, |row| x[[row.index, column]].into())
            })
        }));
        let (positions, views) = (Vec::from_iter(state.len()..all.len()), inputs.iter().map(|x| x.view()));
        let y = fast::run(operands.op, &vec![0; own.len()], &positions, &Vec::from_iter(views));
        narrow_rows(&y, step, &mut result);
        state = if steps.has(&step[0]) { update(&state, &own) } else { all };
    }
    Some(result)
}

/// Changes a state that has a row for each column of the output.
type Change = Box<dyn Fn(&Array2<f64>) -> Array2<f64>>;

/// The ways in which a state that is a matrix for each head can be laid out wrongly.
fn changes(op: &Op) -> Vec<(&'static str, Change)> {
    let Some(head) = ops::rules(op).head_width.filter(|_| !matches!(op, Op::Conv(_))) else {
        return Vec::new();
    };
    let moved = move |source: fn([usize; 3], [usize; 3]) -> usize| -> Change {
        Box::new(move |state| {
            let (shape, all) =
                ([state.nrows() / head, head, state.ncols()], Vec::from_iter(state.iter().copied()));
            Array2::from_shape_fn(state.dim(), |(row, key)| all[source([row / head, row % head, key], shape)])
        })
    };
    vec![
        (
            "whose key and value axes are swapped",
            moved(|[head, value, key], [_, values, keys]| (head * keys + key) * values + value),
        ),
        ("in which every head has that of head 0", moved(|[_, value, key], [_, _, keys]| value * keys + key)),
        (
            "in which each head has that of the head before",
            moved(|[head, value, key], [heads, values, keys]| {
                ((head + heads - 1) % heads * values + value) * keys + key
            }),
        ),
    ]
}

/// The op's result over `run`, if these `steps` make this `change` before or after their tokens.
fn with_change(
    target: &Target,
    run: &[Row],
    steps: &Steps,
    is_before: bool,
    change: &dyn Fn(&Array2<f64>) -> Array2<f64>,
) -> Option<ArcArray2<f32>> {
    let (op, width) = (target.operands.op, target.operands.width);
    run.iter().all(|row| row.index == row.position).then_some(())?;
    target.spend(work(target, run.len()))?;
    let inputs = Vec::from_iter(target.operands.inputs.iter().map(|x| widen_rows(x, run)));
    let step = |position: usize, state: &mut Array2<f64>, token: &[ArrayView1<f64>]| {
        let own = if is_before { position } else { position.saturating_sub(1) };
        if run[position].step_start == position && steps.has(&run[own]) {
            *state = change(state);
        }
        reference::recurrent_step(op, state, token)
    };
    let (views, positions) = (Vec::from_iter(inputs.iter().map(|x| x.view())), Vec::from_iter(0..run.len()));
    let y = reference::recur((width, op.state_lengths(0)[0] / width), &views, &positions, step);
    let mut result = unknown(target);
    result.slice_mut(s![..run.len(), ..]).assign(&y.mapv(|y| y as f32));
    Some(result)
}

fn unknown(target: &Target) -> ArcArray2<f32> {
    ArcArray2::from_elem((target.operands.timeline.rows.len(), target.operands.width), f32::NAN)
}

/// A recurrence passes over its state several times for each token.
fn work(target: &Target, tokens: usize) -> usize {
    4 * tokens * target.operands.width * target.operands.op.terms_per_value(tokens)
}
