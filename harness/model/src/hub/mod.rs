//! Models by Hugging Face id, in the cache that huggingface_hub and transformers share.
//!
//! In a repository's folder, `refs/main` names a commit, and `snapshots/{commit}` holds that commit's files.

mod client;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use self::client::Client;
use crate::ModelError;
use crate::folder::{self, CONFIG, INDEX, WEIGHTS};

/// One commit of a model. Its folder holds the files that have been fetched so far.
#[derive(Clone, Debug)]
pub struct Snapshot {
    client: Client,
    repository: PathBuf,
    commit: String,
    pub folder: PathBuf,
}

impl Snapshot {
    /// The cached commit of `id`, or else its newest. Only the config is sure to be there.
    pub fn open(id: &str) -> Result<Self, ModelError> {
        let no_folder = |remedy| ModelError::NoSuchFolder { path: id.into(), remedy };
        let (owner, name) = id
            .split_once('/')
            .filter(|&(owner, name)| is_id_part(owner) && is_id_part(name))
            .ok_or_else(|| no_folder("pass a checkpoint folder, or a Hugging Face id as owner/name"))?;
        let client = Client::new(id);
        let cache = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let cache = cache.ok_or_else(|| client.error("there is no home folder for a cache; set HF_HOME"))?;
        let repository = cache.join(format!("models--{owner}--{name}"));
        let at = |commit: &str| Self {
            client: client.clone(),
            repository: repository.clone(),
            commit: commit.to_owned(),
            folder: repository.join("snapshots").join(commit),
        };

        let main = repository.join("refs/main");
        let cached = fs::read_to_string(&main).map(|commit| at(commit.trim()));
        if let Some(snapshot) = cached.ok().filter(|snapshot| snapshot.has(CONFIG)) {
            return Ok(snapshot);
        }
        if Path::new(owner).is_dir() {
            return Err(no_folder("check the path, or run from another folder if it is a Hugging Face id"));
        }
        match client.newest_commit(CONFIG)?.map(|commit| at(&commit)) {
            Some(snapshot) if snapshot.fetch(CONFIG)? => {
                let written = create_parent(&main).and_then(|()| fs::write(&main, &snapshot.commit));
                written.map(|()| snapshot).map_err(|cause| client.unwritable(&main, &cause))
            }
            _ => {
                Err(client
                    .error(format!("the Hugging Face Hub has no {CONFIG} under that id; check the name")))
            }
        }
    }

    /// Completes the weights, with no request if they are all there.
    pub fn fetch_weights(&self) -> Result<(), ModelError> {
        let missing = || -> Result<Vec<String>, ModelError> {
            Ok(folder::weight_files(&self.folder)?.into_iter().filter(|file| !self.has(file)).collect())
        };
        if missing()?.is_empty() || self.fetch(WEIGHTS)? {
            return Ok(());
        }
        let absent = |file: &str| {
            self.client
                .error(format!("its Hugging Face repository has no {file}; use a safetensors checkpoint"))
        };
        if !self.fetch(INDEX)? {
            return Err(absent(WEIGHTS));
        }
        missing()?.iter().try_for_each(|shard| self.fetch(shard)?.then_some(()).ok_or_else(|| absent(shard)))
    }

    /// Fetches those of the tokenizer's files that the model has.
    #[cfg(feature = "text")]
    pub fn fetch_tokenizer(&self) -> Result<(), ModelError> {
        use crate::folder::{CHAT_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG};

        // The tokenizer itself comes last, so its presence says that the others have been tried.
        if !self.has(TOKENIZER) {
            for file in [TOKENIZER_CONFIG, CHAT_TEMPLATE, TOKENIZER] {
                self.fetch(file)?;
            }
        }
        Ok(())
    }

    fn has(&self, file: &str) -> bool {
        self.folder.join(file).is_file()
    }

    /// Whether the commit has `file`, which is then in the folder. It gets there only when it is whole.
    fn fetch(&self, file: &str) -> Result<bool, ModelError> {
        if self.has(file) {
            return Ok(true);
        }
        let target = self.folder.join(file);
        let partial = self.repository.join(format!("blobs/{}-{file}.incomplete", self.commit));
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
}

/// Whether the Hub allows `part` as an owner or a model's name, and it is no file's name.
fn is_id_part(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric())
        && part.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
        && ![".json", ".safetensors", ".gguf"].iter().any(|extension| part.ends_with(extension))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The folder of the cache and of the saved token.
fn home() -> Option<PathBuf> {
    let caches =
        variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches?.join("huggingface")))
}
