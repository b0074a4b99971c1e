//! The files of a checkpoint folder, as transformers and mlx-lm write them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use layerdiff_core::TensorFile;

use crate::ModelError;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub const CONFIG: &str = "config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
#[cfg(feature = "text")]
pub const TOKENIZER: &str = "tokenizer.json";
#[cfg(feature = "text")]
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
#[cfg(feature = "text")]
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// The folder that a user means by `path`, which may also be its config, its index or its weights.
pub fn containing(path: &Path) -> Result<PathBuf, ModelError> {
    if path.is_dir() {
        return Ok(path.to_owned());
    }
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let is_shard = name.starts_with("model-") && name.ends_with(".safetensors");
    if !is_shard && ![CONFIG, WEIGHTS, INDEX].contains(&name) {
        return Err(ModelError::NotAFolder { path: path.to_owned() });
    }
    Ok(path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new(".")).to_owned())
}

pub fn config(folder: &Path) -> Result<Config, ModelError> {
    Config::read(&existing(folder, CONFIG)?)
}

/// Maps the weights. Other `.safetensors` files in the folder, such as traces, are never opened.
pub fn map_weights(folder: &Path, checkpoint: &mut Checkpoint) -> Result<(), ModelError> {
    for file in weight_files(folder)? {
        let path = existing(folder, &file)?;
        for (name, tensor) in TensorFile::open(&path)?.tensors {
            checkpoint.insert(&path, name, tensor)?;
        }
    }
    Ok(())
}

/// The single file of weights, or else the shards that the index names.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>, ModelError> {
    // The single file comes first, as in transformers: conversions often keep their source's index.
    if folder.join(WEIGHTS).is_file() || !folder.join(INDEX).is_file() {
        return Ok([WEIGHTS.to_owned()].into());
    }
    let places = Config::read(&folder.join(INDEX))?.required("weight_map", Config::object)?;
    let shard_of = |tensor| {
        let shard = places.required(tensor, Config::text)?;
        if Path::new(shard).file_name() != Some(shard.as_ref()) {
            return Err(places.invalid(tensor, "the name of a file beside the index"));
        }
        Ok(shard.to_owned())
    };
    places.keys().map(shard_of).collect()
}

fn existing(folder: &Path, file: &str) -> Result<PathBuf, ModelError> {
    let missing = || ModelError::MissingFile { folder: folder.to_owned(), file: file.to_owned() };
    Some(folder.join(file)).filter(|path| path.is_file()).ok_or_else(missing)
}
