//! Takes a model's run to the judge batch by batch, for `check` and `verify` alike.

use layerdiff_core::{Op, Schedule};
use layerdiff_judge::{Judge, Observation};
use layerdiff_model::{Block, Graph, NodeId};
use layerdiff_report::{Coverage, Evidence, Gap, LayerError, ModelRun, Prediction};
use layerdiff_trace::logits::{kl_divergence, top_token, top_tokens};
use layerdiff_trace::{Distance, Recorded};
use ndarray::ArcArray2;

use crate::Error;
use crate::executor::Batch;
use crate::weight_format::trial_name;

/// The judge of a run, and the figures that a report shows beside its findings: each layer's error, what the model
/// predicts, and the drift. That is the distance from the [baseline](crate::executor::Executor::baseline), which never
/// decides a verdict.
pub(crate) struct JudgedRun<'a> {
    graph: &'a Graph,
    pub judge: Judge<'a>,
    layers: Vec<LayerError>,
    /// The drift of the latest block's input and output.
    input_drift: Option<f64>,
    drift: Option<f64>,
    /// The same for each token of the output so far.
    drifts: Vec<f32>,
    /// Its `position` is a row of the run until [`JudgedRun::finish`].
    prediction: Option<Prediction>,
}

impl<'a> JudgedRun<'a> {
    pub fn new(graph: &'a Graph, judge: Judge<'a>) -> Self {
        Self {
            graph,
            judge,
            layers: Vec::new(),
            input_drift: None,
            drift: None,
            drifts: Vec::new(),
            prediction: None,
        }
    }

    /// Judges a batch, while `baseline` gives the batch's output in the baseline run, if there is one.
    pub fn add(
        &mut self,
        batch: &Batch,
        observations: &[Observation],
        baseline: impl FnOnce() -> Result<Option<ArcArray2<f32>>, Error> + Send,
    ) -> Result<(), Error> {
        let block = batch.block;
        let (own, baseline) = rayon::join(|| self.judge.block(block, &batch.rows, observations), baseline);
        let baseline = baseline?;
        let baseline = baseline.as_ref();
        let output = observations.last().and_then(Observation::output);
        let name = self.graph.nodes[block.output()].name();
        if batch.rows.start == 0 {
            self.input_drift = self.drift.take();
            self.drifts.clear();
        }
        let compared = output.zip(baseline);
        for row in 0..batch.rows.len() {
            let drift = compared.and_then(|(got, baseline)| drift(got, baseline, row));
            // NaN is the worst of all.
            self.drift = self.drift.into_iter().chain(drift).max_by(f64::total_cmp);
            self.drifts.push(drift.map_or(f32::NAN, |drift| drift.min(f64::INFINITY) as f32));
        }
        if own.is_some() || output.is_some() {
            // The judge gives a block's own error only with its last batch, which replaces the earlier ones' line.
            self.layers.pop_if(|layer| layer.name == name);
            self.layers.push(LayerError {
                name: name.to_owned(),
                failed: own.as_ref().is_some_and(|own| own.failed),
                own: own.as_ref().map(|own| own.relative),
                own_tap: own.as_ref().map(|own| own.tap.clone()),
                own_by_token: own.map(|own| own.by_token).unwrap_or_default(),
                drift_by_token: self.drifts.clone(),
                inherited: self.input_drift,
                drift: self.drift,
            });
        }
        if block.output() == self.graph.output()
            && let Some(mut prediction) = output.and_then(|logits| predict(logits, baseline))
        {
            prediction.position += batch.rows.start;
            let (agreed, all) =
                self.prediction.take().and_then(|earlier| earlier.agreement).unwrap_or_default();
            prediction.agreement = prediction.agreement.map(|later| (agreed + later.0, all + later.1));
            self.prediction = Some(prediction);
        }
        Ok(())
    }

    /// Whether an op of `block`, which is the latest, was found wrong.
    pub fn has_failed(&self, block: &Block) -> bool {
        self.layers
            .last()
            .is_some_and(|layer| layer.failed && layer.name == self.graph.nodes[block.output()].name())
    }

