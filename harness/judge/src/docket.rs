//! Gathers the rulings on a run's nodes, and notes what they leave open.

use std::collections::BTreeSet;

use layerdiff_core::Op;
use layerdiff_model::{Block, Graph, NodeId};
use layerdiff_report::Gap;
use layerdiff_trace::{Level, Recorded};

use crate::examine::{Examination, Subject};
use crate::finding::{BlockError, Findings};
use crate::knowledge::Knowledge;
use crate::mistakes::Neighbour;
use crate::observe::Observation;
use crate::ruling::Ruling;
use crate::state::Outcome;
use crate::stretch::Stretch;
use crate::sums::RowSums;
use crate::tally::Tally;
use crate::verdict::Bench;

/// What has been decided so far.
#[derive(Default)]
pub(crate) struct Docket {
    bench: Bench,
    findings: Findings,
    /// One for each node of the block whose rows are still coming.
    open: Vec<Ruling>,
    /// Bridged nodes that may hold a reported fault, which whatever reads them would inherit.
    pub tainted: BTreeSet<NodeId>,
    /// The first node whose replay is not finite although its inputs are.
    broken: Option<NodeId>,
}

/// Within one layer, what rounding explains is this far only where the engine declares a very coarse one. A healthy
/// token can be further off than over several layers, as the last layer cancels the largest values.
const FAR_IN_A_LAYER: Level = Level { median: 0.1, worst: 0.3 };

impl Docket {
    /// Rules on each node of `block`, on the rows that `knowledge` covers. They start at row `first` of the run.
    pub fn hear(
        &mut self,
        knowledge: &Knowledge,
        block: &Block,
        first: usize,
        observations: &[Observation],
        examined: Vec<Option<(Examination, Subject)>>,
    ) {
        self.open.resize_with(examined.len(), Ruling::default);
        for ((id, observation), examined) in block.nodes.clone().zip(observations).zip(examined) {
            let neighbours = knowledge.neighbours(block, id, observations);
            let mut ruling = self.decide(knowledge, id, observation, examined, &neighbours);
            self.decide_state(knowledge, observation, &mut ruling);
            self.open[id - block.nodes.start].absorb(ruling, first, &knowledge.graph.nodes[id].op);
        }
        self.broken = self.broken.into_iter().chain(knowledge.broken).min();
    }

    /// Files the rulings on a block, and gives its largest error if any of it was judged.
    pub fn close(&mut self, rows: usize) -> Option<BlockError> {
        let errors = self.open.iter().filter_map(|ruling| {
            let rows = ruling.tally.iter().flat_map(|tally| &tally.rows);
            Some((&ruling.tap, rows.map(|sums| sums.relative_error()).reduce(f64::max)?))
        });
        let failed = self.open.iter().any(|ruling| ruling.fault.is_some() || ruling.mismatch.is_some());
        let largest = errors.max_by(|a, b| a.1.total_cmp(&b.1));
        let mut by_token = vec![f32::NAN; rows];
        for sums in self.open.iter().flat_map(|ruling| &ruling.tally).flat_map(|tally| &tally.rows) {
            let error = if sums.non_finite > 0 { f32::INFINITY } else { sums.relative_error() as f32 };
            by_token[sums.row.index] = error.max(by_token[sums.row.index]);
        }
        let error =
            largest.map(|(tap, relative)| BlockError { tap: tap.clone(), relative, failed, by_token });
        self.open.drain(..).for_each(|ruling| ruling.file(&mut self.findings));
        error
    }

    /// What was found in all blocks.
    pub fn finish(mut self, graph: &Graph) -> Findings {
        self.bench.drop_chance_matches(&mut self.findings.faults);
        if let Some(id) = self.broken {
            let tap = graph.nodes[id].name();
            let reason =
                format!("the replay of {tap} is not finite; look for NaN or infinity in its weights");
            self.findings.gaps.insert(0, Gap::new(reason));
        }
        if self.findings.steps.is_empty() {
            let reason = "no computed tensor could be judged; record layer outputs under transformers' names";
            self.findings.gaps.push(Gap::new(reason));
        }
        self.findings
    }

