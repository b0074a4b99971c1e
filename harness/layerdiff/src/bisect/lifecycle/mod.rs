//! Runs a probe after each set-up step. A probe is a prefill of the same prompt, and a few greedy tokens.

mod shrink;

use layerdiff_trace::compare::TapToken;
use layerdiff_trace::logits::LOGITS;

use super::case_diff::CaseDiff;
use super::checker::{Checker, EngineResult};
use super::{Agreement, Bisect, BisectReport};
use crate::engine::{Outcome, Session, StepPath, offered};
use crate::{Engine, EngineError, Error};

const PROMPT_TOKENS: usize = 17;
/// The greedy tokens of a probe.
const GENERATED: usize = 8;
const START: &str = "(start)";

/// What [`Bisect::lifecycle`] runs.
#[derive(Clone, Debug, Default)]
pub struct Lifecycle {
    /// The set-up steps, which may repeat. Without any, all that the engine lists are run.
    pub steps: Vec<String>,
    /// Those that are meant to change the output, such as loading other weights. Later probes must match theirs.
    pub changing: Vec<String>,
}

impl Bisect<'_> {
    /// Runs the set-up steps with a probe after each, and then once more with no probe until the end.
    ///
    /// `open` must give a fresh engine each time. A probe starts on the cache as the step has left it.
    pub fn lifecycle<E: Engine>(
        &self,
        mut open: impl FnMut() -> Result<E, Error>,
        options: Lifecycle,
    ) -> Result<BisectReport, Error> {
        let mut engine = open()?;
        let mut session = Session::new(&mut engine, self.allow);
        let prompt = self.checked_prompt(&session.info, |_| PROMPT_TOKENS)?;
        let (Lifecycle { mut steps, changing }, known) = (options, &session.info.actions);
        if let Some(name) = steps.iter().chain(&changing).find(|name| !known.contains(name)) {
            let remedy =
                if known.is_empty() { "it lists none".to_owned() } else { format!("use one of {known:?}") };
            return Err(Error::UnknownAction { name: name.clone(), remedy });
        } else if steps.is_empty() {
            steps.clone_from(known);
        }
        let checker = Checker::new(self, &session, prompt.len(), steps.len() + 2);
        let (open, needed) = (&mut open, Vec::new());
        let mut set_up = SetUpSweep { open, checker, prompt, steps, changing, reference: None, needed };
        let mut broken = None;
        let probed = set_up.probe_each(&mut session, &mut broken).map_err(Error::from);
        set_up.checker.note_engine(&session);
        // Two copies of a model may not fit the device.
        drop(engine);
        // A broken engine may well crash in a later step, and the earlier fault is still the answer.
        let work = if probed.is_ok() || broken.is_some() {
            set_up.find_breaking_steps(broken).and(probed)
        } else {
            probed
        };
        set_up.checker.finish("lifecycle", work)
    }
}

/// The first probe that failed.
struct FailedProbe {
    /// How many steps had run.
    done: usize,
    result: CaseDiff,
    /// Whether it failed against the probe right after it, and not against an earlier one.
    is_unsteady: bool,
}

/// [`Bisect::lifecycle`] in progress.
struct SetUpSweep<'a, E> {
    /// Gives a fresh engine.
    open: &'a mut dyn FnMut() -> Result<E, Error>,
    checker: Checker<'a>,
    prompt: Vec<u32>,
    steps: Vec<String>,
    changing: Vec<String>,
    /// The probe that later ones must match.
    reference: Option<Outcome>,
    /// The steps that it rests on, which every retry keeps.
    needed: Vec<usize>,
}

