//! Puts an output for a case before the judge.

use layerdiff_core::{Op, Stage};
use layerdiff_judge::{Judge, Observation};
use layerdiff_model::{Block, Graph, Node};
use layerdiff_report::Fault;
use layerdiff_trace::Recorded;
use ndarray::ArcArray2;

use super::Case;

/// What the judge makes of an output.
pub(super) enum Ruling {
    Right,
    Wrong(Box<Fault>),
    /// Some rows have no right answer, as when a weight is NaN.
    Unjudged,
}

impl Case {
    /// `output` has a row for every token.
    pub(super) fn judge(&self, output: &ArcArray2<f32>) -> Ruling {
        let (fault, is_whole) = match self.as_run() {
            Some(run) => {
                let judgement = run.judge_rows(output, &self.judged, None, self.settings.allow);
                let judgement = judgement.expect("a case is valid");
                (
                    judgement.fault,
                    judgement.rows == self.judged.iter().filter(|&&is_judged| is_judged).count(),
                )
            }
            None => self.judge_stretch(output),
        };
        match fault {
            Some(fault) => Ruling::Wrong(Box::new(self.wrong_values(fault))),
            None if is_whole => Ruling::Right,
            None => Ruling::Unjudged,
        }
    }

    /// Judges the stages as a model whose inner tensors were not recorded.
    fn judge_stretch(&self, output: &ArcArray2<f32>) -> (Option<Fault>, bool) {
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
        let nodes = Vec::from_iter(stages.zip(self.widths().unwrap_or_default()).enumerate().map(node));
        let blocks = vec![Block { layer: None, nodes: 0..nodes.len() }];
        let graph = Graph::new(nodes, blocks, 0);

        let recorded = |id: usize, values: &ArcArray2<f32>, present| Recorded {
            name: graph.nodes[id].name().to_owned(),
            precision: self.settings.precision,
            values: values.clone(),
            present,
        };
        let inputs = self.inputs.iter().enumerate();
        let mut seen =
            Vec::from_iter(inputs.map(|(id, x)| Observation::given(recorded(id, x, vec![true; x.nrows()]))));
        seen.resize(graph.nodes.len() - 1, Observation::fused());
        seen.push(recorded(seen.len(), output, self.judged.clone()).into());
        let mut judge = Judge::new(&graph, &self.schedule, self.settings);
        judge.block(&graph.blocks[0], &(0..self.schedule.rows()), &seen);
        let findings = judge.finish();
        let is_whole = findings.gaps.is_empty();
        (findings.faults.into_iter().next(), is_whole)
    }
}
