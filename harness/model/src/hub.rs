//! Models by Hugging Face id, in the cache that huggingface_hub and transformers share.

use std::env;
use std::io::{IsTerminal, stderr};
use std::path::{self, Path, PathBuf};

use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo, RepoType};

use crate::ModelError;
use crate::folder::{self, CONFIG, INDEX, WEIGHTS};

const RETRIES: usize = 3;

/// One commit of a model. Its folder in the cache holds the files that have been fetched so far.
#[derive(Clone, Debug)]
pub struct Snapshot {
    client: Client,
    commit: String,
    pub folder: PathBuf,
}

impl Snapshot {
    /// The cached commit of `id`, or else its newest. Only the config is sure to be there.
    pub fn open(id: &str) -> Result<Self, ModelError> {
        let no_folder = |remedy| ModelError::NoSuchFolder { path: id.into(), remedy };
        let (owner, _) = id
            .split_once('/')
            .filter(|&(owner, name)| is_id_part(owner) && is_id_part(name))
            .ok_or_else(|| no_folder("pass a checkpoint folder, or a Hugging Face id as owner/name"))?;
        let client = Client::from_env(id)?;
        let config = match client.cache.model(id.to_owned()).get(CONFIG) {
            Some(config) => config,
            None if Path::new(owner).is_dir() => {
                return Err(no_folder(
                    "check the path, or run from another folder if it is a Hugging Face id",
                ));
            }
            None => client.download("main", CONFIG)?.ok_or_else(|| {
                client.error(format!("the Hugging Face Hub has no {CONFIG} under that id; check the name"))
            })?,
        };
        let folder = config.parent().unwrap_or(&config).to_owned();
        let commit = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { client, commit, folder })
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

    /// Whether the commit has `file`, which is then in the folder.
    fn fetch(&self, file: &str) -> Result<bool, ModelError> {
        Ok(self.has(file) || self.client.download(&self.commit, file)?.is_some())
    }
}

/// Whether the Hub allows `part` as an owner or a model's name, and it is no file's name.
fn is_id_part(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric())
        && part.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
        && ![".json", ".safetensors", ".gguf"].iter().any(|extension| part.ends_with(extension))
}

#[derive(Clone, Debug)]
struct Client {
    id: String,
    home: PathBuf,
    cache: Cache,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Client {
    /// hf-hub's own lookup knows only `HF_HOME`, and panics without a home folder.
    fn from_env(id: &str) -> Result<Self, ModelError> {
        let caches =
            variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches?.join("huggingface")));
        let problem = || "there is no home folder for the Hugging Face cache; set HF_HOME".to_owned();
        let home = home.ok_or_else(|| ModelError::Hub { id: id.to_owned(), problem: problem() })?;
        let cache = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
        let cache = path::absolute(&cache).map_err(|cause| ModelError::Io { path: cache, cause })?;
        Ok(Self { id: id.to_owned(), home, cache: Cache::new(cache) })
    }

    /// The file's path in the cache, or `None` if the Hub has no such file.
    fn download(&self, revision: &str, file: &str) -> Result<Option<PathBuf>, ModelError> {
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        if variable("HF_HUB_OFFLINE").is_some_and(is_on) {
            return Err(
                self.error(format!("its {file} is not in the cache; unset HF_HUB_OFFLINE to download it"))
            );
        }
        let mut api = ApiBuilder::from_cache(self.cache.clone())
            .with_token(variable("HF_TOKEN").or_else(|| Cache::new(self.home.join("hub")).token()))
            .with_progress(stderr().is_terminal())
            .with_retries(RETRIES);
        if let Some(endpoint) = variable("HF_ENDPOINT") {
            api = api.with_endpoint(endpoint.trim_end_matches('/').to_owned());
        }
        let repo = Repo::with_revision(self.id.clone(), RepoType::Model, revision.to_owned());
        let cause = match api.build().and_then(|api| api.repo(repo).download(file)) {
            Ok(path) => return Ok(Some(path)),
            Err(cause) => cause,
        };
        match &cause {
            ApiError::RequestError(request) => match **request {
                ureq::Error::Status(404, _) => Ok(None),
                // The Hub also answers so for a model that does not exist.
                ureq::Error::Status(401 | 403, _) => Err(self.error(format!(
                    "the Hugging Face Hub denies access to its {file}; check the name, or set HF_TOKEN if the \
                     model is gated or private"
                ))),
                // ureq quotes a malformed header, which can only be the token.
                _ if request.kind() == ureq::ErrorKind::BadHeader => {
                    Err(self.error(format!("the request for its {file} had a malformed header; check HF_TOKEN")))
                }
                _ => Err(self.error(format!("its {file} could not be fetched ({request}); check the connection"))),
            },
            _ => Err(self.error(format!("its {file} could not be downloaded ({cause}); try again"))),
        }
    }

    fn error(&self, problem: String) -> ModelError {
        ModelError::Hub { id: self.id.clone(), problem }
    }
}
