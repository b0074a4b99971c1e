//! Fresh engines run fewer and fewer set-up steps, to find those that break the probe.

use layerdiff_report::Cause;

use super::{Broken, START, SetUp, act};
use crate::bisect::blame::not_repeatable;
use crate::bisect::finding::Finding;
use crate::engine::{Outcome, Session};
use crate::{Engine, Error, Symptom};

/// What else happens between the steps of a trial and its probe.
#[derive(Clone, Copy, Default)]
struct Trial {
    probes_between: bool,
    resets: bool,
}

impl SetUp<'_> {
    /// The probe of a fresh engine after the `chosen` steps, unless it is not ready then.
    fn trial<E: Engine>(
        &self,
        open: &mut impl FnMut() -> Result<E, Error>,
        chosen: &[usize],
        trial: Trial,
    ) -> Result<Option<(Outcome, Finding, Option<Symptom>)>, Error> {
        let mut engine = open()?;
        let mut session = Session::new(&mut engine);
        for &index in chosen {
            if trial.probes_between {
                self.probe(&mut session)?;
            }
            act(&mut session, &self.steps[index])?;
        }
        if trial.resets {
            session.reset()?;
        }
        Ok(self.probe(&mut session)?.map(|probe| {
            let (finding, symptom) = self.assess(&session, &probe);
            (probe, finding, symptom)
        }))
    }

    /// Names the steps behind `broken`. With no such probe, it runs them all with no probe between.
    pub fn conclude<E: Engine>(
        &mut self,
        open: &mut impl FnMut() -> Result<E, Error>,
        broken: Option<Broken>,
    ) -> Result<(), Error> {
        let is_probed = broken.is_some();
        let Broken { done, finding, symptom, is_unsteady } = match broken {
            Some(broken) => broken,
            None if self.steps.is_empty() => return Ok(()),
            // A probe and its reset can hide what one step leaves for the next.
            None => {
                let all = Vec::from_iter(0..self.steps.len());
                let Some((probe, finding, symptom)) = self.trial(open, &all, Trial::default())? else {
                    return Ok(());
                };
                self.examiner.add_case("(all, unprobed)", &finding, &probe, self.prompt.len() - 1).symptom =
                    symptom;
                let Some(symptom) = symptom else { return Ok(()) };
                Broken { done: all.len(), finding, symptom, is_unsteady: false }
            }
        };
        // A list that lacks a step which another needs may fail in any way. That is not the fault looked for.
        let mut breaks = |chosen: &[usize], trial| {
            self.trial(open, chosen, trial)
                .is_ok_and(|found| found.is_some_and(|found| found.1.is_like(&finding)))
        };
        let mut chosen = Vec::from_iter(0..done);
        let mut trials =
            [false, true].map(|probes_between| Trial { probes_between, resets: false }).into_iter();
        let trial = trials.find(|&trial| !is_probed || breaks(&chosen, trial));
        if let Some(trial) = trial {
            shrink(&mut chosen, &self.needed, |fewer| breaks(fewer, trial));
        }
        let is_dirty = trial.is_some_and(|trial| !breaks(&chosen, Trial { resets: true, ..trial }));

        let names = Vec::from_iter(chosen.iter().map(|&index| self.steps[index].clone()));
        let culprit = names.last().map_or(START, String::as_str);
        let mut blamed = Vec::from_iter(chosen.iter().copied().filter(|index| !self.needed.contains(index)));
        if let Some(trial) = trial.filter(|_| blamed.len() > 1) {
            // A step that the engine cannot run without is no part of the fault.
            blamed.retain(|&step| matches!(self.trial(open, &without(&chosen, step), trial), Ok(Some(_))));
        }
        let blamed = Vec::from_iter(blamed.into_iter().map(|index| self.steps[index].as_str()));
        let found = match blamed.len() {
            _ if trial.is_none() => Cause::new(
                "not-repeatable",
                format!("the probe broke after {culprit}, but not a second time"),
            ),
            _ if is_unsteady && !is_dirty => not_repeatable(),
            0 if is_dirty && chosen.is_empty() => {
                Cause::new("dirty-cache", "the engine starts with a dirty cache: a reset cures it")
            }
            0 | 1 if is_dirty => {
                Cause::new("dirty-cache", format!("{culprit} leaves a dirty cache: a reset cures it"))
            }
            0 if self.reference.is_some() => {
                Cause::new("not-repeatable", "two fresh engines disagree before any further step")
            }
            0 | 1 if done == 0 => Cause::new("set-up-step", "the probe is broken before any set-up step"),
            0 | 1 => Cause::new("set-up-step", format!("{culprit} breaks the probe")),
            _ => Cause::new(
                "steps-together",
                format!("{} break the probe only together", blamed.join(" and ")),
            ),
        };
        let fault = self.examiner.blame(culprit, "set-up", &finding, found);
        (fault.symptom, fault.set_up) = (Some(symptom), names);
        if trial.is_some_and(|trial| trial.probes_between) {
            fault
                .causes
                .push(Cause::new("needs-use", "it shows only if the engine has run between the steps"));
        }
        Ok(())
    }
}

fn without(steps: &[usize], dropped: usize) -> Vec<usize> {
    steps.iter().copied().filter(|&step| step != dropped).collect()
}

/// Drops steps that are not `needed` for as long as the rest still `breaks`.
fn shrink(chosen: &mut Vec<usize>, needed: &[usize], mut breaks: impl FnMut(&[usize]) -> bool) {
    // Most often the last step does it alone, and each trial starts an engine.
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
