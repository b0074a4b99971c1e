//! Writes a safetensors file piece by piece, and moves it into place only when it is whole.

use std::collections::HashMap;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use layerdiff_core::TensorFile;
use layerdiff_core::gguf::GgufFile;
use safetensors::Dtype;
use safetensors::tensor::{Metadata as Header, TensorInfo};
use tempfile::NamedTempFile;

use crate::TraceError;

/// A safetensors file being written. It appears at its path only in [`TensorWriter::finish`].
#[derive(Debug)]
pub struct TensorWriter {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
    /// Bytes that are still to come.
    pending: usize,
}

impl TensorWriter {
    /// Starts a file that will hold `tensors`, given by name, type and shape, in that order.
    ///
    /// A file of tensors that is already at `path` may be a checkpoint, so it stays unless it `is_replaceable`.
    pub fn create(
        path: &Path,
        metadata: HashMap<String, String>,
        tensors: Vec<(String, Dtype, Vec<usize>)>,
        is_replaceable: fn(&TensorFile) -> bool,
    ) -> Result<Self, TraceError> {
        let mut pending = 0;
        let place = |(name, dtype, shape): (String, Dtype, Vec<usize>)| {
            let start = pending;
            pending += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name, TensorInfo { dtype, shape, data_offsets: (start, pending) })
        };
        let tensors = tensors.into_iter().map(place).collect();
        let start = || -> io::Result<_> {
            // Renaming onto a device or a folder would replace it, or fail only after all the work.
            if path.metadata().is_ok_and(|found| !found.is_file()) {
                return Err(io::Error::other("it is not a regular file; give a file name"));
            }
            if TensorFile::open(path).is_ok_and(|file| !is_replaceable(&file)) || GgufFile::open(path).is_ok()
            {
                return Err(io::Error::other(
                    "it holds other tensors, and may be a checkpoint; give another name",
                ));
            }
            // Unlike tempfile's own way of opening, this gives the file the permissions of any other.
            let create = |path: &Path| std::fs::File::create_new(path);
            let beside = path.parent().unwrap_or(path);
            let mut file =
                BufWriter::new(tempfile::Builder::new().prefix(".layerdiff-").make_in(beside, create)?);
            let mut header =
                serde_json::to_vec(&Header::new(Some(metadata), tensors).map_err(io::Error::other)?)?;
            header.resize(header.len().next_multiple_of(8), b' ');
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            Ok(file)
        };
        let file = start().map_err(|cause| TraceError::Write { path: path.to_owned(), cause })?;
        Ok(Self { path: path.to_owned(), file, pending })
    }

    /// Writes the next bytes of the tensors.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), TraceError> {
        let left = self
            .pending
            .checked_sub(bytes.len())
            .ok_or_else(|| io::Error::other("a tensor is larger than announced"));
        let written = left.and_then(|left| {
            self.pending = left;
            self.file.write_all(bytes)
        });
        written.map_err(|cause| TraceError::Write { path: self.path.clone(), cause })
    }

    /// Makes the next write start this many bytes later, or earlier.
    pub(crate) fn skip(&mut self, bytes: i64) -> Result<(), TraceError> {
        let moved = if bytes == 0 { Ok(0) } else { self.file.seek(SeekFrom::Current(bytes)) };
        moved.map(drop).map_err(|cause| TraceError::Write { path: self.path.clone(), cause })
    }

    /// Moves the file into place.
    pub fn finish(self) -> Result<(), TraceError> {
        let finish = || -> io::Result<()> {
            if self.pending > 0 {
                return Err(io::Error::other("an announced tensor was not written"));
            }
            self.file.into_inner()?.persist(&self.path)?;
            Ok(())
        };
        finish().map_err(|cause| TraceError::Write { path: self.path, cause })
    }
}
