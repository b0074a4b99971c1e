//! Judges every op of a whole engine: it records the engine's steps as a trace, and verifies that.

use layerdiff_core::{Append, Schedule};

use crate::engine::{Engine, EngineError, Extension, Recording, Session, StepPath};
use crate::executor::appends;
use crate::{Check, Error, Report, Verify};

impl Check<'_> {
    /// Judges every op that a whole engine taps, as [`Verify`] does for a trace.
    ///
    /// The first step is a prefill. After it, single tokens take the decode path and wider steps the verify path.
    /// Steps with several sequences are batches, which the default input has only for an engine with enough slots.
    /// If the engine fails part of the way, the error is [`Error::CutShort`], with the report so far.
    pub fn run_engine(&self, engine: &mut dyn Engine) -> Result<Report, Error> {
        let (schedule, mut session) = (self.checked_schedule()?, Session::new(engine, self.settings.allow));
        session.recording = Some(Recording::new()?);
        session.precision = session.precision.max(self.settings.precision);
        let served = self.with_serving(schedule.clone());
        let fits =
            |appends: &[Vec<Append>]| appends.iter().flatten().all(|append| append.slot < session.info.slots);
        let batches = Some(appends(&served)).filter(|all| served.has_several_sequences() && fits(all));
        if batches.is_none() && schedule.has_several_sequences() {
            return Err(EngineError::Failed(
                "the steps have more sequences at once than it has slots".to_owned(),
            )
            .into());
        }
        let progress = |done: usize| (self.progress)(done, 2 * served.steps.len());
        let mut feed = || -> Result<(), EngineError> {
            if !schedule.has_several_sequences() {
                session.feed_steps(&schedule, &progress)?;
            }
            // An engine gets no batch after a step, so the batches of the default input run after a reset, without its
            // first sequence.
            let skipped = if schedule.has_several_sequences() { 0 } else { schedule.steps.len() };
            let all = batches.iter().flat_map(|all| served.steps.iter().zip(all)).skip(skipped);
            for (index, (step, appends)) in all.enumerate() {
                if index == 0 {
                    session.reset()?;
                }
                let mut rest = &step.tokens[..];
                let extension = |it: &Append| {
                    let own = Extension::of(it.slot, rest.split_off(..it.length).unwrap_or_default());
                    own.after(it.from.unwrap_or(it.slot), it.start)
                };
                session.batch(&Vec::from_iter(appends.iter().map(extension)))?;
                session.slots.values_mut().for_each(|own| own.taps = Default::default());
                progress(skipped + index + 1);
            }
            Ok(())
        };
        let fed = feed();
        let Some(recording) = session.recording.take().filter(|recording| !recording.is_empty()) else {
            return Err(fed.err().map_or(Error::NoTokens, Error::from));
        };
        let second_half = |done, total| (self.progress)(total + done, 2 * total);
        let mut verify = Verify::new(self.model).drift(self.has_drift).progress(&second_half);
        verify.ignore = self.ignore.clone();
        let error = fed.as_ref().err().map(EngineError::to_string);
        let report = session.judge(recording, verify, error)?;
        match fed {
            Ok(()) => Ok(report),
            Err(cause) => Err(Error::CutShort { report: Box::new(report), cause }),
        }
    }
}

impl Session<'_> {
    /// Runs the steps of one sequence from an empty cache, and tells `progress` of each.
    fn feed_steps(&mut self, schedule: &Schedule, progress: &dyn Fn(usize)) -> Result<(), EngineError> {
        self.reset()?;
        if schedule.joined().steps.len() > 1 && !self.snapshot()? {
            return Err(EngineError::Failed("the steps go back, and it has no rollback".to_owned()));
        }
        for (index, step) in schedule.steps.iter().enumerate() {
            if step.start() < self.position() {
                self.rollback(step.start())?;
            }
            let path = match step.tokens.len() {
                _ if step.start() == 0 => StepPath::Prefill,
                1 => StepPath::Decode,
                _ => StepPath::Verify,
            };
            self.step(path, &step.tokens)?;
            self.now.taps = Default::default();
            progress(index + 1);
        }
        Ok(())
    }

    /// What the judge says of the recorded `steps`. `error` is what stopped the engine, if anything did.
    pub fn judge(&self, steps: Recording, verify: Verify, error: Option<String>) -> Result<Report, Error> {
        let (trace, verify) = (steps.finish()?, self.info.allow.iter().fold(verify, Verify::allow));
        let (mut evidence, mut figures) = verify.gather_with_logprobs(&trace, self.precision)?;
        (evidence.engine, evidence.error) = (self.info.name.clone(), error);
        evidence.coverage.gpu = self.engine.is_gpu();
        figures.filled_in = self.engine.describe().filled_in;
        evidence.coverage.remove_ops(&figures.filled_in);
        Ok(verify.conclude(&trace, evidence, figures))
    }
}
