//! Replays a span with a mistake in some of its ops, and holds the result against a few rows of the engine's output.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Row, Timeline};
use layerdiff_model::{Block, Node, NodeId, split_layer};
use ndarray::{ArcArray2, Array2, ArrayView1, Axis, Zip, s};

use crate::arrays::{narrow_rows, standard};
use crate::budget::SearchBudget;
use crate::diagnose::fitter::Fitter;
use crate::ops::{self, Effort, Neighbour, Piece};
use crate::replay::{Assessment, Assumption, ObservedOp, Operands, Source, UnrecordedSpan};

/// The most values of a span that are held.
const MAX_VALUES: usize = 1 << 27;
/// The most errors that a fit of a free value reads.
const MAX_ERRORS: usize = 1 << 13;
/// A replay is given up once a layer's output has moved this many times as far as the engine's output is off.
const TOO_FAR: f64 = 100.0;
/// The code of a mistake and the tuned code differ by up to this share of a row where both compute the same.
const SAME: f64 = 3e-7;

type Values = BTreeMap<NodeId, ArcArray2<f32>>;

/// Computes a piece of an op wrongly, or gives `None` if it cannot.
type Compute<'a> = &'a dyn Fn(Piece, &[Neighbour]) -> Option<Array2<f64>>;

/// The same, once the op's neighbours are known.
type OfPiece<'a> = &'a dyn Fn(Piece) -> Option<Array2<f64>>;

/// What all attempts to reproduce some rows of a span's wrong output share.
pub(super) struct SpanReplay<'a> {
    pub span: &'a UnrecordedSpan<'a>,
    /// A short span has none.
    pub budget: Option<&'a SearchBudget>,
    pub fitter: Fitter<'a>,
    /// The rows to compare, and those of them that are wrong.
    pub sample: Vec<Row>,
    pub wrong_rows: Vec<Row>,
    pub crosses_layers: bool,
    observed: &'a ObservedOp<'a>,
    /// The run, or as much of it as the sample depends on.
    pub timeline: Cow<'a, Timeline>,
    /// The healthy value of each node but the last, and of their inputs.
    values: Values,
    in_part: BTreeMap<NodeId, Vec<bool>>,
    /// The nodes before this one must be replayed on all rows up to the sample's last.
    last_with_history: Option<NodeId>,
    neighbours: Vec<Neighbour>,
    around_last: &'a [Neighbour],
    /// The sample's rows of the output: the engine's, the healthy replay's, and the scale of their difference.
    got: Array2<f64>,
    pub unchanged: Array2<f64>,
    scale: Array2<f64>,
    /// For each row of the sample, the most by which a mistake may move a layer's output, as a share of that.
    reach: Vec<f64>,
}

