//! Writes a trace tap by tap, so that a long run never has to fit in memory.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use layerdiff_core::gguf::GgufFile;
use layerdiff_core::{Precision, Schedule, TensorFile};
use safetensors::Dtype;
use safetensors::tensor::{Metadata as Header, TensorInfo};
use tempfile::NamedTempFile;

use crate::{ALLOW_KEY, ENGINE_KEY, FORMAT_VERSION, IDS_SUFFIX, Metadata, TraceError, VERSION_KEY};

/// A trace being written. It appears at its path, whole, only in [`TraceWriter::finish`].
#[derive(Debug)]
pub struct TraceWriter {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
    precision: Precision,
    /// For each tap that is still to come, the next one last, its values and whether they are ids.
    pending: Vec<(usize, bool)>,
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
        let start = || -> io::Result<_> {
            let mut file = BufWriter::new(temporary_beside(path)?);
            let mut header = serde_json::to_vec(&header(metadata, schedule, precision, taps)?)?;
            header.resize(header.len().next_multiple_of(8), b' ');
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            for step in &schedule.steps {
                for value in step.tokens.iter().map(|&token| token as usize).chain(step.positions()) {
                    file.write_all(&(value as i64).to_le_bytes())?;
                }
            }
            Ok(file)
        };
        let file = start().map_err(|cause| TraceError::Write { path: path.to_owned(), cause })?;
        let pending = taps
            .iter()
            .rev()
            .map(|(name, width)| (width * schedule.rows(), name.ends_with(IDS_SUFFIX)))
            .collect();
        Ok(Self { path: path.to_owned(), file, precision, pending })
    }

    /// Writes the next tap: one row for each token of each step.
    pub fn append(&mut self, values: &[f32]) -> Result<(), TraceError> {
        let written = match self.pending.pop() {
            Some((count, true)) if count == values.len() => {
                values.iter().try_for_each(|&id| self.file.write_all(&(id as i32).to_le_bytes()))
            }
            Some((count, false)) if count == values.len() => {
                self.file.write_all(&self.precision.encode(values))
            }
            _ => Err(io::Error::other("a tap does not have the size that was announced")),
        };
        written.map_err(|cause| TraceError::Write { path: self.path.clone(), cause })
    }

    /// Moves the trace into place.
    pub fn finish(self) -> Result<(), TraceError> {
        let finish = || -> io::Result<()> {
            if !self.pending.is_empty() {
                return Err(io::Error::other("an announced tap was not written"));
            }
            self.file.into_inner()?.persist(&self.path)?;
            Ok(())
        };
        finish().map_err(|cause| TraceError::Write { path: self.path, cause })
    }
}

fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    // Renaming onto a device or a folder would replace it or fail only after all the work.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file; give a file name"));
    }
    let is_safetensors_but_no_trace =
        TensorFile::open(path).is_ok_and(|file| !file.tensors.contains_key("0/tokens"));
    if is_safetensors_but_no_trace || GgufFile::open(path).is_ok() {
        return Err(io::Error::other(
            "it holds tensors and is no trace, so it may be a checkpoint; give another name",
        ));
    }
    // Unlike tempfile's own way of opening, this gives the file the permissions of any other.
    let create = |path: &Path| std::fs::File::create_new(path);
    tempfile::Builder::new().prefix(".layerdiff-").make_in(path.parent().unwrap_or(path), create)
}

fn header(
    metadata: &Metadata,
    schedule: &Schedule,
    precision: Precision,
    taps: &[(&str, usize)],
) -> io::Result<Header> {
    let (mut tensors, mut end) = (Vec::new(), 0);
    let mut add = |key: String, dtype: Dtype, shape: Vec<usize>| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        tensors.push((key, TensorInfo { dtype, shape, data_offsets: (start, end) }));
    };
    for (index, step) in schedule.steps.iter().enumerate() {
        add(format!("{index}/tokens"), Dtype::I64, vec![step.tokens.len()]);
        add(format!("{index}/positions"), Dtype::I64, vec![step.tokens.len()]);
    }
    for &(name, width) in taps {
        let dtype = if name.ends_with(IDS_SUFFIX) { Dtype::I32 } else { precision.dtype() };
        for (index, step) in schedule.steps.iter().enumerate() {
            add(format!("{index}/{name}"), dtype, vec![step.tokens.len(), width]);
        }
    }
    let mut entries = HashMap::from([(VERSION_KEY.to_owned(), FORMAT_VERSION.to_string())]);
    entries.extend(metadata.engine.clone().map(|engine| (ENGINE_KEY.to_owned(), engine)));
    if !metadata.allow.is_empty() {
        entries.insert(ALLOW_KEY.to_owned(), metadata.allow.join(","));
    }
    Header::new(Some(entries), tensors).map_err(io::Error::other)
}
