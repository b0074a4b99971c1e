//! The Mistrals: no biases, and a sliding window in every layer unless `layer_types` says otherwise. Ministral 3
//! also scales its queries by their position.

use serde_json::json;

use super::settings::{self, Defaults};
use crate::config::Config;
use crate::decoder::Decoder;
use crate::{ModelError, rope};

const MISTRAL: Defaults =
    Defaults { intermediate: 14_336, kv_heads: Some(8), context: 131_072, ..Defaults::PLAIN };
const MINISTRAL3: Defaults = Defaults {
    vocabulary: 131_072,
    layers: 34,
    head_dim: Some(128),
    context: 262_144,
    eps: 1e-5,
    rope: rope::Rules { has_query_scale: true, ..rope::Rules::PLAIN },
    // This repeats the scale of the queries in vLLM's spelling.
    implemented: &["llama_4_scaling"],
    ..MISTRAL
};

pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    with_window(config, &MISTRAL, settings::sliding_window(config)?)
}

pub fn read_ministral3(config: &Config) -> Result<Decoder, ModelError> {
    let published = json!({
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    });
    let has_rope = ["rope_parameters", "rope_scaling"].iter().any(|key| config.value(key).is_some());
    let config = &if has_rope { config.clone() } else { config.with("rope_parameters", published) };
    let mut decoder = with_window(config, &MINISTRAL3, config.size("sliding_window")?)?;
    let query_scale = rope::query_scale(config, settings::context(config, &MINISTRAL3)?)?;
    decoder.layers.iter_mut().for_each(|layer| layer.attention.query_scale = query_scale.clone());
    Ok(decoder)
}

/// The multimodal Mistral 3, whose text model names a family of its own.
pub fn read_mistral3(config: &Config) -> Result<Decoder, ModelError> {
    let text = config.required("text_config", Config::object)?;
    let is_typed = text.value("model_type").is_some();
    let mut decoder = super::read(&if is_typed { text } else { text.with("model_type", "mistral") })?;
    decoder.tied_head |= !config.mentions("tie_word_embeddings");
    Ok(decoder)
}

fn with_window(config: &Config, defaults: &Defaults, window: Option<usize>) -> Result<Decoder, ModelError> {
    let plain = settings::plain_decoder(config, defaults)?;
    let windows = settings::windows(config, plain.layers.len(), window, 0)?;
    Ok(plain.with_windows(windows))
}
