//! Judges one output of a case.

use layerdiff_core::{Op, Stage};
use layerdiff_judge::{Judge, Observation, PlainRows, Settings};
use layerdiff_model::{Block, Graph, Node};
use layerdiff_report::{Cause, Fault};
use layerdiff_trace::Recorded;
use ndarray::ArcArray2;

use super::Case;

/// Fewer output values than this fit too many mistakes to name one.
const MIN_VALUES_FOR_CAUSE: usize = 8;

/// What came of testing a case.
pub(crate) enum CaseResult {
    /// The backend has no kernel for it.
    Unsupported,
    /// Some rows have no right answer, as when a weight is NaN.
    Unjudged,
    Passed {
        output: ArcArray2<f32>,
        /// Something odd that is no fault.
        note: Option<&'static str>,
    },
    Failed {
        fault: Box<Fault>,
        /// The output, if that shows the fault.
        output: Option<ArcArray2<f32>>,
    },
}

impl Case {
    /// `output` has a row for every token.
    pub(crate) fn judge(&self, output: &ArcArray2<f32>) -> CaseResult {
        let (fault, is_whole) = match self.as_run() {
            Some(run) => {
                let judgement = run.judge_rows(output, &self.judged, None, self.allow, PlainRows::All);
                let judgement = judgement.expect("a case is valid");
                let rows = self.judged.iter().filter(|&&is_judged| is_judged).count();
                (judgement.fault, judgement.rows == rows)
            }
            None => self.judge_stages(output),
        };
        match fault {
            Some(Fault { step, position, steps, worst, pattern, mut causes, .. }) => {
                if self.output_values() < MIN_VALUES_FOR_CAUSE {
                    causes.clear();
                }
                let fault = Fault { step, position, steps, worst, ..self.fault(causes, pattern) };
                CaseResult::Failed { fault: Box::new(fault), output: Some(output.clone()) }
            }
            None if is_whole => CaseResult::Passed { output: output.clone(), note: None },
            None => CaseResult::Unjudged,
        }
    }

    /// A fault of this case as a whole, which names no element of the output.
    pub(super) fn fault(&self, causes: Vec<Cause>, pattern: String) -> Fault {
        Fault {
            tap: self.name.clone(),
            op: self.op_name(),
            precision: self.precision,
            found_in: Some(self.to_string()),
            position: self.schedule.steps[0].start,
            pattern,
            causes,
            ..Fault::default()
        }
    }

    /// Judges the stages as a model whose inner tensors were not recorded. Also says whether all was judged.
    fn judge_stages(&self, output: &ArcArray2<f32>) -> (Option<Fault>, bool) {
        let given =
            self.inputs.iter().map(|x| Stage { op: Op::Input { width: x.ncols() }, inputs: Vec::new() });
        let node = |(id, (Stage { op, inputs }, width)): (usize, (Stage, usize))| {
            let name = match id.checked_sub(self.inputs.len()) {
                Some(stage) => format!("{} (stage {stage})", op.name()),
                None => format!("input.{id}"),
            };
            Node { op, inputs, width, names: vec![name], fed: Vec::new() }
        };
        let stages = given.chain(self.stages.iter().cloned());
        let nodes = Vec::from_iter(stages.zip(self.widths().expect("a case is valid")).enumerate().map(node));
        let blocks = vec![Block { layer: None, nodes: 0..nodes.len() }];
        let graph = Graph::new(nodes, blocks, 0);

        let recorded = |id: usize, values: &ArcArray2<f32>, present| Recorded {
            name: graph.nodes[id].name().to_owned(),
            precision: self.precision,
            values: values.clone(),
            present,
        };
        let inputs = self.inputs.iter().enumerate();
        let mut seen =
            Vec::from_iter(inputs.map(|(id, x)| Observation::given(recorded(id, x, vec![true; x.nrows()]))));
        seen.resize(graph.nodes.len() - 1, Observation::fused());
        seen.push(recorded(seen.len(), output, self.judged.clone()).into());
        let settings = Settings { precision: self.precision, allow: self.allow };
        let mut judge = Judge::new(&graph, &self.schedule, settings).plain_rows(PlainRows::All);
        judge.block(&graph.blocks[0], &(0..self.schedule.rows()), &seen);
        let findings = judge.finish();
        let is_whole = findings.gaps.is_empty();
        (findings.faults.into_iter().next(), is_whole)
    }
}
