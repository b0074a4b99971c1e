//! Looks for the cause of a fault that may lie in any of several ops, because taps are missing.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::Row;
use layerdiff_cpu::parallel;
use layerdiff_model::{Node, NodeId};
use layerdiff_report::Cause;
use ndarray::{ArcArray2, Array2};

use crate::arrays::{narrow_rows, widen_rows};
use crate::diagnose::fitter::{Fit, Fitter, best_causes};
use crate::diagnose::search::rows_to_try;
use crate::ops::{self, Effort, Mistake, MistakeKind, Neighbour, Piece};
use crate::replay::{Assessment, Assumption, ObservedOp, Operands, Status, UnrecordedSpan};

/// The most multiply-adds that one replay of a span may take, since a search needs hundreds of replays.
const WORK: usize = 200_000_000;

/// Wrong rows that are enough to tell mistakes apart.
const ROWS: usize = 6;

/// The causes among `mistakes` that fit, each made in one op or in all ops of a kind. `around_last` has the
/// tensors that the span's last op could read by mistake.
pub(crate) fn causes(
    span: &UnrecordedSpan,
    assessment: &Assessment,
    around_last: &[Neighbour],
    mistakes: &[&Mistake],
) -> Vec<Cause> {
    let Some((search, fitter)) = search(span, assessment, around_last) else { return Vec::new() };
    let mut kinds = BTreeMap::<&str, Vec<NodeId>>::new();
    for &id in &span.nodes {
        kinds.entry(span.graph.nodes[id].op.name()).or_default().push(id);
    }
    let singles = span.nodes.iter().map(|&id| vec![id]);
    let sets: BTreeSet<Vec<NodeId>> = singles.chain(kinds.into_values()).collect();
    // A mistake at an unknown element would need a search of its own, and rounding drowns in the noise.
    let mistakes = mistakes.iter().filter(|each| !each.is_local() && each.kind != MistakeKind::Rounding);
    let attempts = sets.iter().flat_map(|nodes| mistakes.clone().map(move |mistake| (nodes, mistake)));
    let fits = parallel::map(attempts, |(nodes, mistake)| search.attempt(&fitter, nodes, mistake));
    best_causes(fits.into_iter().flatten().collect())
}

/// Picks the rows to replay. `None` if the span's values are no longer held, or if no wrong row is cheap enough.
fn search<'s>(
    span: &'s UnrecordedSpan,
    assessment: &'s Assessment,
    around_last: &'s [Neighbour],
) -> Option<(SpanSearch<'s>, Fitter<'s>)> {
    let (observed, values) = (&assessment.observed, span.values.as_ref()?);
    let work = |&id: &NodeId| {
        let Node { op, width, .. } = &span.graph.nodes[id];
        // A recurrent op passes over its state several times for each token.
        width * op.terms_per_value(0) * if op.is_recurrent() { 4 } else { 1 }
    };
    let affordable = WORK / span.nodes.iter().map(work).sum::<usize>().max(1);
    // A mistake before attention reaches a row through every earlier one.
    let needs_earlier = span.nodes.iter().any(|&id| span.graph.nodes[id].op.has_history());
    let mut sample = rows_to_try(assessment);
    sample.retain(|row| if needs_earlier { row.index < affordable } else { ROWS <= affordable });
    if assessment.status == Status::Suspect {
        // Small mistakes in positions and windows grow along the run.
        sample.drain(..sample.len().saturating_sub(2 * ROWS));
    } else {
        sample.truncate(ROWS);
    }
    let piece = observed.operands.pieces(&sample).next()?;
    let earlier = &observed.operands.timeline.rows[..=piece.rows.last()?.index];
    let rows = if needs_earlier { earlier.to_vec() } else { piece.rows.clone() };
    let piece = Assumption::Noise.apply(piece);
    let expectation = observed.expect(&piece, 0, Effort::Plain);
    let got = piece.rows_of(&observed.got);
    let mut fitter = Fitter::new(got, &expectation.value, &expectation.variance, piece.precision);
    fitter.is_choice = ops::rules(piece.op).is_choice();
    let named = |(&id, values): (&NodeId, &ArcArray2<f32>)| Neighbour {
        name: span.graph.nodes[id].name().to_owned(),
        values: values.clone(),
    };
    let tokens = observed.operands.timeline.rows.len();
    let biases = span.nodes.iter().filter_map(|&id| Neighbour::router_bias(span.graph, id, tokens));
    let neighbours = biases.chain(values.iter().map(named)).collect();
    let search = SpanSearch { span, observed, values, neighbours, around_last, rows, sample: piece.rows };
    let unchanged = search.replay(&span.nodes[span.nodes.len() - 1..], &|piece| Some(piece.replay_fast()))?;
    Some((search, fitter.beyond(&unchanged)))
}