impl<'a> SpanReplay<'a> {
    /// For the judged rows `sample`. `None` if there are none, or if the span's values cannot be had.
    pub fn new(
        span: &'a UnrecordedSpan<'a>,
        assessment: &'a Assessment<'a>,
        around_last: &'a [Neighbour],
        sample: &[Row],
        budget: Option<&'a SearchBudget>,
    ) -> Option<Self> {
        let observed = &assessment.observed;
        let piece = Assumption::Noise.apply(observed.operands.pieces(sample).next()?);
        let expectation =
            observed.expect(&piece, 0, if budget.is_some() { Effort::Fast } else { Effort::Plain });
        let got = piece.rows_of(&observed.got);
        let mut fitter = Fitter::new(got.clone(), &expectation.value, &expectation.variance, piece.precision);
        fitter.is_choice = ops::rules(piece.op).is_choice();
        let errors = ((&got - &expectation.value).pow2() + &expectation.variance).sum_axis(Axis(1));
        let shares = errors / expectation.value.pow2().sum_axis(Axis(1));

        let (timeline, first_row) = match (&span.values, span.source) {
            (Some(_), _) => (Cow::Borrowed(observed.operands.timeline), 0),
            (None, source) => {
                (Cow::Owned(timeline_until(span, source?, piece.rows.last()?)?), source?.first_row)
            }
        };
        let own = |row: &Row| timeline.rows[row.index + first_row];
        let wrong = BTreeSet::from_iter(assessment.tally.wrong_rows().iter().map(|sums| sums.row.index));
        let is_wrong = |row: &&Row| wrong.is_empty() || wrong.contains(&row.index);
        let mut replay = Self {
            span,
            budget,
            fitter,
            sample: piece.rows.iter().map(own).collect(),
            wrong_rows: piece.rows.iter().filter(is_wrong).map(own).collect(),
            crosses_layers: span.crosses_layers(),
            observed,
            timeline,
            values: span.values.clone().unwrap_or_default(),
            in_part: span.in_part.clone(),
            last_with_history: span.last_with_history(),
            neighbours: Vec::new(),
            around_last: if span.values.is_some() { around_last } else { &[] },
            got,
            unchanged: Array2::default((0, 0)),
            scale: expectation.variance.sqrt(),
            reach: shares.iter().map(|share| TOO_FAR * share.sqrt()).collect(),
        };
        if span.values.is_none() {
            replay.compute_values(span.source?)?;
        }
        if !replay.crosses_layers {
            let tokens = replay.timeline.rows.len();
            let biases = span.nodes.iter().filter_map(|&id| Neighbour::router_bias(span.graph, id, tokens));
            let named = |(&id, values): (&NodeId, &ArcArray2<f32>)| Neighbour {
                name: span.graph.nodes[id].name().to_owned(),
                values: values.clone(),
            };
            replay.neighbours = biases.chain(replay.values.iter().map(named)).collect();
        }
        replay.unchanged = replay.piece(span.last(), &replay.sample).replay_fast();
        replay.fitter = std::mem::take(&mut replay.fitter).beyond(&replay.unchanged);
        (!replay.wrong_rows.is_empty()).then_some(replay)
    }

    /// The judge keeps only one block's tensors. So this reads the span's inputs from the trace again, and replays it.
    fn compute_values(&mut self, source: Source) -> Option<()> {
        let (span, rows) = (self.span, self.timeline.rows.len());
        let inputs = span.nodes.iter().flat_map(|&id| &span.graph.nodes[id].inputs);
        let outside = inputs.filter(|input| span.nodes.binary_search(input).is_err());
        for id in BTreeSet::from_iter(outside.chain(span.in_part.keys()).copied()) {
            let observation = source.observer.observe(id, &(0..source.observer.timeline.rows.len())).ok()?;
            let recorded = observation.returned.or(observation.output)?;
            self.values.insert(id, standard(&recorded.values.slice(s![..rows, ..]).to_shared()));
            self.in_part.insert(id, recorded.present);
        }
        for &id in &span.nodes[..span.nodes.len() - 1] {
            let output = self.compute(id, &self.values, None)?;
            self.values.insert(id, output);
        }
        Some(())
    }

