//! Fixtures, and temporary copies of them to edit.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use layerdiff_model::{Model, ModelError, StoredTensor, TensorFile};
use safetensors::tensor::TensorView;
use serde_json::Value;
use tempfile::TempDir;

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(path)
}

pub fn open(path: &Path) -> Result<Model, ModelError> {
    Model::open(path.to_str().unwrap())
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, ModelError>, expected: &str) {
    let Err(error) = result else { panic!("accepted, where {expected:?} was expected") };
    let message = error.to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
    assert_eq!(message.lines().count(), 1, "{message:?}");
}

/// A copy of a fixture's checkpoint folder.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn of(model: &str) -> Self {
        Self::of_folder(&format!("models/{model}"))
    }

    pub fn of_folder(folder: &str) -> Self {
        let copy = Self(TempDir::new().unwrap());
        for file in fs::read_dir(fixture(folder)).unwrap().map(Result::unwrap) {
            fs::write(copy.0.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        copy
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn open(&self) -> Result<Model, ModelError> {
        open(self.0.path())
    }

    pub fn write(self, file: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(file), contents).unwrap();
        self
    }

    pub fn remove(self, file: &str) -> Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    pub fn rename(self, file: &str, new: &str) -> Self {
        fs::rename(self.path(file), self.path(new)).unwrap();
        self
    }

    pub fn edit_json(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut value = read_json(&self.path(file));
        edit(&mut value);
        self.write(file, value.to_string())
    }

    /// Sets some top-level keys of the config.
    pub fn set(self, settings: &Value) -> Self {
        let settings = settings.as_object().unwrap().clone();
        self.edit_json("config.json", |config| config.as_object_mut().unwrap().extend(settings))
    }

    pub fn unset(self, key: &str) -> Self {
        self.edit_json("config.json", |config| drop(config.as_object_mut().unwrap().remove(key)))
    }

    pub fn edit_tensors(self, edit: impl FnOnce(&mut BTreeMap<String, StoredTensor>)) -> Self {
        let mut tensors = TensorFile::open(&self.path("model.safetensors")).unwrap().tensors;
        edit(&mut tensors);
        let views = tensors.iter().map(|(name, each)| {
            (name, TensorView::new(each.dtype, each.shape.clone(), &each.bytes).unwrap())
        });
        let bytes = safetensors::serialize(views, None).unwrap();
        // The old file must be unmapped before it is written.
        drop(tensors);
        self.write("model.safetensors", bytes)
    }
}
