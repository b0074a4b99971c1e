//! One op with all of its operands: what the suite runs, what a failure is saved as, and what is replayed.

mod cut;
mod fields;
mod file;
mod flaw;
mod memory;
mod ops;
mod test;
mod weights;

use std::fmt;

use layerdiff_core::{Matmul, Op, Precision, Schedule, Stage};
use layerdiff_judge::{Allow, Judge, Observation, OpRun, Settings};
use layerdiff_model::{Block, Graph, Node};
use layerdiff_trace::Recorded;
use ndarray::ArcArray2;

pub(crate) use file::{EXTENSION, read_output};
pub use flaw::OpFault;
pub(crate) use test::{Rigour, Tested};
pub(crate) use weights::guarded;

use crate::wording::{count, grouped};

/// The most values in one tensor or state of a case, which keeps a damaged file from exhausting memory.
const MOST_VALUES: usize = 1 << 28;
/// The most multiplications that judging a case may take, which keeps such a file from running for days.
const MOST_WORK: usize = 1 << 38;

/// An op, or a run of ops, with its weights and inputs.
#[derive(Clone, Debug)]
pub struct Case {
    /// The trial or the tap that it comes from.
    pub(crate) name: String,
    pub(crate) stages: Vec<Stage>,
    pub(crate) schedule: Schedule,
    pub(crate) inputs: Vec<ArcArray2<f32>>,
    pub(crate) settings: Settings,
    /// Leading rows, a step of their own, that are put in attention's caches and not computed.
    pub(crate) cached: usize,
    /// The rows that have a right answer.
    pub(crate) judged: Vec<bool>,
    pub(crate) found: Option<Found>,
}

/// The failure that a case was saved for.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub engine: String,
    /// What was wrong, in words.
    pub problem: String,
    /// The wrong output. A write out of bounds leaves none.
    pub output: Option<ArcArray2<f32>>,
}

/// What the judge makes of an output.
pub(crate) enum Ruling {
    Right,
    Wrong(Box<OpFault>),
    /// Some rows have no right answer, as when a weight is NaN.
    Unjudged,
}

impl Case {
    /// The op and its inputs, unless this is a run of several ops. [`run_op`](crate::run_op) runs it.
    pub fn as_run(&self) -> Option<OpRun<'_>> {
        let [Stage { op, .. }] = &self.stages[..] else { return None };
        Some(OpRun { op, schedule: &self.schedule, inputs: &self.inputs, precision: self.settings.precision })
    }

    /// Such as `matmul`, or `rms_norm+matmul` for a run of ops.
    pub(crate) fn op_name(&self) -> String {
        Vec::from_iter(self.stages.iter().map(|stage| stage.op.name())).join("+")
    }

    pub(crate) fn last_op(&self) -> &Op {
        &self.stages[self.stages.len() - 1].op
    }

    /// The widths of the inputs, and then of each stage's output.
    fn widths(&self) -> Option<Vec<usize>> {
        let mut widths = Vec::from_iter(self.inputs.iter().map(|input| input.ncols()));
        for Stage { op, inputs } in &self.stages {
            let taken = inputs.iter().map(|&input| widths.get(input).copied()).collect::<Option<Vec<_>>>()?;
            widths.push(op.output_width(&taken)?);
        }
        Some(widths)
    }

    /// Values in a row of the output.
    pub(crate) fn width(&self) -> usize {
        self.widths().and_then(|mut widths| widths.pop()).expect("a case is valid")
    }

    /// Says why the parts do not fit together. Everything else here relies on it.
    fn validate(&self) -> Result<(), &'static str> {
        let require = |holds: bool, problem| if holds { Ok(()) } else { Err(problem) };
        let (rows, steps) = (self.schedule.rows(), &self.schedule.steps);
        let widths =
            self.widths().filter(|_| !self.stages.is_empty()).ok_or("its inputs do not fit its op")?;
        let is_in_order = |stage: &Stage| stage.inputs.iter().copied().eq(0..self.inputs.len());
        require(self.stages.len() > 1 || is_in_order(&self.stages[0]), "its inputs do not fit its op")?;
        require(steps.iter().all(|step| !step.tokens.is_empty()), "a step is empty")?;
        require(u32::try_from(self.schedule.positions()).is_ok(), "a position is too large")?;
        let lengths = self.inputs.iter().map(|input| input.nrows()).chain([self.judged.len()]);
        require(lengths.into_iter().all(|length| length == rows), "its tensors differ in rows")?;
        require(self.judged.contains(&true), "it has no row to judge")?;
        let is_attention = matches!(self.as_run(), Some(OpRun { op: Op::Attention(_), .. }));
        let is_step = is_attention && steps[0].tokens.len() == self.cached;
        let is_unjudged = || !self.judged[..self.cached].contains(&true);
        require(
            self.cached == 0 || is_step && is_unjudged(),
            "its cached rows are not attention's first step",
        )?;
        let values = widths.iter().fold(0_usize, |sum, width| sum.saturating_add(width.saturating_mul(rows)));
        // The judge keeps a list of the cache's rows for each rollback.
        let histories = rows.saturating_mul(self.schedule.joined().steps.len());
        require(values <= MOST_VALUES && histories <= MOST_VALUES / 8, "it is too large")?;

        let mut work = 0_usize;
        for (Stage { op, .. }, width) in self.stages.iter().zip(&widths[self.inputs.len()..]) {
            require(!op.has_history() || !self.schedule.has_gaps(), "a step skips positions")?;
            let follows =
                |pair: &[layerdiff_core::Step]| [0, pair[0].positions().end].contains(&pair[1].start);
            require(!op.is_recurrent() || steps.windows(2).all(follows), "it rolls a recurrent state back")?;
            let terms = match op {
                Op::Embed(table) => {
                    let mut tokens = steps.iter().flat_map(|step| &step.tokens);
                    require(
                        tokens.all(|&token| (token as usize) < table.rows()),
                        "a token is past its table",
                    )?;
                    1
                }
                Op::Matmul(op) => op.weight.columns(),
                Op::ExpertMatmul(experts) => experts[0].columns(),
                Op::Attention(_) => rows,
                Op::Conv(op) => op.taps,
                Op::GatedDelta(op) => rows.saturating_add(op.key_dim),
                _ => 1,
            };
            let state = if op.is_recurrent() { op.state_lengths(0)[0] } else { 0 };
            work = work.saturating_add((width * (rows - self.cached)).saturating_mul(terms));
            require(work <= MOST_WORK && state <= MOST_VALUES, "it is too large")?;
        }
        Ok(())
    }

    /// `output` has a row for every token.
    pub(crate) fn judge(&self, output: &ArcArray2<f32>) -> Ruling {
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
            Some(fault) => Ruling::Wrong(Box::new(OpFault::of_values(self, fault))),
            None if is_whole => Ruling::Right,
            None => Ruling::Unjudged,
        }
    }

    /// Judges the stages as a model whose inner tensors were not recorded.
    fn judge_stretch(&self, output: &ArcArray2<f32>) -> (Option<layerdiff_judge::Fault>, bool) {
        let given = self.inputs.iter().map(|_| Stage { op: Op::Scale(1.0), inputs: Vec::new() });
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
        let graph = Graph { nodes, blocks, vocabulary: 0 };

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
        let mut judge = Judge::new(&graph, &self.schedule, self.settings, None);
        judge.block(&graph.blocks[0], &(0..self.schedule.rows()), &seen);
        let findings = judge.finish();
        let is_whole = findings.unjudged.is_empty() && findings.inconclusive.is_none();
        (findings.faults.into_iter().next(), is_whole)
    }

    /// This case, also allowing `more`.
    pub(crate) fn allowing(mut self, more: Allow) -> Self {
        self.settings.allow = self.settings.allow.iter().chain(more.iter()).collect();
        self
    }

    pub(crate) fn precision(&self) -> Precision {
        self.settings.precision
    }
}

