//! Reads the dumps that other tools write. A file's form is told by its contents and its name.

mod arrays;
mod caches;
mod dump;
mod finish;
mod ids;
mod llama;
mod npy;
mod options;
mod raw;
mod text;
mod timestamps;
mod torch_text;

use std::path::{Path, PathBuf};

use dump::Dump;
use layerdiff_core::Bytes;
use layerdiff_model::{GGUF_MAGIC, TensorFile, TensorFileError, map_file};
pub use options::{Import, NameMap};

use crate::{ImportProblem, Trace, TraceError};

/// A run's folder has its tensors at most this far down.
pub(crate) const DEEPEST_FOLDER: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Safetensors,
    Npz,
    Npy,
    Results,
    GraphIndex,
    /// The values that a [`Form::GraphIndex`] beside it describes.
    GraphValues,
    TokenIds,
    Raw,
    Text,
    Unknown,
}

impl Form {
    fn of(path: &Path, bytes: &[u8]) -> Self {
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

/// Whether a file's first bytes are those of a `.npy` or a `.npz`.
pub(crate) fn is_numpy(bytes: &[u8]) -> bool {
    [npy::MAGIC, npy::ARCHIVE_MAGIC].iter().any(|magic| bytes.starts_with(magic))
}

/// Whether a file starts with the length of a header and then with JSON.
pub(crate) fn is_safetensors(bytes: &[u8]) -> bool {
    bytes.get(4..10) == Some(b"\0\0\0\0{\"")
}

/// `path`, and the files beside it that are read with it if it is a dump.
pub(crate) fn companions(path: &Path) -> Vec<PathBuf> {
    let other_half = match map_file(path).map(|bytes| Form::of(path, &bytes)) {
        Err(_) | Ok(Form::Safetensors | Form::Npz | Form::Unknown) => return vec![path.to_owned()],
        Ok(Form::GraphIndex) => Some(path.with_extension("bin")),
        Ok(Form::GraphValues) => Some(path.with_extension("jsonl")),
        Ok(_) => None,
    };
    ids::neighbours(path).chain(other_half).collect()
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn unreadable(path: &Path) -> impl FnOnce(std::io::Error) -> TraceError {
    move |cause| TensorFileError::Io { path: path.to_owned(), cause }.into()
}

fn read(path: &Path) -> Result<Bytes, TraceError> {
    map_file(path).map_err(unreadable(path))
}

impl Trace {
    /// Reads a trace, or a file or folder that another tool wrote, with what `options` add to it.
    pub fn import(path: &Path, options: &Import) -> Result<Self, TraceError> {
        let mut trace = Self::gather(path, Dump::new(options))?;
        let names = Vec::from_iter(trace.all_taps().map(|(name, _)| name));
        let idle = options.map.iter().filter(|map| !map.gives_any(&names));
        let note = |map| format!("--map '{map}' gave no tap; `layerdiff show` lists the names");
        let notes = Vec::from_iter(idle.map(note));
        trace.import_info.notes.extend(notes);
        Ok(trace)
    }

    fn gather(path: &Path, mut dump: Dump) -> Result<Self, TraceError> {
        if path.is_dir() {
            let files = files_under(path, DEEPEST_FOLDER)?;
            for file in &files {
                ids::read_from(file, &mut dump)?;
            }
            for file in &files {
                add_file(file, file.strip_prefix(path).unwrap_or(file), true, &mut dump)?;
            }
            return dump.finish(path);
        }
        let form = Form::of(path, &read(path)?);
        if let Some(file) = keyed_tensors(path, form)? {
            return arrays::open(path, file, dump);
        }
        for file in ids::neighbours(path) {
            ids::read_from(&file, &mut dump)?;
        }
        let file = if form == Form::GraphValues { path.with_extension("jsonl") } else { path.to_owned() };
        add_file(&file, Path::new(file.file_name().unwrap_or_default()), false, &mut dump)?;
        dump.finish(path)
    }
}

fn keyed_tensors(path: &Path, form: Form) -> Result<Option<TensorFile>, TraceError> {
    Ok(match form {
        Form::Safetensors => Some(TensorFile::open(path)?),
        Form::Npz => Some(npy::archive(read(path)?).map_err(|problem| problem.at(path))?),
        _ => None,
    })
}

/// `relative` is the file's path within the run.
fn add_file(path: &Path, relative: &Path, in_folder: bool, dump: &mut Dump) -> Result<(), TraceError> {
    let bytes = read(path)?;
    let form = Form::of(path, &bytes);
    dump.file = path.to_owned();
    if let Some(file) = keyed_tensors(path, form)? {
        return arrays::add_all(file, dump).map_err(|problem| problem.at(path));
    }
    let key = arrays::key(relative);
    match form {
        Form::Results => return llama::add_results(path, dump),
        Form::GraphIndex => llama::add_index(&bytes, &read(&path.with_extension("bin"))?, dump),
        Form::Npy => npy::array(&key, bytes)
            .and_then(|tensor| arrays::add(&key, arrays::place(&key, dump), &tensor, dump)),
        Form::Raw => raw::add(path, &key, bytes, in_folder, dump),
        Form::Text => text::add(&timestamps::plain_text(&bytes), dump),
        _ => Ok(()),
    }
    .map_err(|problem: ImportProblem| problem.at(path))
}

/// Sorted, and without hidden files.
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
