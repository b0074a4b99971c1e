//! One file for each `model_type`, which reads its config by the rules of transformers.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod settings;

use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;

type Family = fn(&Config) -> Result<Decoder, ModelError>;

const FAMILIES: [(&str, Family); 4] =
    [("llama", llama::read), ("mistral", mistral::read), ("qwen2", qwen2::read), ("qwen3", qwen3::read)];

/// The architecture that `config` describes.
pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    let model_type = config.required("model_type", Config::text)?;
    match FAMILIES.iter().find(|(name, _)| *name == model_type) {
        Some((_, read)) => read(config),
        None => Err(config.unsupported("model_type", &FAMILIES.map(|(name, _)| name).join(", "))),
    }
}
