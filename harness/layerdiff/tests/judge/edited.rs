//! Traces that transformers recorded, edited in memory.

use std::path::{Path, PathBuf};

use layerdiff::{Error, Model, Precision, Report, Run, Trace, Verify};
use layerdiff_model::{StoredTensor, TensorFile, dtype_of};

pub struct Edited {
    pub model: Model,
    pub file: TensorFile,
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/models").join(name)
}

pub fn tensor(values: &[f32], width: usize, precision: Precision) -> StoredTensor {
    let shape = vec![values.len() / width, width];
    StoredTensor { dtype: dtype_of(precision), shape, bytes: precision.encode(values).into() }
}

impl Edited {
    /// The steps have 13, 1, 1 and 3 tokens.
    pub fn open(family: &str, precision: Precision) -> Self {
        let file = TensorFile::open(&fixture(family).join(format!("{precision}.trace.safetensors"))).unwrap();
        Self { model: Model::open(fixture(family).to_str().unwrap()).unwrap(), file }
    }

    pub fn keep(mut self, is_kept: impl Fn(&str) -> bool) -> Self {
        let is_kept = |tap: &str| tap == "tokens" || tap == "positions" || is_kept(tap);
        self.file.tensors.retain(|key, _| is_kept(key.split_once('/').unwrap().1));
        self
    }

    pub fn values(&self, key: &str) -> Vec<f32> {
        let tensor = &self.file.tensors[key];
        tensor.precision().unwrap().decode(&tensor.bytes)
    }

    pub fn change(mut self, key: &str, change: impl FnOnce(&mut Vec<f32>)) -> Self {
        let (mut values, old) = (self.values(key), &self.file.tensors[key]);
        change(&mut values);
        let new = tensor(&values, old.shape[1], old.precision().unwrap());
        self.file.tensors.insert(key.to_owned(), new);
        self
    }

    pub fn verify_with(self, configure: impl FnOnce(Verify) -> Verify) -> Result<Report, Error> {
        configure(Verify::new(&self.model)).run(&Trace::from_tensors(Path::new("edited"), self.file)?)
    }

    pub fn run(self) -> Run {
        self.verify_with(|verify| verify).unwrap().runs.remove(0)
    }
}

pub fn is_layer_output(tap: &str) -> bool {
    tap.strip_prefix("model.layers.").is_some_and(|layer| layer.parse::<usize>().is_ok())
}

pub fn taps(run: &Run) -> Vec<&str> {
    run.faults.iter().map(|fault| fault.tap.as_str()).collect()
}

pub fn causes(run: &Run) -> Vec<&str> {
    run.faults[0].causes.iter().map(|cause| cause.id.as_str()).collect()
}
