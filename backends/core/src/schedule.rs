//! Which tokens an engine is fed, and in which steps.

use std::ops::Range;

/// Tokens at consecutive positions that an engine computes at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// The first token's position. One that an earlier step has passed is a rollback.
    pub start: usize,
}

impl Step {
    /// The tokens' positions.
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }
}

/// The steps of a run. A tensor of the run has one row for each token of each step, in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// The steps, in the order in which they run.
    pub steps: Vec<Step>,
}

impl Schedule {
    /// Steps that follow each other from position 0.
    pub fn consecutive<'a>(steps: impl IntoIterator<Item = &'a [u32]>) -> Self {
        let mut schedule = Self::default();
        steps.into_iter().for_each(|tokens| schedule.push(tokens));
        schedule
    }

    /// Adds a step that starts where the last one ends.
    pub fn push(&mut self, tokens: &[u32]) {
        let start = self.steps.last().map_or(0, |step| step.positions().end);
        self.steps.push(Step { tokens: tokens.to_vec(), start });
    }

    /// Tokens in all steps.
    pub fn rows(&self) -> usize {
        self.steps.iter().map(|step| step.tokens.len()).sum()
    }

    /// One past the highest position.
    pub fn positions(&self) -> usize {
        self.steps.iter().map(|step| step.positions().end).max().unwrap_or(0)
    }

    /// Whether a step starts past the positions that earlier steps have filled.
    pub fn has_gaps(&self) -> bool {
        let filled = [0].into_iter().chain(self.steps.iter().map(|step| step.positions().end));
        self.steps.iter().zip(filled).any(|(step, filled)| step.start > filled)
    }

    /// Each step with its rows.
    pub fn spans(&self) -> impl Iterator<Item = (&Step, Range<usize>)> {
        self.steps.iter().scan(0, |row, step| {
            let first = *row;
            *row += step.tokens.len();
            Some((step, first..*row))
        })
    }

    /// The same rows in as few steps as possible: a new one starts only where the positions jump.
    pub fn joined(&self) -> Self {
        let mut steps: Vec<Step> = Vec::new();
        for step in &self.steps {
            match steps.last_mut() {
                Some(last) if last.positions().end == step.start => last.tokens.extend(&step.tokens),
                _ => steps.push(step.clone()),
            }
        }
        Self { steps }
    }
}
