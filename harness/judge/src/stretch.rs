//! Looks for the cause of a fault that may lie in any of several ops, because taps are missing.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Op, Row};
use layerdiff_model::{Block, Graph, NodeId};
use layerdiff_report::Cause;
use ndarray::ArcArray2;
use ndarray::parallel::prelude::*;

use crate::case::Operands;
use crate::cause::Evidence;
use crate::diagnose;
use crate::examine::{Examination, Standing, Subject};
use crate::mistakes::{Mistake, Neighbour, Scene, Setting};
use crate::reading::Reading;
use crate::scale::Effort;

/// The most multiply-adds in one replay of a stretch whose cause is looked for. It takes hundreds.
const WORK: usize = 200_000_000;
/// Wrong rows that are enough to tell mistakes apart.
const ROWS: usize = 6;

/// The ops between recorded tensors.
pub(crate) struct Stretch<'a> {
    pub graph: &'a Graph,
    /// In graph order. Only the last one's output was recorded.
    pub nodes: Vec<NodeId>,
    /// The healthy value of each of them and of their inputs, if all lie in one block.
    pub values: Option<BTreeMap<NodeId, ArcArray2<f32>>>,
    /// Of the others that were recorded in some steps, which rows were. Those are what later ops got.
    pub in_part: BTreeMap<NodeId, Vec<bool>>,
}

impl Stretch<'_> {
    pub fn spans_layers(&self) -> bool {
        let is_crossed = |block: &&Block| block.layer.is_some() && self.nodes.contains(&block.output());
        self.graph.blocks.iter().filter(is_crossed).count() > 1
    }

    /// Whether no layer's output was recorded before the end of this stretch, nor is one that end.
    pub fn holds_all_layers(&self) -> bool {
        let inner = &self.nodes[..self.nodes.len() - 1];
        self.graph.blocks.iter().all(|block| block.layer.is_none() || inner.contains(&block.output()))
    }

    /// The taps that would narrow the fault most: those of whole blocks first.
    pub fn missing_taps(&self) -> Vec<String> {
        let inner = &self.nodes[..self.nodes.len() - 1];
        let outputs: Vec<NodeId> =
            self.graph.blocks.iter().map(|block| block.output()).filter(|id| inner.contains(id)).collect();
        let taps = if outputs.len() > 1 { &outputs } else { inner };
        taps.iter().map(|&id| self.graph.nodes[id].name().to_owned()).collect()
    }

    /// The causes among `mistakes` that fit, each made in one op or in all ops of a kind.
    pub fn causes(
        &self,
        subject: &Subject,
        examination: &Examination,
        mistakes: &[&'static Mistake],
    ) -> Vec<Cause> {
        let Some(search) = self.search(subject, examination) else { return Vec::new() };
        let mut kinds = BTreeMap::<&str, Vec<NodeId>>::new();
        for &id in &self.nodes {
            kinds.entry(self.graph.nodes[id].op.name()).or_default().push(id);
        }
        let singles = self.nodes.iter().map(|&id| vec![id]);
        let sites: BTreeSet<Vec<NodeId>> = singles.chain(kinds.into_values()).collect();
        let attempts: Vec<_> =
            sites.iter().flat_map(|site| mistakes.iter().map(move |mistake| (site, *mistake))).collect();
        diagnose::best(
            attempts.into_par_iter().filter_map(|(site, mistake)| search.attempt(site, mistake)).collect(),
        )
    }

    fn search<'s>(&'s self, subject: &'s Subject, examination: &Examination) -> Option<Search<'s>> {
        let values = self.values.as_ref()?;
        let ops = || self.nodes.iter().map(|&id| &self.graph.nodes[id].op);
        let work = |&id: &NodeId| match &self.graph.nodes[id].op {
            Op::Matmul(op) => op.weight.rows() * op.weight.columns(),
            Op::ExpertMatmul(experts) => self.graph.nodes[id].width * experts[0].columns(),
            Op::GatedDelta(op) => 4 * op.value_width() * op.key_dim,
            _ => 0,
        };
        let affordable = WORK / self.nodes.iter().map(work).sum::<usize>().max(1);
        // A mistake before attention reaches a row through every earlier one.
        let needs_earlier = ops().any(Op::has_history);
        let mut sample = diagnose::sample(examination);
        sample.retain(|row| if needs_earlier { row.index < affordable } else { ROWS <= affordable });
        if examination.standing == Standing::Suspect {
            // Small mistakes in positions and windows grow along the run.
            sample.drain(..sample.len().saturating_sub(2 * ROWS));
        } else {
            sample.truncate(ROWS);
        }
        let case = subject.operands.cases(&sample).next()?;
        let earlier = &subject.operands.timeline.rows[..=case.rows.last()?.index];
        let rows = if needs_earlier { earlier.to_vec() } else { case.rows.clone() };
        let case = Reading::Allowed.apply(case);
        let expectation = subject.expect(&case, 0, Effort::Plain);
        let got = case.rows_of(&subject.got);
        let evidence = Evidence::new(got, &expectation.value, &expectation.variance, case.precision, None);
        let named = |(&id, values): (&NodeId, &ArcArray2<f32>)| Neighbour {
            name: self.graph.nodes[id].name().to_owned(),
            values: values.clone(),
        };
        let neighbours = values.iter().map(named).collect();
        Some(Search { stretch: self, subject, values, neighbours, rows, sample: case.rows, evidence })
    }
}

