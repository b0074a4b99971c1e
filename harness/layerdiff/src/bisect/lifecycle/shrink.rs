//! Fresh engines run fewer and fewer set-up steps, to find those that break the probe.

use layerdiff_report::{BisectStage, Cause};

use super::{FailedProbe, START, SetUpSweep, act};
use crate::bisect::case_diff::CaseDiff;
use crate::bisect::explain::not_repeatable;
use crate::engine::Session;
use crate::{Engine, Error};

/// What else happens between the steps of a retry and its probe.
#[derive(Clone, Copy, Default)]
struct Retry {
    probes_between: bool,
    resets: bool,
}

impl<E: Engine> SetUpSweep<'_, E> {
    /// The probe of a fresh engine after the `chosen` steps, unless it is not ready then.
    fn retry(&mut self, chosen: &[usize], retry: Retry) -> Result<Option<CaseDiff>, Error> {
        let mut engine = (self.open)()?;
        let mut session = Session::new(&mut engine, self.checker.bisect.allow);
        for &index in chosen {
            if retry.probes_between {
                self.probe(&mut session)?;
            }
            act(&mut session, &self.steps[index])?;
        }
        if retry.resets {
            session.reset()?;
        }
        Ok(self.probe(&mut session)?.map(|probe| self.assess(&session, probe)))
    }

    /// Names the steps behind `broken`. With no such probe, it runs them all with no probe between.
    pub fn find_breaking_steps(&mut self, broken: Option<FailedProbe>) -> Result<(), Error> {
        let (is_probed, needed) = (broken.is_some(), self.needed.clone());
        let FailedProbe { done, result, is_unsteady } = match broken {
            Some(broken) => broken,
            None if self.steps.is_empty() => return Ok(()),
            // A probe and its reset can hide what one step leaves for the next.
            None => {
                let all = Vec::from_iter(0..self.steps.len());
                let Some(result) = self.retry(&all, Retry::default())? else { return Ok(()) };
                self.checker.add_case("(all, unprobed)", &result, self.prompt.len() - 1);
                if !result.fails() {
                    return Ok(());
                }
                FailedProbe { done: all.len(), result, is_unsteady: false }
            }
        };
        // A list that lacks a step which another needs may fail in any way. That is not the fault looked for.
        let mut breaks = |chosen: &[usize], retry| {
            self.retry(chosen, retry).is_ok_and(|again| again.is_some_and(|again| again.is_like(&result)))
        };
        let mut chosen = Vec::from_iter(0..done);
        let mut retries =
            [false, true].map(|probes_between| Retry { probes_between, resets: false }).into_iter();
        let retry = retries.find(|&retry| !is_probed || breaks(&chosen, retry));
        if let Some(retry) = retry {
            shrink(&mut chosen, &needed, |fewer| breaks(fewer, retry));
        }
        let is_dirty = retry.is_some_and(|retry| !breaks(&chosen, Retry { resets: true, ..retry }));

        let names = Vec::from_iter(chosen.iter().map(|&index| self.steps[index].clone()));
        let last_step = names.last().map_or(START, String::as_str);
        let mut at_fault = Vec::from_iter(chosen.iter().copied().filter(|index| !needed.contains(index)));
        if let Some(retry) = retry.filter(|_| at_fault.len() > 1) {
            // A step that the engine cannot run without is no part of the fault.
            at_fault.retain(|&step| matches!(self.retry(&without(&chosen, step), retry), Ok(Some(_))));
        }
        let at_fault = Vec::from_iter(at_fault.into_iter().map(|index| self.steps[index].as_str()));
        let cause = |id, text: String| (BisectStage::SetUp, Cause::new(id, text));
        let explanation = match at_fault.len() {
            _ if retry.is_none() => {
                cause("not-repeatable", format!("the probe broke after {last_step}, but not a second time"))
            }
            _ if is_unsteady && !is_dirty => not_repeatable(BisectStage::SetUp),
            0 if is_dirty && chosen.is_empty() => {
                cause("dirty-cache", "the engine starts with a dirty cache: a reset cures it".into())
            }
            0 | 1 if is_dirty => {
                cause("dirty-cache", format!("{last_step} leaves a dirty cache: a reset cures it"))
            }
            0 if self.reference.is_some() => {
                cause("not-repeatable", "two fresh engines disagree before any further step".into())
            }
            0 | 1 if done == 0 => cause("set-up-step", "the probe is broken before any set-up step".into()),
            0 | 1 => cause("set-up-step", format!("{last_step} breaks the probe")),
            _ => cause("steps-together", format!("{} break the probe only together", at_fault.join(" and "))),
        };
        let fault = self.checker.add_fault(last_step, &result, explanation);
        fault.set_up = names;
        if retry.is_some_and(|retry| retry.probes_between) {
            let text = "it shows only if the engine has run between the steps";
            fault.causes.push(Cause::new("needs-use", text));
        }
        Ok(())
    }
}

fn without(steps: &[usize], dropped: usize) -> Vec<usize> {
    steps.iter().copied().filter(|&step| step != dropped).collect()
}

/// Drops steps that are not `needed` for as long as the rest still `breaks`.
fn shrink(chosen: &mut Vec<usize>, needed: &[usize], mut breaks: impl FnMut(&[usize]) -> bool) {
    // Most often the last step does it alone, and each retry starts an engine.
    let alone = Vec::from_iter(
        chosen.iter().copied().filter(|step| needed.contains(step) || Some(step) == chosen.last()),
    );
    if alone.len() < chosen.len() && breaks(&alone) {
        *chosen = alone;
    }
    loop {
        let before = chosen.len();
        for step in chosen.clone().into_iter().rev().filter(|step| !needed.contains(step)) {
            let fewer = without(chosen, step);
            if breaks(&fewer) {
                *chosen = fewer;
            }
        }
        if chosen.len() == before {
            return;
        }
    }
}
