//! One commit of a repository, in the cache that huggingface_hub and transformers share.
//!
//! In a repository's folder, `refs/{revision}` names a commit, and `snapshots/{commit}` holds that commit's files.
//! An empty file under `.no_exist/{commit}` says that the commit has none of that name.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::client::Client;
use super::environment;
use super::id::{Choice, ModelId, is_gguf, is_hash, is_relative_path};
use crate::folder::{CONFIG, names_in};
use crate::{ModelError, Result};

/// Repositories keep their GGUF files at most this many folders down.
const MAX_DEPTH: usize = 3;
/// Ends the name of our copy of the list of a commit's files.
const LISTING: &str = "files.json";

/// One commit of a model. Its folder holds the files that have been fetched so far.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub(super) client: Client,
    repository: PathBuf,
    pub(super) commit: String,
    pub folder: PathBuf,
}

impl Snapshot {
    /// The commit that the cache has for the revision, or else the one that the Hub has.
    pub(super) fn open(spec: &str, id: &ModelId) -> Result<Self> {
        let ModelId { owner, name, revision, choice } = id;
        let client = Client::new(spec, id);
        let cache = environment::cache()
            .ok_or_else(|| client.error("there is no home folder for a cache; set HF_HOME"))?;
        let repository = cache.join(format!("models--{owner}--{name}"));
        let at = |commit: &str| Self {
            client: client.clone(),
            repository: repository.clone(),
            commit: commit.to_owned(),
            folder: repository.join("snapshots").join(commit),
        };

        let pointer = repository.join("refs").join(revision);
        let known = if id.is_commit() { Some(revision.clone()) } else { fs::read_to_string(&pointer).ok() };
        let cached = known.as_deref().map(str::trim).filter(|commit| is_hash(commit)).map(at);
        let has_model = |snapshot: &Self| {
            snapshot.has(CONFIG) || snapshot.cached_files().iter().any(|file| is_gguf(file))
        };
        if let Some(snapshot) = cached.filter(has_model) {
            return Ok(snapshot);
        }
        if spec.starts_with(&format!("{owner}/")) && Path::new(owner).is_dir() {
            let remedy = "check the path, or run from another folder if it is a Hugging Face id";
            return Err(ModelError::NoSuchFolder { path: spec.into(), remedy });
        }
        let file = if let Some(Choice::File(file)) = choice { Some(file.as_str()) } else { None };
        let commit = client.commit(revision, file)?.ok_or_else(|| {
            client.error(format!(
                "the Hugging Face Hub has no such model at revision {revision}; check the name"
            ))
        })?;
        if commit != *revision {
            write(&pointer, &commit).map_err(|cause| client.unwritable(&pointer, &cause))?;
        }
        Ok(at(&commit))
    }

    pub(super) fn has(&self, file: &str) -> bool {
        self.folder.join(file).is_file()
    }

    /// Whether the commit has `file`, which is not downloaded.
    pub(super) fn exists(&self, file: &str) -> Result<bool> {
        self.ask(file, || self.client.exists(&self.commit, file))
    }

    /// Whether the commit has `file`, which is then in the folder. It gets there only when it is whole.
    pub(super) fn fetch(&self, file: &str) -> Result<bool> {
        self.ask(file, || self.download(file))
    }

    /// As [`fetch`](Self::fetch), for a file that a model may lack. Offline, one that is not cached counts as absent.
    pub fn fetch_optional(&self, file: &str) -> Result<bool> {
        if environment::is_offline() { Ok(self.has(file)) } else { self.fetch(file) }
    }

    /// Fetches each file that is wanted. Offline, those that are cached have to do.
    pub fn fetch_wanted(&self, is_wanted: impl Fn(&String) -> bool) -> Result<()> {
        let files = if environment::is_offline() { Vec::new() } else { self.files()? };
        files.iter().filter(|file| is_wanted(file)).try_for_each(|file| self.fetch(file).map(drop))
    }

    /// Whether the commit has `file`, by `request` only if the cache does not know.
    fn ask(&self, file: &str, request: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let absent = self.repository.join(".no_exist").join(&self.commit).join(file);
        if self.has(file) || absent.is_file() {
            return Ok(self.has(file));
        }
        let exists = request()?;
        if !exists {
            // Without the note, the next run asks again.
            write(&absent, "").ok();
        }
        Ok(exists)
    }

    fn download(&self, file: &str) -> Result<bool> {
        let (target, partial) = (self.folder.join(file), self.blob(&format!("{file}.incomplete")));
        let unwritable = |cause| self.client.unwritable(&partial, &cause);
        create_parent(&target).and_then(|()| create_parent(&partial)).map_err(unwritable)?;
        let mut out =
            File::options().write(true).create(true).truncate(false).open(&partial).map_err(unwritable)?;
        // Another process may be fetching the same file, and has then finished it when the lock is ours.
        out.lock().map_err(unwritable)?;
        if !self.has(file) && self.client.download(&self.commit, file, &mut out)? {
            fs::rename(&partial, &target).map_err(unwritable)?;
        } else {
            // It is empty or already gone, so a failure costs nothing.
            fs::remove_file(&partial).ok();
        }
        Ok(self.has(file))
    }

    /// The paths of the commit's files. Offline, and if they were never listed, those that are in the cache.
    pub(super) fn files(&self) -> Result<Vec<String>> {
        if let Some(files) = self.listed_files() {
            return Ok(files);
        } else if environment::is_offline() {
            return Ok(self.cached_files());
        }
        let Some((_, files)) = self.client.list(&self.commit)? else { return Ok(self.cached_files()) };
        // Without the copy, the next run asks again.
        write(&self.blob(LISTING), &serde_json::Value::from(&files[..]).to_string()).ok();
        Ok(files)
    }

    /// The paths of the commit's files, if an earlier run has asked for them.
    pub(super) fn listed_files(&self) -> Option<Vec<String>> {
        let files: Vec<String> = serde_json::from_slice(&fs::read(self.blob(LISTING)).ok()?).ok()?;
        files.iter().all(|file| is_relative_path(file)).then_some(files)
    }

    fn cached_files(&self) -> Vec<String> {
        fn under(folder: &Path, depth: usize) -> Vec<String> {
            let paths = |name: String| match folder.join(&name) {
                inner if inner.is_dir() && depth > 0 => {
                    Vec::from_iter(under(&inner, depth - 1).iter().map(|file| format!("{name}/{file}")))
                }
                file => Vec::from_iter(file.is_file().then_some(name)),
            };
            names_in(folder).into_iter().flat_map(paths).collect()
        }
        under(&self.folder, MAX_DEPTH)
    }

    /// A file of our own about this commit.
    fn blob(&self, name: &str) -> PathBuf {
        self.repository.join("blobs").join(format!("{}-{}", self.commit, name.replace('/', "--")))
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    create_parent(path).and_then(|()| fs::write(path, text))
}
