//! An engine's steps as a trace, so that the judge can replay each of its ops.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use layerdiff_core::{Append, Bytes, ScheduleBuilder};
use layerdiff_model::{StoredTensor, dtype_of};
use layerdiff_trace::Trace;
use memmap2::Mmap;

use super::{EngineError, Tap};

/// The steps so far. Their values wait in a temporary file, as a whole run may not fit in memory.
pub(crate) struct Recording {
    file: File,
    schedule: ScheduleBuilder,
    /// The step, name and tensor of each tap, in the order of the file. The tensors have no bytes yet.
    tensors: Vec<(usize, String, StoredTensor)>,
}

fn unwritable(cause: io::Error) -> EngineError {
    EngineError::Failed(format!(
        "cannot keep its taps in a temporary file ({cause}); set TMPDIR to a larger disk"
    ))
}

impl Recording {
    pub fn new() -> Result<Self, EngineError> {
        let file = tempfile::tempfile().map_err(unwritable)?;
        Ok(Self { file, schedule: ScheduleBuilder::default(), tensors: Vec::new() })
    }

    pub fn add(&mut self, tokens: &[u32], appends: &[Append], taps: &[Tap]) -> Result<(), EngineError> {
        // A trace holds every token of a step, or its last.
        let taps = taps.iter().filter(|tap| [1, tokens.len()].contains(&tap.rows));
        taps.clone().try_for_each(|tap| self.file.write_all(&tap.bytes)).map_err(unwritable)?;
        for tap in taps {
            let (dtype, shape) = (dtype_of(tap.precision), vec![tap.rows, tap.width()]);
            let tensor = StoredTensor { dtype, shape, bytes: Bytes::new() };
            self.tensors.push((self.schedule.steps(), tap.name.clone(), tensor));
        }
        self.schedule.step(tokens, appends);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.schedule.steps() == 0
    }

    /// The steps as a trace.
    pub fn finish(mut self) -> Result<Trace, EngineError> {
        // SAFETY: the file has no name, and its only handle is dropped here.
        let mut rest = Bytes::from_owner(unsafe { Mmap::map(&self.file) }.map_err(unwritable)?);
        for (.., tensor) in &mut self.tensors {
            tensor.bytes = rest.split_to(tensor.shape.iter().product::<usize>() * tensor.dtype.bitsize() / 8);
        }
        Ok(Trace::from_steps(Path::new("the engine's run"), self.schedule.finish(), self.tensors))
    }
}
