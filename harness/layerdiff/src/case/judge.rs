//! Judges one output of a case.

use layerdiff_core::{BackendError, Fused, Op, Stage};
use layerdiff_judge::{Judge, Observation, PlainRows, Settings};
use layerdiff_model::{Block, Graph, Node};
use layerdiff_report::{Cause, Fault};
use layerdiff_trace::Recorded;
use ndarray::{ArcArray2, s};

use super::Case;

/// Fewer output values than this fit too many mistakes to name one.
const MIN_VALUES_FOR_CAUSE: usize = 8;

/// What came of testing a case.
pub(crate) type CaseResult = Result<Passed, NotPassed>;

/// A right output.
pub(crate) struct Passed {
    pub output: ArcArray2<f32>,
    /// Something odd that is no fault.
    pub note: Option<&'static str>,
    /// Whether the backend declined some of the steps.
    pub is_partial: bool,
}

/// Why a case did not pass.
pub(crate) enum NotPassed {
    /// The backend gave no output. That may only be because it has no kernel for the case.
    Backend(BackendError),
    /// Some rows have no right answer, as when a weight is NaN.
    Unjudged,
    /// With the output, if that shows the fault.
    Failed(Box<Fault>, Option<ArcArray2<f32>>),
}

/// Says in a `fault` of [`Fused::AddNorm`] which `result` is wrong: 0 is the sum, and 1 its norm.
pub(crate) fn name_wrong_result(fault: &mut Fault, result: usize) {
    let wrong =
        ["the fused kernel's sum is wrong", "the fused kernel's norm is wrong, and its sum is right"][result];
    fault.pattern =
        if fault.pattern.is_empty() { wrong.to_owned() } else { format!("{wrong}; {}", fault.pattern) };
}

impl Case {
    /// `output` has a row for every token.
    pub(crate) fn judge(&self, output: &ArcArray2<f32>) -> CaseResult {
        let (fault, is_whole) = match self.as_run() {
            Some(run) => {
                let judgement = run.judge_rows(output, &self.judged, self.allow, PlainRows::All);
                let judgement = judgement.expect("a case is valid");
                let rows = self.judged.iter().filter(|&&is_judged| is_judged).count();
                (judgement.fault, judgement.rows == rows)
            }
            None => self.judge_stages(output),
        };
        match fault {
            Some(Fault {
                step,
                sequence,
                position,
                steps,
                worst,
                error,
                pattern,
                mut causes,
                observed,
                ..
            }) => {
                causes.retain(|_| self.output_values() >= MIN_VALUES_FOR_CAUSE);
                let fault = Fault {
                    step,
                    sequence,
                    position,
                    steps,
                    worst,
                    error,
                    pattern,
                    causes,
                    observed,
                    ..self.blank_fault()
                };
                Err(NotPassed::Failed(Box::new(fault), Some(output.clone())))
            }
            None if is_whole => Ok(Passed { output: output.clone(), note: None, is_partial: false }),
            None => Err(NotPassed::Unjudged),
        }
    }

    /// A fault that the output does not show, with the `id` and `text` of its cause.
    pub(super) fn failure(&self, id: &str, text: &str, pattern: String) -> NotPassed {
        let fault = Fault { pattern, causes: vec![Cause::new(id, text)], ..self.blank_fault() };
        NotPassed::Failed(Box::new(fault), None)
    }

    /// A fault of this case that does not yet say what is wrong.
    fn blank_fault(&self) -> Fault {
        let (tap, op, found_in) = (self.name.clone(), self.op_name(), Some(self.to_string()));
        let position = self.schedule.steps[0].start();
        Fault { tap, op, precision: self.precision, found_in, position, ..Fault::default() }
    }

    /// Judges the stages as a model whose inner tensors were not recorded. Also says whether all was judged.
    ///
    /// An add with its norm shows both results, so each of those is judged as an op of its own.
    fn judge_stages(&self, output: &ArcArray2<f32>) -> (Option<Fault>, bool) {
        let (mut own, is_add_norm) =
            (self.stages.clone(), matches!(Fused::of(&self.stages), Some(Fused::AddNorm(_))));
        if is_add_norm {
            own.pop();
            // The known mistakes of an add take its first input for the residual.
            own[0].inputs.reverse();
        }
        let given =
            self.inputs.iter().map(|x| Stage { op: Op::Input { width: x.ncols() }, inputs: Vec::new() });
        let node = |(id, (Stage { op, inputs }, width)): (usize, (Stage, usize))| {
            let name = match id.checked_sub(self.inputs.len()) {
                Some(stage) => format!("{} (stage {stage})", op.name()),
                None if is_add_norm => ["x", "the residual"][id].to_owned(),
                None => format!("input.{id}"),
            };
            Node { op, inputs, width, names: vec![name], fed: Vec::new() }
        };
        let stages = given.chain(own);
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
        let results = if is_add_norm { 2 } else { 1 };
        let width = output.ncols() / results;
        seen.resize(graph.nodes.len() - results, Observation::fused());
        for first in (0..results).map(|result| result * width) {
            let values = output.slice(s![.., first..first + width]).to_shared();
            seen.push(recorded(seen.len(), &values, self.judged.clone()).into());
        }
        let settings = Settings { precision: self.precision, allow: self.allow };
        let mut judge = Judge::new(&graph, &self.schedule, settings).plain_rows(PlainRows::All);
        judge.block(&graph.blocks[0], &(0..self.schedule.rows()), &seen);
        let findings = judge.finish();
        let is_whole = findings.gaps.is_empty();
        let mut fault = findings.faults.into_iter().next();
        if let Some(fault) = fault.as_mut().filter(|_| is_add_norm) {
            name_wrong_result(fault, usize::from(fault.tap == graph.nodes[graph.output()].name()));
        }
        (fault, is_whole)
    }
}
