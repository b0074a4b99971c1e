//! One tensor of a checkpoint, read only in the type and shape that are expected of it.

use std::path::PathBuf;
use std::sync::Arc;

use layerdiff_core::{Bytes, Ggml, Precision};
use safetensors::Dtype;

use crate::{ModelError, Result, StoredTensor};

/// The remedy for a tensor that does not fit the config.
pub const MISMATCH: &str = "check that config.json belongs to these weights";

/// A tensor with what an error message says about it.
pub struct CheckpointEntry {
    pub file: PathBuf,
    /// As the file spells it.
    pub name: String,
    pub tensor: StoredTensor,
    /// The format of a quantized GGUF tensor, whose shape counts values and not bytes.
    pub blocks: Option<Ggml>,
    pub order: StoredOrder,
}

/// How a converter has moved the values of a tensor.
#[derive(Clone, Default)]
pub enum StoredOrder {
    #[default]
    Kept,
    /// Row `i` is stored as row `rows[i]`. There is one for each entry of the tensor's first axis.
    Rows(Vec<usize>),
    /// The stored column `i` is column `columns[i]`. They stay so, as a block may hold those of several heads.
    Columns(Arc<[usize]>),
}

impl CheckpointEntry {
    /// Whether its type is one that holds codes.
    pub fn is_packed(&self) -> bool {
        matches!(self.tensor.dtype, Dtype::U32 | Dtype::F8_E4M3)
    }

    pub fn error(&self, problem: String) -> ModelError {
        ModelError::Tensor { path: self.file.clone(), name: self.name.clone(), problem }
    }

    pub fn bytes(&self, shape: &[usize]) -> Result<Bytes> {
        if self.tensor.shape != shape {
            return Err(self.error(format!("has shape {:?}, not {shape:?}; {MISMATCH}", self.tensor.shape)));
        }
        Ok(self.tensor.bytes.clone())
    }

    pub fn floats(&self, shape: &[usize]) -> Result<(Precision, Bytes)> {
        let precision = self.tensor.precision().ok_or_else(|| {
            self.error(format!(
                "has the unsupported type {}; convert it to f32, f16 or bf16",
                self.tensor.dtype
            ))
        })?;
        Ok((precision, self.bytes(shape)?))
    }

    pub fn bytes_of_type(&self, dtype: Dtype, shape: &[usize]) -> Result<Bytes> {
        if self.tensor.dtype != dtype {
            let found = self.tensor.dtype;
            return Err(
                self.error(format!("has type {found}, but its format calls for {dtype}; convert it again"))
            );
        }
        self.bytes(shape)
    }
}
