//! Replays an op with other weights or with a changed input, and holds that against the output.
//!
//! The op is the wrong one itself, or one of the unrecorded ops before it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Op, Row};
use layerdiff_model::NodeId;
use ndarray::{ArcArray2, Array2, s};

use crate::arrays::widen_rows;
use crate::measure::area::Element;
use crate::measure::context::Place;
use crate::measure::subject::{Match, Subject};
use crate::ops::{self, Effort, Piece};
use crate::replay::{Assumption, ObservedOp, Operands, UnrecordedSpan};
use crate::stats::{Expectation, typical_mean};

/// The multiply-adds that all replays for one measurement may take.
const BUDGET: usize = 1 << 30;
/// What a replay costs besides its multiply-adds, for each value that it reads or writes, and once.
const WORK_PER_VALUE: usize = 32;
const WORK_PER_REPLAY: usize = 1 << 14;
/// The rows of each matrix on which a variant is screened.
const TILE: usize = 16;

/// The value that an op reads for a row of the run and a column of one input.
pub(super) type Reader<'a> = &'a dyn Fn(&Row, usize) -> f32;

/// The outputs of some nodes over the whole run.
pub(super) type Outputs = BTreeMap<NodeId, ArcArray2<f32>>;

/// An op that may have been changed.
#[derive(Clone)]
pub(super) struct Target<'a> {
    subject: &'a Subject<'a>,
    observed: &'a ObservedOp<'a>,
    assumption: Assumption,
    pub operands: Operands<'a>,
    pub place: Option<Place<'a>>,
    /// Its span, if it is not the wrong op itself.
    span: Option<&'a UnrecordedSpan<'a>>,
    /// Tensors that stand in for the outputs of some nodes of the span, or of its inputs.
    given: Outputs,
    budget: &'a Cell<usize>,
}

/// The budget that the targets of one measurement share.
pub(super) fn budget() -> Cell<usize> {
    Cell::new(BUDGET)
}

impl<'a> Target<'a> {
    /// The wrong op, and then the unrecorded ops before it from the last to the first.
    pub fn all(subject: &'a Subject<'a>, budget: &'a Cell<usize>) -> Vec<Self> {
        let Some((observed, assumption)) = subject.context.op else { return Vec::new() };
        let target = |operands, place, span| Self {
            subject,
            observed,
            assumption,
            operands,
            place,
            span,
            given: Outputs::new(),
            budget,
        };
        let mut all = vec![target(observed.operands.clone(), subject.context.place, None)];
        if let Some((span, values)) =
            observed.span.as_ref().and_then(|span| Some((span, span.values.as_ref()?)))
        {
            for &node in span.nodes.iter().rev().skip(1) {
                all.push(target(
                    operands_of(observed, span, node, values),
                    Some(Place {
                        graph: span.graph,
                        node,
                        observer: subject.context.place.and_then(|it| it.observer),
                    }),
                    Some(span),
                ));
            }
        }
        all
    }

    /// The span that the wrong op ends, with the healthy values of its nodes and of their inputs.
    pub fn span(&self) -> Option<(&'a UnrecordedSpan<'a>, &'a Outputs)> {
        let span = self.observed.span.as_ref()?;
        Some((span, span.values.as_ref()?))
    }

    /// This target, where the nodes of the span read `given` in place of those nodes' outputs.
    pub fn reading(&self, given: Outputs) -> Option<Self> {
        Some(Self { span: Some(self.span()?.0), given, ..self.clone() })
    }

    /// The match, if the output is what the op's own `result` over the whole run leads to.
    pub fn explain_result(&self, result: ArcArray2<f32>, free: usize) -> Option<Match> {
        let subject = self.subject;
        match self.span {
            Some(_) => {
                self.reading([(self.place?.node, result)].into())?.explain(self.operands.op, &[], free)
            }
            None => {
                let values = widen_rows(&result, &subject.wrong.piece.rows);
                let variance = self.noise_of(&values, &subject.wrong.piece.rows);
                subject.explain(free, |at| (values[at], variance[at]))
            }
        }
    }

    /// The output on `rows`, if the op reads each of the `changed` inputs anew.
    pub fn output(&self, changed: &[(usize, Reader)], rows: &[Row]) -> Option<Array2<f64>> {
        Some(self.replay(self.operands.op, changed, rows, None)?.1.value)
    }

