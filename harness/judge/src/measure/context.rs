//! What a wrong op could have reached: the tensors of the run, and the weights of the graph.

use std::sync::Arc;

use layerdiff_core::{Factors, GeneralRope, Op, Row};
use layerdiff_model::{Graph, Node, NodeId};
use ndarray::ArcArray2;

use crate::arrays::narrow_rows;
use crate::ops::{self, Effort, Neighbour, WrongOp};
use crate::replay::{Assumption, ObservedOp, Operands};
use crate::taps::Observer;

/// The most multiply-adds for a right result over the whole run. Past that, only rows near the first wrong one get it.
const MAX_WORK: usize = 1 << 33;

/// What a [`Tensor`] is to the wrong op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// What it should have given.
    Right,
    /// What it gave.
    Record,
    Input,
    /// What another op on the same input should have given.
    Sibling,
    Other,
}

/// Values over the whole run. A row that is not known holds NaN.
pub(super) struct Tensor {
    /// Such as `the right result of model.layers.1.mlp.up_proj`.
    pub name: String,
    pub role: Role,
    pub values: ArcArray2<f32>,
    /// The squared scale of each value, if they come from a replay.
    pub variance: Option<ArcArray2<f32>>,
}

impl Tensor {
    pub fn recorded(name: impl Into<String>, role: Role, values: &ArcArray2<f32>) -> Self {
        Self { name: name.into(), role, values: values.clone(), variance: None }
    }

    /// A value and its squared scale.
    pub fn at(&self, row: usize, column: usize) -> (f64, f64) {
        let variance = self.variance.as_ref().map_or(0.0, |variance| variance[[row, column]]);
        (self.values[[row, column]].into(), variance.into())
    }

    pub fn width(&self) -> usize {
        self.values.ncols()
    }
}

/// Where in a model an op is.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub graph: &'a Graph,
    pub node: NodeId,
    /// That of the trace, if one is being judged.
    pub observer: Option<&'a Observer<'a>>,
}

impl<'a> Place<'a> {
    /// The other nodes, with the nearest first.
    pub(super) fn others(self) -> Vec<&'a Node> {
        let mut ids = Vec::from_iter((0..self.graph.nodes.len()).filter(|&id| id != self.node));
        ids.sort_by_key(|id| id.abs_diff(self.node));
        ids.into_iter().map(|id| &self.graph.nodes[id]).collect()
    }

    /// The node that gives an input.
    pub(super) fn input(self, input: usize) -> Option<Self> {
        Some(Self { node: *self.graph.nodes[self.node].inputs.get(input)?, ..self })
    }

    /// The RoPE that makes an attention node's keys, or else the nearest one, and whether it is the former.
    pub(super) fn nearest_rope(self) -> Option<(GeneralRope, bool)> {
        let keys = self.get().op.as_attention().and(self.input(1))?;
        let own = keys.get().op.as_rope().map(|rope| (rope, true));
        own.or_else(|| Some((self.others().iter().find_map(|node| node.op.as_rope())?, false)))
    }

    /// The node's output on the trace's rows of padding, each with the row of the run that it lies beside.
    pub(super) fn padding(self) -> Option<Vec<(usize, Vec<f32>)>> {
        self.observer?.padding(self.node)
    }

    pub(super) fn get(self) -> &'a Node {
        &self.graph.nodes[self.node]
    }

    /// The width of the heads of the node's output. A projection has those of the op that reads it.
    pub(super) fn head_width(self) -> Option<usize> {
        let width = self.get().width;
        let readers = self.graph.readers(self.node).iter().map(|&id| &self.graph.nodes[id]);
        let mut heads =
            [self.get()].into_iter().chain(readers).filter_map(|node| ops::rules(&node.op).head_width);
        heads.find(|&head| head < width && width.is_multiple_of(head))
    }
}

/// What all measurements of one fault share.
pub(super) struct Context<'a> {
    /// Every row of the run.
    pub run: &'a [Row],
    /// The right result comes first, and the engine's second.
    pub tensors: Vec<Tensor>,
    pub place: Option<Place<'a>>,
    /// The op, unless the fault is that two copies of a tensor differ.
    pub op: Option<(&'a ObservedOp<'a>, Assumption)>,
    pub head: Option<usize>,
}

