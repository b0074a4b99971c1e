//! The tensors that the judge holds while it walks a graph: those that were recorded, and those in between.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use layerdiff_core::{Allow, Op, Rounding, Row, Timeline};
use layerdiff_cpu::simd::all;
use layerdiff_model::{Block, Graph, Node, NodeId};
use layerdiff_trace::Recorded;
use ndarray::ArcArray2;

use crate::Precisions;
use crate::belief::{Belief, Inherited};
use crate::case::{Operands, finite_rows};
use crate::examine::Subject;
use crate::mistakes::Neighbour;
use crate::observe::Observation;
use crate::state::{Outcome, State};
use crate::stretch::Stretch;

pub(crate) struct Knowledge<'a> {
    pub graph: &'a Graph,
    pub timeline: Arc<Timeline>,
    precisions: Arc<Precisions>,
    allow: Allow,
    pub is_from_trace: bool,
    /// Nodes that lack rows that a recorded node needs, and so have to be replayed.
    pub bridged: Vec<bool>,
    /// Of the bridged nodes that were recorded in part, which rows were.
    in_part: BTreeMap<NodeId, Vec<bool>>,
    beliefs: BTreeMap<NodeId, Belief>,
    /// The first bridged node whose replay is not finite although its inputs are.
    pub broken: Option<NodeId>,
}

impl<'a> Knowledge<'a> {
    pub fn new(
        graph: &'a Graph,
        timeline: Arc<Timeline>,
        precisions: Arc<Precisions>,
        allow: Allow,
        bridged: Vec<bool>,
        is_from_trace: bool,
    ) -> Self {
        Self {
            graph,
            timeline,
            precisions,
            allow,
            bridged,
            is_from_trace,
            broken: None,
            in_part: BTreeMap::new(),
            beliefs: BTreeMap::new(),
        }
    }

    /// What is known of these rows, for ops that look at no other row.
    pub fn of_rows(&self, rows: &Range<usize>) -> Self {
        Self {
            timeline: self.timeline.of_rows(rows.clone()).into(),
            beliefs: self.beliefs.iter().map(|(&id, belief)| (id, belief.of_rows(rows))).collect(),
            in_part: self.in_part.iter().map(|(&id, present)| (id, present[rows.clone()].to_vec())).collect(),
            bridged: self.bridged.clone(),
            precisions: self.precisions.clone(),
            ..*self
        }
    }

    /// Takes in the next node's output, and replays it where it was not recorded.
    pub fn learn(&mut self, id: NodeId, observation: &Observation) {
        self.bridged[id] |= observation.is_fused;
        let recorded = observation.returned.as_ref().or(observation.output.as_ref());
        let belief = match self.inputs(id, observation).filter(|_| self.bridged[id]) {
            None => recorded.map(|recorded| self.believe(id, without_huge(&recorded.values))),
            Some(inputs) => {
                let operands = self.operands(id, &inputs);
                let mut belief = Belief::derived(&operands, &inputs, self.precisions.engine(), id);
                let finite = finite_rows(&belief.values);
                // A choice of experts that is too near a tie to tell is NaN on purpose.
                let is_broken = !matches!(operands.op, Op::TopK(_))
                    && operands.replayable().iter().any(|row| !finite[row.index]);
                self.broken = self.broken.or(is_broken.then_some(id));
                if let Some(recorded) = recorded {
                    belief.overlay(&self.believe(id, recorded.values.clone()), &recorded.present);
                    self.in_part.insert(id, recorded.present.clone());
                }
                Some(belief)
            }
        };
        self.beliefs.extend(belief.map(|belief| (id, belief)));
    }

    /// What a record of node `id` says of the tensor that the engine held.
    ///
    /// Rounding inputs to the trace's own type changes nothing. So where that is allowed, the engine's had more bits.
    fn believe(&self, id: NodeId, values: ArcArray2<f32>) -> Belief {
        let (engine, is_index) = (self.precisions.engine(), matches!(self.graph.nodes[id].op, Op::TopK(_)));
        match Rounding::of_inputs(engine) {
            Some(rounding) if self.is_from_trace && self.allow.has(rounding) && !is_index => {
                Belief::rounded(values, engine, id)
            }
            _ => Belief::recorded(values),
        }
    }

    /// Drops what no block after `block` reads.
    pub fn leave(&mut self, block: &Block) {
        self.beliefs.retain(|&id, _| self.graph.is_kept_after(id, block));
    }

    /// The inputs as the op got them.
    fn inputs(&self, id: NodeId, observation: &Observation) -> Option<Vec<Belief>> {
        let inputs = self.graph.nodes[id].inputs.iter().map(|input| self.beliefs.get(input).cloned());
        let mut inputs: Vec<Belief> = inputs.collect::<Option<_>>()?;
        if let (Some(first), Some(fed)) = (inputs.first_mut(), &observation.fed) {
            first.overlay(&self.believe(self.graph.nodes[id].inputs[0], fed.values.clone()), &fed.present);
        }
        Some(inputs)
    }