/// Such as `matmul in f16, 10 tokens of 544 in 2 steps, 35 by 544 weights (Q4_0)`.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = &self.schedule.steps[usize::from(self.cached > 0)..];
        let tokens = count(self.schedule.rows() - self.cached, "token");
        write!(f, "{} in {}, {tokens}", self.op_name(), self.precision())?;
        self.inputs.first().iter().try_for_each(|x| write!(f, " of {}", count(x.ncols(), "value")))?;
        if steps.len() > 1 {
            write!(f, " in {} steps", steps.len())?;
        }
        if steps[0].start > 0 {
            write!(f, " from position {}", grouped(steps[0].start))?;
        }
        match self
            .stages
            .iter()
            .map(|stage| &stage.op)
            .find(|op| matches!(op, Op::Matmul(_)))
            .unwrap_or(self.last_op())
        {
            Op::Embed(weight) | Op::Matmul(Matmul { weight, .. }) => {
                write!(
                    f,
                    ", {} by {} weights ({:?})",
                    grouped(weight.rows()),
                    grouped(weight.columns()),
                    weight.format()
                )
            }
            Op::ExpertMatmul(all) => {
                write!(
                    f,
                    ", {} of {} by {} ({:?})",
                    count(all.len(), "expert"),
                    all[0].rows(),
                    all[0].columns(),
                    all[0].format()
                )
            }
            Op::RmsNorm(op) => write!(f, ", in runs of {}, eps {:e}", op.weight.len(), op.eps),
            Op::Rope(op) => {
                write!(f, ", {} of each {} rotated, theta {}", op.rotary_dim, op.head_dim, op.theta)
            }
            Op::Attention(op) => {
                write!(f, ", {} query and {} KV heads of {}", op.heads, op.kv_heads, op.head_dim)?;
                op.window.iter().try_for_each(|window| write!(f, ", window {window}"))?;
                op.soft_cap.iter().try_for_each(|cap| write!(f, ", soft cap {cap}"))
            }
            Op::TopK(chosen) => write!(f, ", choosing {chosen}"),
            Op::Conv(op) => write!(f, ", {} taps", op.taps),
            Op::GatedDelta(op) => {
                write!(f, ", {} of {} by {}", count(op.heads(), "head"), op.value_dim, op.key_dim)
            }
            _ => Ok(()),
        }
    }
}
