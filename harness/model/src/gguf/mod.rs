//! A GGUF model, translated into the config and the checkpoint that transformers would have for it.

mod architecture;
mod reader;
mod settings;
pub mod shards;
mod tensors;

use std::path::{Path, PathBuf};

use self::shards::{ROPE_FACTORS, Shards};
use crate::config::Config;
use crate::file::gguf::MAGIC;
use crate::{Graph, ModelError, Result, Stored, StoredWeight, family, map_file};

/// Whether `path` is meant as GGUF. Some tools keep such files under names without an extension.
pub fn is_gguf(path: &Path) -> bool {
    let is_named = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
    is_named && path.is_file() || map_file(path).is_ok_and(|bytes| bytes.starts_with(MAGIC))
}

/// The graph of the model that `path` is a shard of, and the shard that holds its metadata.
pub fn open(path: &Path) -> Result<(Graph, PathBuf)> {
    let mut shards = Shards::open(path)?;
    let architecture = architecture::of(&shards.settings("general"))?;
    let metadata = shards.settings(architecture.name);
    refuse_ollama(&shards, &metadata)?;
    let config = settings::translate(architecture, &metadata, &mut shards)?;
    let mut family = family::read(&config)?;
    // The converter has added the 1 of `1 + w` to the weights.
    family.common.norm_adds_one = false;
    let divisors = architecture.has_rope_factors.then(|| shards.tensors.remove(ROPE_FACTORS)).flatten();
    let checkpoint = tensors::translate(architecture, &config, &mut shards)?;
    let (mut graph, _) = family.graph(checkpoint).map_err(|error| match error {
        ModelError::MissingTensor { name, .. } => shards.lacks(&tensors::stored_name(architecture, &name)),
        other => other,
    })?;
    if let Some(divisors) = divisors {
        tensors::divide_frequencies(&mut graph, &divisors)?;
    }
    Ok((graph, shards.first))
}

/// Ollama's own converter leaves out settings that its engine hard-codes, such as Gemma 3's RoPE scaling, so
/// such a file does not say what model it holds. Unlike llama.cpp's, it puts the image and sound encoders in too.
fn refuse_ollama(shards: &Shards, metadata: &Config) -> Result<()> {
    let encoder =
        shards.tensors.keys().find(|name| ["v.", "a.", "mm."].iter().any(|start| name.starts_with(start)));
    let key = metadata.keys().find(|key| key.starts_with("rope.global.") || key.starts_with("rope.local."));
    let Some(sign) = encoder.map(String::as_str).or(key) else { return Ok(()) };
    let problem = format!(
        "has {sign:?}, as the files of Ollama's own converter do, whose settings differ from llama.cpp's; \
         use a GGUF from llama.cpp's converter, or the original checkpoint"
    );
    Err(ModelError::file(&shards.first, problem))
}

/// The tensors of all shards, of any architecture.
pub fn stored(path: &Path) -> Result<Stored> {
    let shards = Shards::open(path)?;
    let architecture = shards.metadata.get("general.architecture").and_then(|name| name.as_str());
    let settings = shards.settings(architecture.unwrap_or_default()).flattened();
    let mut stored = Stored { settings, ..Stored::default() };
    for each in shards.tensors.into_values() {
        match (each.weight(), each.ggml_type.map_or("", |kind| kind.name)) {
            (Some(Ok(weight)), _) => stored.weights.push(StoredWeight { weight, shape: each.tensor.shape }),
            (Some(Err(error)), _) => return Err(each.error(error.problem)),
            (None, "I8" | "I16" | "I32" | "I64") => stored.others.push(each.name),
            (None, kind) => {
                return Err(
                    each.error(format!("ggml type {kind} is not supported; convert it to another type"))
                );
            }
        }
    }
    Ok(stored)
}
