//! Checks a case that was read from a file, or cut from a larger one.

use std::collections::BTreeMap;

use layerdiff_core::{Append, Op, Stage};

use super::Case;
use crate::executor::appends;

/// The most values in one tensor or state of a case, which keeps a damaged file from exhausting memory.
const MAX_VALUES: usize = 1 << 28;
/// The most multiplications that judging a case may take, which keeps such a file from running for days.
const MAX_WORK: usize = 1 << 38;

/// Whether `rows` of inputs of these `widths` are too much to run through `stages` and judge.
pub(crate) fn is_too_large(stages: &[Stage], widths: &[usize], rows: usize, cached: usize) -> bool {
    let (mut widths, mut work) = (widths.to_vec(), 0_usize);
    for Stage { op, inputs } in stages {
        let width = op.output_width(&Vec::from_iter(inputs.iter().map(|&input| widths[input]))).unwrap_or(0);
        work =
            work.saturating_add(width.saturating_mul(rows - cached).saturating_mul(op.terms_per_value(rows)));
        widths.push(width);
    }
    let values = widths.iter().fold(0_usize, |sum, width| sum.saturating_add(width.saturating_mul(rows)));
    let has_large_state = |Stage { op, .. }: &Stage| op.is_recurrent() && op.state_lengths(0)[0] > MAX_VALUES;
    values > MAX_VALUES || work > MAX_WORK || stages.iter().any(has_large_state)
}

impl Case {
    /// Says why the parts do not fit together. Running and judging a case assume that they do.
    pub(crate) fn validate(&self) -> Result<(), &'static str> {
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
        let is_attention = self.as_run().is_some_and(|run| run.op.cache_width().is_some());
        let is_step = is_attention && steps[0].tokens.len() == self.cached;
        let is_cached_step = is_step && !self.judged[..self.cached].contains(&true);
        require(self.cached == 0 || is_cached_step, "its cached rows are not attention's first step")?;
        let is_large = is_too_large(&self.stages, &widths[..self.inputs.len()], rows, self.cached);
        // The judge keeps a list of the cache's rows for each rollback and fork.
        require(!is_large && self.schedule.shared_positions() <= MAX_VALUES / 8, "it is too large")?;
        let has_several = self.schedule.has_several_sequences();
        require(self.cached == 0 || !has_several, "it has cached rows and several sequences")?;

        for Stage { op, .. } in &self.stages {
            require(!op.has_history() || !self.schedule.has_gaps(), "a step skips positions")?;
            require(!op.is_recurrent() || self.only_goes_on(), "it rolls a recurrent state back")?;
            let end = op.positions().unwrap_or(usize::MAX);
            require(self.schedule.positions() <= end, "a position is past its table")?;
            if let Op::Embed(table) = op {
                let mut tokens = steps.iter().flat_map(|step| &step.tokens);
                require(tokens.all(|&token| (token as usize) < table.rows()), "a token is past its table")?;
            }
        }
        Ok(())
    }

    /// Whether each segment starts a sequence, or goes on from the last token of its slot.
    fn only_goes_on(&self) -> bool {
        let mut ends = BTreeMap::new();
        appends(&self.schedule).into_iter().flatten().all(|append @ Append { slot, from, start, .. }| {
            let end = ends.insert(slot, append.end());
            start == 0 || from.is_none() && end == Some(start)
        })
    }
}
