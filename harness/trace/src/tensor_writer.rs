//! Writes a safetensors file piece by piece, and moves it into place only when it is whole.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata as Header, TensorInfo};

use crate::protected::Replaceable;
use crate::whole_file::failed;
use crate::{TraceError, WholeFile};

/// A safetensors file being written. It appears at its path only in [`TensorWriter::finish`].
#[derive(Debug)]
pub struct TensorWriter {
    pub(crate) file: WholeFile,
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
        is_replaceable: Replaceable,
    ) -> Result<Self, TraceError> {
        let mut pending = 0;
        let place = |(name, dtype, shape): (String, Dtype, Vec<usize>)| {
            let start = pending;
            pending += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name, TensorInfo { dtype, shape, data_offsets: (start, pending) })
        };
        let tensors = tensors.into_iter().map(place).collect();
        let header = Header::new(Some(metadata), tensors).map_err(io::Error::other);
        let mut header = header.and_then(|header| Ok(serde_json::to_vec(&header)?)).map_err(failed(path))?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = WholeFile::replacing(path, is_replaceable)?;
        file.write(&(header.len() as u64).to_le_bytes())?;
        file.write(&header)?;
        Ok(Self { file, pending })
    }

    /// Writes the next bytes of the tensors.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), TraceError> {
        let too_large = || failed(&self.file.path)(io::Error::other("a tensor is larger than announced"));
        self.pending = self.pending.checked_sub(bytes.len()).ok_or_else(too_large)?;
        self.file.write(bytes)
    }

    /// Moves the file into place.
    pub fn finish(self) -> Result<(), TraceError> {
        if self.pending > 0 {
            return Err(failed(&self.file.path)(io::Error::other("an announced tensor was not written")));
        }
        self.file.finish()
    }
}
