//! Judges every op of a whole engine: it records the engine's steps as a trace, and verifies that.

use crate::engine::{Engine, EngineError, Recording, Session, StepPath};
use crate::{Check, Error, Report, Verify};

impl Check<'_> {
    /// Judges every op that a whole engine taps, as [`Verify`] does for a trace.
    ///
    /// The first step is a prefill. After it, single tokens take the decode path and wider steps the verify path.
    /// If the engine fails part of the way, the error is [`Error::CutShort`], with the report so far.
    pub fn run_engine(&self, engine: &mut dyn Engine) -> Result<Report, Error> {
        let (schedule, mut session) = (self.checked_schedule()?, Session::new(engine, self.settings.allow));
        session.recording = Some(Recording::new()?);
        session.precision = session.precision.max(self.settings.precision);
        let mut feed = || -> Result<(), EngineError> {
            session.reset()?;
            if schedule.joined().steps.len() > 1 && !session.snapshot()? {
                return Err(EngineError::Failed("the steps go back, and it has no rollback".to_owned()));
            }
            for (index, step) in schedule.steps.iter().enumerate() {
                if step.start < session.position() {
                    session.rollback(step.start)?;
                }
                let path = match step.tokens.len() {
                    _ if step.start == 0 => StepPath::Prefill,
                    1 => StepPath::Decode,
                    _ => StepPath::Verify,
                };
                session.step(path, &step.tokens)?;
                session.now.taps = Default::default();
                (self.progress)(index + 1, 2 * schedule.steps.len());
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
