//! The tensors that the judge holds while it walks a graph: those that were recorded, and those in between.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use layerdiff_core::{Allow, Op, Precision, Rounding, Row, Timeline};
use layerdiff_cpu::simd::all;
use layerdiff_model::{Block, Graph, Node, NodeId};
use layerdiff_trace::Recorded;
use ndarray::{ArcArray2, s};

use crate::arrays::{finite_rows, flat};
use crate::ops::{self, Neighbour};
use crate::replay::assess::ObservedOp;
use crate::replay::assumption::Assumption;
use crate::replay::estimate::{Estimate, Sampling};
use crate::replay::inherited::InheritedNoise;
use crate::replay::operands::Operands;
use crate::replay::screened::{ScreenedNode, ScreenedNodes};
use crate::replay::span::{Source, UnrecordedSpan};
use crate::taps::{Observation, Observer, Precisions};

/// An [`Estimate`] of each node's output that a later op still reads, with what holds for the whole run.
pub(crate) struct TensorStore<'a> {
    pub graph: &'a Graph,
    pub timeline: Arc<Timeline>,
    pub precisions: Arc<Precisions>,
    allow: Allow,
    pub is_from_trace: bool,
    /// Nodes that lack rows that a recorded node needs, and so have to be replayed.
    pub needs_replay: Vec<bool>,
    /// For the replayed nodes that were recorded in part, which rows were.
    in_part: BTreeMap<NodeId, Vec<bool>>,
    estimates: BTreeMap<NodeId, Estimate>,
    /// The nodes that the engine holds with a factor that changes their digits. It has rounded them, and the weights
    /// that took the factor, at other values than the reference's.
    rescaled: Arc<BTreeSet<NodeId>>,
    /// Whether a tensor that the graph cannot compute has lacked any rows so far.
    lacks_a_gap: bool,
    /// The first unrecorded node that could not be replayed although its inputs are finite.
    pub broken: Option<(NodeId, ReplayFailure)>,
    /// What its spans are searched with, if they are long.
    pub source: Option<Source<'a>>,
    /// How the noise of the next unrecorded nodes is sampled.
    pub sampling: Sampling,
    screened: ScreenedNodes,
}

impl<'a> TensorStore<'a> {
    /// For a backend's run, in which every node is observed.
    pub fn new(graph: &'a Graph, timeline: Arc<Timeline>, precisions: Precisions, allow: Allow) -> Self {
        Self {
            graph,
            timeline,
            precisions: precisions.into(),
            allow,
            is_from_trace: false,
            needs_replay: vec![false; graph.nodes.len()],
            in_part: BTreeMap::new(),
            estimates: BTreeMap::new(),
            rescaled: Arc::default(),
            lacks_a_gap: false,
            broken: None,
            source: None,
            sampling: Sampling::Full,
            screened: ScreenedNodes::default(),
        }
    }

    /// For a trace, which may lack any taps. No step is held to a finer type than `precision`.
    pub fn of_trace(observer: &Observer<'a>, precision: Precision, allow: Allow) -> Self {
        let precisions = observer.precisions().at_least(precision);
        let store = Self::new(observer.graph, observer.timeline.clone(), precisions, allow);
        let is_rescaled = |&id: &NodeId| observer.rescaling(id).is_some_and(|it| !it.is_exact());
        let rescaled = Arc::new((0..observer.graph.nodes.len()).filter(is_rescaled).collect());
        Self { is_from_trace: true, rescaled, needs_replay: observer.needs_replay(), ..store }
    }

    /// What is known of these rows, for ops that look at no other row.
    pub fn of_rows(&self, rows: &Range<usize>) -> Self {
        let cut = |estimate: &Estimate| estimate.picked(|all| all.slice(s![rows.clone(), ..]).to_owned());
        Self {
            timeline: self.timeline.select(&Vec::from_iter(rows.clone())).into(),
            estimates: self.estimates.iter().map(|(&id, estimate)| (id, cut(estimate))).collect(),
            in_part: self.in_part.iter().map(|(&id, present)| (id, present[rows.clone()].to_vec())).collect(),
            needs_replay: self.needs_replay.clone(),
            precisions: self.precisions.clone(),
            rescaled: self.rescaled.clone(),
            source: self.source.map(|source| Source { first_row: rows.start, ..source }),
            screened: self.screened.clone(),
            ..*self
        }
    }

