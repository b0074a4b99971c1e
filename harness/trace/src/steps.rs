//! A trace's tokens and positions, as a schedule.

use std::collections::BTreeMap;

use layerdiff_core::{Schedule, Step};
use layerdiff_model::StoredTensor;

use crate::integers::integers;
use crate::{MAX_REVISITED, MAX_TOKENS, TraceProblem};

pub(crate) fn take_schedule(tensors: &mut BTreeMap<String, StoredTensor>) -> Result<Schedule, TraceProblem> {
    let mut schedule = Schedule::default();
    for step in 0.. {
        let key = format!("{step}/tokens");
        let Some(tokens) = tensors.remove(&key) else { break };
        let tokens = integers(&key, &tokens)?;
        let key = format!("{step}/positions");
        let Some(positions) = tensors.remove(&key) else {
            schedule.push(&tokens);
            continue;
        };
        let positions = integers(&key, &positions)?;
        let step = Step { start: positions[0] as usize, tokens };
        if !step.positions().eq(positions.iter().map(|&position| position as usize)) {
            return Err(TraceProblem::Positions { key, tokens: step.tokens.len() });
        }
        schedule.steps.push(step);
    }
    let rows = schedule.rows();
    let rollbacks = schedule.steps.windows(2).filter(|pair| pair[1].start < pair[0].positions().end);
    if schedule.steps.is_empty() {
        Err(TraceProblem::NoTokens(0))
    } else if rows > MAX_TOKENS {
        Err(TraceProblem::TooManyTokens)
    } else if rollbacks.map(|pair| pair[1].start.min(rows)).sum::<usize>() > MAX_REVISITED {
        Err(TraceProblem::TooManyRollbacks)
    } else {
        Ok(schedule)
    }
}
