//! An engine's steps as a trace, so that the judge can replay each of its ops.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use layerdiff_core::Bytes;
use layerdiff_model::{StoredTensor, TensorFile, dtype_of};
use layerdiff_trace::Trace;
use memmap2::Mmap;
use safetensors::Dtype;

use super::{EngineError, Tap};
use crate::Error;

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
            self.write(&tap.name, dtype_of(tap.precision), vec![tap.rows, tap.width()], &tap.bytes)?;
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

    pub fn is_empty(&self) -> bool {
        self.steps == 0
    }

    /// The steps as a trace.
    pub fn finish(self) -> Result<Trace, Error> {
        // SAFETY: the file has no name, and its only handle is dropped here.
        let mut rest = Bytes::from_owner(unsafe { Mmap::map(&self.file) }.map_err(unwritable)?);
        let tensors = self.tensors.into_iter().map(|(key, dtype, shape, length)| {
            (key, StoredTensor { dtype, shape, bytes: rest.split_to(length) })
        });
        let file = TensorFile { tensors: tensors.collect(), metadata: BTreeMap::new() };
        Ok(Trace::from_tensors(Path::new("the engine's run"), file)?)
    }
}
