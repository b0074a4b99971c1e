//! Gathers what was found in each node of a run, and notes what could not be judged.

use std::collections::BTreeSet;

use layerdiff_core::Op;
use layerdiff_model::{Block, Graph, NodeId};
use layerdiff_report::{Fault, Gap};
use layerdiff_trace::{Level, Recorded};

use crate::diagnose::{Diagnoser, locate};
use crate::findings::{BlockError, Findings};
use crate::measure::{Measurer, Place};
use crate::ops::{self, Neighbour, OutputKind};
use crate::replay::{Assessment, ReplayFailure, TensorStore, UnrecordedSpan};
use crate::state::{StateResult, judge_state};
use crate::stats::{RowSums, Tally};
use crate::taps::{CopyKind, Observation};

/// Turns the assessments of a run's nodes into [`Findings`], in graph order.
///
/// It keeps an error from counting twice: what is replayed through an unrecorded op that may be wrong is not judged.
#[derive(Default)]
pub(crate) struct Collector {
    diagnoser: Diagnoser,
    measurer: Measurer,
    findings: Findings,
    /// One for each node of the block whose rows are still coming.
    current: Vec<NodeResult>,
    /// Unrecorded nodes that may hold a reported fault, which whatever reads them would inherit.
    pub tainted: BTreeSet<NodeId>,
    /// The first node that could not be replayed although its inputs are finite.
    broken: Option<(NodeId, ReplayFailure)>,
}

impl Collector {
    /// Takes in each node of `block`, on the rows that `store` covers. They start at row `first` of the run.
    pub fn add_block(
        &mut self,
        store: &TensorStore,
        block: &Block,
        first: usize,
        observations: &[Observation],
        assessed: Vec<Option<Assessment>>,
    ) {
        self.current.resize_with(assessed.len(), NodeResult::default);
        for ((id, observation), assessed) in block.nodes.clone().zip(observations).zip(assessed) {
            let neighbours = store.neighbours(block, id, observations);
            let mut result = self.record_node(store, id, observation, assessed, &neighbours);
            self.add_state(store, observation, &mut result);
            self.current[id - block.nodes.start].extend(result, first, &store.graph.nodes[id].op);
            if id == block.output() {
                self.measurer.keep(neighbours);
            }
        }
        self.broken = self.broken.into_iter().chain(store.broken).min();
    }

    /// Adds the block's results to the findings, and gives its largest error if any of it was judged.
    pub fn finish_block(&mut self, rows: usize) -> Option<BlockError> {
        let errors = self.current.iter().filter_map(|result| {
            let rows = result.tally.iter().flat_map(|tally| &tally.rows);
            Some((&result.tap, rows.map(|sums| sums.relative_error()).reduce(f64::max)?))
        });
        let failed = self.current.iter().any(|result| result.fault.is_some() || result.mismatch.is_some());
        let largest = errors.max_by(|a, b| a.1.total_cmp(&b.1));
        let mut by_token = vec![f32::NAN; rows];
        for sums in self.current.iter().flat_map(|result| &result.tally).flat_map(|tally| &tally.rows) {
            let error = if sums.non_finite > 0 { f32::INFINITY } else { sums.relative_error() as f32 };
            by_token[sums.row.index] = error.max(by_token[sums.row.index]);
        }
        let error =
            largest.map(|(tap, relative)| BlockError { tap: tap.clone(), relative, failed, by_token });
        self.current.drain(..).for_each(|result| result.add_to(&mut self.findings));
        error
    }

    /// What was found in all blocks.
    pub fn finish(mut self, graph: &Graph) -> Findings {
        self.diagnoser.drop_chance_matches(&mut self.findings.faults);
        if let Some((id, failure)) = self.broken {
            let reason = format!("the replay of {} {failure}", graph.nodes[id].name());
            self.findings.gaps.insert(0, Gap::new(reason));
        }
        if self.findings.steps.is_empty() {
            let reason = "no computed tensor could be judged; record layer outputs under transformers' names";
            self.findings.gaps.push(Gap::new(reason));
        }
        self.findings
    }

