//! A mapped safetensors file, which is how checkpoints and traces are both stored.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use layerdiff_core::{Bytes, Precision};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::mapping::map_file;

/// A file that could not be read as safetensors.
#[derive(Debug, thiserror::Error)]
pub enum TensorFileError {
    /// The file is missing or unreadable.
    #[error("cannot read {path}: {cause}")]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// The header promises another length than the file has.
    #[error("{path} is cut short or is not a safetensors file; download or write it again")]
    Truncated {
        /// The file.
        path: PathBuf,
    },
    /// The header is damaged.
    #[error("{path} is not a valid safetensors file ({cause}); download or write it again")]
    Malformed {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: SafeTensorError,
    },
}

/// One tensor of a [`TensorFile`]. It keeps the mapping alive.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// The type of its elements.
    pub dtype: Dtype,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    /// Little-endian, row-major and not always aligned.
    pub bytes: Bytes,
}

/// The safetensors type that stores values of `precision`.
pub fn dtype_of(precision: Precision) -> Dtype {
    match precision {
        Precision::F32 => Dtype::F32,
        Precision::F16 => Dtype::F16,
        Precision::Bf16 => Dtype::BF16,
    }
}

impl StoredTensor {
    /// The precision of the elements, if they are f32, f16 or bf16.
    pub fn precision(&self) -> Option<Precision> {
        Precision::ALL.into_iter().find(|&precision| dtype_of(precision) == self.dtype)
    }
}

/// The tensors and metadata of a safetensors file. Values are read only when they are used.
#[derive(Debug)]
pub struct TensorFile {
    /// By name.
    pub tensors: BTreeMap<String, StoredTensor>,
    /// The header's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
}

impl TensorFile {
    /// Maps the file and checks its header against its length.
    pub fn open(path: &Path) -> Result<Self, TensorFileError> {
        let path = path.to_owned();
        let bytes = match map_file(&path) {
            Ok(bytes) => bytes,
            Err(cause) => return Err(TensorFileError::Io { path, cause }),
        };
        Self::from_bytes(&bytes).map_err(|cause| match cause {
            SafeTensorError::HeaderTooSmall
            | SafeTensorError::HeaderTooLarge
            | SafeTensorError::InvalidHeaderLength
            | SafeTensorError::MetadataIncompleteBuffer => TensorFileError::Truncated { path },
            cause => TensorFileError::Malformed { path, cause },
        })
    }

    /// The same for a file's `bytes`, which its tensors share.
    pub fn from_bytes(bytes: &Bytes) -> Result<Self, SafeTensorError> {
        let (header_length, header) = SafeTensors::read_metadata(bytes)?;
        let data = bytes.slice(size_of::<u64>() + header_length..);
        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let bytes = data.slice(info.data_offsets.0..info.data_offsets.1);
            (name, StoredTensor { dtype: info.dtype, shape: info.shape.clone(), bytes })
        });
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Ok(Self { tensors: tensors.collect(), metadata })
    }
}
