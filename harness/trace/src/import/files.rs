//! Finds the files of a dump, and tells what each holds from its contents and its name.

use std::path::{Path, PathBuf};

use layerdiff_core::Bytes;
use layerdiff_model::{GGUF_MAGIC, TensorFileError, map_file};

use super::{npy, text};
use crate::TraceError;

/// A run's folder has its tensors at most this far down.
pub(crate) const MAX_FOLDER_DEPTH: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FileKind {
    Safetensors,
    Npz,
    Npy,
    /// The GGUF of logits that `llama-results` writes.
    Results,
    /// A line of JSON for each node of a llama.cpp graph.
    GraphIndex,
    /// The values that a [`FileKind::GraphIndex`] beside it describes.
    GraphValues,
    TokenIds,
    Raw,
    Text,
    Unknown,
}

impl FileKind {
    pub fn of(path: &Path, bytes: &[u8]) -> Self {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match extension.as_str() {
            _ if bytes.starts_with(GGUF_MAGIC) => Self::Results,
            _ if bytes.starts_with(npy::MAGIC) => Self::Npy,
            _ if is_safetensors(bytes) => Self::Safetensors,
            "safetensors" => Self::Safetensors,
            "gguf" => Self::Results,
            "npy" => Self::Npy,
            "npz" => Self::Npz,
            "jsonl" => Self::GraphIndex,
            "bin" if path.with_extension("jsonl").is_file() => Self::GraphValues,
            "bin" if stem(path).ends_with("-tokens") => Self::TokenIds,
            "bin" | "f32" | "raw" => Self::Raw,
            "txt" | "log" | "out" | "stdout" | "stderr" | "err" => Self::Text,
            _ if text::has_blocks(bytes) => Self::Text,
            _ => Self::Unknown,
        }
    }
}

/// Whether a file's first bytes are those of GGUF, `.npy`, `.npz` or safetensors.
pub(crate) fn holds_tensors(bytes: &[u8]) -> bool {
    let magics: [&[u8]; 3] = [GGUF_MAGIC, npy::MAGIC, npy::ARCHIVE_MAGIC];
    magics.iter().any(|magic| bytes.starts_with(magic)) || is_safetensors(bytes)
}

/// Whether a file starts with the length of a header and then with JSON.
fn is_safetensors(bytes: &[u8]) -> bool {
    bytes.get(4..10) == Some(b"\0\0\0\0{\"")
}

pub(super) fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn unreadable(path: &Path) -> impl FnOnce(std::io::Error) -> TraceError {
    move |cause| TensorFileError::Io { path: path.to_owned(), cause }.into()
}

pub(super) fn read(path: &Path) -> Result<Bytes, TraceError> {
    map_file(path).map_err(unreadable(path))
}

/// The files in `folder` and up to `depth` folders further down, sorted and without hidden ones.
pub(crate) fn files_under(folder: &Path, depth: usize) -> Result<Vec<PathBuf>, TraceError> {
    let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut files = Vec::new();
    for entry in entries.map_err(unreadable(folder))? {
        match entry.path() {
            _ if entry.file_name().to_string_lossy().starts_with('.') => {}
            path if path.is_file() => files.push(path),
            path if path.is_dir() && depth > 0 => files.extend(files_under(&path, depth - 1)?),
            _ => {}
        }
    }
    files.sort();
    Ok(files)
}