    /// Turns the assessment of one node into its fault and its gaps, on the rows that `store` covers.
    fn record_node(
        &mut self,
        store: &TensorStore,
        id: NodeId,
        observation: &Observation,
        assessed: Option<Assessment>,
        neighbours: &[Neighbour],
    ) -> NodeResult {
        let node = &store.graph.nodes[id];
        let inherits_fault = node.inputs.iter().any(|input| self.tainted.contains(input));
        self.tainted.extend((inherits_fault && store.needs_replay[id]).then_some(id));
        let mismatch = observation.mismatch.as_ref();
        let mut mismatch = mismatch
            .and_then(|found| found.fault(observation.output(), &node.op, &store.timeline, neighbours));
        let place =
            Place { graph: store.graph, node: id, observer: store.source.map(|source| source.observer) };
        if let Some((fault, found)) = mismatch.as_mut().zip(observation.mismatch.as_ref()) {
            self.measurer.observe_copy(fault, found, &store.timeline, place, neighbours);
            let is_open = fault.observed.is_empty() && found.kind == CopyKind::Output;
            if let Some(assessment) = assessed.as_ref().filter(|_| is_open) {
                self.measurer.observe_returned(fault, &assessment.observed, &found.copy, place, neighbours);
            }
        }
        let mut result = NodeResult { mismatch, gaps: observation.gaps.clone(), ..NodeResult::default() };

        let Some(output) = observation.output() else { return result };
        let recorded = output.present.iter().filter(|&&is_there| is_there).count();
        let Some(assessment) = assessed.filter(|_| !inherits_fault) else {
            let reason =
                if inherits_fault { "it is computed from a wrong tensor" } else { store.why_unjudged() };
            result.gaps.push(unjudged(output, reason));
            return result;
        };
        let tally = &assessment.lenient.as_deref().unwrap_or(&assessment).tally;
        if tally.rows.len() < recorded {
            result.gaps.push(unjudged(output, store.why_unjudged()));
        }
        self.broken = self.broken.or(tally.has_non_finite_replay.then_some((id, ReplayFailure::NotFinite)));
        if tally.rows.is_empty() {
            return result;
        }
        let span = &assessment.observed.span;
        result
            .gaps
            .extend(assessment.observed.other_convention().map(|reason| Gap::at(&output.name, reason)));
        if result.mismatch.is_none() {
            result.fault = self.diagnoser.fault(&output.name, &assessment, neighbours);
            result
                .fault
                .iter_mut()
                .for_each(|fault| self.measurer.observe(fault, &assessment, Some(place), neighbours));
        }
        if let Some(fault) = result.fault.as_mut().filter(|_| store.may_have_overflowed(output)) {
            fault.doubt =
                Some("f16 cannot hold every value of a bf16 run; save the trace in bf16 or f32".into());
        }
        // Only a trace must also be near its replay. A backend's fused kernel is short, and the suite feeds it inputs
        // that cancel.
        let must_be_near = store.is_from_trace && result.fault.is_none() && !ops::rules(&node.op).is_choice();
        match span.as_ref().filter(|_| must_be_near).and_then(|span| too_far(&output.name, tally, span)) {
            Some(gap) => result.gaps.push(gap),
            None => self.note_coverage(store, id, tally, span.as_ref()),
        }
        let searched = span.iter().filter(|_| result.fault.is_some()).flat_map(|span| &span.nodes);
        self.tainted.extend(searched.filter(|&&id| store.needs_replay[id]));
        let tally = match assessment.lenient {
            Some(lenient) if result.fault.is_none() => lenient.tally,
            _ => assessment.tally,
        };
        NodeResult { tap: output.name.clone(), tally: Some(tally), ..result }
    }

    /// Notes that node `id` was judged on the rows of `tally`, and with it the unrecorded `span` before it.
    fn note_coverage(
        &mut self,
        store: &TensorStore,
        id: NodeId,
        tally: &Tally,
        span: Option<&UnrecordedSpan>,
    ) {
        // A lookup says nothing about the layers, unless it is all that a backend implements.
        if !(store.is_from_trace
            && matches!(ops::rules(&store.graph.nodes[id].op).output, OutputKind::Lookup))
        {
            self.findings.steps.extend(tally.rows.iter().map(|sums| sums.row.step));
        }
        self.findings.nodes.insert(id);
        self.findings.unrecorded.extend(span.iter().flat_map(|span| &span.nodes));
    }