    /// The squared scale of `values` that are far from the right ones, so that the noise of a row may lie in any of its
    /// elements.
    fn noise_of(&self, values: &Array2<f64>, rows: &[Row]) -> Array2<f64> {
        let wrong = self.subject.wrong;
        let mut variance = values.mapv(|y| 2.0 * self.subject.computed(y).1);
        for ((mut variance, values), row) in variance.outer_iter_mut().zip(values.outer_iter()).zip(rows) {
            let own = wrong.piece.rows.partition_point(|other| other.index < row.index);
            let growth = values.pow2().sum() / wrong.right.row(own).pow2().sum();
            let usual = typical_mean(wrong.variance.slice(s![own..=own, ..]).to_owned());
            variance += usual * if growth.is_finite() { growth.max(1.0) } else { 1.0 };
        }
        variance
    }

    /// Says that the op did `what`. Another of the unrecorded ops may have done something with the same effect.
    pub fn did(&self, what: &str) -> String {
        match self.place.filter(|_| self.span.is_some()) {
            Some(place) => format!("the result is as if {} {what}", place.get().name()),
            None => format!("the op {what}"),
        }
    }

    /// The match, if the output is what `op` gives in this one's place, with each of the `changed` inputs read anew.
    pub fn explain(&self, op: &Op, changed: &[(usize, Reader)], free: usize) -> Option<Match> {
        self.explain_within(op, changed, free, 0.0)
    }

    /// As [`Self::explain`], for fitted changes whose own error adds this `share` of the output's mean variance.
    pub fn explain_within(
        &self,
        op: &Op,
        changed: &[(usize, Reader)],
        free: usize,
        share: f64,
    ) -> Option<Match> {
        let (subject, wrong) = (self.subject, self.subject.wrong);
        // A replay with history starts from position 0, so the first wrong row is the cheapest.
        let is_long = subject.row(subject.area.support.last()?.0).position > 64;
        let probe = subject.area.support[if is_long { 0 } else { subject.area.support.len() / 2 }];
        let extra = |row: usize| {
            if share > 0.0 {
                share
                    * (0..subject.width())
                        .map(|at| subject.weight((row, at)).recip())
                        .filter(|it| it.is_finite())
                        .sum::<f64>()
                    / subject.width() as f64
            } else {
                0.0
            }
        };

        let (first, small) = self.replay(op, changed, &[subject.row(probe.0)], Some(probe.1))?;
        let is_shown = |at: &&Element| at.1 >= first && at.1 - first < small.value.ncols();
        let elements = Vec::from_iter(subject.area.in_row(probe.0).iter().filter(is_shown).copied().take(64));
        let of_probe = extra(probe.0);
        subject
            .fits(&elements, |(_, column)| {
                (small.value[[0, column - first]], small.variance[[0, column - first]] + of_probe)
            })
            .then_some(())?;

        let (_, all) = self.replay(op, changed, &wrong.piece.rows, None)?;
        let extra = Vec::from_iter((0..wrong.got.nrows()).map(extra));
        subject.explain(free, |at| (all.value[at], all.variance[at] + extra[at.0]))
    }

    /// Takes `work` from the budget. The last replay may overdraw it.
    pub fn spend(&self, work: usize) -> Option<()> {
        let left = self.budget.get();
        self.budget.set(left.saturating_sub(work + WORK_PER_REPLAY));
        (left > 0).then_some(())
    }

