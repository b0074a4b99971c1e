//! An engine's steps as a trace, so that the judge can replay each of its ops.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use layerdiff_core::{Allow, Bytes};
use layerdiff_model::{Model, StoredTensor, TensorFile};
use layerdiff_trace::Trace;
use memmap2::Mmap;
use safetensors::Dtype;

use super::{Engine, EngineError, Session, StepPath, Tap};
use crate::{Check, Error, Report, Verify};

/// Steps so far. Their values wait in a temporary file, as a whole run may not fit in memory.
pub(crate) struct Recording {
    file: File,
    /// In the order of the file, without their bytes and with the number of them.
    tensors: Vec<(String, Dtype, Vec<usize>, usize)>,
    steps: usize,
}

fn unwritable(cause: io::Error) -> EngineError {
    EngineError::Failed(format!(
        "cannot keep its taps in a temporary file ({cause}); set TMPDIR to a larger disk"
    ))
}

impl Recording {
    pub fn new() -> Result<Self, EngineError> {
        Ok(Self { file: tempfile::tempfile().map_err(unwritable)?, tensors: Vec::new(), steps: 0 })
    }

    pub fn add(&mut self, tokens: &[u32], start: usize, taps: &[Tap]) -> Result<(), EngineError> {
        let positions = Vec::from_iter((start as u32..).take(tokens.len()));
        for (name, values) in [("tokens", tokens), ("positions", &positions)] {
            let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
            self.write(name, Dtype::U32, vec![values.len()], &bytes)?;
        }
        // A trace holds every token of a step, or its last.
        for tap in taps.iter().filter(|tap| [1, tokens.len()].contains(&tap.rows)) {
            self.write(&tap.name, tap.precision.dtype(), vec![tap.rows, tap.width()], &tap.bytes)?;
        }
        self.steps += 1;
        Ok(())
    }

    fn write(
        &mut self,
        name: &str,
        dtype: Dtype,
        shape: Vec<usize>,
        bytes: &[u8],
    ) -> Result<(), EngineError> {
        self.file.write_all(bytes).map_err(unwritable)?;
        self.tensors.push((format!("{}/{name}", self.steps), dtype, shape, bytes.len()));
        Ok(())
    }

    /// What the judge says of the steps, with the roundings in `allow` and those that the engine declares.
    /// `error` is what stopped the engine, if anything did.
    pub fn judge(
        &self,
        verify: Verify<Model>,
        session: &Session,
        allow: Allow,
        error: Option<String>,
    ) -> Result<Report, Error> {
        // SAFETY: the file has no name, and is written only through `&mut self`.
        let mut rest = Bytes::from_owner(unsafe { Mmap::map(&self.file) }.map_err(unwritable)?);
        let tensors = self.tensors.iter().map(|(key, dtype, shape, length)| {
            (key.clone(), StoredTensor { dtype: *dtype, shape: shape.clone(), bytes: rest.split_to(*length) })
        });
        let file = TensorFile { tensors: tensors.collect(), metadata: BTreeMap::new() };
        let trace = Trace::from_tensors(Path::new("the engine's run"), file)?;
        let verify = allow.iter().chain(session.info.allow.iter()).fold(verify, Verify::allow);
        let (mut evidence, figures) = verify.examine(&trace, session.precision)?;
        (evidence.engine, evidence.error) = (session.info.name.clone(), error);
        evidence.coverage.gpu = session.engine.is_gpu();
        Ok(verify.report(&trace, (evidence, figures)))
    }
}

impl Check<'_> {
    /// Judges every op that a whole engine taps, as [`Verify`] does for a trace.
    ///
    /// The first step is a prefill. After it, single tokens take the decode path and wider steps the verify path.
    /// If the engine fails part of the way, the error is [`Error::CutShort`], with the report so far.
    pub fn run_engine(&self, engine: &mut dyn Engine) -> Result<Report, Error> {
        let (schedule, mut session) = (self.checked_schedule()?, Session::new(engine));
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
                session.now.rows = Default::default();
                (self.progress)(index + 1, 2 * schedule.steps.len());
            }
            Ok(())
        };
        let fed = feed();
        let Some(recording) = session.recording.take().filter(|recording| recording.steps > 0) else {
            return Err(fed.err().map_or(Error::NoTokens, Error::from));
        };
        let second_half = |done, total| (self.progress)(total + done, 2 * total);
        let mut verify = Verify::new(self.model).drift(self.has_drift).progress(&second_half);
        verify.ignore = self.ignore.clone();
        let error = fed.as_ref().err().map(EngineError::to_string);
        let report = recording.judge(verify, &session, self.settings.allow, error)?;
        match fed {
            Ok(()) => Ok(report),
            Err(cause) => Err(Error::CutShort { report: Box::new(report), cause }),
        }
    }
}