    /// Judges the node's recorded state, unless its output is wrong or its inputs may be.
    fn add_state(&mut self, store: &TensorStore, observation: &Observation, result: &mut NodeResult) {
        let Some(state) = &observation.state else { return };
        let is_tainted =
            store.graph.nodes[state.node].inputs.iter().any(|input| self.tainted.contains(input));
        let is_clear = !is_tainted && result.fault.is_none() && result.mismatch.is_none();
        match if is_clear { judge_state(store, state, observation) } else { None } {
            Some(StateResult::Right) => {}
            Some(StateResult::Wrong(fault)) => result.mismatch = Some(*fault),
            None => {
                let reason = "it fits no known layout in any step with one sequence, or its op's inputs were not recorded; record those";
                let gap = Gap::non_finite(&state.name, state.values());
                result.gaps.push(gap.unwrap_or_else(|| Gap::at(&state.name, reason)));
            }
        }
    }
}

/// The gap for an output that was not judged. One that is not finite says so instead of the `reason`.
fn unjudged(output: &Recorded, reason: &str) -> Gap {
    let rows = output.values.outer_iter().zip(&output.present).filter(|(_, is_there)| **is_there);
    let values = rows.flat_map(|(row, _)| row.into_iter().copied());
    Gap::non_finite(&output.name, values).unwrap_or_else(|| Gap::at(&output.name, reason))
}

/// The noise of many unrecorded ops can be as large as a fault's error. So a tensor after them is right only if it is
/// also near its replay.
fn too_far(tap: &str, tally: &Tally, span: &UnrecordedSpan) -> Option<Gap> {
    let level = Level::of(tally.rows.iter().map(RowSums::relative_error));
    span.is_far(tally).then(|| {
        let taps = match &span.missing_taps()[..] {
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

/// What holds for one node, gathered over the batches of rows in which it was judged.
#[derive(Default)]
struct NodeResult {
    /// The engine's name for the node's output.
    tap: String,
    /// Two records of one of its tensors differ. That says more than a wrong result does.
    mismatch: Option<Fault>,
    fault: Option<Fault>,
    /// The sums over the rows that were judged.
    tally: Option<Tally>,
    gaps: Vec<Gap>,
}

impl NodeResult {
    /// Takes in the result of the batch that starts at row `first` of the run.
    fn extend(&mut self, later: Self, first: usize, op: &Op) {
        if let (Some(earlier), Some(later)) = (&mut self.mismatch, &later.mismatch) {
            let shares_a_step = later.step < earlier.step + earlier.steps;
            earlier.steps += later.steps - usize::from(shares_a_step);
        }
        self.mismatch = self.mismatch.take().or(later.mismatch);
        let faults = self.fault.take().into_iter().chain(later.fault);
        self.fault = faults.min_by_key(|fault| (fault.causes.is_empty(), fault.observed.is_empty()));
        self.gaps.extend(later.gaps);
        let Some(mut tally) = later.tally else { return };
        self.tap = later.tap;
        tally.rows.iter_mut().for_each(|sums| sums.row.index += first);
        let Some(earlier) = self.tally.take() else { return self.tally = Some(tally) };
        let all = self.tally.insert(earlier.append(tally));
        self.fault = self.fault.take().and_then(|fault| {
            let Fault { step, sequence, position, steps, worst, error, pattern, .. } =
                locate(&fault.tap, all, ops::rules(op).head_width)?;
            Some(Fault {
                step,
                sequence,
                position,
                steps,
                worst,
                error: fault.error.and(error),
                pattern,
                ..fault
            })
        });
    }

    fn add_to(self, findings: &mut Findings) {
        findings.gaps.extend(self.gaps);
        findings.judged += self.tally.as_ref().map_or(0, |tally| tally.steps().count());
        if let Some(fault) = self.mismatch.or(self.fault) {
            findings.faults.push(fault);
        } else if let Some(slope) = self.tally.as_ref().and_then(Tally::slope) {
            let (tap, factor) = (self.tap, 1.0 + slope);
            findings.warnings.push(format!(
                "{tap} is {factor:.5} times its replay on the whole; that is within rounding, and no known mistake fits it"
            ));
        }
    }
}