    /// The output on `rows`, after the column at which it starts. A product gives only a few columns `around` one.
    fn replay(
        &self,
        op: &Op,
        changed: &[(usize, Reader)],
        rows: &[Row],
        around: Option<usize>,
    ) -> Option<(usize, Expectation)> {
        self.spend(0)?;
        if let Some(span) = self.span {
            let value = self.replay_span(span, op, changed, rows)?;
            let variance = self.noise_of(&value, rows);
            return Some((0, Expectation { value, variance, bias: 0.0, shared: 0.0 }));
        }
        let mut piece = Operands { op, ..self.operands.clone() }.piece(rows);
        for &(input, read) in changed {
            let rows = if op.looks_back_at(input) { &piece.history } else { &piece.rows };
            let values = Array2::from_shape_fn(piece.inputs[input].dim(), |(row, column)| {
                f64::from(read(&rows[row], column))
            });
            piece.inputs[input] = values.iter().all(|x| x.is_finite()).then_some(values)?;
        }
        let piece = self.assumption.apply(piece);
        let Some((column, with_rows)) = around.zip(ops::rules(op).with_matrix_rows) else {
            self.spend(work(op, self.operands.width, &piece))?;
            return Some((0, (ops::rules(op).expect)(&piece, Effort::Fast)));
        };
        // The results of its matrices lie side by side in the output.
        let length = op.matrices()[0].rows();
        let (slot, start) = (column / length, (column % length).min(length.saturating_sub(TILE)));
        let (tile, count) = (with_rows(start..length.min(start + TILE)), TILE.min(length));
        self.spend(work(&tile, count * self.operands.width / length, &piece))?;
        let all = (ops::rules(&tile).expect)(&Piece { op: &tile, ..piece }, Effort::Fast);
        let [value, variance] = [&all.value, &all.variance]
            .map(|all| all.slice(s![.., slot * count..(slot + 1) * count]).to_owned());
        Some((slot * length + start, Expectation { value, variance, ..all }))
    }

    fn replay_span(
        &self,
        span: &UnrecordedSpan,
        op: &Op,
        changed: &[(usize, Reader)],
        rows: &[Row],
    ) -> Option<Array2<f64>> {
        let (own, run) = (self.place?.node, &self.operands.timeline.rows);
        let (mut values, mut dirty) = (span.values.clone()?, BTreeSet::from_iter(self.given.keys().copied()));
        values.extend(self.given.clone());
        let first = dirty.first().map_or(own, |&given| given.min(own));
        let later = span.nodes.iter().copied().filter(|id| *id >= first && !self.given.contains_key(id));
        let later = Vec::from_iter(later);
        let has_history = later.iter().any(|&id| span.graph.nodes[id].op.has_history());
        let last = rows.last()?.step;
        let needed = if has_history { &run[..run.partition_point(|row| row.step <= last)] } else { rows };
        for &id in &later {
            let node = &span.graph.nodes[id];
            if id != own && !node.inputs.iter().any(|input| dirty.contains(input)) {
                continue;
            }
            let mut operands = operands_of(self.observed, span, id, &values);
            if id == own {
                operands.op = op;
                for &(input, read) in changed {
                    let values = &mut operands.inputs[input];
                    needed.iter().for_each(|row| {
                        values
                            .row_mut(row.index)
                            .iter_mut()
                            .enumerate()
                            .for_each(|(column, x)| *x = read(row, column))
                    });
                }
            }
            let terms = node.op.terms_per_value(needed.len()) * if node.op.is_recurrent() { 4 } else { 1 };
            self.spend(node.width * (needed.len().max(4) * terms + run.len() * WORK_PER_VALUE / 4))?;
            let mut replayable = operands.replayable();
            replayable.retain(|row| needed.binary_search_by_key(&row.index, |row| row.index).is_ok());
            values.insert(id, operands.replay_fast(&replayable).into_shared());
            dirty.insert(id);
        }
        Some(widen_rows(&values[span.nodes.last()?], rows))
    }
}

fn operands_of<'a>(
    observed: &ObservedOp<'a>,
    span: &UnrecordedSpan<'a>,
    id: NodeId,
    values: &Outputs,
) -> Operands<'a> {
    let node = &span.graph.nodes[id];
    let inputs = node.inputs.iter().map(|input| values[input].clone()).collect();
    Operands { op: &node.op, inputs, width: node.width, ..observed.operands }
}

/// About how many multiply-adds it takes to replay `piece` with its scale, if `op` gives `width` columns.
fn work(op: &Op, width: usize, piece: &Piece) -> usize {
    let rows = if op.is_recurrent() { 8 * piece.history.len() } else { piece.rows.len() };
    let read: usize = piece.inputs.iter().map(Array2::len).sum();
    rows * width * op.terms_per_value(piece.history.len())
        + WORK_PER_VALUE * (read + piece.rows.len() * width)
}
