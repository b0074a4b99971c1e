//! Writes a trace tap by tap, so that a long run never has to fit in memory.

use std::collections::HashMap;
use std::path::Path;

use layerdiff_core::{Precision, Schedule};
use safetensors::Dtype;

use crate::{
    ALLOW_KEY, ENGINE_KEY, FORMAT_VERSION, IDS_SUFFIX, Metadata, TensorWriter, TraceError, VERSION_KEY,
};

/// A trace being written. It appears at its path, whole, only in [`TraceWriter::finish`].
#[derive(Debug)]
pub struct TraceWriter {
    file: TensorWriter,
    precision: Precision,
    /// For each tap that is still to come, the next one last, whether its values are ids.
    pending: Vec<bool>,
}

impl TraceWriter {
    /// Starts a trace that will hold `taps`, given by name and width, for every step of `schedule`.
    pub fn create(
        path: &Path,
        metadata: &Metadata,
        schedule: &Schedule,
        precision: Precision,
        taps: &[(&str, usize)],
    ) -> Result<Self, TraceError> {
        let mut entries = HashMap::from([(VERSION_KEY.to_owned(), FORMAT_VERSION.to_string())]);
        entries.extend(metadata.engine.clone().map(|engine| (ENGINE_KEY.to_owned(), engine)));
        if !metadata.allow.is_empty() {
            entries.insert(ALLOW_KEY.to_owned(), metadata.allow.join(","));
        }
        let widths = || schedule.steps.iter().map(|step| step.tokens.len()).enumerate();
        let mut tensors = Vec::new();
        for (step, tokens) in widths() {
            tensors.extend(
                ["tokens", "positions"].map(|name| (format!("{step}/{name}"), Dtype::I64, vec![tokens])),
            );
        }
        for &(name, width) in taps {
            let dtype = if name.ends_with(IDS_SUFFIX) { Dtype::I32 } else { precision.dtype() };
            tensors.extend(
                widths().map(|(step, tokens)| (format!("{step}/{name}"), dtype, vec![tokens, width])),
            );
        }
        let mut file =
            TensorWriter::create(path, entries, tensors, |old| old.tensors.contains_key("0/tokens"))?;
        for step in &schedule.steps {
            let values = step.tokens.iter().map(|&token| token as usize).chain(step.positions());
            file.write(&Vec::from_iter(values.flat_map(|value| (value as i64).to_le_bytes())))?;
        }
        Ok(Self {
            file,
            precision,
            pending: taps.iter().rev().map(|(name, _)| name.ends_with(IDS_SUFFIX)).collect(),
        })
    }

    /// Writes the next tap: one row for each token of each step.
    pub fn append(&mut self, values: &[f32]) -> Result<(), TraceError> {
        if self.pending.pop() == Some(true) {
            self.file.write(&Vec::from_iter(values.iter().flat_map(|&id| (id as i32).to_le_bytes())))
        } else {
            self.file.write(&self.precision.encode(values))
        }
    }

    /// Moves the trace into place.
    pub fn finish(self) -> Result<(), TraceError> {
        self.file.finish()
    }
}
