//! One op on its own, outside any model.

use layerdiff_core::{Allow, Op, Precision, Schedule, Timeline};
use layerdiff_report::{Fault, Observed};
use ndarray::{ArcArray2, Array2};

use crate::arrays::standard;
use crate::diagnose::Diagnoser;
use crate::measure::{self, Measurer};
use crate::ops::{self, Mistake, Neighbour};
use crate::replay::{ObservedOp, Operands, PlainRows};

/// An op with its inputs over the steps of a run.
#[derive(Clone, Copy, Debug)]
pub struct OpRun<'a> {
    /// What is computed.
    pub op: &'a Op,
    /// The tokens and their steps.
    pub schedule: &'a Schedule,
    /// One row for each token of each step. These and the output may have any memory layout.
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
}

impl OpRun<'_> {
    /// The fault in `output`, if it is not what the op gives.
    pub fn judge(&self, output: &ArcArray2<f32>, allow: Allow) -> Result<Option<Fault>, UnfitOperands> {
        let Judgement { fault, rows } =
            self.judge_rows(output, &vec![true; output.nrows()], allow, PlainRows::Sample)?;
        if fault.is_none() && rows < output.nrows() {
            return Err(self.unfit(
                "some rows cannot be judged; give finite inputs, and attention every earlier position",
            ));
        }
        Ok(fault)
    }

    /// Judges the rows of `output` that are `present` and whose inputs are finite.
    pub fn judge_rows(
        &self,
        output: &ArcArray2<f32>,
        present: &[bool],
        allow: Allow,
        plain: PlainRows,
    ) -> Result<Judgement, UnfitOperands> {
        let timeline = Timeline::new(self.schedule);
        let operands = self.operands(&timeline, allow)?;
        let shape = (timeline.rows.len(), operands.width);
        if output.dim() != shape || present.len() != shape.0 {
            return Err(self.unfit("the output's shape does not fit the inputs"));
        }
        let observed = ObservedOp::new(operands, output, |row| present[row.index]);
        let assessment = observed.assess(plain);
        let mut fault = Diagnoser::default().fault(self.op.name(), &assessment, &[]);
        fault.iter_mut().for_each(|fault| Measurer::default().observe(fault, &assessment, None, &[]));
        Ok(Judgement { fault, rows: assessment.tally.rows.len() })
    }

    /// What is wrong with the weights of a matmul kernel that gave `output`, whose rows are judged where `present`.
    ///
    /// Row `k` of `unit_results` is the kernel's result for an input that is 1 in column `k` and 0 elsewhere, in a step
    /// as wide as the first wrong one. This is `None` unless the weights that those show reproduce `output`.
    pub fn used_weights(
        &self,
        output: &ArcArray2<f32>,
        present: &[bool],
        allow: Allow,
        unit_results: &Array2<f32>,
    ) -> Option<Observed> {
        let timeline = Timeline::new(self.schedule);
        let operands = self.operands(&timeline, allow).ok()?;
        (output.dim() == (timeline.rows.len(), operands.width) && present.len() == output.nrows())
            .then_some(())?;
        let observed = ObservedOp::new(operands, output, |row| present[row.index]);
        measure::used_weights(&observed.assess(PlainRows::OnlyFailures), unit_results)
    }

    /// What an engine that makes `mistake` would give, or `None` if that changes nothing here.
    pub fn with_mistake(&self, mistake: &Mistake, neighbours: &[Neighbour]) -> Option<Array2<f32>> {
        let timeline = Timeline::new(self.schedule);
        let operands = self.operands(&timeline, Allow::default()).ok()?;
        let precision = self.op.output_precision(self.precision);
        let (mut guess, mut applies, mut changes) = (None, true, false);
        let output = operands.assemble(&operands.replayable(), |piece| {
            let site = ops::site(piece, neighbours);
            guess = guess.or_else(|| (mistake.guesses)(&site).first().copied());
            let wrong = guess.and_then(|guess| (mistake.run)(&site, guess));
            let differs = |(&wrong, &right): (&f64, &f64)| {
                precision.round(wrong as f32) != precision.round(right as f32)
            };
            applies &= wrong.is_some();
            changes |= wrong.as_ref().is_some_and(|wrong| wrong.iter().zip(site.right()).any(differs));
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
        if self.op.positions().is_some_and(|end| self.schedule.positions() > end) {
            return Err(self.unfit("a position is past the end of the table"));
        }
        let (Self { op, precision, .. }, inputs) = (*self, self.inputs.iter().map(standard).collect());
        Ok(Operands { op, inputs, width, timeline, precision, by_step: &[], allow })
    }

    fn unfit(&self, problem: &'static str) -> UnfitOperands {
        UnfitOperands { op: self.op.name(), problem }
    }
}