    /// Takes in the next node's output, and replays it where it was not recorded.
    pub fn insert(&mut self, id: NodeId, observation: &Observation) {
        self.needs_replay[id] |= observation.is_fused;
        let recorded = observation.returned.as_ref().or(observation.output.as_ref());
        self.lacks_a_gap |=
            self.graph.gaps.contains_key(&id) && recorded.is_none_or(|it| it.present.contains(&false));
        let estimate = match self.inputs(id, observation).filter(|_| self.needs_replay[id]) {
            None => recorded.map(|recorded| self.estimate_of(id, without_huge(&recorded.values))),
            Some(inputs) => {
                let operands = self.operands(id, &inputs);
                let mut estimate =
                    Estimate::replayed(&operands, &inputs, self.precisions.coarsest(), id, self.sampling);
                let failure = ReplayFailure::of(operands, &estimate);
                if failure == Some(ReplayFailure::TunedCodeDiffers) {
                    // Nothing that is computed from a wrong replay may be called a fault of the engine's.
                    estimate.values.fill(f32::NAN);
                }
                if self.sampling.is_screen() {
                    // With less noise, a choice that rounding could tip would look certain.
                    let node = &self.graph.nodes[id];
                    let may_tip = ops::rules(&node.op).is_choice() && !inputs.iter().all(Estimate::is_exact);
                    let others = node.inputs.iter().filter(|&&input| !self.screened.contains(input));
                    let inputs = others.map(|input| (*input, self.estimates[input].clone())).collect();
                    let (observation, is_open) = (observation.clone(), may_tip || failure.is_some());
                    self.screened.insert(id, ScreenedNode { observation, inputs, is_open });
                } else {
                    self.broken = self.broken.or(failure.map(|failure| (id, failure)));
                }
                if let Some(recorded) = recorded {
                    estimate.overlay(&self.estimate_of(id, recorded.values.clone()), &recorded.present);
                    self.in_part.insert(id, recorded.present.clone());
                }
                Some(estimate)
            }
        };
        self.estimates.extend(estimate.map(|estimate| (id, estimate)));
    }

    /// What a record of node `id` says of the tensor that the engine held.
    ///
    /// `--allow f16-activations` would change nothing on an f16 trace, so there it means that the engine held more bits
    /// than it saved. The record is then uncertain by half an ulp. So is a rescaled one, which also stands for the
    /// rounding of the weights that undo its factor.
    fn estimate_of(&self, id: NodeId, values: ArcArray2<f32>) -> Estimate {
        let engine = self.precisions.coarsest();
        let had_more_bits =
            Rounding::of_inputs(engine).is_some_and(|it| self.is_from_trace && self.allow.has(it));
        if self.rescaled.contains(&id) || had_more_bits && !self.graph.nodes[id].op.gives_ids() {
            Estimate::rounded(values, engine, id)
        } else {
            Estimate::recorded(values)
        }
    }

    /// Drops what no block after `block` reads.
    ///
    /// The ops before the first layer are few, and their result is often not recorded. They then stay for one more block,
    /// so that causes can be tried for a fault that is replayed through them.
    pub fn leave(&mut self, block: &Block) {
        if block.layer.is_none() && self.needs_replay[block.output()] {
            return;
        }
        self.estimates.retain(|&id, _| self.graph.is_kept_after(id, block));
        self.screened.keep_for(self.graph, self.estimates.keys().copied().collect());
    }

    /// The screen that suits this run. In 16 bits, the noise of a token after many layers has so few sources that one
    /// copy often misses it.
    pub fn screen(&self) -> Sampling {
        let skips_layer = |block: &Block| block.layer.is_some() && self.needs_replay[block.output()];
        let is_uneven =
            self.precisions.coarsest() != Precision::F32 && self.graph.blocks.iter().any(skips_layer);
        Sampling::Screen(if is_uneven { 2 } else { 1 })
    }

    /// Whether what is known of the inputs of node `id` is only enough for a screen.
    pub fn is_screened(&self, id: NodeId, observation: &Observation) -> bool {
        let is_inexact =
            || self.inputs(id, observation).is_some_and(|all| !all.iter().all(Estimate::is_exact));
        self.sampling.is_screen()
            && (self.graph.nodes[id].inputs.iter().any(|&input| self.screened.contains(input))
                || is_inexact())
    }

