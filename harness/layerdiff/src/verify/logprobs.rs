//! Judges a trace's `logprobs` tap, which holds the log-softmax of the logits.
//!
//! Rows whose logits were recorded are held against those. If any other row was recorded, the graph gets the ops of a
//! log-softmax, and the tap is judged as any other after unrecorded ops.

use layerdiff_core::{Binary, Op, Precision, Reduction, Timeline, Unary};
use layerdiff_judge::{
    ReferenceLogits, Settings, VocabularyTap, judge_logprobs, sampler_change, unnormalised,
};
use layerdiff_model::{Graph, Node};
use layerdiff_report::{Evidence, Fault, Gap, ModelRun};
use layerdiff_trace::Trace;
use layerdiff_trace::logits::LOGPROBS;

use super::{Verify, doubt_if_unmodelled};
use crate::Error;

/// The logits of a trace, under any of the names that `graph` has for them, or the one that was `found`.
pub(super) fn recorded_logits(graph: &Graph, trace: &Trace, found: Option<&str>) -> VocabularyTap {
    let output = &graph.nodes[graph.output()];
    VocabularyTap::new(trace, output.names.iter().map(String::as_str).chain(found), output.width)
}

impl Verify<'_> {
    /// As [`gather_evidence`](Self::gather_evidence), for a trace that may have `logprobs`, which no model's graph gives.
    pub(crate) fn gather_with_logprobs(
        &self,
        trace: &Trace,
        finest: Precision,
    ) -> Result<(Evidence, ModelRun), Error> {
        let Some(logprobs) = Logprobs::of(self.model.graph(), trace) else {
            return self.gather_evidence(trace, finest);
        };
        let has_head = self.layers.nodes(self.model.graph())?.contains(&self.model.graph().output());
        let longer = logprobs.longer_graph().filter(|_| has_head);
        if let Some(fault) = longer.as_ref().and_then(|_| logprobs.unnormalised()) {
            let (mut evidence, figures) = self.gather_evidence(&trace.without_tap(LOGPROBS), finest)?;
            evidence.judged += trace.stored(LOGPROBS).count();
            evidence.faults.push(fault);
            return Ok((evidence, figures));
        }
        let (mut evidence, figures) = match longer {
            Some(graph) => Verify { model: &self.model.extended(graph), ..self.clone() }
                .gather_evidence(trace, finest)?,
            None => self.gather_evidence(&trace.without_tap(LOGPROBS), finest)?,
        };
        if has_head {
            logprobs.add_to(&mut evidence);
            doubt_if_unmodelled(trace, &mut evidence);
        }
        Ok((evidence, figures))
    }
}

/// The `logprobs` of one trace.
struct Logprobs<'a> {
    graph: &'a Graph,
    trace: &'a Trace,
    own: VocabularyTap,
    logits: VocabularyTap,
}

impl<'a> Logprobs<'a> {
    /// `None` if the trace has no such tap.
    fn of(graph: &'a Graph, trace: &'a Trace) -> Option<Self> {
        trace.stored(LOGPROBS).next()?;
        let own = VocabularyTap::new(trace, [LOGPROBS], graph.nodes[graph.output()].width);
        Some(Self { graph, trace, own, logits: recorded_logits(graph, trace, None) })
    }

    /// Whether every tensor has a value for each token of the vocabulary.
    fn is_whole(&self) -> bool {
        let width = self.graph.nodes[self.graph.output()].width;
        matches!(self.trace.present(LOGPROBS, width), Ok(Some(_)))
    }

    fn unnormalised(&self) -> Option<Fault> {
        let reference = |rows: &[usize]| {
            let reference = ReferenceLogits::new(self.graph, self.trace, Settings::default());
            reference.rows(rows).map(|logits| Some(logits.ok()?.values)).collect()
        };
        unnormalised(LOGPROBS, &Timeline::new(self.trace.schedule()), &self.own, reference)
    }

