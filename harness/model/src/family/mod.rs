//! One file for each family, which reads its config by the rules of transformers.

mod gemma;
mod gemma4;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod qwen3_next;
mod settings;

use serde_json::Value;
pub use settings::MAX_LAYERS;

use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;

type Family = fn(&Config) -> Result<Decoder, ModelError>;

const TEXT: &[&str] = &["text_config"];

/// Each `model_type`, with the keys that lead to the config of its text model.
const FAMILIES: [(&str, &[&str], Family); 23] = [
    ("gemma2", &[], gemma::read_gemma2),
    ("gemma3", TEXT, gemma::read_gemma3),
    ("gemma3_text", &[], gemma::read_gemma3),
    ("gemma4", TEXT, gemma4::read),
    ("gemma4_text", &[], gemma4::read),
    ("gemma4_unified", TEXT, gemma4::read_unified),
    ("gemma4_unified_text", &[], gemma4::read_unified),
    ("llama", &[], llama::read),
    ("ministral", &[], mistral::read),
    ("ministral3", &[], mistral::read_ministral3),
    ("mistral", &[], mistral::read),
    ("mistral3", &[], mistral::read_mistral3),
    ("qwen2", &[], qwen2::read),
    ("qwen3", &[], qwen3::read),
    ("qwen3_5", TEXT, qwen3_next::read_3_5),
    ("qwen3_5_moe", TEXT, qwen3_next::read_3_5_moe),
    ("qwen3_5_moe_text", &[], qwen3_next::read_3_5_moe),
    ("qwen3_5_text", &[], qwen3_next::read_3_5),
    ("qwen3_moe", &[], qwen3_moe::read),
    ("qwen3_next", &[], qwen3_next::read_next),
    ("qwen3_omni_moe", &["thinker_config", "text_config"], qwen3_moe::read_omni),
    ("qwen3_omni_moe_text", &[], qwen3_moe::read_omni),
    ("qwen3_omni_moe_thinker", TEXT, qwen3_moe::read_omni),
];

/// The architecture that `config` describes. Of a multimodal model, that is the text model's.
pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    let model_type = config.required("model_type", Config::text)?;
    let Some((_, keys, read)) = FAMILIES.iter().find(|(name, ..)| *name == model_type) else {
        return Err(config.unsupported("model_type", &FAMILIES.map(|(name, ..)| name).join(", ")));
    };
    let text = keys.iter().try_fold(config.clone(), |outer, key| outer.required(key, Config::object))?;
    let mut decoder = cut_short(&text, *read)?;
    decoder.tied_head |= config.flag("tie_word_embeddings")? == Some(true);
    Ok(decoder)
}

/// A config with fewer layers than `layer_types` stands for the first layers of the whole model.
fn cut_short(config: &Config, read: Family) -> Result<Decoder, ModelError> {
    let listed = config.value(settings::LAYER_TYPES).and_then(Value::as_array).map_or(0, Vec::len);
    let Some(kept) = settings::layers(config)?.filter(|&kept| kept < listed) else { return read(config) };
    let mut decoder = read(&config.with("num_hidden_layers", listed))?;
    decoder.layers.truncate(kept);
    Ok(decoder)
}
