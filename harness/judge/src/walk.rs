//! Walks a graph block by block, and judges every tensor that was recorded.

use std::collections::BTreeSet;

use layerdiff_core::{Encoding, Op, Precision, Schedule};
use layerdiff_model::{Block, Graph, NodeId};
use layerdiff_trace::Recorded;
use rayon::prelude::*;

use crate::belief::{Belief, Inherited};
use crate::case::{Operands, finite_rows};
use crate::examine::{Examination, Subject};
use crate::finding::{BlockError, Fault, Findings};
use crate::mistakes::Neighbour;
use crate::observe::Observation;
use crate::rounding::Allow;
use crate::stretch::Stretch;
use crate::timeline::Timeline;
use crate::verdict::Bench;

/// How an engine computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The type of its activations.
    pub precision: Precision,
    /// The roundings that it declares.
    pub allow: Allow,
}

/// Judges one run of a graph. It takes the blocks in order, and keeps only what later blocks need.
pub struct Judge<'a> {
    graph: &'a Graph,
    timeline: Timeline,
    settings: Settings,
    /// Nodes that lack rows that a recorded node needs, and so have to be replayed.
    bridged: Vec<bool>,
    beliefs: Vec<Option<Belief>>,
    /// Bridged nodes that may hold a reported fault, which whatever reads them would inherit.
    tainted: BTreeSet<NodeId>,
    bench: Bench,
    findings: Findings,
    has_judged_arithmetic: bool,
}

impl<'a> Judge<'a> {
    /// `present` has the recorded rows of each node. Without it, all are recorded.
    ///
    /// Every token of `schedule` must be in the graph's vocabulary.
    pub fn new(
        graph: &'a Graph,
        schedule: &Schedule,
        settings: Settings,
        present: Option<&[Vec<bool>]>,
    ) -> Self {
        Self {
            graph,
            timeline: Timeline::new(schedule),
            settings,
            bridged: present
                .map_or_else(|| vec![false; graph.nodes.len()], |present| bridged(graph, present)),
            beliefs: vec![None; graph.nodes.len()],
            tainted: BTreeSet::new(),
            bench: Bench::default(),
            findings: Findings::default(),
            has_judged_arithmetic: false,
        }
    }

    /// Judges the next block, given one observation for each of its nodes.
    pub fn block(&mut self, block: &Block, observations: &[Observation]) -> Option<BlockError> {
        let nodes: Vec<(NodeId, &Observation)> = block.nodes.clone().zip(observations).collect();
        for &(id, observation) in &nodes {
            self.beliefs[id] = self.believe(id, observation);
        }
        // Subjects borrow the judge, so what they lead to is gathered apart.
        let (mut bench, mut findings) = (std::mem::take(&mut self.bench), std::mem::take(&mut self.findings));
        let mut tainted = std::mem::take(&mut self.tainted);
        let (mut error, faults_before, mut has_judged_arithmetic) =
            (None::<BlockError>, findings.faults.len(), false);

        let examined: Vec<_> =
            nodes.par_iter().map(|&(id, observation)| self.examine(id, observation)).collect();
        for (&(id, observation), examined) in nodes.iter().zip(examined) {
            let node = &self.graph.nodes[id];
            let inherits_fault = node.inputs.iter().any(|input| tainted.contains(input));
            if inherits_fault && self.bridged[id] {
                tainted.insert(id);
            }
            let neighbours = self.neighbours(block, id, observations);
            let mut fault = observation.mismatch.as_ref().and_then(|mismatch| {
                let tap = observation.output.as_ref().filter(|_| mismatch.is_input).unwrap_or(&mismatch.copy);
                mismatch.fault(&tap.name, &node.op, &self.timeline, &neighbours)
            });
            if let (Some(output), Some((subject, examination))) = (&observation.output, examined) {
                let tally = examination.lenient.as_ref().unwrap_or(&examination.tally);
                let judged = if inherits_fault { &[] } else { &tally.rows[..] };
                if judged.len() < output.present.iter().filter(|&&is_there| is_there).count() {
                    note_unjudged(&mut findings, output);
                }
                if let Some(relative) = judged.iter().map(|sums| sums.relative_error).reduce(f64::max) {
                    findings.judged += tally.steps().count();
                    has_judged_arithmetic |= !matches!(&node.op, Op::Embed(table) if matches!(table.encoding(), Encoding::Dense(..)));
                    if error.as_ref().is_none_or(|error| relative > error.relative) {
                        error = Some(BlockError { tap: output.name.clone(), relative, failed: false });
                    }
                    let stretch = subject.inherited.as_ref().map(|_| self.stretch(id));
                    fault = fault.or_else(|| {
                        bench.fault(&output.name, &subject, &examination, &neighbours, stretch.as_ref())
                    });
                    match (&fault, tally.slope()) {
                        (Some(_), _) => tainted.extend(
                            stretch.iter().flat_map(|stretch| &stretch.nodes).filter(|&&id| self.bridged[id]),
                        ),
                        (None, Some(slope)) => findings.warnings.push(slope_warning(&output.name, slope)),
                        (None, None) => {}
                    }
                }
            }
            findings.faults.extend::<Option<Fault>>(fault);
        }

        let failed = findings.faults.len() > faults_before;
        (self.bench, self.findings, self.tainted) = (bench, findings, tainted);
        self.has_judged_arithmetic |= has_judged_arithmetic;
        for id in 0..block.nodes.end {
            if self.beliefs[id].is_some() && !self.graph.is_read_after(id, block) {
                self.beliefs[id] = None;
            }
        }
        error.map(|error| BlockError { failed, ..error })
    }