    /// The graph with a log-softmax at its end, if some row must be judged through that.
    fn longer_graph(&self) -> Option<Graph> {
        (self.is_whole() && !self.own.rows().is_subset(&self.logits.rows())).then_some(())?;
        let (mut nodes, mut blocks, logits) =
            (self.graph.nodes.clone(), self.graph.blocks.clone(), self.graph.output());
        let run = nodes[logits].width;
        let mut add = |name: &str, op: Op, inputs: &[usize], width: usize| {
            let names = vec![format!("{LOGPROBS}{name}")];
            nodes.push(Node { op, inputs: inputs.to_vec(), width, names, fed: Vec::new() });
            nodes.len() - 1
        };
        let (repeat, minus) = (Op::Select(vec![0; run].into()), Op::Binary(Binary::Sub));
        let largest = add(".max", Op::Reduce { function: Reduction::Max, run }, &[logits], 1);
        let each = add(".max.repeated", repeat.clone(), &[largest], run);
        let shifted = add(".shifted", minus.clone(), &[logits, each], run);
        let terms = add(".exp", Op::Unary(Unary::Exp), &[shifted], run);
        let sum = add(".sum", Op::Reduce { function: Reduction::Sum, run }, &[terms], 1);
        let log = add(".log", Op::Unary(Unary::Log), &[sum], 1);
        let total = add(".logsumexp", Op::Binary(Binary::Add), &[largest, log], 1);
        let each = add(".logsumexp.repeated", repeat, &[total], run);
        blocks.last_mut()?.nodes.end = add("", minus, &[logits, each], run) + 1;
        let mut graph = Graph::new(nodes, blocks, self.graph.vocabulary);
        (graph.positions, graph.gaps) = (self.graph.positions, self.graph.gaps.clone());
        Some(graph)
    }

    /// Adds to the `evidence` of the trace, for which the [longer graph](Self::longer_graph) was used if there is one.
    fn add_to(&self, evidence: &mut Evidence) {
        if !self.is_whole() {
            let reason = "it lacks a value for each token of the vocabulary; record whole rows";
            let gap = Gap::non_finite(LOGPROBS, self.trace.non_finite(LOGPROBS));
            return evidence.gaps.push(gap.unwrap_or_else(|| Gap::at(LOGPROBS, reason)));
        }
        let timeline = Timeline::new(self.trace.schedule());
        let findings = judge_logprobs(LOGPROBS, &timeline, &self.logits, &self.own);
        let replayed = evidence.faults.iter().position(|fault| fault.tap == LOGPROBS);
        match replayed {
            // The engine's own logits say more than a replay does.
            Some(at) if !findings.faults.is_empty() => drop(evidence.faults.remove(at)),
            Some(at) => {
                let fault = &mut evidence.faults[at];
                fault.op = "log_softmax".to_owned();
                fault.missing_taps.retain(|tap| !tap.starts_with(LOGPROBS));
                // The steps of the log-softmax are ours, and no mistake in one of those says what an engine did.
                fault.causes.retain(|cause| !cause.text.contains(LOGPROBS));
                let first = timeline
                    .rows
                    .iter()
                    .position(|row| (row.step, row.position) == (fault.step, fault.position));
                if let Some(gap) = first.and_then(|row| self.sampler_gap(&timeline, row, evidence)) {
                    evidence.faults.remove(at);
                    evidence.gaps.extend(findings.gaps.is_empty().then_some(gap));
                }
            }
            None => {}
        }
        if self.own.rows().is_subset(&self.logits.rows()) {
            evidence.judged += findings.judged;
            evidence.coverage.ops.insert("log_softmax".to_owned());
        }
        evidence.faults.extend(findings.faults);
        evidence.gaps.extend(findings.gaps);
    }

    /// The gap, if a sampler's change to the replayed logits explains every row from the `first` wrong one on.
    fn sampler_gap(&self, timeline: &Timeline, first: usize, evidence: &Evidence) -> Option<Gap> {
        // Engines of any type give log-probabilities in f32, so their values do not show the noise of the logits.
        let settings = Settings { precision: Precision::Bf16, allow: evidence.allow };
        let (reference, mut gap) = (ReferenceLogits::new(self.graph, self.trace, settings), None);
        let rows = Vec::from_iter(self.own.rows().split_off(&first));
        for (&row, logits) in rows.iter().zip(reference.rows(&rows)) {
            let change = sampler_change(&logits.ok()?, &self.own.row(row)?.0, &timeline.rows[..=row])?;
            gap.get_or_insert_with(|| change.gap(LOGPROBS));
        }
        gap
    }
}