impl<E> SetUpSweep<'_, E> {
    /// `None` if the engine is not ready. It leaves the cache empty.
    fn probe(&self, session: &mut Session) -> EngineResult<Option<Outcome>> {
        match session.step(StepPath::Prefill, &self.prompt) {
            Err(EngineError::NotReady) => return Ok(None),
            stepped => stepped?,
        }
        for _ in 0..GENERATED {
            session.step(StepPath::Decode, &[session.next_token()])?;
        }
        let outcome = session.outcome();
        session.reset().map(|()| Some(outcome))
    }

    fn repeats_a_token(&self, probe: &Outcome) -> bool {
        probe.tokens[self.prompt.len()..].array_windows().all(|[a, b]| a == b)
    }

    /// Compares a probe with the reference, if there is one yet. Logits that are all equal are wrong in any case.
    fn assess(&self, session: &Session, probe: Outcome) -> CaseDiff {
        let last = self.prompt.len() - 1;
        let is_flat = |logits: Vec<f32>| logits.len() > 1 && logits.iter().all(|&logit| logit == logits[0]);
        let mut result = match &self.reference {
            Some(reference) => self.checker.compare(session, reference, probe, 0),
            None => CaseDiff::of_reference(probe),
        };
        if result.bad_value.is_none() && result.got.taps.row(LOGITS, last).is_some_and(is_flat) {
            let logits = TapToken { tap: LOGITS.to_owned(), step: 0, position: last };
            let at = result.location().cloned().unwrap_or(logits);
            (result.agreement, result.bad_value) = (Agreement::Wrong, Some((at, 0.0)));
        }
        let was_varied = self.reference.as_ref().is_none_or(|reference| !self.repeats_a_token(reference));
        CaseDiff { has_collapsed: was_varied && self.repeats_a_token(&result.got), ..result }
    }

    fn probe_each(&mut self, session: &mut Session, broken: &mut Option<FailedProbe>) -> EngineResult {
        let mut was_varied = false;
        for done in 0..=self.steps.len() {
            let name = done.checked_sub(1).map_or(START.to_owned(), |index| self.steps[index].clone());
            if done > 0 {
                act(session, &name)?;
            }
            let memory = offered(session.engine.memory())?;
            let is_changing = done > 0 && self.changing.contains(&name);
            if broken.is_none() && (is_changing || self.reference.is_none()) {
                // Any step before the first probe may be what makes the engine ready, so only the last is kept.
                self.needed.retain(|&index| self.changing.contains(&self.steps[index]));
                self.needed.extend(done.checked_sub(1));
                self.reference = None;
            }
            let Some(probe) = self.probe(session)? else {
                let result = CaseDiff { agreement: Agreement::NotReady, ..CaseDiff::default() };
                self.checker.add_case(&name, &result, 0).memory = memory;
                continue;
            };
            let mut result = self.assess(session, probe);
            let is_reference = broken.is_none() && self.reference.is_none() && !result.fails();
            if is_reference {
                was_varied = self.note_repetition(&name, &result.got, was_varied);
                // This step may have left a dirty cache too, so the reference is a second probe, after a reset.
                self.reference = Some(self.probe(session)?.ok_or(EngineError::NotReady)?);
                let again = self.assess(session, result.got.clone());
                if again.fails() || again.agreement == Agreement::Unclear {
                    result = again;
                }
            }
            self.checker.add_case(&name, &result, self.prompt.len() - 1).memory = memory;
            // Weights that are yet to be loaded may hold anything.
            let awaits_change =
                !was_varied && self.steps[done..].iter().any(|step| self.changing.contains(step));
            if broken.is_none() && (self.reference.is_some() || !awaits_change) {
                *broken = result.fails().then_some(FailedProbe { done, result, is_unsteady: is_reference });
            }
        }
        if self.checker.run.cases.last().is_some_and(|case| case.agreement == Agreement::NotReady) {
            self.checker.add_gap("the engine is not ready after the last step");
        } else if self.steps.is_empty() {
            self.checker.add_gap("the engine lists no set-up steps");
        }
        Ok(())
    }

    /// Says whether `probe` has varied tokens. A healthy model may repeat one too, above all after seeded ones.
    fn note_repetition(&mut self, name: &str, probe: &Outcome, was_varied: bool) -> bool {
        let note = format!(
            "after {name}, the probe repeats one token; give a prompt that the model should go on from"
        );
        match self.repeats_a_token(probe) {
            false => return true,
            true if was_varied => self.checker.add_gap(note),
            true => self.checker.note(note),
        }
        false
    }
}

fn act(session: &mut Session, name: &str) -> EngineResult {
    let lacking =
        || EngineError::Failed(format!("it lists the set-up step {name:?}, and does not support it"));
    offered(session.engine.action(name))?.ok_or_else(lacking)
}
