//! Reads the dumps that other tools write.
//!
//! The reader for each kind of file adds its tensors to a `Dump`, and `finish` makes a trace of that.

mod arrays;
mod caches;
mod dump;
pub(crate) mod files;
mod finish;
mod ids;
mod llama;
mod npy;
mod onnx;
mod options;
mod raw;
mod text;
mod timestamps;
mod torch_text;

use std::path::{Path, PathBuf};

use dump::Dump;
use files::{FileKind, MAX_FOLDER_DEPTH, files_under, read};
use layerdiff_model::{TensorFile, map_file};
pub use options::{Import, NameMap};

use crate::{Trace, TraceError, TraceProblem};

/// `path`, and the files beside it that are read with it if it is a dump.
pub(crate) fn companions(path: &Path) -> Vec<PathBuf> {
    let other_half = match map_file(path).map(|bytes| FileKind::of(path, &bytes)) {
        Err(_) | Ok(FileKind::Safetensors | FileKind::Npz | FileKind::Unknown) => {
            return vec![path.to_owned()];
        }
        Ok(FileKind::GraphIndex) => Some(path.with_extension("bin")),
        Ok(FileKind::GraphValues) => Some(path.with_extension("jsonl")),
        Ok(_) => None,
    };
    ids::neighbours(path).chain(other_half).collect()
}

impl Trace {
    /// Maps a trace, or a dump in any form that [`Trace::import`] reads, and reads its tokens.
    pub fn open(path: &Path) -> Result<Self, TraceError> {
        Self::import(path, &Import::default())
    }

    /// Reads a trace, or a file or folder that another tool wrote, with what `options` add to it.
    pub fn import(path: &Path, options: &Import) -> Result<Self, TraceError> {
        let mut trace = Self::gather(path, Dump { options: options.clone(), ..Dump::default() })?;
        let nodes = trace.converted_run.iter().flat_map(|run| run.nodes.keys()).map(String::as_str);
        let names = Vec::from_iter(trace.all_taps().map(|(name, _)| name).chain(nodes));
        let idle = options.map.iter().filter(|map| !map.gives_any(&names));
        let note = |map| format!("--map '{map}' gave no tap; `layerdiff show` lists the names");
        let notes = Vec::from_iter(idle.map(note));
        trace.import_info.notes.extend(notes);
        Ok(trace)
    }

    fn gather(path: &Path, mut dump: Dump) -> Result<Self, TraceError> {
        if path.is_dir() {
            let files = files_under(path, MAX_FOLDER_DEPTH)?;
            for file in &files {
                ids::read_from(file, &mut dump)?;
            }
            for file in &files {
                add_file(file, file.strip_prefix(path).unwrap_or(file), true, &mut dump)?;
            }
            return dump.finish(path);
        }
        let kind = FileKind::of(path, &read(path)?);
        if let Some(file) = keyed_tensors(path, kind)? {
            return arrays::open(path, file, dump);
        }
        for file in ids::neighbours(path) {
            ids::read_from(&file, &mut dump)?;
        }
        let file = if kind == FileKind::GraphValues { path.with_extension("jsonl") } else { path.to_owned() };
        add_file(&file, Path::new(file.file_name().unwrap_or_default()), false, &mut dump)?;
        dump.finish(path)
    }
}

fn keyed_tensors(path: &Path, kind: FileKind) -> Result<Option<TensorFile>, TraceError> {
    Ok(match kind {
        FileKind::Safetensors => Some(TensorFile::open(path)?),
        FileKind::Npz => Some(npy::archive(read(path)?).map_err(|problem| problem.at(path))?),
        _ => None,
    })
}

/// `relative` is the file's path within the run.
fn add_file(path: &Path, relative: &Path, in_folder: bool, dump: &mut Dump) -> Result<(), TraceError> {
    let bytes = read(path)?;
    let kind = FileKind::of(path, &bytes);
    dump.file = path.to_owned();
    if let Some(file) = keyed_tensors(path, kind)? {
        return arrays::add_all(file, relative, dump).map_err(|problem| problem.at(path));
    }
    let key = arrays::key(relative);
    match kind {
        FileKind::Results => return llama::add_results(path, dump),
        FileKind::GraphIndex => llama::add_index(&bytes, &read(&path.with_extension("bin"))?, dump),
        FileKind::Npy => npy::array(&key, bytes)
            .and_then(|tensor| arrays::add(&key, arrays::step_and_tap(&key, dump), &tensor, dump)),
        FileKind::Raw => raw::add(&key, bytes, in_folder, dump),
        FileKind::Text => add_text(&timestamps::plain_text(&bytes), dump),
        _ => Ok(()),
    }
    .map_err(|problem: TraceProblem| problem.at(path))
}

fn add_text(text: &str, dump: &mut Dump) -> Result<(), TraceProblem> {
    let blocks = text::blocks(text, dump);
    let Some(first) = blocks.first() else { return Ok(()) };
    if let Some(other) = dump.text_file.replace(dump.file.clone()) {
        return Err(TraceProblem::Twice { what: "a text dump".to_owned(), other });
    }
    if first.is_torch { torch_text::add(&blocks, dump) } else { llama::add_text(&blocks, dump) }
}