    /// What holds for one node on the rows that `knowledge` covers.
    fn decide(
        &mut self,
        knowledge: &Knowledge,
        id: NodeId,
        observation: &Observation,
        examined: Option<(Examination, Subject)>,
        neighbours: &[Neighbour],
    ) -> Ruling {
        let node = &knowledge.graph.nodes[id];
        let inherits_fault = node.inputs.iter().any(|input| self.tainted.contains(input));
        self.tainted.extend((inherits_fault && knowledge.bridged[id]).then_some(id));
        let mismatch = observation.mismatch.as_ref();
        let mismatch = mismatch
            .and_then(|found| found.fault(observation.output(), &node.op, &knowledge.timeline, neighbours));
        let mut ruling = Ruling { mismatch, gaps: observation.gaps.clone(), ..Ruling::default() };

        let Some(output) = observation.output() else { return ruling };
        let recorded = output.present.iter().filter(|&&is_there| is_there).count();
        let Some((examination, subject)) = examined.filter(|_| !inherits_fault) else {
            let reason = if inherits_fault { "it is computed from a wrong tensor" } else { knowledge.lack() };
            ruling.gaps.push(unjudged(output, reason));
            return ruling;
        };
        let tally = &examination.lenient.as_deref().unwrap_or(&examination).tally;
        if tally.rows.len() < recorded {
            ruling.gaps.push(unjudged(output, knowledge.lack()));
        }
        self.broken = self.broken.or(tally.has_gaps.then_some(id));
        if tally.rows.is_empty() {
            return ruling;
        }
        // A lookup says nothing about the layers, unless it is all that a backend implements.
        let is_lookup = matches!(node.op, Op::Embed(_)) && knowledge.is_from_trace;
        let stretch = subject.inherited.as_ref().map(|_| knowledge.stretch(id, &subject.rows));
        let stretch = stretch.filter(|stretch| stretch.nodes.len() > 1);
        if ruling.mismatch.is_none() {
            ruling.fault =
                self.bench.fault(&output.name, &subject, &examination, neighbours, stretch.as_ref());
        }
        if let Some(fault) = ruling.fault.as_mut().filter(|_| knowledge.may_have_overflowed(output)) {
            fault.doubt =
                Some("f16 cannot hold every value of a bf16 run; save the trace in bf16 or f32".into());
        }
        // A fused kernel is short, and is judged on inputs that are made to cancel.
        let must_be_near =
            knowledge.is_from_trace && ruling.fault.is_none() && !matches!(node.op, Op::TopK(_));
        let far = stretch
            .as_ref()
            .filter(|_| must_be_near)
            .and_then(|stretch| too_far(&output.name, tally, stretch));
        if !is_lookup && far.is_none() {
            self.findings.steps.extend(tally.rows.iter().map(|sums| sums.row.step));
        }
        if far.is_none() {
            self.findings.nodes.insert(id);
            self.findings.bridged.extend(stretch.iter().flat_map(|stretch| &stretch.nodes));
        }
        ruling.gaps.extend(far);
        let searched = stretch.iter().filter(|_| ruling.fault.is_some()).flat_map(|stretch| &stretch.nodes);
        self.tainted.extend(searched.filter(|&&id| knowledge.bridged[id]));
        let tally = match examination.lenient {
            Some(lenient) if ruling.fault.is_none() => lenient.tally,
            _ => examination.tally,
        };
        Ruling { tap: output.name.clone(), tally: Some(tally), ..ruling }
    }

    /// The state of an op that is wrong, or whose inputs may be, has nothing to add.
    fn decide_state(&mut self, knowledge: &Knowledge, observation: &Observation, ruling: &mut Ruling) {
        let Some(state) = &observation.state else { return };
        let is_tainted =
            knowledge.graph.nodes[state.node].inputs.iter().any(|input| self.tainted.contains(input));
        let is_clear = !is_tainted && ruling.fault.is_none() && ruling.mismatch.is_none();
        match if is_clear { knowledge.judge_state(state, observation) } else { Outcome::Unjudged } {
            Outcome::Right => {}
            Outcome::Wrong(fault) => ruling.mismatch = Some(*fault),
            Outcome::Unjudged => {
                let reason =
                    "it fits no known layout in any step, or its op's inputs were not recorded; record those";
                let gap = Gap::non_finite(&state.name, state.values());
                ruling.gaps.push(gap.unwrap_or_else(|| Gap::at(&state.name, reason)));
            }
        }
    }
}

fn unjudged(output: &Recorded, reason: &str) -> Gap {
    let rows = output.values.outer_iter().zip(&output.present).filter(|(_, is_there)| **is_there);
    let values = rows.flat_map(|(row, _)| row.into_iter().copied());
    Gap::non_finite(&output.name, values).unwrap_or_else(|| Gap::at(&output.name, reason))
}

/// The noise of many unrecorded ops can be as large as a fault's error. So a tensor after them is right only if it is
/// also near its replay.
fn too_far(tap: &str, tally: &Tally, stretch: &Stretch) -> Option<Gap> {
    let level = Level::of(tally.rows.iter().map(RowSums::relative_error));
    let far = match () {
        () if !stretch.spans_layers() => FAR_IN_A_LAYER,
        () if stretch.holds_all_layers() => Level::FAR_WITHOUT_LAYERS,
        () => Level::FAR,
    };
    level.exceeds(far).then(|| {
        let taps = match &stretch.missing_taps()[..] {
            [first, _, .., last] => format!("the taps from {first} to {last}"),
            few => few.join(" and "),
        };
        let reason = format!(
            "it is {:.1}% from its replay, and {:.1}% on the worst token, which may be rounding or a fault in the \
             unrecorded ops before it; record {taps}",
            100.0 * level.median,
            100.0 * level.worst
        );
        Gap::at(tap, reason)
    })
}