    /// What was found in all blocks.
    pub fn finish(mut self) -> Findings {
        if !self.has_judged_arithmetic {
            let reason = "no computed tensor could be judged; record layer outputs or logits under transformers' names";
            self.findings.inconclusive.get_or_insert_with(|| reason.to_owned());
        }
        self.findings
    }

    fn believe(&self, id: NodeId, observation: &Observation) -> Option<Belief> {
        let recorded = observation.returned.as_ref().or(observation.output.as_ref());
        if !self.bridged[id] {
            return recorded.map(|recorded| Belief::recorded(recorded.values.clone()));
        }
        let inputs = self.inputs(id, observation)?;
        let mut belief = Belief::derived(&self.operands(id, &inputs, self.settings.precision), &inputs, id);
        if let Some(recorded) = recorded {
            belief.overlay(&recorded.values, &recorded.present);
        }
        Some(belief)
    }

    /// The inputs as the op got them.
    fn inputs(&self, id: NodeId, observation: &Observation) -> Option<Vec<Belief>> {
        let inputs = self.graph.nodes[id].inputs.iter().map(|&input| self.beliefs[input].clone());
        let mut inputs: Vec<Belief> = inputs.collect::<Option<_>>()?;
        if let (Some(first), Some(fed)) = (inputs.first_mut(), &observation.fed) {
            first.overlay(&fed.values, &fed.present);
        }
        Some(inputs)
    }

    fn operands(&self, id: NodeId, inputs: &[Belief], precision: Precision) -> Operands<'_> {
        let (node, inputs) =
            (&self.graph.nodes[id], inputs.iter().map(|input| input.values.clone()).collect());
        Operands {
            op: &node.op,
            inputs,
            width: node.width,
            timeline: &self.timeline,
            precision,
            allow: self.settings.allow,
        }
    }

    fn examine(&self, id: NodeId, observation: &Observation) -> Option<(Subject<'_>, Examination)> {
        let (output, inputs) = (observation.output.as_ref()?, self.inputs(id, observation)?);
        let operands = self.operands(id, &inputs, self.settings.precision.max(output.precision));
        let mut rows = operands.replayable();
        rows.retain(|row| output.present[row.index]);
        let inherited = Inherited::of(&operands, &inputs, &rows, self.settings.precision);
        let subject = Subject { operands, got: output.values.clone(), rows, inherited };
        let examination = subject.examine();
        Some((subject, examination))
    }

    /// The block's input and the recorded tensors before node `id` in it.
    fn neighbours(&self, block: &Block, id: NodeId, observations: &[Observation]) -> Vec<Neighbour> {
        let named = |other: NodeId| {
            let own_name =
                other.checked_sub(block.nodes.start).and_then(|index| observations[index].output.as_ref());
            let name = own_name.map_or(self.graph.nodes[other].name(), |output| &output.name).to_owned();
            Some(Neighbour { name, values: self.beliefs[other].as_ref()?.values.clone() })
        };
        (block.nodes.start.saturating_sub(1)..id).filter_map(named).collect()
    }

    /// Node `id` and the bridged nodes that lead to it.
    fn stretch(&self, id: NodeId) -> Stretch<'a> {
        let mut nodes = BTreeSet::from([id]);
        for later in (0..=id).rev() {
            if nodes.contains(&later) {
                nodes.extend(self.graph.nodes[later].inputs.iter().filter(|&&input| self.bridged[input]));
            }
        }
        let inputs = nodes.iter().flat_map(|&id| &self.graph.nodes[id].inputs);
        let values =
            inputs.map(|&input| Some((input, self.beliefs[input].as_ref()?.values.clone()))).collect();
        Stretch { graph: self.graph, nodes: Vec::from_iter(nodes), values }
    }
}

/// Which nodes lack rows that a recorded node depends on.
fn bridged(graph: &Graph, present: &[Vec<bool>]) -> Vec<bool> {
    let mut bridged = vec![false; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let is_wanted = present[id].contains(&true);
        let needs_all = bridged[id] || is_wanted && matches!(node.op, Op::Attention(_));
        for &input in &node.inputs {
            bridged[input] |=
                present[input].iter().zip(&present[id]).any(|(&has, &wanted)| !has && (wanted || needs_all));
        }
    }
    bridged
}

fn note_unjudged(findings: &mut Findings, output: &Recorded) {
    findings.unjudged.push(output.name.clone());
    if finite_rows(&output.values)
        .iter()
        .zip(&output.present)
        .any(|(&is_finite, &is_there)| is_there && !is_finite)
    {
        let reason = format!(
            "{} holds NaN or infinity that no judged op made; check the weights and earlier taps",
            output.name
        );
        findings.inconclusive.get_or_insert(reason);
    }
}

fn slope_warning(tap: &str, slope: f64) -> String {
    format!(
        "{tap} is {:.5} times its replay on the whole; that is within rounding, and no known mistake fits it",
        1.0 + slope
    )
}