    /// Node `id` with its healthy inputs on `rows`. If it has a history, that is on those of the first one's sequence.
    pub fn piece(&self, id: NodeId, rows: &[Row]) -> Piece<'_> {
        let operands = self.operands(id, &self.values);
        let is_alike = |row: &&Row| !operands.op.has_history() || row.sequence == rows[0].sequence;
        operands.piece(&Vec::from_iter(rows.iter().filter(is_alike).copied()))
    }

    /// The tensors that node `id` could read by mistake, if all before it is healthy.
    pub fn neighbours(&self, id: NodeId) -> Cow<'_, [Neighbour]> {
        if self.crosses_layers {
            self.in_block(id, &self.values).into()
        } else if id == self.span.last() {
            self.around_last.into()
        } else {
            self.neighbours[..self.neighbours.len() - self.values.range(id..).count()].into()
        }
    }

    /// The input of the block of node `id`, and its earlier tensors. They have the same places and names in each layer.
    fn in_block(&self, id: NodeId, values: &Values) -> Vec<Neighbour> {
        let (graph, first) = (self.span.graph, self.block_of(id).nodes.start);
        let named = |(&other, values): (&NodeId, &ArcArray2<f32>)| {
            let name = if other < first { "the layer's input".to_owned() } else { role(&graph.nodes[other]) };
            Neighbour { name, values: values.clone() }
        };
        let bias = Neighbour::router_bias(graph, id, self.timeline.rows.len());
        let bias = bias.map(|bias| Neighbour { name: "the router's bias".to_owned(), ..bias });
        values.range(first.saturating_sub(1)..id).map(named).chain(bias).collect()
    }

    pub fn block_of(&self, id: NodeId) -> &'a Block {
        let blocks = &self.span.graph.blocks;
        &blocks[blocks.partition_point(|block| block.nodes.end <= id)]
    }

    fn operands(&self, id: NodeId, values: &Values) -> Operands<'_> {
        let node = &self.span.graph.nodes[id];
        let inputs = node.inputs.iter().map(|input| values[input].clone()).collect();
        Operands {
            op: &node.op,
            inputs,
            width: node.width,
            timeline: &self.timeline,
            ..self.observed.operands
        }
    }

    /// The sample's rows of the span's output, if `wrong` computes those of the sorted `wrong_nodes` that it can.
    ///
    /// `None` if that takes a layer's output much further than the engine's output is off.
    pub fn run(&self, wrong_nodes: &[NodeId], wrong: Compute) -> Option<Array2<f64>> {
        let (graph, mut values, mut changed) = (self.span.graph, self.values.clone(), BTreeSet::new());
        for &id in &self.span.nodes {
            let is_wrong = wrong_nodes.binary_search(&id).is_ok();
            let inherits = graph.nodes[id].inputs.iter().any(|input| changed.contains(input));
            if !is_wrong && !inherits {
                continue;
            }
            let neighbours = match is_wrong {
                true if self.crosses_layers => self.in_block(id, &values).into(),
                true => self.neighbours(wrong_nodes[0]),
                false => Cow::default(),
            };
            let wrong = |piece: Piece| wrong(piece, &neighbours);
            if id == self.span.last() {
                self.charge(id, self.sample.len(), is_wrong);
                let piece = self.operands(id, &values).piece(&self.sample);
                return is_wrong
                    .then(|| wrong(piece.clone()))
                    .flatten()
                    .or_else(|| Some(piece.replay_fast()));
            }
            let output = is_wrong.then(|| self.compute(id, &values, Some(&wrong))).flatten();
            let Some(output) = output.or_else(|| inherits.then(|| self.compute(id, &values, None))?) else {
                continue;
            };
            let (healthy, block) = (&self.values[&id], self.block_of(id));
            let moved = |row: &Row| distance(output.row(row.index), healthy.row(row.index));
            if self.budget.is_some() && !inherits && self.rows_of(id).iter().all(|row| moved(row) <= SAME) {
                continue;
            }
            if self.budget.is_some() && id == block.output() && block.layer.is_some() {
                if self.sample.iter().zip(&self.reach).any(|(row, &reach)| moved(row) > reach) {
                    return None;
                }
                values.retain(|other, _| !changed.contains(other) || graph.is_kept_after(*other, block));
            }
            values.insert(id, output);
            changed.insert(id);
        }
        Some(self.unchanged.clone())
    }

    /// The rows of node `id` that the sample depends on. A mistake before attention reaches a row through all earlier ones.
    fn rows_of(&self, id: NodeId) -> &[Row] {
        let all = &self.timeline.rows[..=self.sample[self.sample.len() - 1].index];
        if Some(id) < self.last_with_history { all } else { &self.sample }
    }

    /// The output of node `id` for these `values` of its inputs. Rows that are not needed or were recorded stay as they are.
    fn compute(&self, id: NodeId, values: &Values, wrong: Option<OfPiece>) -> Option<ArcArray2<f32>> {
        let operands = self.operands(id, values);
        let unknown = || ArcArray2::from_elem((self.timeline.rows.len(), operands.width), f32::NAN);
        let (mut output, mut rows) =
            (values.get(&id).cloned().unwrap_or_else(unknown), self.rows_of(id).to_vec());
        let replayable = operands.replayable();
        rows.retain(|row| {
            replayable.binary_search_by_key(&row.index, |row| row.index).is_ok() || self.sample.contains(row)
        });
        rows.retain(|row| self.in_part.get(&id).is_none_or(|present| !present[row.index]));
        for piece in operands.pieces(&rows) {
            let rows = piece.rows.clone();
            let y = if let Some(wrong) = wrong { wrong(piece)? } else { piece.replay_fast() };
            narrow_rows(&y, &rows, &mut output);
        }
        self.charge(id, rows.len(), wrong.is_some());
        Some(output)
    }

    fn charge(&self, id: NodeId, rows: usize, is_wrong: bool) {
        /// The code of a mistake is plain, and takes about this many times as long.
        const PLAIN: f64 = 3.0;
        let work = node_work(&self.span.graph.nodes[id], rows, self.sample[self.sample.len() - 1].position);
        self.budget.iter().for_each(|budget| budget.spend(if is_wrong { PLAIN * work } else { work }));
    }

    /// An even selection of the errors that `output` leaves, each over its scale. One that is not finite is infinite.
    pub fn errors(&self, output: &Array2<f64>) -> Vec<f64> {
        // An odd stride meets every place in a head.
        let columns = s![.., ..;self.got.len().div_ceil(MAX_ERRORS) | 1];
        let all =
            Zip::from(self.got.slice(columns)).and(output.slice(columns)).and(self.scale.slice(columns));
        let errors = all.map_collect(|&got, &y, &scale| match (got - y) / scale {
            _ if got == y || got.is_nan() && y.is_nan() => 0.0,
            error if error.is_finite() => error,
            _ => f64::INFINITY,
        });
        errors.into_iter().collect()
    }
}