struct Search<'a> {
    stretch: &'a Stretch<'a>,
    subject: &'a Subject<'a>,
    values: &'a BTreeMap<NodeId, ArcArray2<f32>>,
    neighbours: Vec<Neighbour>,
    /// The rows to replay, and those of them to compare.
    rows: Vec<Row>,
    sample: Vec<Row>,
    evidence: Evidence<'a>,
}

impl Search<'_> {
    fn attempt(&self, site: &[NodeId], mistake: &Mistake) -> Option<(f64, Cause)> {
        let operands = self.operands(site[0], self.values);

        // A mistake at an unknown element would need a search of its own, and rounding drowns in the noise.
        if mistake.is_local() || mistake.is_rounding() || mistake.can_overfit() && self.evidence.is_thin() {
            return None;
        }
        let scene = Scene::new(operands.cases(&self.sample).next()?, self.earlier(site[0]));
        let run = |setting| self.replay(site, mistake, setting);
        let fit = self.evidence.fit(&mistake.guesses(&scene), mistake.has_real_value(), run)?;
        let mut cause = mistake.cause(&scene, fit.setting);
        let node = &self.stretch.graph.nodes[site[0]];
        let place =
            if site.len() == 1 { node.name().to_owned() } else { format!("every {}", node.op.name()) };
        cause.text = format!("in {place}, {}", cause.text);
        Some((fit.score, cause))
    }

    /// The tensors that exist when node `id` runs.
    fn earlier(&self, id: NodeId) -> &[Neighbour] {
        &self.neighbours[..self.values.range(..id).count()]
    }

    fn operands(&self, id: NodeId, values: &BTreeMap<NodeId, ArcArray2<f32>>) -> Operands<'_> {
        let node = &self.stretch.graph.nodes[id];
        let inputs = node.inputs.iter().map(|input| values[input].clone()).collect();
        Operands { op: &node.op, inputs, width: node.width, ..self.subject.operands }
    }

    /// The sample's rows of the stretch's output, with the mistake made in each node of `site`.
    fn replay(&self, site: &[NodeId], mistake: &Mistake, setting: Setting) -> Option<ndarray::Array2<f64>> {
        let (mut values, mut changed) = (self.values.clone(), BTreeSet::new());
        for &id in &self.stretch.nodes {
            let node = &self.stretch.graph.nodes[id];
            if !site.contains(&id) && !node.inputs.iter().any(|input| changed.contains(input)) {
                continue;
            }
            let operands = self.operands(id, &values);
            let mut output = values.get(&id).cloned().unwrap_or_else(|| self.subject.got.clone());
            let mut rows = if self.feeds_history(id) { self.rows.clone() } else { self.sample.clone() };
            let replayable = operands.replayable();
            rows.retain(|row| {
                replayable.binary_search_by_key(&row.index, |row| row.index).is_ok()
                    || self.sample.contains(row)
            });
            rows.retain(|row| self.stretch.in_part.get(&id).is_none_or(|present| !present[row.index]));
            for case in operands.cases(&rows) {
                let rows = case.rows.clone();
                let y = if site.contains(&id) {
                    mistake.run(&Scene::new(case, self.earlier(site[0])), setting)?
                } else {
                    case.replay_fast()
                };
                crate::case::narrow_rows(&y, &rows, &mut output);
            }
            values.insert(id, output);
            changed.insert(id);
        }
        let indices: Vec<usize> = self.sample.iter().map(|row| row.index).collect();
        Some(crate::case::widen_rows(&values[self.stretch.nodes.last()?], &indices))
    }

    fn feeds_history(&self, id: NodeId) -> bool {
        self.stretch.nodes.iter().any(|&later| later > id && self.stretch.graph.nodes[later].op.has_history())
    }
}
