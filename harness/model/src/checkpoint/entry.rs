//! One tensor of a checkpoint, read only in the type and shape that are expected of it.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use layerdiff_core::{Bytes, Encoding, Ggml, GgmlType, Precision, Weight, WeightError};
use safetensors::Dtype;

use crate::error::CHECK_CONFIG;
use crate::{ModelError, Result, StoredTensor};

/// The remedy for a tensor that does not fit the metadata of its GGUF file.
pub const CONVERT_AGAIN: &str = "convert the model again";

/// A tensor of a safetensors or GGUF file, with what an error message says about it.
#[derive(Clone)]
pub struct CheckpointEntry {
    pub file: PathBuf,
    /// As the file spells it.
    pub name: String,
    pub tensor: StoredTensor,
    /// Its type in a GGUF file. If that is no plain float, `tensor` holds bytes, and its shape still counts values.
    pub ggml_type: Option<GgmlType>,
    pub order: StoredOrder,
}

/// How a converter has moved the values of a tensor.
#[derive(Clone)]
pub enum StoredOrder {
    Kept,
    /// Row `i` is stored as row `rows[i]`. There is one for each entry of the tensor's first axis.
    Rows(Vec<usize>),
    /// The stored column `i` is column `columns[i]`. They stay so, as a block may hold those of several heads.
    Columns(Arc<[usize]>),
}

impl CheckpointEntry {
    pub fn new(file: &Path, name: String, tensor: StoredTensor, ggml_type: Option<GgmlType>) -> Self {
        Self { file: file.to_owned(), name, tensor, ggml_type, order: StoredOrder::Kept }
    }

    /// The format of its blocks, if it is a quantized GGUF tensor that can be decoded.
    pub fn blocks(&self) -> Option<Ggml> {
        Ggml::of(self.ggml_type?)
    }

    /// Whether its type is one that holds codes.
    pub fn is_packed(&self) -> bool {
        matches!(self.tensor.dtype, Dtype::U32 | Dtype::F8_E4M3)
    }

    pub fn is_all_zeros(&self) -> bool {
        self.tensor.bytes.iter().all(|&byte| byte == 0)
    }

    /// The tensor as a [matrix](as_matrix), if it holds floats or blocks, which need no other tensor.
    pub fn weight(&self) -> Option<std::result::Result<Weight, WeightError>> {
        let ([rows, columns], bytes) = (as_matrix(&self.tensor.shape), self.tensor.bytes.clone());
        let encoding = match self.tensor.precision() {
            Some(precision) => Encoding::Dense(precision, bytes),
            None => Encoding::Ggml(self.blocks()?, bytes),
        };
        Some(Weight::new(&self.name, rows, columns, encoding))
    }

    pub fn error(&self, problem: impl Into<String>) -> ModelError {
        ModelError::Tensor { path: self.file.clone(), name: self.name.clone(), problem: problem.into() }
    }

    /// The error for a tensor that does not fit the model's settings, with the remedy for its kind of file.
    pub fn mismatch(&self, problem: impl Display) -> ModelError {
        let remedy = self.ggml_type.map_or(CHECK_CONFIG, |_| CONVERT_AGAIN);
        self.error(format!("{problem}; {remedy}"))
    }

    pub fn bytes(&self, shape: &[usize]) -> Result<Bytes> {
        if self.tensor.shape != shape {
            return Err(self.mismatch(format!("has shape {:?}, not {shape:?}", self.tensor.shape)));
        }
        Ok(self.tensor.bytes.clone())
    }

    pub fn floats(&self, shape: &[usize]) -> Result<(Precision, Bytes)> {
        let found = self.tensor.dtype;
        let refusal =
            || self.error(format!("has the unsupported type {found}; convert it to f32, f16 or bf16"));
        Ok((self.tensor.precision().ok_or_else(refusal)?, self.bytes(shape)?))
    }

    /// Its values, if it is a vector of `length` f32.
    pub fn f32_vector(&self, length: usize) -> Option<Vec<f32>> {
        Some(Precision::F32.decode(&self.bytes_of_type(Dtype::F32, &[length]).ok()?))
    }

    pub fn bytes_of_type(&self, dtype: Dtype, shape: &[usize]) -> Result<Bytes> {
        if self.tensor.dtype != dtype {
            let problem = format!("has type {}, but its format calls for {dtype}", self.tensor.dtype);
            return Err(self.error(problem + "; convert it again"));
        }
        self.bytes(shape)
    }
}

/// All axes but the last as one, and the last.
pub fn as_matrix(shape: &[usize]) -> [usize; 2] {
    let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
    [outer.iter().fold(1, |rows, &axis| axis.saturating_mul(rows)), columns]
}
