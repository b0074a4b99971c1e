//! Models by Hugging Face id: which files of a repository a model needs.

mod choice;
mod client;
mod environment;
mod id;
mod retry;
mod snapshot;

use std::path::PathBuf;

use self::id::{Choice, ModelId};
pub use self::snapshot::Snapshot;
use crate::folder::{self, CONFIG, INDEX, WEIGHTS};
use crate::{ModelError, Result};

/// Downloads the whole of a GGUF model, or only the config of a safetensors checkpoint.
///
/// Of a GGUF model, it also gives the first shard.
pub fn find(spec: &str) -> Result<(Snapshot, Option<PathBuf>)> {
    let id = ModelId::parse(spec).ok_or_else(|| ModelError::NoSuchFolder {
        path: spec.into(),
        remedy: "pass a checkpoint folder, a GGUF file, or a Hugging Face id as owner/name",
    })?;
    let snapshot = Snapshot::open(spec, &id)?;
    let quantization = match &id.choice {
        Some(Choice::File(file)) => return snapshot.fetch_gguf(file).map(|first| (snapshot, Some(first))),
        Some(Choice::Quantization(quantization)) => Some(quantization.as_str()),
        None if snapshot.is_checkpoint()? => return Ok((snapshot, None)),
        None => None,
    };
    let files = snapshot.files()?;
    let file = choice::pick(&files, quantization).map_err(|problem| {
        snapshot.client.error(if environment::is_offline() {
            format!("as far as the cache shows, {problem}, or unset HF_HUB_OFFLINE")
        } else if quantization.is_none() && choice::models(&files).is_empty() {
            format!("its Hugging Face repository has no {CONFIG} and no GGUF model; check the name")
        } else {
            problem
        })
    })?;
    snapshot.fetch_gguf(&file).map(|first| (snapshot, Some(first)))
}

impl Snapshot {
    /// Whether the repository is a folder as transformers saves it. One of GGUF files often has a config too.
    fn is_checkpoint(&self) -> Result<bool> {
        let has_config = if environment::is_offline() { self.has(CONFIG) } else { self.fetch(CONFIG)? };
        if !has_config {
            return Ok(false);
        }
        let may_ask = !environment::is_offline();
        if self.has(WEIGHTS) || self.has(INDEX) || may_ask && (self.exists(WEIGHTS)? || self.exists(INDEX)?) {
            return Ok(true);
        }
        let files = self.files()?;
        Ok(!folder::weights_among(&files).is_empty() || choice::models(&files).is_empty())
    }

    /// Downloads all the shards of the model that `file` is one of, and gives the path of the first.
    fn fetch_gguf(&self, file: &str) -> Result<PathBuf> {
        let shards = choice::shards(file);
        self.fetch_all(&shards, "check the file's name")?;
        Ok(self.folder.join(&shards[0]))
    }

    /// Completes the weights, with no request if they are all there.
    pub fn fetch_weights(&self) -> Result<()> {
        const REMEDY: &str = "use a safetensors checkpoint or a GGUF file";
        // Once the repository has been listed, the folder alone may not show what is missing.
        let is_whole = self.listed_files().is_none()
            && folder::weight_files(&self.folder)?.iter().all(|file| self.has(file));
        if is_whole || self.fetch(WEIGHTS)? {
            return Ok(());
        }
        let indexed =
            if self.fetch(INDEX)? { folder::indexed_files(&self.folder)? } else { Default::default() };
        if let Some(first) = indexed.first()
            && self.fetch(first)?
        {
            return self.fetch_all(&indexed, REMEDY);
        }
        // There is no index, or a conversion has kept that of its source.
        let listed = folder::weights_among(&self.files()?);
        let files = [listed, indexed].into_iter().find(|files| !files.is_empty());
        self.fetch_all(&files.unwrap_or_else(|| [WEIGHTS.to_owned()].into()), REMEDY)
    }

    fn fetch_all<'a>(&self, files: impl IntoIterator<Item = &'a String>, remedy: &str) -> Result<()> {
        files.into_iter().try_for_each(|file| {
            let absent = || {
                self.client.error(format!(
                    "its Hugging Face repository has no {file} at commit {}; {remedy}",
                    self.commit
                ))
            };
            self.fetch(file)?.then_some(()).ok_or_else(absent)
        })
    }
}
