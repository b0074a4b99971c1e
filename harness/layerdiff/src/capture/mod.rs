//! Gives a model of any family a graph, which Python reads from transformers, and keeps that for the next run.

mod python;

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

use layerdiff_model::{Model, ModelError, Uncovered};
use layerdiff_report::shell::quoted;
use layerdiff_trace::{WholeFile, check_outputs};

use self::python::Python;
use crate::Error;

const TRUST: &str = "--trust-remote-code";

/// Opens a model of any family that transformers can run.
///
/// One that a built-in graph covers opens as in [`Model::open`], and needs no Python.
///
/// ```
/// # let checkpoint = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/models/qwen3");
/// let model = layerdiff::Capture::default().open(checkpoint)?;
/// # Ok::<(), layerdiff::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Capture<'a> {
    python: Option<OsString>,
    cache: Option<PathBuf>,
    trusts_remote_code: bool,
    on_start: Option<&'a dyn Fn()>,
}

impl<'a> Capture<'a> {
    /// Uses this interpreter, and not `LAYERDIFF_PYTHON` or else one on the PATH or beside the program.
    #[must_use]
    pub fn python(self, program: impl Into<OsString>) -> Self {
        Self { python: Some(program.into()), ..self }
    }

    /// Keeps graphs in this folder, and not in `layerdiff/graphs` under `XDG_CACHE_HOME` or `~/.cache`.
    #[must_use]
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// Lets transformers run the Python code that a checkpoint comes with, with all the rights of this process.
    #[must_use]
    pub fn trust_remote_code(self) -> Self {
        Self { trusts_remote_code: true, ..self }
    }

    /// Calls `on_start` before a capture, which takes up to a minute.
    #[must_use]
    pub fn on_start(self, on_start: &'a dyn Fn()) -> Self {
        Self { on_start: Some(on_start), ..self }
    }

    /// Takes what [`Model::open`] takes.
    pub fn open(&self, spec: &str) -> Result<Model, Error> {
        let refusal = match Model::open(spec) {
            Err(refusal @ ModelError::Unsupported { .. }) => refusal,
            opened => return Ok(opened?),
        };
        let Some(model) = Uncovered::find(spec)? else { return Err(refusal.into()) };
        let (reason, command) = (reason(&refusal), self.command(spec, &model));
        let python = match Python::find(self.python.as_deref()) {
            Ok(python) => python,
            Err(problem) => return Err(Error::NoPython { reason, problem, command }),
        };
        let cached = self.cached_file(&model, &python)?;
        // A file that has been damaged since is made again.
        if let Some(Ok(known)) = cached.as_ref().map(|file| Model::with_graph(spec, file)) {
            return Ok(known);
        }

        self.on_start.inspect(|on_start| on_start());
        let failed =
            |problem| Error::CaptureFailed { reason: reason.clone(), problem, command: command.clone() };
        let scratch =
            tempfile::tempdir().map_err(|cause| failed(format!("it has no temporary folder, {cause}")))?;
        let (folder, fresh) = (as_argument(model.folder()), scratch.path().join("graph.json"));
        let mut arguments = vec![folder.as_os_str(), "-o".as_ref(), fresh.as_os_str()];
        arguments.extend(self.trusts_remote_code.then_some(OsStr::new(TRUST)));
        python.capture(&arguments).map_err(failed)?;
        let text = fs::read(&fresh).map_err(|cause| failed(format!("it wrote no file, {cause}")))?;
        // Without a cache, every run captures the graph.
        let kept = cached.filter(|file| keep(&text, file).is_some());
        Ok(Model::with_graph(spec, kept.unwrap_or(fresh))?)
    }

    /// The file's name is a hash of all that decides the graph, so that a stale one is never found.
    fn cached_file(&self, model: &Uncovered, python: &Python) -> Result<Option<PathBuf>, Error> {
        let mut hasher = DefaultHasher::new();
        (env!("CARGO_PKG_VERSION"), &python.packages, self.trusts_remote_code).hash(&mut hasher);
        model.hash_layout(&mut hasher)?;
        if self.trusts_remote_code && !model.hash_code(&mut hasher)? {
            return Ok(None);
        }
        let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
        let caches = chosen.or_else(|| Some(env::home_dir()?.join(".cache")));
        let folder = self.cache.clone().or_else(|| Some(caches?.join("layerdiff").join("graphs")));
        Ok(folder.map(|folder| folder.join(format!("{:016x}.json", hasher.finish()))))
    }

    /// What a user would type to capture the graph.
    fn command(&self, spec: &str, model: &Uncovered) -> String {
        let is_plain_id = !model.is_local() && !spec.contains(['@', ':']) && spec.matches('/').count() == 1;
        let name = if is_plain_id { spec.into() } else { as_argument(model.folder()) };
        let trust = if self.trusts_remote_code { format!(" {TRUST}") } else { String::new() };
        format!("python -m layerdiff.graph {} -o graph.json{trust}", quoted(&name.to_string_lossy()))
    }
}

/// Why no built-in graph will do.
fn reason(refusal: &ModelError) -> String {
    match refusal {
        ModelError::Unsupported { path, key, found, supported } => {
            let known = if refusal.is_unknown_family() {
                String::new()
            } else {
                format!(" (those take {supported})")
            };
            format!("{}: {key} = {found} is in no built-in graph{known}", path.display())
        }
        other => other.to_string(),
    }
}

/// A path that no program takes for an option or for a Hugging Face id.
fn as_argument(path: &Path) -> PathBuf {
    if path.starts_with(".") || path.starts_with("..") { path.to_owned() } else { Path::new(".").join(path) }
}

/// Another process finds the `file` whole or not at all.
fn keep(text: &[u8], file: &Path) -> Option<()> {
    fs::create_dir_all(file.parent()?).ok()?;
    write_whole(text, file).ok()
}

fn write_whole(text: &[u8], path: &Path) -> Result<(), Error> {
    let mut file = WholeFile::create(path)?;
    file.write(text)?;
    Ok(file.finish()?)
}

/// Writes the graph of a safetensors checkpoint to a file that [`Model::with_graph`] takes.
pub fn write_graph(model: &Model, path: &Path) -> Result<(), Error> {
    check_outputs(&[path], &[Path::new(model.name())])?;
    write_whole(model.graph_file()?.as_bytes(), path)
}