    fn operands(&self, id: NodeId, inputs: &[Belief]) -> Operands<'_> {
        let (node, inputs) =
            (&self.graph.nodes[id], inputs.iter().map(|input| input.values.clone()).collect());
        Operands {
            op: &node.op,
            inputs,
            width: node.width,
            timeline: &self.timeline,
            precision: self.precisions.finest(),
            by_step: self.precisions.of_node(id),
            allow: self.allow,
        }
    }

    /// What there is to judge of a node, if its output was recorded.
    pub fn subject(&self, id: NodeId, observation: &Observation) -> Option<Subject<'_>> {
        let (output, inputs) = (observation.output.as_ref()?, self.inputs(id, observation)?);
        let mut operands = self.operands(id, &inputs);
        if inputs.iter().all(Belief::is_recorded) {
            operands.allow = operands.with_cast();
        }
        let mut rows = operands.replayable();
        rows.retain(|row| output.present[row.index]);
        let mut inherited = Inherited::of(&operands, &inputs, &rows, self.precisions.engine());
        if self.precisions.is_bf16_in_f16() && !matches!(operands.op, Op::TopK(_)) {
            inherited = Some(Inherited::with_f16_storage(inherited, &operands, &rows));
        }
        Some(Subject { operands, got: output.values.clone(), rows, inherited })
    }

    /// Holds a node's recorded state against its inputs.
    pub fn judge_state(&self, state: &State, observation: &Observation) -> Outcome {
        let Some(inputs) = self.inputs(state.node, observation) else { return Outcome::Unjudged };
        let operands = Operands { precision: self.precisions.engine(), ..self.operands(state.node, &inputs) };
        let mut outcome = state.judge(&operands, &inputs);
        if let Outcome::Wrong(fault) = &mut outcome
            && !inputs.iter().all(Belief::is_recorded)
        {
            fault.missing_taps = self.stretch(state.node, &self.timeline.rows).missing_taps();
        }
        outcome
    }

    /// What is kept of earlier blocks, and the block's own tensors other than node `id` and what follows from it.
    pub fn neighbours(&self, block: &Block, id: NodeId, observations: &[Observation]) -> Vec<Neighbour> {
        let mut later = BTreeSet::from([id]);
        let mut is_independent = |&other: &NodeId| {
            let follows =
                other == id || self.graph.nodes[other].inputs.iter().any(|input| later.contains(input));
            later.extend(follows.then_some(other));
            !follows
        };
        let named = |other: NodeId| {
            let recorded =
                other.checked_sub(block.nodes.start).and_then(|index| observations[index].output.as_ref());
            let name = recorded.map_or(self.graph.nodes[other].name(), |output| &output.name).to_owned();
            Some(Neighbour { name, values: self.beliefs.get(&other)?.values.clone() })
        };
        let earlier = self.beliefs.range(..block.nodes.start).map(|(&other, _)| other);
        earlier.chain(block.nodes.clone().filter(&mut is_independent)).filter_map(named).collect()
    }

    /// Whether the engine's values may have overflowed on their way into the trace.
    pub fn may_have_overflowed(&self, output: &Recorded) -> bool {
        self.precisions.is_bf16_in_f16() && output.values.iter().any(|value| value.is_infinite())
    }

    /// Why some rows of a recorded tensor have no replay.
    pub fn lack(&self) -> &'static str {
        let is_choice = |node: &Node| matches!(node.op, Op::TopK(_));
        if self.timeline.rows.iter().any(|row| row.position > row.index) {
            "the earlier positions that it depends on were not recorded; record every step from position 0"
        } else if self.graph.nodes.iter().any(is_choice) {
            "it depends on a choice of experts that rounding could have tipped; record each router's topk_ids"
        } else {
            "what it is computed from is not finite; check the ops before it"
        }
    }

    /// Node `id` and the bridged nodes that its `rows` are replayed through.
    pub fn stretch(&self, id: NodeId, rows: &[Row]) -> Stretch<'a> {
        // Each node comes with whether its earlier rows are needed too.
        let (mut pending, mut nodes) = (BTreeMap::from([(id, false)]), BTreeSet::new());
        while let Some((later, needs_earlier)) = pending.pop_last() {
            nodes.insert(later);
            let node = &self.graph.nodes[later];
            let needs_earlier = needs_earlier || node.op.has_history();
            let is_enough = |present: &Vec<bool>| match rows.last() {
                Some(last) if needs_earlier => !present[..=last.index].contains(&false),
                _ => rows.iter().all(|row| present[row.index]),
            };
            let lacks_rows =
                |input: &&NodeId| self.bridged[**input] && !self.in_part.get(input).is_some_and(is_enough);
            node.inputs
                .iter()
                .filter(lacks_rows)
                .for_each(|&input| *pending.entry(input).or_default() |= needs_earlier);
        }
        let inputs = nodes.iter().flat_map(|&id| &self.graph.nodes[id].inputs);
        let values = inputs.map(|&input| Some((input, self.beliefs.get(&input)?.values.clone()))).collect();
        let in_part = nodes.range(..id).filter_map(|id| Some((*id, self.in_part.get(id)?.clone()))).collect();
        Stretch { graph: self.graph, nodes: Vec::from_iter(nodes), values, in_part }
    }
}

/// No kernel can square a value past this in f32, so what reads it inherits a fault, as from infinity.
fn without_huge(values: &ArcArray2<f32>) -> ArcArray2<f32> {
    const HUGE: f32 = 1e18;
    if !all(values.as_standard_layout().as_slice().unwrap_or_default(), |x| x.is_nan() | (x.abs() <= HUGE)) {
        values.mapv(|x| if x.abs() > HUGE { f32::INFINITY } else { x }).into_shared()
    } else {
        values.clone()
    }
}