impl<'a> Context<'a> {
    /// `others` are tensors that do not follow from the op's result.
    pub fn of_op(
        observed: &'a ObservedOp<'a>,
        assumption: Assumption,
        wrong: &WrongOp,
        place: Option<Place<'a>>,
        others: &[Neighbour],
    ) -> Self {
        let operands = &observed.operands;
        let replayed = |name: String, role, operands: &Operands| {
            let (values, variance) = right_result(operands, assumption, wrong, role == Role::Right);
            Tensor { name, role, values, variance: Some(variance) }
        };
        let mut tensors = vec![
            replayed("the right result".to_owned(), Role::Right, operands),
            Tensor::recorded("the engine's own result", Role::Record, &observed.got),
        ];
        for (index, values) in operands.inputs.iter().enumerate() {
            tensors.push(Tensor::recorded(
                input_name(place, index, operands.inputs.len()),
                Role::Input,
                values,
            ));
        }
        let reads_the_same = |node: &&Node| {
            node.inputs.len() == 1
                && place.is_some_and(|place| node.inputs == place.get().inputs)
                && !node.op.has_history()
        };
        for node in place.iter().flat_map(|place| place.others()).filter(reads_the_same).take(4) {
            let sibling = Operands { op: &node.op, width: node.width, ..operands.clone() };
            tensors.push(replayed(format!("the right result of {}", node.name()), Role::Sibling, &sibling));
        }
        let own = ops::rules(operands.op)
            .head_width
            .filter(|&head| head < operands.width && operands.width.is_multiple_of(head));
        let head = own.or_else(|| place?.head_width());
        Self { run: &operands.timeline.rows, tensors, place, op: Some((observed, assumption)), head }
            .with(others)
    }

    /// This context with those of `others` that it does not have yet, from the last to the first.
    pub fn with(mut self, others: &[Neighbour]) -> Self {
        for other in others.iter().rev().filter(|other| other.values.nrows() == self.run.len()) {
            if self.tensors.iter().all(|tensor| tensor.values.as_ptr() != other.values.as_ptr()) {
                self.tensors.push(Tensor::recorded(&other.name, Role::Other, &other.values));
            }
        }
        self
    }

    /// The weights and biases that are vectors, each with its name. The op's own come first, and then the nearest.
    pub fn vectors(&self) -> Vec<(String, Arc<[f32]>)> {
        let own = self.op.iter().flat_map(|(observed, _)| vectors(observed.operands.op));
        let mut all = Vec::from_iter(own.map(|(noun, values)| (format!("its own {noun}"), values)));
        for node in self.place.iter().flat_map(|place| place.others()) {
            all.extend(
                vectors(&node.op).map(|(noun, values)| (format!("the {noun} of {}", node.name()), values)),
            );
        }
        all
    }
}

/// What a finding calls one of the `count` inputs of an op.
pub(super) fn input_name(place: Option<Place>, index: usize, count: usize) -> String {
    match place.and_then(|place| place.input(index)) {
        Some(input) => format!("its input {}", input.get().name()),
        None if count == 1 => "its input".to_owned(),
        None => format!("its input {index}"),
    }
}

/// The vector that `op` multiplies each row or head by, if it has one.
pub(super) fn weights_of(op: &Op) -> Option<&Arc<[f32]>> {
    match op {
        Op::RmsNorm(op) => Some(&op.weight),
        Op::LayerNorm(op) => Some(&op.weight),
        Op::Rescale(Factors::Columns(factors)) => Some(factors),
        _ => None,
    }
}

/// The vector that `op` adds last, if it has one.
pub(super) fn bias_of(op: &Op) -> Option<&Arc<[f32]>> {
    match op {
        Op::Matmul(op) => op.bias.as_ref(),
        Op::LayerNorm(op) => op.bias.as_ref(),
        Op::Constant(values) => Some(values),
        _ => None,
    }
}

fn vectors(op: &Op) -> impl Iterator<Item = (&'static str, Arc<[f32]>)> {
    let both = [("weights", weights_of(op)), ("bias", bias_of(op))];
    both.into_iter().filter_map(|(noun, values)| Some((noun, values?.clone())))
}

/// The right result and its squared scale on every row that can be replayed, even where the engine recorded none.
fn right_result(
    operands: &Operands,
    assumption: Assumption,
    wrong: &WrongOp,
    is_own: bool,
) -> (ArcArray2<f32>, ArcArray2<f32>) {
    let mut rows = operands.replayable();
    let room = (MAX_WORK / (operands.width * operands.op.terms_per_value(rows.len()).max(1))).max(16);
    let first = wrong
        .piece
        .rows
        .iter()
        .zip(&wrong.is_wrong)
        .find(|(_, is_wrong)| **is_wrong)
        .map_or(0, |(row, _)| row.index);
    rows.retain(|row| row.index.abs_diff(first) <= room / 2);
    let [mut values, mut variance] =
        [(); 2].map(|()| ArcArray2::from_elem((operands.timeline.rows.len(), operands.width), f32::NAN));
    // The noise of unrecorded inputs is known only for the measured rows, whose mean stands in for that of the others.
    let inherited = if wrong.is_in_span { wrong.variance.mean().unwrap_or_default() } else { 0.0 };
    for piece in operands.pieces(&rows).map(|piece| assumption.apply(piece)) {
        let expectation = (ops::rules(operands.op).expect)(&piece, Effort::Fast);
        narrow_rows(&expectation.value, &piece.rows, &mut values);
        narrow_rows(&(expectation.variance + inherited), &piece.rows, &mut variance);
    }
    if is_own {
        narrow_rows(&wrong.right, &wrong.piece.rows, &mut values);
        narrow_rows(&wrong.variance, &wrong.piece.rows, &mut variance);
    }
    (values, variance)
}
