//! The families of models. Each reads its config by the rules of transformers, and has a forward pass that is made
//! of [components](crate::components). Families that differ only in their settings share one forward pass.

mod forward;
mod gemma;
mod gemma4;
mod llama;
mod mistral;
mod qwen;
mod qwen3_next;
mod rope;
mod settings;

pub use forward::Family;
use serde_json::Value;
pub use settings::MAX_LAYERS;

use crate::Result;
use crate::config::Config;

type ReadFamily = fn(&Config) -> Result<Family>;

const TEXT: &[&str] = &["text_config"];

/// Each `model_type`, with the keys that lead to the config of its text model.
const FAMILIES: [(&str, &[&str], ReadFamily); 23] = [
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
    ("mistral3", &[], read_mistral3),
    ("qwen2", &[], qwen::read_qwen2),
    ("qwen3", &[], qwen::read_qwen3),
    ("qwen3_5", TEXT, qwen3_next::read_3_5),
    ("qwen3_5_moe", TEXT, qwen3_next::read_3_5_moe),
    ("qwen3_5_moe_text", &[], qwen3_next::read_3_5_moe),
    ("qwen3_5_text", &[], qwen3_next::read_3_5),
    ("qwen3_moe", &[], qwen::read_moe),
    ("qwen3_next", &[], qwen3_next::read_next),
    ("qwen3_omni_moe", &["thinker_config", "text_config"], qwen::read_omni),
    ("qwen3_omni_moe_text", &[], qwen::read_omni),
    ("qwen3_omni_moe_thinker", TEXT, qwen::read_omni),
];

/// The family that `config` describes. Of a multimodal model, that is the text model's.
pub fn read(config: &Config) -> Result<Family> {
    let model_type = config.required("model_type", Config::text)?;
    let Some((_, keys, read)) = FAMILIES.iter().find(|(name, ..)| *name == model_type) else {
        return Err(config.unsupported("model_type", &FAMILIES.map(|(name, ..)| name).join(", ")));
    };
    let text = keys.iter().try_fold(config.clone(), |outer, key| outer.required(key, Config::object))?;
    let mut family = cut_short(&text, *read)?;
    family.common.tied_head |= config.flag("tie_word_embeddings")? == Some(true);
    Ok(family)
}

/// A config with fewer layers than `layer_types` stands for the first layers of the whole model.
fn cut_short(config: &Config, read: ReadFamily) -> Result<Family> {
    let listed = config.value(settings::LAYER_TYPES).and_then(Value::as_array).map_or(0, Vec::len);
    let Some(kept) = settings::layers(config)?.filter(|&kept| kept < listed) else { return read(config) };
    let mut family = read(&config.with("num_hidden_layers", listed))?;
    family.common.layers = kept;
    Ok(family)
}

/// The multimodal Mistral 3, whose text model names a family of its own.
fn read_mistral3(config: &Config) -> Result<Family> {
    let text = config.required("text_config", Config::object)?;
    let is_typed = text.value("model_type").is_some();
    let mut family = read(&if is_typed { text } else { text.with("model_type", "mistral") })?;
    family.common.tied_head |= !config.mentions("tie_word_embeddings");
    Ok(family)
}