/// A node's name with `N` for its layer.
pub(super) fn role(node: &Node) -> String {
    split_layer(node.name())
        .map_or_else(|| node.name().to_owned(), |(before, _, after)| format!("{before}N{after}"))
}

/// The distance of `moved` from `healthy`, as a share of that. It is infinite if only `moved` is not finite.
fn distance(moved: ArrayView1<f32>, healthy: ArrayView1<f32>) -> f64 {
    let (errors, squares) = Zip::from(moved).and(healthy).fold((0.0, 0.0), |(errors, squares), &a, &b| {
        (errors + f64::from(a - b).powi(2), squares + f64::from(b).powi(2))
    });
    match (errors / squares).sqrt() {
        _ if errors == 0.0 || !squares.is_finite() => 0.0,
        share if share.is_nan() => f64::INFINITY,
        share => share,
    }
}

/// The run up to its judged row `last`, whose step is cut there. `None` if the span's values on it are too many.
fn timeline_until(span: &UnrecordedSpan, source: Source, last: &Row) -> Option<Timeline> {
    let nodes = || span.nodes.iter().map(|&id| &span.graph.nodes[id]);
    let rest_of_step =
        if nodes().any(|node| node.op.depends_on_step()) { last.step_end() - last.position } else { 1 };
    let rows = Vec::from_iter(0..source.first_row + last.index + rest_of_step);
    let width: usize = nodes().rev().skip(1).map(|node| node.width).sum();
    (width * rows.len() <= MAX_VALUES)
        .then(|| Timeline::new(&source.observer.timeline.schedule.select(&rows)))
}

/// About how much work one replay of `span` is, up to its judged row `last`.
pub(super) fn work(span: &UnrecordedSpan, last: &Row) -> f64 {
    let (all, until) =
        (span.source.map_or(0, |source| source.first_row) + last.index + 1, span.last_with_history());
    let rows = |id| if Some(id) < until { all } else { all.min(4) };
    span.nodes.iter().map(|&id| node_work(&span.graph.nodes[id], rows(id), last.position)).sum()
}

/// About how many nanoseconds one core takes for `rows` of `node`, none of which is past `position`.
fn node_work(Node { op, width, .. }: &Node, rows: usize, position: usize) -> f64 {
    const CALL: f64 = 8000.0;
    const VALUE: f64 = 4.0;
    const DECODED_WEIGHT: f64 = 0.2;
    const MATMUL_TERM: f64 = 0.03;
    const OTHER_TERM: f64 = 0.3;
    let (rows, width) = (rows as f64, *width as f64);
    let terms = width * op.terms_per_value(position) as f64;
    // The rows share the decoding of a matrix, unless each has its own experts.
    let of_terms = match op.matrices().len() {
        matrices if op.is_matmul() => {
            terms * (DECODED_WEIGHT * rows.min(matrices as f64) + MATMUL_TERM * rows)
        }
        _ => terms * OTHER_TERM * rows,
    };
    CALL + VALUE * width * rows + of_terms
}
