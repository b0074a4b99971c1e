//! The files of a checkpoint folder, as transformers and mlx-lm write them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::checkpoint::{Checkpoint, Quantization};
use crate::config::Config;
use crate::{ModelError, Result, TensorFile, map_file};

pub const CONFIG: &str = "config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// The folder that a user means by `path`, which may also be its config, its index or its weights.
pub fn containing(path: &Path) -> Result<PathBuf> {
    if path.is_dir() {
        return Ok(path.to_owned());
    }
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    if [CONFIG, WEIGHTS, INDEX].contains(&name) || weight_files(folder)?.contains(name) {
        return Ok(folder.to_owned());
    }
    // A file that cannot be read, such as a pointer to a large one, may well be a model.
    map_file(path).map_err(|cause| ModelError::Io { path: path.to_owned(), cause })?;
    let remedy = "pass the folder that holds config.json and the .safetensors weights, or a GGUF file";
    Err(ModelError::file(path, format!("is a file; {remedy}")))
}

pub fn config(folder: &Path) -> Result<Config> {
    Config::read(&existing(folder, CONFIG)?)
}

/// Maps the weights. Other `.safetensors` files in the folder, such as traces, are never opened.
pub fn map_weights(folder: &Path, quantization: Option<Quantization>) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::new(folder, quantization);
    for file in weight_files(folder)? {
        let path = existing(folder, &file)?;
        let TensorFile { tensors, metadata, .. } = TensorFile::open(&path)?;
        checkpoint.is_from_mlx |= metadata.get("format").is_some_and(|format| format == "mlx");
        for (name, tensor) in tensors {
            checkpoint.insert(&path, name, tensor)?;
        }
    }
    Ok(checkpoint)
}

/// The single file of weights, or else the shards that the index names, or else those that the folder has.
///
/// Conversions often keep their source's index, which then names files that they never had.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    let single = || [WEIGHTS.to_owned()].into();
    if folder.join(WEIGHTS).is_file() {
        return Ok(single());
    }
    let indexed = if folder.join(INDEX).is_file() { indexed_files(folder)? } else { BTreeSet::new() };
    if indexed.iter().any(|file| folder.join(file).is_file()) {
        return Ok(indexed);
    }
    let present = weights_among(&names_in(folder));
    Ok([present, indexed].into_iter().find(|files| !files.is_empty()).unwrap_or_else(single))
}

/// The names of what a folder holds. One that cannot be read holds nothing.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect()
}

/// The `model*.safetensors` among `files`, which is what mlx-lm loads. If some are numbered as shards, only those
/// count, along with any that the numbers show to be missing.
pub fn weights_among(files: &[String]) -> BTreeSet<String> {
    let is_weights =
        |file: &&String| file.starts_with("model") && file.ends_with(".safetensors") && !file.contains('/');
    let (mut shards, mut others) = (BTreeSet::new(), BTreeSet::new());
    for file in files.iter().filter(is_weights) {
        match ShardName::parse(file) {
            Some(name) if !shards.contains(file) => shards.extend(name.all().chain([file.clone()])),
            Some(_) => {}
            None => drop(others.insert(file.clone())),
        }
    }
    if shards.is_empty() { others } else { shards }
}

/// A file's name of the form `{stem}-00002-of-00005.{extension}`.
pub struct ShardName<'a> {
    stem: &'a str,
    digits: usize,
    count: u16,
    /// The count as it is spelled, and the extension.
    ending: &'a str,
}

impl<'a> ShardName<'a> {
    pub fn parse(file: &'a str) -> Option<Self> {
        let (start, ending) = file.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-').filter(|(_, number)| number.parse::<u16>().is_ok())?;
        let count = ending.split_once('.')?.0.parse().ok().filter(|&count| count > 0)?;
        Some(Self { stem, digits: number.len(), count, ending })
    }

    /// The names of all the shards, counted from 1.
    pub fn all(&self) -> impl Iterator<Item = String> {
        let Self { stem, digits, count, ending } = *self;
        (1..=count).map(move |number| format!("{stem}-{number:0digits$}-of-{ending}"))
    }
}

/// The shards that the folder's index names.
pub fn indexed_files(folder: &Path) -> Result<BTreeSet<String>> {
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

fn existing(folder: &Path, file: &str) -> Result<PathBuf> {
    let problem = format!("has no {file}; pass a complete safetensors checkpoint, or download it again");
    Some(folder.join(file)).filter(|path| path.is_file()).ok_or_else(|| ModelError::file(folder, problem))
}