    /// Whether the nodes that were screened so far can serve to pass `block`.
    pub fn can_screen(&self, block: &Block) -> bool {
        self.screened.are_usable(block.nodes.start)
    }

    /// Forgets the nodes from `first` on, and samples the noise of all earlier ones that were screened in full.
    pub fn sample_in_full(&mut self, first: NodeId) {
        self.estimates.retain(|&id, _| id < first);
        self.sampling = Sampling::Full;
        let (graph, screened) = (self.graph, self.screened.take_before(first));
        let kept = BTreeSet::from_iter(self.estimates.keys().copied());
        let readers =
            screened.keys().flat_map(|&id| graph.nodes[id].inputs.iter().map(move |&input| (input, id)));
        let last_readers = BTreeMap::from_iter(readers);
        for (id, node) in screened {
            self.estimates.extend(node.inputs);
            self.insert(id, &node.observation);
            self.estimates.retain(|other, _| kept.contains(other) || last_readers.get(other) > Some(&id));
        }
    }

    /// What is known of the output of node `id`, while a later op may read it.
    pub fn estimate(&self, id: NodeId) -> Option<&Estimate> {
        self.estimates.get(&id)
    }

    /// The inputs as the op got them.
    pub fn inputs(&self, id: NodeId, observation: &Observation) -> Option<Vec<Estimate>> {
        let inputs = self.graph.nodes[id].inputs.iter().map(|input| self.estimates.get(input).cloned());
        let mut inputs: Vec<Estimate> = inputs.collect::<Option<_>>()?;
        if let (Some(first), Some(fed)) = (inputs.first_mut(), &observation.fed) {
            first
                .overlay(&self.estimate_of(self.graph.nodes[id].inputs[0], fed.values.clone()), &fed.present);
        }
        Some(inputs)
    }