    /// Shows `block`, which is the latest, as wrong for a fault that the judge has not seen.
    pub fn mark_failed(&mut self, block: &Block) {
        let name = self.graph.nodes[block.output()].name().to_owned();
        let layer = self.layers.pop_if(|layer| layer.name == name).unwrap_or(LayerError {
            name,
            failed: true,
            own: None,
            own_tap: None,
            inherited: self.input_drift,
            drift: None,
            own_by_token: Vec::new(),
            drift_by_token: Vec::new(),
        });
        self.layers.push(LayerError { failed: true, ..layer });
    }

    /// Adds the judge's findings to `evidence`, and gives the figures.
    pub fn finish(mut self, evidence: &mut Evidence, schedule: &Schedule) -> ModelRun {
        let findings = self.judge.finish();
        evidence.judged += findings.judged;
        evidence.faults.extend(findings.faults);
        evidence.gaps.extend(findings.gaps);
        evidence.warnings.extend(findings.warnings);
        let mut ops = findings.nodes.iter().chain(&findings.unrecorded).map(|&id| &self.graph.nodes[id].op);
        if findings.steps.iter().all(|&step| schedule.steps[step].end() == 1)
            && ops.any(Op::depends_on_position)
        {
            let reason = "only position 0 was judged, where RoPE and attention's scores change nothing; use more tokens";
            evidence.gaps.push(Gap::new(reason));
        }
        let judged_nodes = Vec::from_iter(findings.nodes);
        cover_nodes(&mut evidence.coverage, self.graph, judged_nodes.iter().copied());
        evidence
            .coverage
            .ops
            .extend(findings.unrecorded.iter().map(|&id| trial_name(&self.graph.nodes[id].op)));
        (evidence.coverage.steps, evidence.coverage.all_steps) = (findings.steps, Some(schedule.steps.len()));
        if let Some(prediction) = &mut self.prediction {
            let mut positions = schedule.steps.iter().flat_map(|step| step.positions());
            prediction.position = positions.nth(prediction.position).unwrap_or_default();
        }
        ModelRun { layers: self.layers, prediction: self.prediction, judged_nodes, ..ModelRun::default() }
    }
}

fn recorded_rows(recorded: &Recorded) -> impl DoubleEndedIterator<Item = usize> {
    (0..recorded.present.len()).filter(|&row| recorded.present[row])
}

/// The relative RMS difference on one token, if that was recorded.
fn drift(got: &Recorded, baseline: &ArcArray2<f32>, row: usize) -> Option<f64> {
    got.present[row].then(|| Distance::between(got.values.row(row), baseline.row(row)).relative())
}

fn predict(logits: &Recorded, baseline: Option<&ArcArray2<f32>>) -> Option<Prediction> {
    let last = recorded_rows(logits).next_back()?;
    let reference_top = baseline.map(|all| top_tokens(all.row(last))).unwrap_or_default();
    let top = top_tokens(logits.values.row(last));
    let kl = |baseline: &ArcArray2<f32>| kl_divergence(baseline.row(last), logits.values.row(last));
    let agreement = |baseline: &ArcArray2<f32>| {
        let agrees = |&row: &usize| top_token(logits.values.row(row)) == top_token(baseline.row(row));
        (recorded_rows(logits).filter(agrees).count(), recorded_rows(logits).count())
    };
    Some(Prediction {
        position: last,
        margin: top[0].logit - top.get(1).unwrap_or(&top[0]).logit,
        top,
        reference: reference_top.first().cloned(),
        reference_top,
        kl: baseline.map(kl),
        agreement: baseline.map(agreement),
    })
}

/// Adds the layers and the kinds of op of some nodes.
pub(crate) fn cover_nodes(coverage: &mut Coverage, graph: &Graph, nodes: impl IntoIterator<Item = NodeId>) {
    coverage.all_layers = Some(graph.layers());
    for id in nodes {
        let block = graph.blocks.partition_point(|block| block.nodes.end <= id);
        coverage.layers.extend(graph.blocks[block].layer);
        coverage.ops.insert(trial_name(&graph.nodes[id].op));
    }
}
