//! Writes a trace tap by tap, so that a long run never has to fit in memory.

use std::collections::HashMap;
use std::path::Path;

use layerdiff_core::{Precision, Schedule};
use layerdiff_model::dtype_of;
use safetensors::Dtype;

use crate::format::{ALLOW_KEY, ENGINE_KEY, FORMAT_VERSION, IDS_SUFFIX, VERSION_KEY};
use crate::{Metadata, TensorWriter, TraceError};

/// A trace being written. It appears at its path, whole, only in [`TraceWriter::finish`].
#[derive(Debug)]
pub struct TraceWriter {
    tensors: TensorWriter,
    precision: Precision,
    /// For each tap, whether its values are ids, and where its next row goes, in bytes from the first tap.
    taps: Vec<(bool, usize)>,
    /// Where the last write ended.
    end: usize,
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
        let has_parents = schedule.has_several_sequences();
        let columns = &["tokens", "positions", "parents"][..2 + usize::from(has_parents)];
        let version = if has_parents { FORMAT_VERSION } else { 1 };
        let mut entries = HashMap::from([(VERSION_KEY.to_owned(), version.to_string())]);
        entries.extend(metadata.engine.clone().map(|engine| (ENGINE_KEY.to_owned(), engine)));
        if !metadata.allow.is_empty() {
            entries.insert(ALLOW_KEY.to_owned(), metadata.allow.join(","));
        }
        let steps = || schedule.steps.iter().map(|step| step.tokens.len()).enumerate();
        let (mut tensors, mut starts, mut end) = (Vec::new(), Vec::new(), 0);
        for (step, rows) in steps() {
            tensors.extend(columns.iter().map(|name| (format!("{step}/{name}"), Dtype::I64, vec![rows])));
        }
        for &(name, width) in taps {
            let is_ids = name.ends_with(IDS_SUFFIX);
            let dtype = if is_ids { Dtype::I32 } else { dtype_of(precision) };
            tensors.extend(steps().map(|(step, rows)| (format!("{step}/{name}"), dtype, vec![rows, width])));
            starts.push((is_ids, end));
            end += schedule.rows() * width * (dtype.bitsize() / 8);
        }
        let mut file =
            TensorWriter::create(path, entries, tensors, |old| old.tensors.contains_key("0/tokens"))?;
        let mut parents = schedule.parents().map(|parent| parent.map_or(-1, |parent| parent as i64));
        for step in &schedule.steps {
            let values =
                step.tokens.iter().map(|&token| token.into()).chain(step.positions().map(|it| it as i64));
            let parents = parents.by_ref().take(if has_parents { step.tokens.len() } else { 0 });
            file.write(&Vec::from_iter(values.chain(parents).flat_map(i64::to_le_bytes)))?;
        }
        Ok(Self { tensors: file, precision, taps: starts, end: 0 })
    }

    /// Writes the next rows of the tap with this index. In the end it needs one for each token of each step.
    pub fn append(&mut self, tap: usize, values: &[f32]) -> Result<(), TraceError> {
        let (is_ids, next) = &mut self.taps[tap];
        let bytes = if *is_ids {
            values.iter().flat_map(|&id| (id as i32).to_le_bytes()).collect()
        } else {
            self.precision.encode(values)
        };
        self.tensors.file.skip(*next as i64 - self.end as i64)?;
        *next += bytes.len();
        self.end = *next;
        self.tensors.write(&bytes)
    }

    /// Moves the trace into place.
    pub fn finish(self) -> Result<(), TraceError> {
        self.tensors.finish()
    }
}
