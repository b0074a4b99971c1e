//! The named settings and tensors of a case's file.

use std::fmt::Display;
use std::str::FromStr;

use layerdiff_core::{Bytes, Precision};
use layerdiff_model::{StoredTensor, TensorFile};
use layerdiff_trace::Dtype;
use ndarray::ArcArray2;

/// What is wrong with a file, in words.
pub(super) type Problem = String;

/// Adds fields whose names start with a prefix.
pub(super) struct Writer<'a> {
    pub file: &'a mut TensorFile,
    pub prefix: String,
}

impl Writer<'_> {
    pub fn within(&mut self, part: &str) -> Writer<'_> {
        Writer { prefix: format!("{}{part}.", self.prefix), file: self.file }
    }

    pub fn set(&mut self, key: &str, value: impl Display) {
        self.file.metadata.insert(format!("{}{key}", self.prefix), value.to_string());
    }

    pub fn tensor(&mut self, key: &str, dtype: Dtype, shape: &[usize], bytes: impl Into<Bytes>) {
        let tensor = StoredTensor { dtype, shape: shape.to_vec(), bytes: bytes.into() };
        self.file.tensors.insert(format!("{}{key}", self.prefix), tensor);
    }

    pub fn floats(&mut self, key: &str, shape: &[usize], values: &[f32]) {
        self.tensor(key, Dtype::F32, shape, Precision::F32.encode(values));
    }

    pub fn vector(&mut self, key: &str, values: &[f32]) {
        self.floats(key, &[values.len()], values);
    }

    pub fn matrix(&mut self, key: &str, values: &ArcArray2<f32>) {
        self.floats(key, values.shape(), &Vec::from_iter(values.iter().copied()));
    }

    pub fn integers(&mut self, key: &str, values: impl IntoIterator<Item = usize>) {
        let bytes = Vec::from_iter(values.into_iter().flat_map(|value| (value as u32).to_le_bytes()));
        self.tensor(key, Dtype::U32, &[bytes.len() / 4], bytes);
    }
}

/// Reads fields whose names start with a prefix.
pub(super) struct Reader<'a> {
    pub file: &'a TensorFile,
    pub prefix: String,
}

impl<'a> Reader<'a> {
    pub fn within(&self, part: &str) -> Self {
        Self { file: self.file, prefix: format!("{}{part}.", self.prefix) }
    }

    pub fn unfit(&self, key: &str) -> Problem {
        format!("its {}{key} is missing or invalid", self.prefix)
    }

    pub fn optional<T: FromStr>(&self, key: &str) -> Result<Option<T>, Problem> {
        let text = self.file.metadata.get(&format!("{}{key}", self.prefix));
        text.map(|text| text.parse().map_err(|_| self.unfit(key))).transpose()
    }

    pub fn get<T: FromStr>(&self, key: &str) -> Result<T, Problem> {
        self.optional(key)?.ok_or_else(|| self.unfit(key))
    }

    /// Values with commas between them.
    pub fn list<T: FromStr>(&self, key: &str) -> Result<Vec<T>, Problem> {
        let text: String = self.optional(key)?.unwrap_or_default();
        text.split_terminator(',').map(|each| each.parse().map_err(|_| self.unfit(key))).collect()
    }

    pub fn has(&self, key: &str) -> bool {
        self.tensor(key).is_ok()
    }

    pub fn tensor(&self, key: &str) -> Result<&'a StoredTensor, Problem> {
        self.file.tensors.get(&format!("{}{key}", self.prefix)).ok_or_else(|| self.unfit(key))
    }

    pub fn precision_of(&self, key: &str) -> Result<Precision, Problem> {
        self.tensor(key)?.precision().ok_or_else(|| self.unfit(key))
    }

    pub fn floats(&self, key: &str) -> Result<Vec<f32>, Problem> {
        Ok(self.precision_of(key)?.decode(&self.tensor(key)?.bytes))
    }

    pub fn matrix(&self, key: &str) -> Result<ArcArray2<f32>, Problem> {
        let &[rows @ (1..), columns @ (1..)] = &self.tensor(key)?.shape[..] else {
            return Err(self.unfit(key));
        };
        ArcArray2::from_shape_vec((rows, columns), self.floats(key)?).map_err(|_| self.unfit(key))
    }

    pub fn integers(&self, key: &str) -> Result<Vec<usize>, Problem> {
        let tensor = Some(self.tensor(key)?).filter(|tensor| tensor.dtype == Dtype::U32);
        let words = tensor.ok_or_else(|| self.unfit(key))?.bytes.as_chunks().0;
        Ok(words.iter().map(|&word| u32::from_le_bytes(word) as usize).collect())
    }
}
