//! One op on its own, outside any model.

use layerdiff_core::{Allow, Op, Precision, Schedule, Timeline};
use layerdiff_report::Fault;
use ndarray::{ArcArray2, Array2};

use crate::belief::Inherited;
use crate::case::Operands;
use crate::examine::Subject;
use crate::mistakes::{Mistake, Neighbour, Scene};
use crate::verdict::Bench;

/// An op with its inputs over the steps of a run.
#[derive(Clone, Copy, Debug)]
pub struct OpRun<'a> {
    /// What is computed.
    pub op: &'a Op,
    /// The tokens and their steps.
    pub schedule: &'a Schedule,
    /// One row for each token of each step.
    pub inputs: &'a [ArcArray2<f32>],
    /// The type of the activations.
    pub precision: Precision,
}

/// Operands that do not belong together, or that leave rows with no right answer.
#[derive(Debug, thiserror::Error)]
#[error("{op}: {problem}")]
pub struct UnfitOperands {
    op: &'static str,
    problem: &'static str,
}

/// What [`OpRun::judge_rows`] found.
#[derive(Clone, Debug)]
pub struct Judgement {
    /// What is wrong, if anything is.
    pub fault: Option<Fault>,
    /// Rows judged.
    pub rows: usize,
    /// Steps that have any of them.
    pub steps: usize,
}

impl OpRun<'_> {
    /// The fault in `output`, if it is not what the op gives.
    pub fn judge(&self, output: &ArcArray2<f32>, allow: Allow) -> Result<Option<Fault>, UnfitOperands> {
        let Judgement { fault, rows, .. } =
            self.judge_rows(output, &vec![true; output.nrows()], None, allow)?;
        if fault.is_none() && rows < output.nrows() {
            return Err(self.unfit(
                "some rows cannot be judged; give finite inputs, and attention every earlier position",
            ));
        }
        Ok(fault)
    }

    /// Judges the rows of `output` that are `present` and whose inputs are finite.
    ///
    /// `noise` is a variance for each element, from roundings that the engine does around the op.
    pub fn judge_rows(
        &self,
        output: &ArcArray2<f32>,
        present: &[bool],
        noise: Option<Array2<f32>>,
        allow: Allow,
    ) -> Result<Judgement, UnfitOperands> {
        let timeline = Timeline::new(self.schedule);
        let operands = self.operands(&timeline, allow)?;
        let shape = (timeline.rows.len(), operands.width);
        if output.dim() != shape || present.len() != shape.0 || noise.iter().any(|noise| noise.dim() != shape)
        {
            return Err(self.unfit("the output's shape does not fit the inputs"));
        }
        let mut rows = operands.replayable();
        rows.retain(|row| present[row.index]);
        let subject =
            Subject { rows, operands, got: output.clone(), inherited: noise.map(Inherited::independent) };
        let examination = subject.examine();
        let fault = Bench::default().fault(self.op.name(), &subject, &examination, &[], None);
        Ok(Judgement { fault, rows: examination.tally.rows.len(), steps: examination.tally.steps().count() })
    }

    /// What an engine that makes `mistake` would give, or `None` if that changes nothing here.
    pub fn with_mistake(&self, mistake: &Mistake, neighbours: &[Neighbour]) -> Option<Array2<f32>> {
        let timeline = Timeline::new(self.schedule);
        let operands = self.operands(&timeline, Allow::default()).ok()?;
        let precision = self.op.output_precision(self.precision);
        let (mut setting, mut applies, mut changes) = (None, true, false);
        let output = operands.assemble(&operands.replayable(), |case| {
            let scene = Scene::new(case, neighbours);
            setting = setting.or_else(|| mistake.guesses(&scene).first().copied());
            let wrong = setting.and_then(|setting| mistake.run(&scene, setting));
            let differs = |(&wrong, &right): (&f64, &f64)| {
                precision.round(wrong as f32) != precision.round(right as f32)
            };
            applies &= wrong.is_some();
            changes |= wrong.as_ref().is_some_and(|wrong| wrong.iter().zip(scene.right()).any(differs));
            wrong.unwrap_or_default()
        });
        (applies && changes).then(|| output.mapv_into(|y| precision.round(y)))
    }

    fn operands<'t>(&'t self, timeline: &'t Timeline, allow: Allow) -> Result<Operands<'t>, UnfitOperands> {
        let widths: Vec<usize> = self.inputs.iter().map(|input| input.ncols()).collect();
        let width =
            self.op.output_width(&widths).ok_or(self.unfit("the inputs' widths do not fit the op"))?;
        if self.inputs.iter().any(|input| input.nrows() != timeline.rows.len()) {
            return Err(self.unfit("each input needs one row a token"));
        }
        if let Op::Embed(table) = self.op
            && timeline.rows.iter().any(|row| row.token as usize >= table.rows())
        {
            return Err(self.unfit("a token is past the end of the table"));
        }
        Ok(Operands {
            op: self.op,
            inputs: self.inputs.to_vec(),
            width,
            timeline,
            precision: self.precision,
            by_step: &[],
            allow,
        })
    }

    fn unfit(&self, problem: &'static str) -> UnfitOperands {
        UnfitOperands { op: self.op.name(), problem }
    }
}
