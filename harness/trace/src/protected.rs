//! The files that no output may replace: the inputs of the same command, and the parts of any checkpoint.
//!
//! The Python package has the same rules for checkpoints, in `_protected.py`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use layerdiff_model::{TensorFile, map_file};

use crate::import::companions;
use crate::import::files::{MAX_FOLDER_DEPTH, files_under, holds_tensors};
use crate::{OutputProblem, TraceError};

/// Linux follows no longer chain of symbolic links.
const MAX_LINKS: usize = 40;
/// Every report names layerdiff within this many bytes.
const REPORT_HEAD_BYTES: u64 = 1024;
const CONFIG: &str = "config.json";

/// Tells whether a safetensors file is of the kind that a writer makes, so that a new one may replace it.
pub(crate) type Replaceable = fn(&TensorFile) -> bool;

/// Refuses an output that is one of the `inputs`, a part of a checkpoint, or the same file as another output.
///
/// Paths are compared by the file that they lead to. A folder among the inputs stands for the files in it, apart from
/// earlier outputs, and a dump also for the files beside it that are read with it.
pub fn check_outputs(outputs: &[&Path], inputs: &[&Path]) -> Result<(), TraceError> {
    for (index, &output) in outputs.iter().enumerate() {
        let check = || {
            if let Some(other) = outputs[..index].iter().find(|other| is_same_file(output, other)) {
                return Err(OutputProblem::OtherOutput(other.to_path_buf()));
            }
            let mut files = inputs.iter().flat_map(|input| files_of(input, output));
            match files.find(|file| file.exists() && is_same_file(output, file)) {
                Some(input) => Err(OutputProblem::Input(input)),
                None => refuse_checkpoint_part(output),
            }
        };
        check().map_err(|problem| problem.at(output))?;
    }
    Ok(())
}

/// The files that `input` stands for, as far as `output` could be one of them.
fn files_of(input: &Path, output: &Path) -> Vec<PathBuf> {
    let mut files = companions(input);
    let folder =
        if input.is_dir() { Some(input) } else { Some(parent(input)).filter(|own| is_checkpoint(own)) };
    if let Some(folder) = folder.filter(|_| holds_something_else(output)) {
        // A subfolder that cannot be listed must not hide the files beside it.
        files.extend(
            files_under(folder, MAX_FOLDER_DEPTH).or_else(|_| files_under(folder, 0)).unwrap_or_default(),
        );
    }
    files
}

/// Refuses a `path` that holds anything which must be kept. Of safetensors files, one that `is_replaceable` may go.
pub(crate) fn check_target(path: &Path, is_replaceable: Replaceable) -> Result<(), OutputProblem> {
    // Renaming onto a device or a folder would replace it, or fail only after all the work.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(OutputProblem::NotAFile);
    }
    // The first bytes decide, so that a download that is not yet whole is kept too.
    if map_file(path).is_ok_and(|bytes| holds_tensors(&bytes))
        && !TensorFile::open(path).is_ok_and(|file| is_replaceable(&file))
    {
        return Err(OutputProblem::Tensors);
    }
    refuse_checkpoint_part(path)
}

/// Refuses a file of a checkpoint, and a new file that a loader would take for one.
fn refuse_checkpoint_part(path: &Path) -> Result<(), OutputProblem> {
    for step in links_from(path) {
        let (folder, name) = (parent(&step), lower_name(&step));
        let is_loaded =
            is_weights(&name) || name == "merges.txt" || name.ends_with(".json") || name.ends_with(".jinja");
        // The Hugging Face cache keeps a checkpoint's files under their hashes.
        let is_blob = folder.ends_with("blobs") && folder.with_file_name("snapshots").is_dir();
        if is_blob
            || name == CONFIG && step.exists()
            || (is_loaded || holds_something_else(&step)) && is_checkpoint(folder)
        {
            return Err(OutputProblem::Checkpoint(folder.to_owned()));
        }
    }
    Ok(())
}

/// Whether loaders take a file of this name for weights. mlx-lm loads every `model*.safetensors`.
fn is_weights(name: &str) -> bool {
    name.starts_with("model") && name.ends_with(".safetensors")
        || name.starts_with("pytorch_model") && name.ends_with(".bin")
}

/// Whether `folder` has an index of shards, or a config with weights.
fn is_checkpoint(folder: &Path) -> bool {
    let has_config = folder.join(CONFIG).is_file();
    let mut names = folder.read_dir().into_iter().flatten().flatten().map(|entry| lower_name(&entry.path()));
    names.any(|name| name.ends_with(".safetensors.index.json") || has_config && is_weights(&name))
}

/// Whether the file at `path` has contents that layerdiff cannot have written.
///
/// Whole safetensors files are left to [`check_target`], which is told what kind its caller writes.
fn holds_something_else(path: &Path) -> bool {
    let is_report = || {
        let (name, mut head) = (lower_name(path), Vec::new());
        [".html", ".htm", ".xml", ".md"].iter().any(|extension| name.ends_with(extension))
            && File::open(path).and_then(|file| file.take(REPORT_HEAD_BYTES).read_to_end(&mut head)).is_ok()
            && ["## layerdiff", "name=\"layerdiff\"", "· layerdiff"]
                .iter()
                .any(|mark| String::from_utf8_lossy(&head).contains(mark))
    };
    path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
        && !is_report()
        && TensorFile::open(path).is_err()
}

/// `path` and each path that its symbolic links lead through, all with their folders resolved.
fn links_from(path: &Path) -> impl Iterator<Item = PathBuf> {
    let resolved = |path: &Path| match (parent(path).canonicalize(), path.file_name()) {
        (Ok(folder), Some(name)) => folder.join(name),
        _ => path.to_owned(),
    };
    let next = move |link: &PathBuf| Some(resolved(&parent(link).join(link.read_link().ok()?)));
    std::iter::successors(Some(resolved(path)), next).take(MAX_LINKS)
}

/// The file that writing to `path` makes or replaces.
pub(crate) fn target(path: &Path) -> PathBuf {
    links_from(path).last().unwrap_or_else(|| path.to_owned())
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    #[cfg(unix)]
    if let (Ok(a), Ok(b)) = (a.metadata(), b.metadata()) {
        use std::os::unix::fs::MetadataExt;
        return (a.dev(), a.ino()) == (b.dev(), b.ino());
    }
    let [a, b] = [a, b].map(|path| path.canonicalize().unwrap_or_else(|_| target(path)));
    a == b
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// macOS and Windows ignore the case of a name.
fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}