    pub fn operands(&self, id: NodeId, inputs: &[Estimate]) -> Operands<'_> {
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
    pub fn observed(&self, id: NodeId, observation: &Observation) -> Option<ObservedOp<'_>> {
        let (output, mut inputs) = (observation.output.as_ref()?, self.inputs(id, observation)?);
        let (is_rescaled, engine) = (self.rescaled.contains(&id), self.precisions.coarsest());
        // Rounding each weight again moves a product as far as rounding each input does.
        if is_rescaled && self.graph.nodes[id].op.is_matmul() && inputs[0].is_exact() {
            inputs[0] = Estimate::rounded(inputs[0].values.clone(), engine, id);
        }
        let mut operands = self.operands(id, &inputs);
        if inputs.iter().all(Estimate::is_exact) {
            operands.allow = operands.with_cast();
        }
        let observed = ObservedOp::new(operands, &output.values, |row| output.present[row.index]);
        let ObservedOp { operands, rows, .. } = &observed;
        let sampling = if self.is_screened(id, observation) { self.sampling } else { Sampling::Full };
        let mut inherited = InheritedNoise::of(&observed, &inputs, engine, sampling);
        if is_rescaled {
            inherited = Some(InheritedNoise::with_rescaling(inherited, &output.values, engine));
        }
        if self.precisions.is_bf16_in_f16() && !ops::rules(operands.op).is_choice() {
            inherited = Some(InheritedNoise::with_f16_storage(inherited, operands, rows));
        }
        // An exact op leaves no noise, and may still be wrong.
        let may_be_wrong = |&id: &NodeId| match &self.graph.nodes[id].op {
            _ if inherited.is_some() => true,
            Op::ChooseKeys(op) => rows.iter().any(|row| op.candidates(row.position) > op.budget()),
            op => ops::rules(op).rounds_nothing,
        };
        let span = Some(self.span(id, rows)).filter(|span| span.nodes.iter().rev().skip(1).any(may_be_wrong));
        Some(ObservedOp { inherited, span, ..observed })
    }

    /// The tensors that node `id` could read by mistake: what is kept of earlier blocks, and those of its own block that
    /// do not follow from it.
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
            Some(Neighbour { name, values: self.estimates.get(&other)?.values.clone() })
        };
        let earlier = self.estimates.range(..block.nodes.start).map(|(&other, _)| other);
        let tensors = earlier.chain(block.nodes.clone().filter(&mut is_independent)).filter_map(named);
        tensors.chain(Neighbour::router_bias(self.graph, id, self.timeline.rows.len())).collect()
    }

    /// Whether the engine's values may have overflowed on their way into the trace.
    pub fn may_have_overflowed(&self, output: &Recorded) -> bool {
        self.precisions.is_bf16_in_f16() && output.values.iter().any(|value| value.is_infinite())
    }

    /// Why some rows of a recorded tensor have no replay.
    pub fn why_unjudged(&self) -> &'static str {
        let is_choice = |node: &Node| ops::rules(&node.op).is_choice();
        if self.timeline.histories.iter().any(Vec::is_empty) {
            "the earlier positions that it depends on were not recorded; record every step from position 0"
        } else if self.timeline.rows.iter().any(|row| row.is_given) && !self.graph.nodes.iter().any(is_choice)
        {
            "it depends on given embeddings that are not finite or were not recorded; record inputs_embeds, and the input of \
             each layer that a tower adds to"
        } else if self.lacks_a_gap {
            "it depends on a gap in the graph that was not recorded; record that tensor"
        } else if self.graph.nodes.iter().any(|node| is_choice(node) && node.op.has_history()) {
            "it depends on a choice of keys or experts that rounding could have tipped; record the topk_ids of each indexer and router"
        } else if self.graph.nodes.iter().any(is_choice) {
            "it depends on a choice of experts that rounding could have tipped; record each router's topk_ids"
        } else {
            "what it is computed from is not finite; check the ops before it"
        }
    }

    /// Node `id` and the unrecorded nodes that its `rows` are replayed through.
    pub fn span(&self, id: NodeId, rows: &[Row]) -> UnrecordedSpan<'a> {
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
            let lacks_rows = |input: &&NodeId| {
                self.needs_replay[**input] && !self.in_part.get(input).is_some_and(is_enough)
            };
            for &input in node.inputs.iter().filter(lacks_rows) {
                *pending.entry(input).or_default() |= needs_earlier;
            }
        }
        let inputs = nodes.iter().flat_map(|&id| &self.graph.nodes[id].inputs);
        let values = inputs.map(|&input| Some((input, self.estimates.get(&input)?.values.clone()))).collect();
        let in_part = nodes.range(..id).filter_map(|id| Some((*id, self.in_part.get(id)?.clone()))).collect();
        UnrecordedSpan {
            graph: self.graph,
            nodes: Vec::from_iter(nodes),
            values,
            in_part,
            source: self.source,
        }
    }
}

/// No kernel can square a value past this in f32, so what reads it inherits a fault, as from infinity.
fn without_huge(values: &ArcArray2<f32>) -> ArcArray2<f32> {
    const HUGE: f32 = 1e18;
    if !all(flat(values.as_standard_layout().view()), |x| x.is_nan() | (x.abs() <= HUGE)) {
        values.mapv(|x| if x.abs() > HUGE { f32::INFINITY } else { x }).into_shared()
    } else {
        values.clone()
    }
}

/// Why an op has no usable replay although its inputs are finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum ReplayFailure {
    #[error("is not finite; look for NaN or infinity in its weights")]
    NotFinite,
    /// The tuned replay of an unrecorded op fails against the plain reference, which is a bug in layerdiff.
    #[error("differs from layerdiff's own plain reference; report this as a bug")]
    TunedCodeDiffers,
}

impl ReplayFailure {
    /// Checks the `estimate` of an unrecorded op. Its inputs are gone by the time that a later op fails, so this is the
    /// only chance to hold it against the plain reference.
    fn of(operands: Operands, estimate: &Estimate) -> Option<Self> {
        // A choice that is too near a tie to tell is NaN on purpose.
        if ops::rules(operands.op).is_choice() {
            return None;
        }
        let (finite, replay) =
            (finite_rows(&estimate.values), ObservedOp::new(operands, &estimate.values, |_| true));
        if replay.rows.iter().any(|row| !finite[row.index]) {
            return Some(Self::NotFinite);
        }
        let assumptions = replay.assumptions(|_| Assumption::Noise);
        replay.plain_sample_fails(&assumptions).then_some(Self::TunedCodeDiffers)
    }
}
