//! Gathers the rulings on a run's nodes, and says when the lack of a fault proves nothing.

use std::collections::BTreeSet;

use layerdiff_core::Op;
use layerdiff_model::{Block, Graph, NodeId};
use layerdiff_trace::Recorded;

use crate::case::finite_rows;
use crate::examine::{Examination, Subject};
use crate::finding::{BlockError, Findings};
use crate::knowledge::Knowledge;
use crate::mistakes::Neighbour;
use crate::observe::Observation;
use crate::ruling::Ruling;
use crate::state::Outcome;
use crate::stretch::Stretch;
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
    /// Whether anything but a plain table lookup has been judged.
    has_judged_arithmetic: bool,
    recorded_rows: usize,
    judged_rows: usize,
    /// The first node whose replay is not finite although its inputs are.
    broken: Option<NodeId>,
    /// Of the taps judged across several layers, the one with the most noise, and its relative noise.
    blunt: Option<(String, f64)>,
}

/// A stretch whose noise is more than this share of its values would pass a broken layer.
const TOO_BLUNT: f64 = 0.25;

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
        let Self { findings, broken, recorded_rows, judged_rows, blunt, has_judged_arithmetic, .. } =
            &mut self;
        if let Some(id) = broken {
            let tap = graph.nodes[*id].name();
            findings.inconclusive =
                Some(format!("the replay of {tap} is not finite; look for NaN or infinity in its weights"));
        } else if *recorded_rows > 2 * *judged_rows {
            let reason = "most of what was recorded could not be judged; record more taps, and every step from position 0";
            findings.inconclusive.get_or_insert_with(|| reason.to_owned());
        }
        if let Some((tap, noise)) = blunt.take() {
            let note = format!(
                "{tap} is judged across several layers, where rounding may move it by {:.2}%, so an error of a few times that cannot show",
                100.0 * noise
            );
            if !*has_judged_arithmetic {
                findings.inconclusive.get_or_insert_with(|| format!("{note}; record layer outputs"));
            }
            findings.warnings.push(note);
        }
        if !*has_judged_arithmetic {
            let reason = "no computed tensor could be judged; record layer outputs or logits under transformers' names";
            findings.inconclusive.get_or_insert_with(|| reason.to_owned());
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
        let mut ruling = Ruling { mismatch, unjudged: observation.unjudged.clone(), ..Ruling::default() };

        let Some(output) = observation.output() else { return ruling };
        let recorded = output.present.iter().filter(|&&is_there| is_there).count();
        self.recorded_rows += recorded;
        let Some((examination, subject)) = examined.filter(|_| !inherits_fault) else {
            self.note_unjudged(output, &mut ruling);
            return ruling;
        };
        let tally = &examination.lenient.as_deref().unwrap_or(&examination).tally;
        if tally.rows.len() < recorded {
            self.note_unjudged(output, &mut ruling);
        }
        self.broken = self.broken.or(tally.has_gaps.then_some(id));
        if tally.rows.is_empty() {
            return ruling;
        }
        // A lookup says nothing about the layers, unless it is all that a backend implements.
        let is_lookup = matches!(node.op, Op::Embed(_)) && knowledge.is_from_trace;
        let stretch = subject.inherited.as_ref().map(|_| knowledge.stretch(id));
        let noise =
            if stretch.as_ref().is_some_and(Stretch::spans_layers) { tally.relative_noise() } else { 0.0 };
        if noise > self.blunt.as_ref().map_or(0.0, |(_, most)| *most) {
            self.blunt = Some((output.name.clone(), noise));
        }
        self.has_judged_arithmetic |= !is_lookup && noise < TOO_BLUNT;
        self.judged_rows += tally.rows.len();
        if ruling.mismatch.is_none() {
            ruling.fault =
                self.bench.fault(&output.name, &subject, &examination, neighbours, stretch.as_ref());
        }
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
                ruling.unjudged.push(state.name.clone());
                if state.holds_nan() {
                    self.note_stray_nan(&state.name);
                }
            }
        }
    }

    fn note_unjudged(&mut self, output: &Recorded, ruling: &mut Ruling) {
        ruling.unjudged.push(output.name.clone());
        if finite_rows(&output.values)
            .iter()
            .zip(&output.present)
            .any(|(&is_finite, &is_there)| is_there && !is_finite)
        {
            self.note_stray_nan(&output.name);
        }
    }

    fn note_stray_nan(&mut self, tap: &str) {
        let reason =
            "holds NaN or infinity that no judged op made; check the weights, and record earlier taps";
        self.findings.inconclusive.get_or_insert_with(|| format!("{tap} {reason}"));
    }
}