/// Computes a piece of an op, or gives `None` if it cannot.
type Compute<'a> = &'a dyn Fn(Piece) -> Option<Array2<f64>>;

/// What every attempt to reproduce a span's wrong output shares.
struct SpanSearch<'a> {
    span: &'a UnrecordedSpan<'a>,
    observed: &'a ObservedOp<'a>,
    values: &'a BTreeMap<NodeId, ArcArray2<f32>>,
    neighbours: Vec<Neighbour>,
    around_last: &'a [Neighbour],
    /// The rows to replay, and those of them to compare.
    rows: Vec<Row>,
    sample: Vec<Row>,
}

impl SpanSearch<'_> {
    /// The score and the cause, if making `mistake` in `wrong_nodes` reproduces the output of the span.
    fn attempt(&self, fitter: &Fitter, wrong_nodes: &[NodeId], mistake: &Mistake) -> Option<Fit> {
        let (operands, earlier) = (self.operands(wrong_nodes[0], self.values), self.earlier(wrong_nodes[0]));
        let site = ops::site(operands.pieces(&self.sample).next()?, earlier);
        let run = |guess| self.replay(wrong_nodes, &|piece| (mistake.run)(&ops::site(piece, earlier), guess));
        let (score, mut cause) = fitter.fit(mistake, &site, &run)?;
        let node = &self.span.graph.nodes[wrong_nodes[0]];
        let place =
            if wrong_nodes.len() == 1 { node.name().to_owned() } else { format!("every {}", node.op.name()) };
        cause.text = format!("in {place}, {}", cause.text);
        Some((score, cause))
    }

    /// The tensors that exist when node `id` runs.
    fn earlier(&self, id: NodeId) -> &[Neighbour] {
        if self.span.nodes.last() == Some(&id) {
            return self.around_last;
        }
        &self.neighbours[..self.neighbours.len() - self.values.range(id..).count()]
    }

    fn operands(&self, id: NodeId, values: &BTreeMap<NodeId, ArcArray2<f32>>) -> Operands<'_> {
        let node = &self.span.graph.nodes[id];
        let inputs = node.inputs.iter().map(|input| values[input].clone()).collect();
        Operands { op: &node.op, inputs, width: node.width, ..self.observed.operands }
    }

    /// The sample's rows of the span's output, if `wrong` computes each node of `wrong_nodes`.
    fn replay(&self, wrong_nodes: &[NodeId], wrong: Compute) -> Option<Array2<f64>> {
        let (mut values, mut changed) = (self.values.clone(), BTreeSet::new());
        for &id in &self.span.nodes {
            let node = &self.span.graph.nodes[id];
            if !wrong_nodes.contains(&id) && !node.inputs.iter().any(|input| changed.contains(input)) {
                continue;
            }
            let operands = self.operands(id, &values);
            let mut output = values.get(&id).cloned().unwrap_or_else(|| self.observed.got.clone());
            let mut rows = if self.feeds_history(id) { self.rows.clone() } else { self.sample.clone() };
            let replayable = operands.replayable();
            rows.retain(|row| {
                replayable.binary_search_by_key(&row.index, |row| row.index).is_ok()
                    || self.sample.contains(row)
            });
            rows.retain(|row| self.span.in_part.get(&id).is_none_or(|present| !present[row.index]));
            for piece in operands.pieces(&rows) {
                let rows = piece.rows.clone();
                let y = if wrong_nodes.contains(&id) { wrong(piece)? } else { piece.replay_fast() };
                narrow_rows(&y, &rows, &mut output);
            }
            values.insert(id, output);
            changed.insert(id);
        }

        Some(widen_rows(&values[self.span.nodes.last()?], &self.sample))
    }

    /// Whether a later op of the span looks at earlier tokens, and so may need earlier rows of node `id`.
    fn feeds_history(&self, id: NodeId) -> bool {
        self.span.nodes.iter().any(|&later| later > id && self.span.graph.nodes[later].op.has_history())
    }
}
